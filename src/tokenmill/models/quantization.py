"""Reads which weight format a checkpoint says it has, and refuses those that are not supported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import read_json
from tokenmill.models.hf_config import HfConfig

SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # where older tools put the settings
_SUPPORTED = "GPTQ (4 or 8 bits), AWQ (4 bits, gemm), FP8, and compressed-tensors W4A16, W8A16 and FP8"


@dataclass(frozen=True)
class Quantization:
    """Only what the tensors cannot say. Bits, groups and skipped layers are read from each layer's own tensors."""

    method: Literal["gptq", "awq", "fp8", "compressed-tensors", "fp8 on load"]
    zero_offset: int = 0  # GPTQ's first version stores each zero less one
    block_shape: tuple[int, int] | None = None  # of FP8 scales
    rounds_inputs: bool = False
    integer_bits: int | None = None  # these two only serve to make up weights
    group_size: int = -1


def read_quantization(folder: Path, config: HfConfig, asked: str | None) -> Quantization | None:
    settings = config.get("quantization_config") or config.get("compression_config")
    for name, method in SIDE_FILES.items():
        if not settings and (folder / name).exists():
            settings = {"quant_method": method} | read_json(folder / name)
    if not settings:
        if asked not in (None, "fp8"):
            raise ConfigError(f"quantization={asked!r} needs a checkpoint in that format. Only fp8 is done on load.")
        return Quantization("fp8 on load", rounds_inputs=True) if asked else None

    found = _read(str(settings.get("quant_method")).lower().replace("_", "-"), settings)
    names = {found.method, "moe_wna16" if found.method != "fp8" else "fbgemm_fp8"}
    if asked and asked not in names and not (asked == "fp8" and found.rounds_inputs):
        raise ConfigError(f"quantization={asked!r} was asked for, but the checkpoint is {found.method}. Leave it out.")
    return found


def _read(method: str, settings: dict[str, Any]) -> Quantization:
    bits = settings.get("bits", settings.get("w_bit"))
    group_size = settings.get("group_size", settings.get("q_group_size")) or -1
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    version = str(settings.get("version", "gemm")).lower()
    if method == "gptq" and bits in (4, 8) and layout in ("gptq", "gptq_v2") and not settings.get("is_marlin_format"):
        return Quantization("gptq", zero_offset=int(layout == "gptq"), integer_bits=bits, group_size=group_size)
    if method == "awq" and bits == 4 and version == "gemm":
        return Quantization("awq", integer_bits=bits, group_size=group_size)
    if method in ("fp8", "fbgemm-fp8"):
        return Quantization("fp8", block_shape=_pair(settings.get("weight_block_size")), rounds_inputs=True)
    if method == "compressed-tensors":
        return _read_compressed_tensors(settings)
    detail = {"gptq": f" ({bits} bits, {layout})", "awq": f" ({bits} bits, {version})"}.get(method, "")
    raise _refuse(f"{method}{detail}")


def _read_compressed_tensors(settings: dict[str, Any]) -> Quantization:
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refuse("compressed-tensors with transforms or sparsity")
    block_shape, rounding, bits, group_size = None, [], None, -1
    for group in (settings.get("config_groups") or {}).values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations")
        kind = weights.get("type"), weights.get("num_bits")
        if kind != ("float", 8) and (kind not in (("int", 4), ("int", 8)) or inputs):
            raise _refuse(f"compressed-tensors {kind[0]} W{kind[1]}A{inputs.get('num_bits') if inputs else 16}")
        if kind == ("float", 8):
            block_shape = block_shape or _pair(weights.get("block_structure"))
            rounding.append(bool(inputs))
        else:
            bits, group_size = kind[1], weights.get("group_size") or -1
    return Quantization("compressed-tensors", 0, block_shape, bool(rounding) and all(rounding), bits, group_size)


def _pair(value: Any) -> tuple[int, int] | None:
    return (int(value[0]), int(value[1])) if value else None


def _refuse(name: str) -> ConfigError:
    return ConfigError(f"This checkpoint is quantized with {name}, which is not supported. These are: {_SUPPORTED}.")
