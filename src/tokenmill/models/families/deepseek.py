"""DeepSeek V2 and V3, and Kimi K2: latent attention, and many small experts."""

from dataclasses import replace

from tokenmill.kernels.routing import Routing
from tokenmill.models.families.llama_like import llama
from tokenmill.models.families.reading import mtp_layers_of, names_without, read_size, require
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.rope import yarn_gain
from tokenmill.models.spec import DecoderSpec, ExpertsSpec, LatentSpec


def deepseek_v2(config: HfConfig) -> DecoderSpec:
    return _with_experts(_latent_decoder(config), config)


def deepseek_v3(config: HfConfig) -> DecoderSpec:
    return with_v3_experts(_latent_decoder({"max_position_embeddings": 4096} | config), config)


def kimi_k25(config: HfConfig) -> DecoderSpec:
    """Only its text model."""
    spec = deepseek_v3(config)
    tower = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")
    prefixes = ("language_model.model", "model.language_model")
    return replace(spec, names=replace(spec.names, other_prefixes=prefixes, unused=spec.names.unused + tower))


def with_v3_experts(spec: DecoderSpec, config: HfConfig) -> DecoderSpec:
    defaults = {
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    }
    spec = _with_experts(spec, defaults | config | {"topk_method": "noaux_tc"})
    assert spec.experts
    routing = replace(spec.experts.routing, scoring="sigmoid", sums_two_best=True)
    return replace(spec, experts=replace(spec.experts, routing=routing, choice_bias="gate.e_score_correction_bias"))


def with_dense_layers(spec: DecoderSpec, mlp_kinds: list[str]) -> DecoderSpec:
    assert spec.experts
    dense_layers = {layer for layer, kind in enumerate(mlp_kinds) if kind != "sparse"}
    return replace(spec, experts=replace(spec.experts, layers=spec.experts.layers - dense_layers))


def _latent_decoder(config: HfConfig) -> DecoderSpec:
    require(config, attention_bias=False, mlp_bias=False, moe_layer_freq=1, rope_interleave=True)
    spec = llama(config | {"head_dim": config.get("qk_rope_head_dim", 64), "num_key_value_heads": None})
    latent = LatentSpec(
        rank=read_size(config, "kv_lora_rank", 512),
        query_rank=config.get("q_lora_rank", 1536),
        plain_dim=read_size(config, "qk_nope_head_dim", 128),
        value_dim=read_size(config, "v_head_dim", 128),
    )
    attention_scale = (latent.plain_dim + spec.head_dim) ** -0.5
    if spec.rope["rope_type"] != "default":
        attention_scale *= yarn_gain(spec, spec.rope.get("mscale_all_dim") or 0) ** 2
    return replace(spec, latent=latent, attention_scale=attention_scale)


def _with_experts(spec: DecoderSpec, config: HfConfig) -> DecoderSpec:
    is_grouped = config.get("topk_method", "greedy") != "greedy"
    routing = Routing(
        num_experts=read_size(config, "n_routed_experts", 64),
        top_k=read_size(config, "num_experts_per_tok"),
        num_groups=read_size(config, "n_group") if is_grouped else 1,
        top_groups=read_size(config, "topk_group") if is_grouped else 1,
        scale=float(config.get("routed_scaling_factor", 1)),
        normalises=bool(config.get("norm_topk_prob")),
        scoring="sigmoid" if config.get("scoring_func") == "sigmoid" else "softmax",
    )
    width = read_size(config, "moe_intermediate_size")
    num_shared_experts = config.get("n_shared_experts", 2) or 0
    mtp_layers = mtp_layers_of(spec, config, "num_nextn_predict_layers")
    experts = ExpertsSpec(
        routing=routing,
        layers=frozenset(range(config.get("first_k_dense_replace", 0), mtp_layers.stop)),
        width=width,
        shared_width=width * num_shared_experts,
    )
    return replace(spec, experts=experts, names=names_without(spec, mtp_layers), has_mtp_layer=bool(mtp_layers))
