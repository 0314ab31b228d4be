"""From a model's name to a model on the device."""

from collections.abc import Callable

import torch

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.blueprint import Blueprint, choose_length
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.decoder import Decoder
from tokenmill.models.encoder import Encoder
from tokenmill.models.families import describe
from tokenmill.models.hf_config import read_eos_token_ids, read_hf_config, refusing_wrong_values
from tokenmill.models.loader import Loader
from tokenmill.models.quantization import SIDE_FILES, read_quantization
from tokenmill.models.rope import context_lengths, rope_tables
from tokenmill.models.sharding import Shard, check_split
from tokenmill.models.spec import NotBuiltInError


def read_blueprint(config: EngineConfig, shard: Shard) -> Blueprint:
    try:
        with refusing_wrong_values():
            return _from_transformers(config) if config.uses_transformers else _built_in(config, shard)
    except NotBuiltInError as error:
        if config.uses_transformers is False:
            raise
        try:
            return _from_transformers(config)
        except ConfigError as refusal:
            raise ConfigError(f"{refusal}\nNo built-in family fits either. {error}") from refusal


def _from_transformers(config: EngineConfig) -> Blueprint:
    from tokenmill.models.from_transformers import read_transformers_blueprint  # this import takes seconds

    return read_transformers_blueprint(config)


def _built_in(config: EngineConfig, shard: Shard) -> Blueprint:
    folder = fetch(config.source, ("config.json", "generation_config.json", *SIDE_FILES))
    hf_config = read_hf_config(folder, config.hf_overrides)
    spec = describe(hf_config)
    quantization = read_quantization(folder, hf_config, config.quantization)
    check_split(spec, quantization is not None, config.parallelism)
    length = choose_length(config, *context_lengths(spec), has_learned_positions=bool(spec.names.positions))
    rope = rope_tables(spec, length)

    def build(kernels: Kernels, device: torch.device, dtype: torch.dtype, check_fit: Callable[[int], None]) -> Model:
        stored = None if config.load_format == "dummy" else open_checkpoint(config.source, config.load_format)
        scales_cache = config.kv_cache_dtype is not None
        loader = Loader(stored, spec.names, device, dtype, quantization, config.show_progress, scales_cache, shard)
        check_fit(loader.bytes_needed())
        tables = [table.to(device) for table in rope]
        model = Encoder(kernels, loader, spec) if spec.is_encoder else Decoder(kernels, loader, spec, tables)
        loader.finish()
        return model

    return Blueprint(length, hf_config.get("dtype"), read_eos_token_ids(folder, hf_config), build)
