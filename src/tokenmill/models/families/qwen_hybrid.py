"""Qwen3-Next and Qwen3.5, whose architectures 3.6 and 3.8 have too. Most of their layers are gated delta nets."""

from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.recurrence import DeltaShape
from tokenmill.models.families.qwen import qwen3, read_qwen_experts, with_shared_expert
from tokenmill.models.families.qwen_vision import with_qwen3_tower
from tokenmill.models.families.reading import FULL, read_rotary_dim, read_size, require
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, DeltaNetSpec

_LINEAR = "linear_attention"


def qwen3_5(config: HfConfig) -> DecoderSpec:
    require(config, hidden_act="silu", attn_output_gate=True)
    spec = qwen3({"head_dim": 256, "num_key_value_heads": 4} | config | {"layer_types": None, "sliding_window": None})
    spec = replace(
        spec,
        norm="rms plus one",
        gates_attention=True,
        rotary_dim=read_rotary_dim(spec, default_factor=0.25),
        delta_net=_read_delta_net(config, spec.num_layers),
    )
    return with_qwen3_tower(spec, config, default_sections=[11, 11, 10])


def qwen3_5_moe(config: HfConfig) -> DecoderSpec:
    fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}
    return _with_experts({"intermediate_size": config.get("moe_intermediate_size", 512)} | config | fixed, 256, top_k=8)


def qwen3_next(config: HfConfig) -> DecoderSpec:
    spec = _with_experts({"norm_topk_prob": True} | config, num_experts=512, top_k=10)
    assert spec.delta_net
    return replace(spec, delta_net=replace(spec.delta_net, groups_projections=True))


def _with_experts(config: HfConfig, num_experts: int, top_k: int) -> DecoderSpec:
    experts = read_qwen_experts(config, num_experts, top_k, width=512)
    spec = qwen3_5({"num_key_value_heads": 2} | config)
    return replace(spec, experts=with_shared_expert(experts, config, width=512))


def _read_delta_net(config: HfConfig, num_layers: int) -> DeltaNetSpec:
    interval = read_size(config, "full_attention_interval", 4)
    kinds = config.get("layer_types") or [_LINEAR if (layer + 1) % interval else FULL for layer in range(num_layers)]
    if not set(kinds) <= {_LINEAR, FULL}:
        raise ConfigError(f"In config.json, layer_types may hold only {_LINEAR} and {FULL}.")
    num_key_heads = read_size(config, "linear_num_key_heads", 16)
    group, remainder = divmod(read_size(config, "linear_num_value_heads", 32), num_key_heads)
    if remainder:
        raise ConfigError("In config.json, linear_num_value_heads must be a multiple of linear_num_key_heads.")
    gating = config.get("output_gate_type") or "silu"
    if gating not in ("silu", "swish", "sigmoid"):
        raise ConfigError(f"In config.json, output_gate_type must be swish or sigmoid, not {gating!r}.")
    return DeltaNetSpec(
        layers=frozenset(layer for layer in range(num_layers) if kinds[layer] == _LINEAR),
        shape=DeltaShape(
            num_key_heads=num_key_heads,
            group=group,
            key_dim=read_size(config, "linear_key_head_dim", 128),
            value_dim=read_size(config, "linear_value_head_dim", 128),
            num_taps=read_size(config, "linear_conv_kernel_dim", 4),
        ),
        gating="sigmoid" if gating == "sigmoid" else "silu",
        groups_projections=False,
    )
