"""What two engines must agree on, for one to use the other's cache blocks."""

import hashlib
import json

import torch

from tokenmill.core.config import EngineConfig
from tokenmill.core.model_files import fetch
from tokenmill.models.checkpoint import close_files, open_checkpoint
from tokenmill.models.hf_config import read_hf_config

_MAX_TENSORS = 2000
_NO_MATTER = ("_name_or_path", "transformers_version", "dtype", "use_cache")


def identify(config: EngineConfig, dtype: str, max_model_len: int) -> dict[str, str]:
    settings = read_hf_config(fetch(config.source, ("config.json",)), config.hf_overrides)
    text = json.dumps({key: value for key, value in settings.items() if key not in _NO_MATTER}, sort_keys=True)
    follows_length = settings["rope_parameters"].get("rope_type") in ("dynamic", "longrope")
    return {
        "config.json": hashlib.sha256(text.encode()).hexdigest()[:16],
        "weights": "dummy" if config.load_format == "dummy" else _sample_weights(config),
        "dtype": dtype,
        "kv_cache_dtype": config.kv_cache_dtype or "auto",
        "quantization on load": str(config.quantization == "fp8" and "quantization_config" not in settings),
        "block_size": str(config.block_size),
        "max_model_len, which its RoPE depends on,": str(max_model_len if follows_length else None),
    }


def _sample_weights(config: EngineConfig) -> str:
    """Hash the start of each tensor: that tells a fine-tuned model from its base, without reading either."""
    stored = open_checkpoint(config.source, config.load_format)
    chosen = set(sorted(stored)[:: len(stored) // _MAX_TENSORS + 1])
    starts = {
        n: each.read().flatten()[:256].clone().view(torch.uint8).tolist() for n, each in stored.items() if n in chosen
    }
    close_files()
    return hashlib.sha256(json.dumps(starts, sort_keys=True).encode()).hexdigest()[:16]
