"""The two steps of loading anything that is made of our own layers: its small files first, and then its weights."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch
from tokenmill.models.blueprint import CheckFit
from tokenmill.models.formats import read_quantization
from tokenmill.models.loading.checkpoint import open_checkpoint
from tokenmill.models.loading.hf_config import HfConfig, read_hf_config, refusing_wrong_values
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.quantization import SIDE_FILES, Quantization
from tokenmill.models.loading.weights import Tensors
from tokenmill.models.sharding import Shard
from tokenmill.models.spec import DecoderSpec


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a checkpoint's small files say about it."""

    folder: Path
    hf_config: HfConfig
    spec: DecoderSpec
    quantization: Quantization | None


def read_description(config: EngineConfig, describe: Callable[[HfConfig], DecoderSpec]) -> Description:
    """Read or refuse a checkpoint's settings, without fetching any weights."""
    folder = fetch(config.source, ("config.json", "generation_config.json", *SIDE_FILES))
    with refusing_wrong_values():
        hf_config = read_hf_config(folder, config.hf_overrides)
        spec = describe(hf_config)
        quantization = read_quantization(folder, hf_config, config.quantization)
    if quantization and spec.stores_transposed:
        raise ConfigError("This family cannot be quantized. Use its 16 or 32-bit checkpoint as it is.")
    return Description(folder=folder, hf_config=hf_config, spec=spec, quantization=quantization)


@contextlib.contextmanager
def loading_weights(
    config: EngineConfig,
    description: Description,
    *,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard,
    check_fit: CheckFit,
    scales_cache: bool = False,
    select: Callable[[Tensors], Tensors] = dict,  # picks and renames the stored tensors
) -> Iterator[Loader]:
    """Fetch the weights, and yield the loader to build layers from. Afterwards, refuse tensors that none has read."""
    stored = None if config.load_format == "dummy" else open_checkpoint(config.source, config.load_format)
    loader = Loader(
        stored,
        names=description.spec.names,
        device=device,
        dtype=dtype,
        quantization=description.quantization,
        show_progress=config.show_progress,
        scales_cache=scales_cache,
        shard=shard,
        select=select,
    )
    check_fit(loader.bytes_needed(description.spec))
    yield loader
    loader.finish()
