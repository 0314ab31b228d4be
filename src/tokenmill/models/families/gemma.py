"""Gemma 2, 3 and 4."""

from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.routing import Routing
from tokenmill.models.families.llama_like import llama
from tokenmill.models.families.reading import FULL, SLIDING, read_size, read_windows
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import (
    BorrowersSpec,
    DecoderSpec,
    ExpertsSpec,
    FullAttentionSpec,
    Names,
    NotBuiltInError,
    PerLayerSpec,
    VisionSpec,
)

_TOWERS = ("vision_tower.", "multi_modal_projector.", "embed_vision.", "audio_tower.", "embed_audio.")
_NAMES = Names(
    mlp_norm="pre_feedforward_layernorm",
    other_prefixes=("model.language_model", "language_model.model"),
    unused=(*_TOWERS, *(f"model.{tower}" for tower in _TOWERS)),
)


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
    layer_types = [SLIDING if (layer + 1) % period else FULL for layer in range(spec.num_layers)]
    return replace(
        spec,
        names=_NAMES,
        has_sandwich_norms=True,
        windows=read_windows({"layer_types": layer_types} | config, config["sliding_window"], first_sliding=0),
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
    vision = VisionSpec(
        tower="transformers",
        modules=("vision_tower", "multi_modal_projector"),
        attends_both_ways="always",
        usual_span=config.get("mm_tokens_per_image", 256),
    )
    return replace(
        spec,
        head_norms=True,
        attention_cap=None,
        max_positions=int(spec.max_positions / factor),
        vision=vision if config.get("vision_config") else None,
    )


def gemma4(config: HfConfig) -> DecoderSpec:
    if config.get("use_bidirectional_attention") == "all":
        raise ConfigError('Gemma 4 with use_bidirectional_attention="all" is not supported.')
    defaults = {
        "vocab_size": 262144,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "final_logit_softcapping": None,
        "sliding_rope": {"rope_theta": 1e4},
    }
    config = defaults | config | {"query_pre_attn_scalar": 1, "attn_logit_softcapping": None}
    if "rope_type" not in config["rope_parameters"]:
        full_rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        config["rope_parameters"] = full_rope | config["rope_parameters"]
    spec = gemma2(config, period=6)
    spec = replace(spec, windows=(*spec.windows[:-1], None))  # whatever layer_types says of the last layer
    return replace(
        spec,
        norm="rms",
        head_norms=True,
        normalises_values=True,
        scales_layers=True,
        full_attention=_read_full_attention(config, spec),
        borrowers=_read_borrowers(config, spec),
        per_layer=_read_per_layer(config, spec),
        experts=_read_experts(config, spec) if config.get("enable_moe_block") else None,
        vision=_read_vision(config) if config.get("vision_config") else None,
    )


def _read_vision(config: HfConfig) -> VisionSpec:
    vision = VisionSpec(tower="transformers", modules=("vision_tower", "embed_vision"))
    if config.get("use_bidirectional_attention") != "vision":
        return vision
    return replace(vision, attends_both_ways="in windows", usual_span=config.get("vision_soft_tokens_per_image", 280))


def _read_full_attention(config: HfConfig, spec: DecoderSpec) -> FullAttentionSpec:
    """Published checkpoints have keys for the full layers. transformers saves those as per_layer_config."""
    values_are_keys = bool(config.get("attention_k_eq_v"))
    sizes = {"head_dim": config.get("global_head_dim", 512)}
    if values_are_keys:
        sizes["num_key_value_heads"] = config.get("num_global_key_value_heads")
    if "per_layer_config" in config:
        by_layer = {int(layer): own for layer, own in (config["per_layer_config"] or {}).items()}
        sizes = by_layer.get(spec.num_layers - 1, {})
        are_alike = all(
            by_layer.get(layer, {}) == ({} if window else sizes) for layer, window in enumerate(spec.windows)
        )
        if not are_alike or sizes.keys() - {"head_dim", "num_key_value_heads"}:
            raise NotBuiltInError("per_layer_config may give only one shape of heads, to all full layers.")
    return FullAttentionSpec(
        head_dim=read_size(sizes, "head_dim", spec.head_dim),
        num_kv_heads=read_size(sizes, "num_key_value_heads", spec.num_kv_heads),
        values_are_keys=values_are_keys,
    )


def _read_borrowers(config: HfConfig, spec: DecoderSpec) -> BorrowersSpec | None:
    if not config.get("num_kv_shared_layers"):
        return None
    first_layer = spec.num_layers - read_size(config, "num_kv_shared_layers")
    if first_layer < 1 or set(spec.windows[:first_layer]) != set(spec.windows):
        raise ConfigError("In config.json, num_kv_shared_layers must leave a layer of each type with its own cache.")
    widening = 2 if config.get("use_double_wide_mlp") else 1
    return BorrowersSpec(first_layer=first_layer, intermediate_size=widening * spec.intermediate_size)


def _read_per_layer(config: HfConfig, spec: DecoderSpec) -> PerLayerSpec | None:
    if not config.get("hidden_size_per_layer_input", 256):
        return None
    return PerLayerSpec(
        vocab_size=read_size(config, "vocab_size_per_layer_input", 262144),
        num_layers=spec.num_layers,
        width=read_size(config, "hidden_size_per_layer_input", 256),
    )


def _read_experts(config: HfConfig, spec: DecoderSpec) -> ExpertsSpec:
    routing = Routing(
        num_experts=read_size(config, "num_experts"), top_k=read_size(config, "top_k_experts"), normalises=True
    )
    return ExpertsSpec(
        routing=routing,
        layers=frozenset(range(spec.num_layers)),
        width=read_size(config, "moe_intermediate_size"),
        block=None,
        router="router.proj",
        gains="router.per_expert_scale",
        is_beside_mlp=True,
    )
