"""GLM-4.5 to 4.7: DeepSeek V3's experts and MTP layer, with grouped-query attention or, in Flash, latent attention."""

from dataclasses import replace

from tokenmill.models.families.deepseek import deepseek_v3, with_dense_layers, with_v3_experts
from tokenmill.models.families.llama_like import llama
from tokenmill.models.families.reading import read_rotary_dim
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 1,
}


def glm4_moe(config: HfConfig) -> DecoderSpec:
    defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "routed_scaling_factor": 1.0,
    }
    config = _DEFAULTS | defaults | config
    spec = with_v3_experts(llama(config), config)
    rotary_dim = read_rotary_dim(spec, default_factor=0.5)
    return replace(spec, output_bias=False, head_norms=bool(config.get("use_qk_norm")), rotary_dim=rotary_dim)


def glm4_moe_lite(config: HfConfig) -> DecoderSpec:
    defaults = {
        "max_position_embeddings": 202752,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
    }
    spec = deepseek_v3(_DEFAULTS | defaults | config | {"first_k_dense_replace": 0})
    return with_dense_layers(spec, config.get("mlp_layer_types") or ["dense"])
