"""Reads config.json, as transformers 4 or 5 saved it, without the seconds that importing transformers takes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import read_json

HfConfig = dict[str, Any]


def read_hf_config(folder: Path, overrides: dict[str, Any]) -> HfConfig:
    """Return the config with `overrides` applied, in transformers 5's spelling."""
    config = modern(read_json(folder / "config.json"))
    changes, rope = modern(overrides), config["rope_parameters"]
    if "rope_scaling" in overrides or "rope_type" in changes["rope_parameters"]:  # it replaces the old scaling
        rope = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope |= changes["rope_parameters"]
    if "factor" in rope and "rope_type" not in rope:
        raise ConfigError("The RoPE scaling has a factor but no rope_type. Name one, such as yarn.")
    return config | changes | {"rope_parameters": rope}


@contextlib.contextmanager
def refusing_wrong_values() -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, LookupError, ZeroDivisionError) as error:
        raise ConfigError(f"A value in config.json or hf_overrides has the wrong type or size: {error}") from error


def read_eos_token_ids(folder: Path, config: HfConfig) -> list[int]:
    path = folder / "generation_config.json"
    eos = (read_json(path) if path.exists() else {}).get("eos_token_id")
    eos = config.get("eos_token_id") if eos is None else eos
    return [] if eos is None else list(eos) if isinstance(eos, list) else [eos]


def modern(config: HfConfig) -> HfConfig:
    config = dict(config)
    if old_dtype := config.pop("torch_dtype", None):
        config.setdefault("dtype", old_dtype)
    scaling, parameters = config.pop("rope_scaling", None), config.get("rope_parameters") or {}
    if not isinstance(scaling, dict | None) or not isinstance(parameters, dict):
        raise ConfigError("rope_scaling and rope_parameters must be JSON objects.")
    if any(isinstance(value, dict) for value in parameters.values()):  # by layer type
        config["sliding_rope"] = parameters.get("sliding_attention")
        parameters = parameters.get("full_attention") or parameters["sliding_attention"]
    rope = dict(parameters)
    # People add the old keys to new files, as model cards tell them to.
    if scaling:
        rope.pop("rope_type", None)
        rope |= scaling
    if old_type := rope.pop("type", None):
        rope.setdefault("rope_type", old_type)
    if "rope_type" in rope:
        kind = str(rope["rope_type"]).lower()
        rope["rope_type"] = "longrope" if kind == "su" else kind
    for key in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings"):
        if (value := config.pop(key, None)) is not None:
            rope.setdefault(key, value)
    return config | {"rope_parameters": rope}
