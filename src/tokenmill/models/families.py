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

Family = Callable[[HfConfig], DecoderSpec]

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def llama(config: HfConfig) -> DecoderSpec:
    activation = config.get("hidden_act") or "silu"
    if activation not in _ACTIVATIONS:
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
    spec = llama(config | {"attention_bias": config.get("bias", True)})
    names = Names(
        embeddings="tok_embeddings",
        head="output",
        attention_norm="attention_norm",
        attention="attention",
        qkv=("wqkv",),
        output="wo",
        mlp_norm="ffn_norm",
        gate_and_up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
    )
    return replace(spec, names=names, groups_qkv=True)


def gemma2(config: HfConfig, period: int = 2) -> DecoderSpec:
    """Every `period`-th layer attends to everything, and the others slide."""
    defaults = {
        "vocab_size": 256000,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    config = defaults | config
    spec = llama(config | {"hidden_act": config.get("hidden_activation") or "gelu_pytorch_tanh"})
    layer_types = [_SLIDING if (layer + 1) % period else _FULL for layer in range(spec.num_layers)]
    return replace(
        spec,
        names=Names(
            mlp_norm="pre_feedforward_layernorm",
            update_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        ),
        windows=_windows({"layer_types": layer_types} | config, config["sliding_window"], first_sliding=0),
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
    spec = gemma2(config, period=config.get("sliding_window_pattern", 6))
    # Unlike in other families, its max_position_embeddings already counts the linear scaling.
    factor = spec.rope["factor"] if spec.rope["rope_type"] == "linear" else 1
    return replace(spec, head_norms=True, attention_cap=None, max_positions=int(spec.max_positions / factor))


def mixtral(config: HfConfig) -> DecoderSpec:
    config = {"rms_norm_eps": 1e-5, "sliding_window": None} | config
    config["rope_parameters"] = {"rope_theta": 1e6} | config["rope_parameters"]
    spec = mistral(config)
    routing = Routing(
        num_experts=_size(config, "num_local_experts", 8),
        top_k=_size(config, "num_experts_per_tok", 2),
        normalises=True,
    )
    experts = ExpertsSpec(
        routing=routing,
        layers=frozenset(range(spec.num_layers)),
        width=spec.intermediate_size,
        block="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    return replace(spec, experts=experts)


def qwen2_moe(config: HfConfig) -> DecoderSpec:
    layers = range(_size(config, "num_hidden_layers"))
    max_window_layers = config.get("max_window_layers", 28)
    layer_types = [_SLIDING if layer % 2 == 0 and layer < max_window_layers else _FULL for layer in layers]
    spec = qwen2({"num_key_value_heads": 16, "layer_types": layer_types} | config)
    experts = replace(
        _qwen_experts(config, num_experts=60, top_k=4, width=1408),
        shared="shared_expert",
        shared_gate="shared_expert_gate",
        shared_width=_size(config, "shared_expert_intermediate_size", 5632),
    )
    return replace(spec, experts=experts, qkv_bias=config.get("qkv_bias", True))


def qwen3_moe(config: HfConfig) -> DecoderSpec:
    spec = qwen3({"num_key_value_heads": 4, "head_dim": None} | config | {"max_window_layers": 0})
    experts = _qwen_experts(config, num_experts=config.get("num_local_experts", 128), top_k=8, width=768)
    return replace(spec, experts=experts)


def _qwen_experts(config: HfConfig, num_experts: int, top_k: int, width: int) -> ExpertsSpec:
    """The numbers are the defaults, for what `config` leaves out."""
    routing = Routing(
        num_experts=_size(config, "num_experts", num_experts),
        top_k=_size(config, "num_experts_per_tok", top_k),
        normalises=bool(config.get("norm_topk_prob")),
    )
    step = _size(config, "decoder_sparse_step", 1)
    sparse_layers = frozenset(range(step - 1, config["num_hidden_layers"], step))
    dense_layers = frozenset(config.get("mlp_only_layers") or ())
    return ExpertsSpec(
        routing=routing,
        layers=sparse_layers - dense_layers,
        width=_size(config, "moe_intermediate_size", width),
    )


def deepseek_v2(config: HfConfig) -> DecoderSpec:
    _require(config, attention_bias=False, mlp_bias=False, moe_layer_freq=1, rope_interleave=True)
    spec = llama(config | {"head_dim": config.get("qk_rope_head_dim", 64), "num_key_value_heads": None})
    latent = LatentSpec(
        rank=_size(config, "kv_lora_rank", 512),
        query_rank=config.get("q_lora_rank", 1536),
        plain_dim=_size(config, "qk_nope_head_dim", 128),
        value_dim=_size(config, "v_head_dim", 128),
    )
    # A checkpoint stores its layers for multi-token prediction after the others. Only a drafter reads them.
    num_stored_layers = spec.num_layers + (config.get("num_nextn_predict_layers") or 0)
    names = Names(unused=tuple(f"model.layers.{index}." for index in range(spec.num_layers, num_stored_layers)))
    experts = _deepseek_experts(config, num_stored_layers)
    attention_scale = (latent.plain_dim + spec.head_dim) ** -0.5
    if spec.rope["rope_type"] != "default":
        attention_scale *= yarn_gain(spec, spec.rope.get("mscale_all_dim") or 0) ** 2
    return replace(spec, latent=latent, experts=experts, attention_scale=attention_scale, names=names)


def _deepseek_experts(config: HfConfig, num_layers: int) -> ExpertsSpec:
    is_grouped = config.get("topk_method", "greedy") != "greedy"
    routing = Routing(
        num_experts=_size(config, "n_routed_experts", 64),
        top_k=_size(config, "num_experts_per_tok"),
        num_groups=_size(config, "n_group") if is_grouped else 1,
        top_groups=_size(config, "topk_group") if is_grouped else 1,
        scale=float(config.get("routed_scaling_factor", 1)),
        normalises=bool(config.get("norm_topk_prob")),
        scoring="sigmoid" if config.get("scoring_func") == "sigmoid" else "softmax",
    )
    width = _size(config, "moe_intermediate_size")
    num_shared_experts = config.get("n_shared_experts", 2) or 0
    return ExpertsSpec(
        routing=routing,
        layers=frozenset(range(config.get("first_k_dense_replace", 0), num_layers)),
        width=width,
        shared_width=width * num_shared_experts,
    )


def deepseek_v3(config: HfConfig) -> DecoderSpec:
    defaults = {
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    }
    spec = deepseek_v2(defaults | config | {"topk_method": "noaux_tc"})
    assert spec.experts
    routing = replace(spec.experts.routing, scoring="sigmoid", sums_two_best=True)
    experts = replace(spec.experts, routing=routing, has_choice_bias=True)
    return replace(spec, experts=experts)


def bert(config: HfConfig, prefix: str = "bert", position_offset: int = 0) -> DecoderSpec:
    _require(config, position_embedding_type="absolute", is_decoder=False)
    names = Names(
        prefix=prefix,
        embeddings="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        norm="embeddings.LayerNorm",
        layers="encoder.layer",
        attention="attention",
        qkv=("self.query", "self.key", "self.value"),
        output="output.dense",
        attention_norm="attention.output.LayerNorm",
        gate_and_up=("intermediate.dense",),
        down="output.dense",
        mlp_norm="output.LayerNorm",
        unused=(f"{prefix}.pooler.", "cls.", "lm_head."),
    )
    spec = _classic_transformer({"max_position_embeddings": 512} | config, names, config.get("hidden_act", "gelu"))
    return replace(
        spec,
        is_encoder=True,
        num_token_types=_size(config, "type_vocab_size", 2),
        position_offset=position_offset,
        max_positions=spec.max_positions - position_offset,
        norm_eps=config.get("layer_norm_eps", 1e-12),
    )


def roberta(config: HfConfig) -> DecoderSpec:
    return bert(config, prefix="roberta", position_offset=config.get("pad_token_id", 1) + 1)


def gpt2(config: HfConfig) -> DecoderSpec:
    _require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    sizes = {
        "hidden_size": config.get("n_embd"),
        "num_attention_heads": config.get("n_head"),
        "num_hidden_layers": config.get("n_layer"),
        "max_position_embeddings": config.get("n_positions", 1024),
    }
    sizes["intermediate_size"] = config.get("n_inner") or 4 * _size(sizes, "hidden_size")
    names = Names(
        prefix="transformer",
        embeddings="wte",
        positions="wpe",
        layers="h",
        norm="ln_f",
        attention_norm="ln_1",
        attention="attn",
        qkv=("c_attn",),
        output="c_proj",
        mlp_norm="ln_2",
        gate_and_up=("mlp.c_fc",),
        down="mlp.c_proj",
    )
    spec = _classic_transformer(config | sizes, names, config.get("activation_function", "gelu_new"))
    return replace(spec, norm_eps=config.get("layer_norm_epsilon", 1e-5), stores_transposed=True)


def opt(config: HfConfig) -> DecoderSpec:
    # Of the published sizes, only 350M differs in these.
    _require(config, do_layer_norm_before=True, word_embed_proj_dim=config.get("hidden_size"), enable_bias=True)
    names = Names(
        embeddings="decoder.embed_tokens",
        positions="decoder.embed_positions",
        layers="decoder.layers",
        norm="decoder.final_layer_norm",
        attention_norm="self_attn_layer_norm",
        output="out_proj",
        mlp_norm="final_layer_norm",
        gate_and_up=("fc1",),
        down="fc2",
    )
    sizes = {"intermediate_size": config.get("ffn_dim")}
    spec = _classic_transformer(config | sizes, names, config.get("activation_function", "relu"))
    return replace(spec, norm_eps=1e-5, position_offset=2)


def _classic_transformer(config: HfConfig, names: Names, activation: str) -> DecoderSpec:
    """It has layer norms, biases everywhere, learned positions, and neither a gate nor shared KV heads."""
    fixed = {
        "hidden_act": activation,
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": None,
        "rope_parameters": {},
    }
    spec = llama({"tie_word_embeddings": True} | config | fixed)
    return replace(spec, names=names, norm="layer", is_gated=False)


def _require(config: HfConfig, **values: object) -> None:
    """Leave the model to transformers' modules if `config` gives another value for one of these keys."""
    for key, value in values.items():
        if config.get(key) not in (None, value):
            raise NotBuiltInError(f"{key}={config[key]!r} in config.json is not supported.")


FAMILIES: dict[str, Family] = {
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
_OVERFLOWING_FAMILIES = (gemma2, gemma3)


def describe(config: HfConfig) -> DecoderSpec:
    """Return the decoder that `config` describes, or refuse it by name."""
    family = _find_family(config)
    if family is None:
        name = _architectures(config)[0]
        raise NotBuiltInError(f"The architecture {name} is not supported. These are: {', '.join(FAMILIES)}.")
    spec = family(config)
    if spec.num_heads % spec.num_kv_heads:
        raise ConfigError("In config.json, num_attention_heads must be a multiple of num_key_value_heads.")
    if spec.experts:
        _check_routing(spec.experts.routing)
    return spec


def overflows_float16(config: HfConfig) -> bool:
    """Whether the model's family has activations that float16 cannot hold, whichever modules run it."""
    return _find_family(config) in _OVERFLOWING_FAMILIES


def _architectures(config: HfConfig) -> list[str]:
    return config.get("architectures") or [str(config.get("model_type"))]


def _find_family(config: HfConfig) -> Family | None:
    by_stem = {_stem(name): family for name, family in FAMILIES.items()}
    for name in _architectures(config):
        if _stem(name) in by_stem:
            return by_stem[_stem(name)]
    return None


def _stem(name: str) -> str:
    """Return what a family's names have in common: gemma3, for Gemma3ForCausalLM, Gemma3TextModel or gemma3_text."""
    without_suffix = re.sub(r"(text)?(forcausallm|formaskedlm|lmheadmodel|model)?$", "", name.lower())
    return re.sub(r"[-_]", "", without_suffix)


def _check_routing(routing: Routing) -> None:
    group_size, remainder = divmod(routing.num_experts, routing.num_groups)
    num_candidates = group_size * min(routing.top_groups, routing.num_groups)
    if remainder or routing.top_k > num_candidates:
        raise ConfigError("In config.json, the experts must fill equal groups, and cover num_experts_per_tok.")


def _size(config: HfConfig, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"config.json must give {key} as a positive integer, got {value!r}.")
    return value


def _windows(config: HfConfig, window: int | None, first_sliding: int) -> tuple[int | None, ...]:
    """Return each layer's window. Unless `config` has layer_types, the layers from `first_sliding` on slide."""
    layers = range(_size(config, "num_hidden_layers"))
    if layer_types := config.get("layer_types"):
        return tuple(window if layer_types[layer] == _SLIDING else None for layer in layers)
    return tuple(window if layer >= first_sliding else None for layer in layers)
