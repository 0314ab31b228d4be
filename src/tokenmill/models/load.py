"""From a model's name to a model on the device."""

import torch

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.blueprint import Blueprint, CheckFit, choose_length
from tokenmill.models.built_in import loading_weights, read_description
from tokenmill.models.decoder import Decoder
from tokenmill.models.encoder import Encoder
from tokenmill.models.families import describe, overflows_float16
from tokenmill.models.families.classifiers import read_classifier
from tokenmill.models.loading.hf_config import read_eos_token_ids, refusing_wrong_values
from tokenmill.models.rope import context_lengths, rope_tables
from tokenmill.models.sharding import Shard, check_split
from tokenmill.models.spec import NotBuiltInError
from tokenmill.models.vision.load import load_sight


def read_blueprint(config: EngineConfig, shard: Shard) -> Blueprint:
    """Read or refuse a model's settings. No weights are fetched until the blueprint is built."""
    try:
        with refusing_wrong_values():
            if config.uses_transformers:
                return _from_transformers(config)
            return _built_in(config, shard)
    except NotBuiltInError as error:
        if config.uses_transformers is False:
            raise
        try:
            return _from_transformers(config)
        except ConfigError as refusal:
            raise ConfigError(f"{refusal}\nNo built-in family fits either. {error}") from refusal


def _from_transformers(config: EngineConfig) -> Blueprint:
    from tokenmill.models.fallback.load import read_transformers_blueprint  # this import takes seconds

    return read_transformers_blueprint(config)


def _built_in(config: EngineConfig, shard: Shard) -> Blueprint:
    description = read_description(config, describe)
    spec = description.spec
    check_split(spec, description.quantization is not None, config.parallelism)
    default_length, longest = context_lengths(spec)
    length = choose_length(config, default_length, longest, has_learned_positions=bool(spec.names.positions))
    rope = rope_tables(spec, length)

    def build(kernels: Kernels, device: torch.device, dtype: torch.dtype, check_fit: CheckFit) -> Model:
        with loading_weights(
            config,
            description,
            device=device,
            dtype=dtype,
            shard=shard,
            check_fit=check_fit,
            scales_cache=config.kv_cache_dtype is not None,
        ) as loader:
            if spec.normalises_sums:
                return Encoder(kernels, loader, spec)
            model = Decoder(kernels, loader, spec, [table.to(device) for table in rope])
        model.sight = load_sight(
            config, description, kernels, device=device, dtype=dtype, shard=shard, check_fit=check_fit
        )
        if model.sight and model.sight.weights:
            model.weights.append(model.sight.weights)
        return model

    quantization = description.quantization
    return Blueprint(
        folder=description.folder,
        max_model_len=length,
        stored_dtype=description.hf_config.get("dtype"),
        overflows_float16=overflows_float16(description.hf_config),
        eos_token_ids=read_eos_token_ids(description.folder, description.hf_config),
        classifier=read_classifier(description.hf_config, spec.is_encoder),
        num_token_types=spec.num_token_types,
        quantization=quantization.method if quantization and not quantization.is_on_load else None,
        build=build,
    )
