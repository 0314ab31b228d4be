"""Each model family, as its difference from Llama. The defaults are those of transformers' config classes."""

from collections.abc import Callable
from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.twins.layers import Activation
from tokenmill.models.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, Names

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def llama(config: HfConfig) -> DecoderSpec:
    if (activation := config.get("hidden_act") or "silu") not in _ACTIVATIONS:
        raise ConfigError(f"The activation {activation!r} is not supported. These are: {', '.join(_ACTIVATIONS)}.")
    num_heads = _size(config, "num_attention_heads")
    return DecoderSpec(
        vocab_size=_size(config, "vocab_size"),
        hidden_size=_size(config, "hidden_size"),
        intermediate_size=_size(config, "intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=_size(config, "num_key_value_heads", num_heads),
        head_dim=_size(config, "head_dim", config["hidden_size"] // num_heads),
        windows=(None,) * _size(config, "num_hidden_layers"),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope={"rope_type": "default", "rope_theta": 10000.0} | config["rope_parameters"],
        max_positions=_size(config, "max_position_embeddings", 2048),
        ties_embeddings=config.get("tie_word_embeddings", False),
        qkv_bias=config.get("attention_bias", False),
        output_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        activation=_ACTIVATIONS[activation],
        sliding_rope=config.get("sliding_rope"),
    )


def mistral(config: HfConfig) -> DecoderSpec:
    config = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096} | config
    return replace(llama(config), windows=_windows(config, config["sliding_window"], first_sliding=0))


def qwen2(config: HfConfig) -> DecoderSpec:
    config = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096} | config
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    windows = _windows(config, window, first_sliding=config.get("max_window_layers", 28))
    return replace(llama(config), windows=windows, qkv_bias=True, output_bias=False)


def qwen3(config: HfConfig) -> DecoderSpec:
    bias = config.get("attention_bias", False)
    return replace(qwen2({"head_dim": 128} | config), qkv_bias=bias, output_bias=bias, head_norms=True)


def phi3(config: HfConfig) -> DecoderSpec:
    spec = llama({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096} | config)
    names = Names(qkv=("qkv_proj",), gate_and_up=("mlp.gate_up_proj",))
    return replace(spec, names=names, windows=_windows(config, config.get("sliding_window"), first_sliding=0))


def internlm2(config: HfConfig) -> DecoderSpec:
    names = Names(
        embeddings="tok_embeddings", head="output",
        attention_norm="attention_norm", attention="attention", qkv=("wqkv",), output="wo",
        mlp_norm="ffn_norm", gate_and_up=("feed_forward.w1", "feed_forward.w3"), down="feed_forward.w2",
    )  # fmt: skip
    return replace(llama(config | {"attention_bias": config.get("bias", True)}), names=names, groups_qkv=True)


def gemma2(config: HfConfig, period: int = 2) -> DecoderSpec:
    """Every `period`-th layer attends to everything, and the others slide."""
    config = {
        "vocab_size": 256000, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 8192, "sliding_window": 4096, "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
    } | config  # fmt: skip
    spec = llama(config | {"hidden_act": config.get("hidden_activation") or "gelu_pytorch_tanh"})
    kinds = ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(spec.num_layers)]
    return replace(
        spec,
        names=Names(
            mlp_norm="pre_feedforward_layernorm",
            update_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        ),
        windows=_windows({"layer_types": kinds} | config, config["sliding_window"], first_sliding=0),
        norm="rms plus one",
        embedding_scale=spec.hidden_size**0.5,
        attention_scale=config["query_pre_attn_scalar"] ** -0.5,
        attention_cap=config["attn_logit_softcapping"],
        logit_cap=config["final_logit_softcapping"],
    )


def gemma3(config: HfConfig) -> DecoderSpec:
    if config.get("use_bidirectional_attention"):
        raise ConfigError("Gemma 3 with use_bidirectional_attention is not supported.")
    config = {"vocab_size": 262208, "max_position_embeddings": 131072, "final_logit_softcapping": None} | config
    config["rope_parameters"] = {"rope_theta": 1e6} | config["rope_parameters"]
    config.setdefault("sliding_rope", {"rope_theta": config.get("rope_local_base_freq", 1e4)})
    spec = gemma2(config, config.get("sliding_window_pattern", 6))
    # Unlike in other families, its max_position_embeddings already counts the linear scaling.
    stretch = spec.rope["factor"] if spec.rope["rope_type"] == "linear" else 1
    return replace(spec, head_norms=True, attention_cap=None, max_positions=int(spec.max_positions / stretch))


def gpt2(config: HfConfig) -> DecoderSpec:
    _require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    sizes = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    renamed = {ours: config.get(theirs) for ours, theirs in sizes.items()}
    renamed["max_position_embeddings"] = config.get("n_positions", 1024)
    renamed["intermediate_size"] = config.get("n_inner") or 4 * _size(renamed, "hidden_size")
    names = Names(
        prefix="transformer", embeddings="wte", positions="wpe", layers="h", norm="ln_f",
        attention_norm="ln_1", attention="attn", qkv=("c_attn",), output="c_proj",
        mlp_norm="ln_2", gate_and_up=("mlp.c_fc",), down="mlp.c_proj",
    )  # fmt: skip
    spec = _before_llama(config | renamed, names, config.get("activation_function", "gelu_new"))
    return replace(spec, norm_eps=config.get("layer_norm_epsilon", 1e-5), stores_transposed=True)


def opt(config: HfConfig) -> DecoderSpec:
    # Of the published sizes, only 350M differs in these.
    _require(config, do_layer_norm_before=True, word_embed_proj_dim=config.get("hidden_size"), enable_bias=True)
    names = Names(
        embeddings="decoder.embed_tokens", positions="decoder.embed_positions", layers="decoder.layers",
        norm="decoder.final_layer_norm", attention_norm="self_attn_layer_norm", output="out_proj",
        mlp_norm="final_layer_norm", gate_and_up=("fc1",), down="fc2",
    )  # fmt: skip
    spec = _before_llama(
        config | {"intermediate_size": config.get("ffn_dim")}, names, config.get("activation_function", "relu")
    )
    return replace(spec, norm_eps=1e-5, position_offset=2)


def _before_llama(config: HfConfig, names: Names, activation: str) -> DecoderSpec:
    """The first decoders: layer norms, biases everywhere, learned positions, and neither a gate nor shared KV heads."""
    fixed = {"hidden_act": activation, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": None}
    spec = llama({"tie_word_embeddings": True} | config | fixed | {"rope_parameters": {"rope_type": "none"}})
    return replace(spec, names=names, norm="layer", is_gated=False)


def _require(config: HfConfig, **values: object) -> None:
    for key, value in values.items():
        if config.get(key) not in (None, value):
            raise ConfigError(f"{key}={config[key]!r} in config.json is not supported.")


FAMILIES: dict[str, Callable[[HfConfig], DecoderSpec]] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
    "Phi3ForCausalLM": phi3,
    "InternLM2ForCausalLM": internlm2,
    "Gemma2ForCausalLM": gemma2,
    "Gemma3ForCausalLM": gemma3,
    "GPT2LMHeadModel": gpt2,
    "OPTForCausalLM": opt,
}


def describe(config: HfConfig) -> DecoderSpec:
    """Return the decoder that `config` describes, or refuse it by name."""
    names = config.get("architectures") or [f"{config.get('model_type')}ForCausalLM"]
    by_name = {name.lower(): family for name, family in FAMILIES.items()}
    by_name |= {name.replace("forcausallm", "model"): family for name, family in by_name.items()}  # for embeddings
    by_name |= {"gpt2forcausallm": gpt2, "gemma3_textforcausallm": gemma3}  # from model_type alone
    family = next((by_name[name.lower()] for name in names if name.lower() in by_name), None)
    if family is None:
        raise ConfigError(f"The architecture {names[0]} is not supported. These are: {', '.join(FAMILIES)}.")
    spec = family(config)
    if spec.num_heads % spec.num_kv_heads:
        raise ConfigError("In config.json, num_attention_heads must be a multiple of num_key_value_heads.")
    return spec


def _size(config: HfConfig, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"config.json must give {key} as a positive integer, got {value!r}.")
    return value


def _windows(config: HfConfig, window: int | None, first_sliding: int) -> tuple[int | None, ...]:
    layers = range(_size(config, "num_hidden_layers"))
    if kinds := config.get("layer_types"):
        return tuple(window if kinds[layer] == "sliding_attention" else None for layer in layers)
    return tuple(window if layer >= first_sliding else None for layer in layers)
