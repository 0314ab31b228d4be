"""Reads which weight format a checkpoint says it has, and refuses those that are not supported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import read_json
from tokenmill.kernels.weights import MIN_GROUP_SIZE
from tokenmill.models.hf_config import HfConfig

SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # where older tools put the settings
_SUPPORTED = "GPTQ (4 or 8 bits), AWQ (4 bits, gemm), FP8, and compressed-tensors W4A16, W8A16 and FP8"

_Settings = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """Only what the tensors cannot say. Bits, groups and skipped layers are read from each layer's own tensors."""

    method: Literal["gptq", "awq", "fp8", "compressed-tensors", "fp8 on load"]
    zero_offset: int = 0  # GPTQ's first version stores each zero less one
    block_shape: tuple[int, int] | None = None  # of FP8 scales
    rounds_inputs: bool = False
    # These two only shape dummy weights.
    integer_bits: int | None = None
    group_size: int = -1  # one group of all inputs


def read_quantization(folder: Path, config: HfConfig, requested: str | None) -> Quantization | None:
    """Return the checkpoint's format. `requested` is the quantization argument, which must agree with it."""
    settings = _find_settings(folder, config)
    if not settings:
        if requested is None:
            return None
        if requested != "fp8":
            raise ConfigError(
                f"quantization={requested!r} needs a checkpoint in that format. Only fp8 is done on load."
            )
        return Quantization(method="fp8 on load", rounds_inputs=True)

    found = _parse(settings)
    if requested and not _is_name_for(requested, found):
        raise ConfigError(
            f"quantization={requested!r} was asked for, but the checkpoint is {found.method}. Leave it out."
        )
    return found


def _find_settings(folder: Path, config: HfConfig) -> _Settings | None:
    if settings := config.get("quantization_config") or config.get("compression_config"):
        return settings
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            return {"quant_method": method} | read_json(folder / name)
    return None


def _is_name_for(name: str, quantization: Quantization) -> bool:
    if name == "fp8" and quantization.rounds_inputs:  # compressed-tensors can hold FP8 too
        return True
    alias = "fbgemm_fp8" if quantization.method == "fp8" else "moe_wna16"
    return name in (quantization.method, alias)


def _parse(settings: _Settings) -> Quantization:
    method = str(settings.get("quant_method")).lower().replace("_", "-")
    if method == "gptq":
        return _parse_gptq(settings)
    if method == "awq":
        return _parse_awq(settings)
    if method in ("fp8", "fbgemm-fp8"):
        block_shape = _block_shape(settings.get("weight_block_size"))
        return Quantization(method="fp8", block_shape=block_shape, rounds_inputs=True)
    if method == "compressed-tensors":
        return _parse_compressed_tensors(settings)
    raise _unsupported(method)


def _parse_gptq(settings: _Settings) -> Quantization:
    bits = _bits(settings)
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise _unsupported(f"gptq ({bits} bits, {layout})")
    zero_offset = 1 if layout == "gptq" else 0
    return Quantization(method="gptq", zero_offset=zero_offset, integer_bits=bits, group_size=_group_size(settings))


def _parse_awq(settings: _Settings) -> Quantization:
    bits = _bits(settings)
    version = str(settings.get("version", "gemm")).lower()
    if bits != 4 or version != "gemm":
        raise _unsupported(f"awq ({bits} bits, {version})")
    return Quantization(method="awq", integer_bits=bits, group_size=_group_size(settings))


def _parse_compressed_tensors(settings: _Settings) -> Quantization:
    sparsity = settings.get("sparsity_config") or {}
    if settings.get("transform_config") or sparsity.get("format", "dense") != "dense":
        raise _unsupported("compressed-tensors with transforms or sparsity")

    block_shape = None
    integer_bits = None
    group_size = -1
    rounds_inputs = []  # of each FP8 scheme
    schemes = settings.get("config_groups") or {}
    for scheme in schemes.values():
        weights = scheme.get("weights") or {}
        inputs = scheme.get("input_activations")
        kind = weights.get("type")
        bits = weights.get("num_bits")
        if kind == "float" and bits == 8:
            if weights.get("strategy") in ("group", "tensor_group"):
                raise _unsupported("compressed-tensors FP8 in groups")
            block_shape = block_shape or _block_shape(weights.get("block_structure"))
            rounds_inputs.append(bool(inputs))
        elif kind == "int" and bits in (4, 8) and not inputs:
            integer_bits = bits
            group_size = _group_size(weights)
        else:
            input_bits = inputs.get("num_bits") if inputs else 16
            raise _unsupported(f"compressed-tensors {kind} W{bits}A{input_bits}")
    return Quantization(
        method="compressed-tensors",
        block_shape=block_shape,
        rounds_inputs=bool(rounds_inputs) and all(rounds_inputs),
        integer_bits=integer_bits,
        group_size=group_size,
    )


def _bits(settings: _Settings) -> int | None:
    return settings.get("bits", settings.get("w_bit"))


def _group_size(settings: _Settings) -> int:
    size = settings.get("group_size", settings.get("q_group_size")) or -1
    if size > 0:
        _check_group_size(size)
    return size


def _block_shape(value: Any) -> tuple[int, int] | None:
    if not value:
        return None
    height = int(value[0])
    width = int(value[1])
    _check_group_size(width)
    return height, width


def _check_group_size(size: int) -> None:
    if size % MIN_GROUP_SIZE:
        raise ConfigError(
            f"This checkpoint is quantized in groups of {size} inputs. "
            f"Only multiples of {MIN_GROUP_SIZE} are supported."
        )


def _unsupported(name: str) -> ConfigError:
    return ConfigError(f"This checkpoint is quantized with {name}, which is not supported. These are: {_SUPPORTED}.")
