"""Reads config.json, as transformers 4 or 5 saved it, without the seconds that importing transformers takes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import read_json

HfConfig = dict[str, Any]

_OLD_ROPE_TYPES = {"su": "longrope", "mrope": "default"}


def read_hf_config(folder: Path, overrides: dict[str, Any]) -> HfConfig:
    """Return the config with `overrides` applied, in transformers 5's spelling."""
    config = modernize(lift_text_config(read_json(folder / "config.json")))
    overrides = lift_text_config(overrides)
    changes = modernize(overrides)
    rope = config["rope_parameters"]
    replaces_scaling = "rope_scaling" in overrides or "rope_type" in changes["rope_parameters"]
    if replaces_scaling:
        rope = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor", "mrope_section") if key in rope}
    rope |= changes["rope_parameters"]
    if "factor" in rope and "rope_type" not in rope:
        raise ConfigError("The RoPE scaling has a factor but no rope_type. Name one, such as yarn.")
    return config | changes | {"rope_parameters": rope}


@contextlib.contextmanager
def refusing_wrong_values() -> Iterator[None]:
    """Blame the config for the errors that computing with its values raises."""
    try:
        yield
    except (TypeError, AttributeError, LookupError, ZeroDivisionError) as error:
        raise ConfigError(f"A value in config.json or hf_overrides has the wrong type or size: {error}") from error


def read_eos_token_ids(folder: Path, config: HfConfig) -> list[int]:
    """Return generation_config.json's end tokens or, if it names none, those of `config`."""
    path = folder / "generation_config.json"
    generation_config = read_json(path) if path.exists() else {}
    eos = generation_config.get("eos_token_id")
    if eos is None:
        eos = config.get("eos_token_id")
    if eos is None:
        return []
    return list(eos) if isinstance(eos, list) else [eos]


def modernize(config: HfConfig) -> HfConfig:
    """Return a copy in transformers 5's spelling. The RoPE of sliding layers, if they have one, is `sliding_rope`."""
    config = dict(config)
    old_dtype = config.pop("torch_dtype", None)
    if old_dtype:
        config.setdefault("dtype", old_dtype)

    scaling = config.pop("rope_scaling", None)
    parameters = config.get("rope_parameters") or {}
    if not isinstance(scaling, dict | None) or not isinstance(parameters, dict):
        raise ConfigError("rope_scaling and rope_parameters must be JSON objects.")
    is_by_layer_type = any(isinstance(value, dict) for value in parameters.values())
    if is_by_layer_type:
        config["sliding_rope"] = parameters.get("sliding_attention")
        parameters = parameters.get("full_attention") or parameters["sliding_attention"]

    rope = _merge_scaling(parameters, scaling)
    for key in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings"):
        value = config.pop(key, None)
        if value is not None:
            rope.setdefault(key, value)
    return config | {"rope_parameters": rope}


def lift_text_config(config: HfConfig) -> HfConfig:
    """A model with a vision tower nests its decoder's settings. Those that speak of the whole stay as they are."""
    whole = {key: config[key] for key in ("architectures", "model_type", "tie_word_embeddings") if config.get(key)}
    outer = {key: value for key, value in config.items() if key != "text_config"}
    nested = config.get("text_config") or {}
    if nested.get("model_type"):
        whole["text_model_type"] = nested["model_type"]
    return outer | {key: value for key, value in nested.items() if value is not None} | whole


def _merge_scaling(parameters: dict[str, Any], scaling: dict[str, Any] | None) -> dict[str, Any]:
    """The old rope_scaling wins over rope_parameters: model cards tell people to add it, even to new files."""
    rope = dict(parameters)
    if scaling:
        rope.pop("rope_type", None)
        rope |= scaling
    old_type = rope.pop("type", None)
    if old_type:
        rope.setdefault("rope_type", old_type)
    if "rope_type" in rope:
        kind = str(rope["rope_type"]).lower()
        rope["rope_type"] = _OLD_ROPE_TYPES.get(kind, kind)
    return rope
