"""Each model family, as its difference from Llama. The defaults are those of transformers' config classes."""

from collections.abc import Callable
from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.models.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, Names


def llama(config: HfConfig) -> DecoderSpec:
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ConfigError(f"The activation {config['hidden_act']!r} is not supported; only silu is.")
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
    names = Names(qkv=("qkv_proj",), gate_and_up=("gate_up_proj",))
    return replace(spec, names=names, windows=_windows(config, config.get("sliding_window"), first_sliding=0))


def internlm2(config: HfConfig) -> DecoderSpec:
    names = Names(
        embeddings="model.tok_embeddings", head="output",
        attention_norm="attention_norm", attention="attention", qkv=("wqkv",), output="wo",
        mlp_norm="ffn_norm", mlp="feed_forward", gate_and_up=("w1", "w3"), down="w2",
    )  # fmt: skip
    return replace(llama(config | {"attention_bias": config.get("bias", True)}), names=names, groups_qkv=True)


FAMILIES: dict[str, Callable[[HfConfig], DecoderSpec]] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
    "Phi3ForCausalLM": phi3,
    "InternLM2ForCausalLM": internlm2,
}


def describe(config: HfConfig) -> DecoderSpec:
    """Return the decoder that `config` describes, or refuse it by name."""
    names = config.get("architectures") or [f"{config.get('model_type')}ForCausalLM"]
    by_name = {name.lower(): family for name, family in FAMILIES.items()}
    by_name |= {name.replace("forcausallm", "model"): family for name, family in by_name.items()}  # for embeddings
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
