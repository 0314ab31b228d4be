"""NVIDIA's ModelOpt: NVFP4, FP8, or either by layer. Its FP8 layers are stored as those of the FP8 format are."""

from dataclasses import replace

from tokenmill.kernels.weights import FP8_BLOCK
from tokenmill.models.formats.base import Format
from tokenmill.models.formats.fp4 import NVFP4_GROUP_SIZE, read_factors, read_nvfp4
from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.quantization import Quantization, Settings, unsupported
from tokenmill.models.sharding import WeightSlice

_NVFP4 = Quantization(method="modelopt", fp4_group_size=NVFP4_GROUP_SIZE)
_FP8 = Quantization(method="modelopt", rounds_inputs=True)
_FP8_BLOCKS = Quantization(method="modelopt", block_shape=(FP8_BLOCK, FP8_BLOCK))
_ALGORITHMS = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "FP8_PB_WO": _FP8_BLOCKS,
}


def _read_settings(settings: Settings) -> Quantization:
    settings = settings.get("quantization") or settings  # hf_quant_config.json nests them
    if settings.get("quant_algo") is None:  # only its KV cache was calibrated
        return Quantization(method="modelopt", by_module=(("*", None),))
    excluded = settings.get("ignore") or settings.get("exclude_modules") or ()
    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        return replace(_read_algorithm(settings), by_module=tuple((module, None) for module in excluded))
    by_module = {module: _read_algorithm(own) for module, own in (settings.get("quantized_layers") or {}).items()}
    has_blocks = _FP8_BLOCKS in by_module.values()
    return Quantization(
        method="modelopt",
        block_shape=_FP8_BLOCKS.block_shape if has_blocks else None,
        rounds_inputs=_FP8 in by_module.values() and not has_blocks,
        by_module=(*by_module.items(), ("*", None)),
    )


def _read_algorithm(settings: Settings) -> Quantization:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm not in _ALGORITHMS:
        raise unsupported(f"ModelOpt's {algorithm}")
    return _ALGORITHMS[algorithm]


def _claims(loader: Loader, name: str) -> bool:
    return loader.has(f"{name}.weight_scale_2")


def _read(stored: StoredStack, quantization: Quantization, weight_slice: WeightSlice) -> Stack:
    stored.skip("input_scale")  # activations stay in 16 bits
    return read_nvfp4(stored, weight_slice, codes="weight", factors=read_factors(stored, "weight_scale_2"))


MODELOPT = Format(
    name="modelopt",
    read_settings=_read_settings,
    claims=_claims,
    read=_read,
    tensors=("weight", "weight_scale", "weight_scale_2"),
)
