"""gpt-oss: attention with sinks and alternating windows, and experts with biases and clamped gates."""

from dataclasses import replace

from tokenmill.kernels.routing import Routing
from tokenmill.kernels.twins.layers import SWIGLU_LIMIT, SWIGLU_SLOPE
from tokenmill.models.families.llama_like import llama
from tokenmill.models.families.reading import FULL, SLIDING, read_size, read_windows, require
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, ExpertsSpec, Names

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: HfConfig) -> DecoderSpec:
    require(config, swiglu_limit=SWIGLU_LIMIT, swiglu_alpha=SWIGLU_SLOPE)
    rope = config["rope_parameters"]
    rope = {"rope_theta": 150000.0} | (rope if "rope_type" in rope else _YARN | rope)
    config = _DEFAULTS | config | {"rope_parameters": rope}
    spec = llama(config)
    layer_types = [FULL if layer % 2 else SLIDING for layer in range(spec.num_layers)]
    routing = Routing(
        num_experts=read_size(config, "num_local_experts", 128),
        top_k=read_size(config, "num_experts_per_tok", 4),
        normalises=True,
    )
    experts = ExpertsSpec(
        routing=routing,
        layers=frozenset(range(spec.num_layers)),
        width=spec.intermediate_size,
        router="router",
        has_biases=True,
    )
    return replace(
        spec,
        names=Names(interleaves_experts=True),
        windows=read_windows({"layer_types": layer_types} | config, config["sliding_window"], first_sliding=0),
        has_sinks=True,
        activation="clamped_swiglu",
        experts=experts,
    )
