"""From a model's name to a model on the device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.decoder import Decoder
from tokenmill.models.encoder import Encoder
from tokenmill.models.families import describe
from tokenmill.models.hf_config import read_eos_token_ids, read_hf_config
from tokenmill.models.loader import Loader
from tokenmill.models.quantization import SIDE_FILES, read_quantization
from tokenmill.models.rope import context_lengths, rope_tables


@dataclass(frozen=True)
class Blueprint:
    """What is known of a model before its weights are read."""

    max_model_len: int
    stored_dtype: str | None
    eos_token_ids: list[int]
    # The last argument is told the weights' size in bytes before they load, and raises if they do not fit.
    build: Callable[[Kernels, torch.device, torch.dtype, Callable[[int], None]], Model]


def read_blueprint(config: EngineConfig) -> Blueprint:
    try:
        return _built_in(config)
    except (TypeError, AttributeError, LookupError, ZeroDivisionError) as error:
        raise ConfigError(f"A value in config.json or hf_overrides has the wrong type or size: {error}") from error


def _built_in(config: EngineConfig) -> Blueprint:
    folder = fetch(config.source, ("config.json", "generation_config.json", *SIDE_FILES))
    hf_config = read_hf_config(folder, config.hf_overrides)
    spec = describe(hf_config)
    quantization = read_quantization(folder, hf_config, config.quantization)
    length = choose_length(config, *context_lengths(spec), has_learned_positions=bool(spec.names.positions))
    rope = rope_tables(spec, length)

    def build(kernels: Kernels, device: torch.device, dtype: torch.dtype, check_fit: Callable[[int], None]) -> Model:
        stored = None if config.load_format == "dummy" else open_checkpoint(config.source, config.load_format)
        scales_cache = config.kv_cache_dtype is not None
        loader = Loader(stored, spec.names, device, dtype, quantization, config.show_progress, scales_cache)
        check_fit(loader.bytes_needed())
        tables = [table.to(device) for table in rope]
        model = Encoder(kernels, loader, spec) if spec.is_encoder else Decoder(kernels, loader, spec, tables)
        loader.finish()
        return model

    return Blueprint(length, hf_config.get("dtype"), read_eos_token_ids(folder, hf_config), build)


def choose_length(config: EngineConfig, default: int, longest: int, has_learned_positions: bool) -> int:
    may_exceed = config.allow_long_max_model_len and not has_learned_positions  # those simply end
    if config.max_model_len and config.max_model_len > longest and not may_exceed:
        raise ConfigError(
            f"max_model_len={config.max_model_len} is longer than the model's {longest} positions. Lower it. With "
            "RoPE, you can give a scaling in hf_overrides, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 and expect poor text."
        )
    return config.max_model_len or default
