"""A model between reading its config and reading its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenmill.core.config import Classifier, EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model

CheckFit = Callable[[int], None]  # is told the weights' size in bytes before they load, and raises if they do not fit


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """What is known of a model before its weights are read."""

    folder: Path
    max_model_len: int
    stored_dtype: str | None
    overflows_float16: bool  # its activations pass float16's largest number
    eos_token_ids: list[int]
    classifier: Classifier | None
    num_token_types: int = 0
    quantization: str | None = None  # of the checkpoint
    build: Callable[[Kernels, torch.device, torch.dtype, CheckFit], Model]


def choose_length(config: EngineConfig, default: int, longest: int, has_learned_positions: bool) -> int:
    """Return max_model_len, given the model's default and longest context."""
    may_exceed = config.allow_long_max_model_len and not has_learned_positions  # their table has no further rows
    if config.max_model_len and config.max_model_len > longest and not may_exceed:
        raise ConfigError(
            f"max_model_len={config.max_model_len} is longer than the model's {longest} positions. Lower it. With "
            "RoPE, you can give a scaling in hf_overrides, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 and expect poor text."
        )
    return config.max_model_len or default
