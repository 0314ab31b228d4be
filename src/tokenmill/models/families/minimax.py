"""MiniMax-M2: Mixtral's layout, with a sigmoid router and norms that span all heads."""

from dataclasses import replace

from tokenmill.models.families.llama_like import mixtral
from tokenmill.models.families.reading import mtp_layers_of, names_without, read_rotary_dim, require
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec


def minimax_m2(config: HfConfig) -> DecoderSpec:
    require(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    require(config, use_qk_norm=True, qk_norm_type="per_layer", attention_bias=False)
    defaults = {
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rms_norm_eps": 1e-6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    rope = {"rope_theta": 5e6} | config["rope_parameters"]
    spec = mixtral(defaults | config | {"rope_parameters": rope, "sliding_window": None})
    assert spec.experts
    routing = replace(spec.experts.routing, scoring="sigmoid")
    experts = replace(spec.experts, routing=routing, choice_bias="e_score_correction_bias")
    rotary_dim = read_rotary_dim(spec, default_factor=(config.get("rotary_dim") or spec.head_dim) / spec.head_dim)
    # The published checkpoints count MTP layers that they do not hold. A trainer's copy may hold them.
    names = names_without(spec, mtp_layers_of(spec, config, "num_mtp_modules"))
    return replace(spec, experts=experts, rotary_dim=rotary_dim, spanning_norms=True, names=names)
