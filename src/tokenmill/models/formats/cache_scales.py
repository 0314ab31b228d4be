"""Reads the scales that a checkpoint has calibrated for an FP8 KV cache."""

import functools

from tokenmill.core.errors import ConfigError
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.weights import Writer


def read_cache_scales(loader: Loader, attention: str) -> tuple[float, float]:
    """Return what an FP8 cache divides keys and values by. Without a calibration, that is 1."""
    if not loader.scales_cache:
        return 1.0, 1.0
    if attention not in loader.cache_scales:
        source = loader.source(functools.partial(_read, loader, attention))
        loader.cache_scales[attention] = source.loaded
        loader.weights.add(Writer(source.names, functools.partial(_refuse_change, loader, attention)), [])
    return loader.cache_scales[attention]


def _refuse_change(loader: Loader, attention: str) -> None:
    """Kernels take the scales as numbers, which graphs hold."""
    if _read(loader, attention) != loader.cache_scales[attention]:
        raise ConfigError(f"The KV cache's scales in {attention} cannot be updated. Start a new engine for them.")


def _read(loader: Loader, attention: str) -> tuple[float, float]:
    def read(kind: str, default: float) -> float:
        names = [f"{attention}.{module}{kind}_scale" for module in ("", "attn.", f"{kind}_proj.")]
        scales = [loader.read(name, None).max().item() for name in names if loader.has(name)]
        return scales[0] if scales and scales[0] > 0 else default  # some tools store 0 or -1 for none

    common_scale = read("kv", default=1.0)
    return read("k", default=common_scale), read("v", default=common_scale)
