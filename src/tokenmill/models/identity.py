"""What two engines must agree on, for one to use the other's cache blocks."""

import hashlib
import json

import torch

from tokenmill.core.config import EngineConfig
from tokenmill.core.model_files import fetch
from tokenmill.models.loading.checkpoint import close_files, open_checkpoint
from tokenmill.models.loading.hf_config import read_hf_config

_MAX_SAMPLED_TENSORS = 2000
_SAMPLE_LENGTH = 256
_IRRELEVANT_KEYS = ("_name_or_path", "transformers_version", "dtype", "use_cache")


def identify(config: EngineConfig, dtype: str, max_model_len: int) -> dict[str, str]:
    """Return the values by the words that a message about a mismatch calls them."""
    folder = fetch(config.source, ("config.json",))
    hf_config = read_hf_config(folder, config.hf_overrides)
    relevant = {key: value for key, value in hf_config.items() if key not in _IRRELEVANT_KEYS}
    rope_follows_length = hf_config["rope_parameters"].get("rope_type") in ("dynamic", "longrope")
    return {
        "config.json": _digest(relevant),
        "weights": "dummy" if config.load_format == "dummy" else _digest_weights(config),
        "dtype": dtype,
        "kv_cache_dtype": config.kv_cache_dtype or "auto",
        "quantization on load": str(config.quantization == "fp8" and "quantization_config" not in hf_config),
        "batch invariance": _describe_invariance(config),
        "block_size": str(config.block_size),
        "max_model_len, which its RoPE depends on,": str(max_model_len if rope_follows_length else None),
    }


def _describe_invariance(config: EngineConfig) -> str:
    """Another layout adds in another order, so a request's bits would depend on where its prompt was computed."""
    if not config.training.is_batch_invariant:
        return ""
    layout = config.parallelism
    experts = f", experts dealt out over {layout.lanes} lanes" if layout.splits_experts else ""
    return "on" if layout.num_ranks == 1 else f"on, with -tp {layout.tensor} -pp {layout.pipeline}{experts}"


def _digest_weights(config: EngineConfig) -> str:
    """Hash the start of each tensor: that tells a fine-tuned model from its base, without reading either whole."""
    stored = open_checkpoint(config.source, config.load_format)
    stride = len(stored) // _MAX_SAMPLED_TENSORS + 1
    sampled_names = set(sorted(stored)[::stride])
    samples = {}
    for name, tensor in stored.items():  # in the files' order, because only one is open at a time
        if name in sampled_names:
            start = tensor.read().flatten()[:_SAMPLE_LENGTH].clone()
            samples[name] = start.view(torch.uint8).tolist()
    close_files()
    return _digest(samples)


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
