"""Reads a config with transformers' classes, and refuses what paged attention cannot serve."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import read_json
from tokenmill.models.blueprint import choose_length
from tokenmill.models.loading.hf_config import read_hf_config
from tokenmill.models.loading.quantization import SIDE_FILES

_ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"}
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention"}
_REFUSED_SETTINGS = {
    "is_encoder_decoder": "it is an encoder-decoder",
    "add_cross_attention": "it attends to an encoder",
    "alibi": "it uses ALiBi",
    "attention_chunk_size": "it uses chunked attention",
    "attn_temperature_tuning": "it scales queries by their place in the step",
    "hidden_size_per_layer_input": "each of its layers looks up the token ids",
    "quantization_config": "its checkpoint is quantized",
    "compression_config": "its checkpoint is quantized",
}


def read_config(folder: Path, config: EngineConfig) -> Any:
    """Return transformers' config object, or say what rules the model out."""
    model_config = AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    if config.hf_overrides:
        model_config = type(model_config).from_dict(_overridden(folder, config.hf_overrides))
    model_config.name_or_path = str(folder)  # where its remote code is
    text_config = model_config.get_text_config()
    for key, reason in _REFUSED_SETTINGS.items():
        if getattr(model_config, key, None) or getattr(text_config, key, None):
            raise ConfigError(f"{reason} ({key}).")
    if getattr(text_config, "recurrent_kv_cache_mode", None) == "last_loop":
        raise ConfigError("its looped layers share one cache (recurrent_kv_cache_mode).")
    if any((folder / name).exists() for name in SIDE_FILES):
        raise ConfigError("its checkpoint is quantized.")
    if config.quantization:
        raise ConfigError(f"quantization={config.quantization!r} is only for built-in families. Leave it out.")
    layer_types = set(getattr(text_config, "layer_types", None) or ())
    if other_types := layer_types - _PLAIN_LAYERS:
        raise ConfigError(f"it has {min(other_types)} layers, and only full and sliding attention can be paged.")
    return model_config


def _overridden(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return config.json with the overrides. They go in before the config class derives settings from others."""
    stored = read_json(folder / "config.json")
    values = stored | overrides
    if "text_config" in stored and "text_config" in overrides:
        values["text_config"] = stored["text_config"] | overrides["text_config"]
    if _ROPE_KEYS.isdisjoint(overrides):
        return values
    if "text_config" in stored:
        raise ConfigError("its RoPE settings are in text_config, so hf_overrides must put them there too.")
    if "rope_parameters" in values:  # the file and the overrides may mix the old spelling and the new
        merged = read_hf_config(folder, overrides)
        rope = merged["rope_parameters"]
        if sliding_rope := merged.get("sliding_rope"):
            rope = {"full_attention": rope, "sliding_attention": sliding_rope}
        values.pop("rope_scaling", None)
        values["rope_parameters"] = rope
    return values


def context_length(text_config: Any, config: EngineConfig) -> int:
    """Return max_model_len, given the config of the text model."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    default = getattr(text_config, "max_position_embeddings", None) or 2048
    longest = default
    for rope in by_layer_type or [parameters]:
        kind = rope.get("rope_type")
        trained_length = rope.get("original_max_position_embeddings") or default
        if kind == "yarn":
            factor = rope.get("factor") or 1
            longest = max(longest, int(trained_length * factor))
            default = longest
        elif kind == "linear":  # the default stays: some families count the factor in max_position_embeddings
            longest = int(default * rope["factor"])
        elif kind == "dynamic":
            return _length_within(config, kind, limit=default)
        elif kind == "longrope":
            return _length_within(config, kind, limit=trained_length)
    return choose_length(config, default, longest, has_learned_positions=not parameters)


def _length_within(config: EngineConfig, scaling: str, limit: int) -> int:
    """Past `limit`, transformers picks this scaling's frequencies by the longest sequence of the step."""
    if config.max_model_len and config.max_model_len > limit:
        raise ConfigError(
            f"its RoPE scaling {scaling!r} changes past {limit} tokens, which would spoil the cached keys. "
            f"Set max_model_len to at most {limit}."
        )
    return config.max_model_len or limit
