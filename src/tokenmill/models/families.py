"""Each model family, as its difference from Llama. The defaults are those of transformers' config classes."""

import re
from collections.abc import Callable
from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.routing import Routing
from tokenmill.kernels.twins.layers import Activation
from tokenmill.models.hf_config import HfConfig
from tokenmill.models.rope import yarn_gain
from tokenmill.models.spec import DecoderSpec, ExpertsSpec, LatentSpec, Names, NotBuiltInError

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def llama(config: HfConfig) -> DecoderSpec:
    if (activation := config.get("hidden_act") or "silu") not in _ACTIVATIONS:
        raise NotBuiltInError(f"The activation {activation!r} is not supported. These are: {', '.join(_ACTIVATIONS)}.")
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


def mixtral(config: HfConfig) -> DecoderSpec:
    config = {"rms_norm_eps": 1e-5, "sliding_window": None} | config
    spec = mistral(config | {"rope_parameters": {"rope_theta": 1e6} | config["rope_parameters"]})
    count, top_k = _size(config, "num_local_experts", 8), _size(config, "num_experts_per_tok", 2)
    experts = ExpertsSpec(
        routing=Routing(num_experts=count, top_k=top_k, normalises=True), layers=frozenset(range(spec.num_layers)),
        width=spec.intermediate_size, block="block_sparse_moe", projections=("w1", "w3", "w2"),
    )  # fmt: skip
    return replace(spec, experts=experts)


def qwen2_moe(config: HfConfig) -> DecoderSpec:
    layers, last = range(_size(config, "num_hidden_layers")), config.get("max_window_layers", 28)
    kinds = ["full_attention" if layer % 2 or layer >= last else "sliding_attention" for layer in layers]
    spec = qwen2({"num_key_value_heads": 16, "layer_types": kinds} | config)
    experts = replace(
        _qwen_experts(config, count=60, top_k=4, width=1408), shared="shared_expert", shared_gate="shared_expert_gate",
        shared_width=_size(config, "shared_expert_intermediate_size", 5632),
    )  # fmt: skip
    return replace(spec, experts=experts, qkv_bias=config.get("qkv_bias", True))


def qwen3_moe(config: HfConfig) -> DecoderSpec:
    spec = qwen3({"num_key_value_heads": 4, "head_dim": None} | config | {"max_window_layers": 0})
    return replace(spec, experts=_qwen_experts(config, config.get("num_local_experts", 128), top_k=8, width=768))


def _qwen_experts(config: HfConfig, count: int, top_k: int, width: int) -> ExpertsSpec:
    count, top_k = _size(config, "num_experts", count), _size(config, "num_experts_per_tok", top_k)
    step = _size(config, "decoder_sparse_step", 1)
    return ExpertsSpec(
        routing=Routing(num_experts=count, top_k=top_k, normalises=bool(config.get("norm_topk_prob"))),
        layers=frozenset(range(step - 1, config["num_hidden_layers"], step)) - set(config.get("mlp_only_layers") or ()),
        width=_size(config, "moe_intermediate_size", width),
    )


def deepseek_v2(config: HfConfig) -> DecoderSpec:
    _require(config, attention_bias=False, mlp_bias=False, moe_layer_freq=1, rope_interleave=True)
    spec = llama(config | {"head_dim": config.get("qk_rope_head_dim", 64), "num_key_value_heads": None})
    latent = LatentSpec(
        rank=_size(config, "kv_lora_rank", 512), query_rank=config.get("q_lora_rank", 1536),
        plain_dim=_size(config, "qk_nope_head_dim", 128), value_dim=_size(config, "v_head_dim", 128),
    )  # fmt: skip
    is_grouped = config.get("topk_method", "greedy") != "greedy"
    routing = Routing(
        num_experts=_size(config, "n_routed_experts", 64), top_k=_size(config, "num_experts_per_tok"),
        num_groups=_size(config, "n_group") if is_grouped else 1,
        top_groups=_size(config, "topk_group") if is_grouped else 1,
        scale=float(config.get("routed_scaling_factor", 1)), normalises=bool(config.get("norm_topk_prob")),
        scoring="sigmoid" if config.get("scoring_func") == "sigmoid" else "softmax",
    )  # fmt: skip
    width, num_stored = _size(config, "moe_intermediate_size"), spec.num_layers + _num_mtp_layers(config)
    experts = ExpertsSpec(
        routing=routing, layers=frozenset(range(config.get("first_k_dense_replace", 0), num_stored)),
        width=width, shared_width=width * (config.get("n_shared_experts", 2) or 0),
    )  # fmt: skip
    gain = yarn_gain(spec, spec.rope.get("mscale_all_dim") or 0) if spec.rope["rope_type"] != "default" else 1
    names = Names(unused=tuple(f"model.layers.{index}." for index in range(spec.num_layers, num_stored)))
    scale = (latent.plain_dim + spec.head_dim) ** -0.5 * gain**2
    return replace(spec, latent=latent, experts=experts, attention_scale=scale, names=names)


def deepseek_v3(config: HfConfig) -> DecoderSpec:
    config = {
        "max_position_embeddings": 4096, "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True,
    } | config  # fmt: skip
    spec = deepseek_v2(config | {"topk_method": "noaux_tc"})
    assert spec.experts
    routing = replace(spec.experts.routing, scoring="sigmoid", sums_two_best=True)
    return replace(spec, experts=replace(spec.experts, routing=routing, has_choice_bias=True))


def _num_mtp_layers(config: HfConfig) -> int:
    return config.get("num_nextn_predict_layers") or 0


def bert(config: HfConfig, prefix: str = "bert", position_offset: int = 0) -> DecoderSpec:
    _require(config, position_embedding_type="absolute", is_decoder=False)
    names = Names(
        prefix=prefix, embeddings="embeddings.word_embeddings", positions="embeddings.position_embeddings",
        norm="embeddings.LayerNorm", layers="encoder.layer", attention="attention",
        qkv=("self.query", "self.key", "self.value"), output="output.dense",
        attention_norm="attention.output.LayerNorm", gate_and_up=("intermediate.dense",), down="output.dense",
        mlp_norm="output.LayerNorm", unused=(f"{prefix}.pooler.", "cls.", "lm_head."),
    )  # fmt: skip
    spec = _before_llama({"max_position_embeddings": 512} | config, names, config.get("hidden_act", "gelu"))
    return replace(
        spec, is_encoder=True, num_token_types=_size(config, "type_vocab_size", 2), position_offset=position_offset,
        max_positions=spec.max_positions - position_offset, norm_eps=config.get("layer_norm_eps", 1e-12),
    )  # fmt: skip


def roberta(config: HfConfig) -> DecoderSpec:
    return bert(config, "roberta", position_offset=config.get("pad_token_id", 1) + 1)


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
    spec = llama({"tie_word_embeddings": True} | config | fixed | {"rope_parameters": {}})
    return replace(spec, names=names, norm="layer", is_gated=False)


def _require(config: HfConfig, **values: object) -> None:
    for key, value in values.items():
        if config.get(key) not in (None, value):
            raise NotBuiltInError(f"{key}={config[key]!r} in config.json is not supported.")


FAMILIES: dict[str, Callable[[HfConfig], DecoderSpec]] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
    "Phi3ForCausalLM": phi3,
    "InternLM2ForCausalLM": internlm2,
    "Gemma2ForCausalLM": gemma2,
    "Gemma3ForCausalLM": gemma3,
    "MixtralForCausalLM": mixtral,
    "Qwen2MoeForCausalLM": qwen2_moe,
    "Qwen3MoeForCausalLM": qwen3_moe,
    "DeepseekV2ForCausalLM": deepseek_v2,
    "DeepseekV3ForCausalLM": deepseek_v3,
    "GPT2LMHeadModel": gpt2,
    "OPTForCausalLM": opt,
    "BertModel": bert,
    "RobertaModel": roberta,
    "XLMRobertaModel": roberta,
}


def describe(config: HfConfig) -> DecoderSpec:
    """Return the decoder that `config` describes, or refuse it by name."""
    names = config.get("architectures") or [str(config.get("model_type"))]
    by_stem = {_stem(name): family for name, family in FAMILIES.items()}
    family = next((by_stem[_stem(name)] for name in names if _stem(name) in by_stem), None)
    if family is None:
        raise NotBuiltInError(f"The architecture {names[0]} is not supported. These are: {', '.join(FAMILIES)}.")
    spec = family(config)
    if spec.num_heads % spec.num_kv_heads:
        raise ConfigError("In config.json, num_attention_heads must be a multiple of num_key_value_heads.")
    if routing := spec.experts and spec.experts.routing:
        group_size, rest = divmod(routing.num_experts, routing.num_groups)
        if rest or routing.top_k > group_size * min(routing.top_groups, routing.num_groups):
            raise ConfigError("In config.json, the experts must fill equal groups, and cover num_experts_per_tok.")
    return spec


def _stem(name: str) -> str:
    """Return what a family's model_type and its architectures, with or without a head, have in common."""
    return re.sub(r"(text)?(forcausallm|formaskedlm|lmheadmodel|model)?$|[-_]", "", name.lower())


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
