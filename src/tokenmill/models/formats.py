"""Reads one projection's weight, in whatever format it is stored, into a layout that the kernels know."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.twins.quantized import dequantize
from tokenmill.kernels.weights import MIN_GROUP_SIZE, QuantizedWeight, Weight, pack_codes
from tokenmill.models.loader import Loader
from tokenmill.models.quantization import Quantization
from tokenmill.models.sharding import WeightSlice, cut

_AWQ_FIELD_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]  # a word's fields hold the columns 0, 2, 4, 6, 1, 3, 5, 7
_FP8 = torch.float8_e4m3fn


def load_weight(loader: Loader, name: str, own: WeightSlice) -> Weight:
    quantization, shape = loader.quantization, (own.num_outputs, own.num_inputs)
    if quantization and (loader.is_dummy or quantization.method == "fp8 on load"):
        return _rounded(loader, name, quantization, own)
    if quantization and loader.has(f"{name}.qweight"):
        return (_awq if quantization.method == "awq" else _gptq)(loader, name, quantization, own)
    if quantization and loader.has(f"{name}.weight_packed"):
        return _compressed(loader, name, own)
    if quantization and is_quantized(loader, name):
        return _fp8(loader, name, quantization, own)
    return loader.load(f"{name}.weight", *shape, part=own.of)  # a quantizer may have skipped this layer


def load_dense(loader: Loader, name: str, num_outputs: int, num_inputs: int, rows: range | None = None) -> Tensor:
    """Return a small weight unpacked, however it is stored."""
    skip_zero_bias(loader, name, num_outputs)
    own = cut(num_outputs, num_inputs, rows)
    if not is_quantized(loader, name):
        return loader.load(f"{name}.weight", num_outputs, num_inputs, part=own.of)
    weight = load_weight(loader, name, own)
    assert isinstance(weight, QuantizedWeight)
    dense = dequantize(weight, loader.dtype)
    return dense if weight.input_order is None else dense[:, weight.input_order.argsort()]


def is_quantized(loader: Loader, name: str) -> bool:
    signs = "qweight", "weight_scale", "weight_scale_inv"
    return loader.quantization is not None and any(loader.has(f"{name}.{sign}") for sign in signs)


def skip_zero_bias(loader: Loader, name: str, size: int) -> None:
    """Some quantizers store a bias of zeros for layers that have none."""
    if loader.quantization and loader.has(f"{name}.bias") and loader.load(f"{name}.bias", size).any():
        raise ConfigError(f"The checkpoint holds {name}.bias, which its config.json has no place for.")


def read_cache_scales(loader: Loader, attention: str) -> tuple[float, float]:
    """Return what an FP8 cache divides keys and values by. Without a calibration, that is 1."""

    def read(kind: str, default: float) -> float:
        names = [f"{attention}.{place}{kind}_scale" for place in ("", "attn.", f"{kind}_proj.")]
        found = [loader.read(name, None).max().item() for name in names if loader.has(name)]
        return found[0] if found and found[0] > 0 else default  # some tools store 0 or -1 for none

    both = read("kv", 1.0) if loader.scales_cache else 1.0
    return (read("k", both), read("v", both)) if loader.scales_cache else (1.0, 1.0)


def _rounded(loader: Loader, name: str, quantization: Quantization, own: WeightSlice) -> Weight:
    """Quantize a 16-bit or made-up weight. Scales follow from whole rows, so that they are the same on any ranks."""
    weight = loader.load(f"{name}.weight", own.num_outputs, own.num_inputs, part=own.of_rows)
    own, bits = cut(len(weight), own.num_inputs, columns=own.columns), quantization.integer_bits
    if bits is None:
        scales = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(_FP8).max
        codes = own.of(weight / scales).to(_FP8).contiguous()
        scales = scales.repeat(1, own.num_inputs // quantization.block_shape[1] if quantization.block_shape else 1)
        return QuantizedWeight(codes, own.of_groups(scales), None, 8, rounds_inputs=quantization.rounds_inputs)
    groups = weight.view(len(weight), -1, math.gcd(max(quantization.group_size, 0), own.num_inputs)).float()
    scales, zero = groups.abs().amax(2) / (2 ** (bits - 1) - 1), 2 ** (bits - 1)
    codes = (groups / scales[..., None] + zero).round().flatten(1).int()
    return _integers(loader, name, own, lambda part: part.of(codes), scales, torch.full_like(scales, zero), bits)


def _gptq(loader: Loader, name: str, quantization: Quantization, own: WeightSlice) -> QuantizedWeight:
    num_outputs, bits = own.num_outputs, _bits(name, loader.shape(f"{name}.qweight")[:1], own.num_inputs)
    scales = loader.read(f"{name}.scales", None, None, num_outputs)
    zeros = _fields(loader.read(f"{name}.qzeros", torch.int32, len(scales), num_outputs * bits // 32), bits)
    # A zero of 0 is stored as all ones, so the sum wraps within its field.
    zeros = (zeros + quantization.zero_offset) & (2**bits - 1)

    def read_codes(part: WeightSlice) -> Tensor:
        words = loader.read(
            f"{name}.qweight", torch.int32, None, num_outputs, part=lambda t: part.of(t.T, 1, 32 // bits).T
        )
        return _fields(words.T, bits)

    return _integers(loader, name, own, read_codes, scales.T, zeros.T, bits, f"{name}.g_idx")


def _awq(loader: Loader, name: str, quantization: Quantization, own: WeightSlice) -> QuantizedWeight:
    def read(tensor: str, height: int, part: WeightSlice) -> Tensor:
        shape = height, own.num_outputs // 8
        words = loader.read(f"{name}.{tensor}", torch.int32, *shape, part=lambda t: part.of(t.T, 8).T)
        return _fields(words, 4).view(len(words), -1, 8)[..., _AWQ_FIELD_OF_COLUMN].flatten(1).T

    scales = loader.read(f"{name}.scales", None, None, own.num_outputs).T
    zeros = read("qzeros", scales.shape[1], cut(*scales.shape))
    return _integers(loader, name, own, lambda part: read("qweight", own.num_inputs, part), scales, zeros, 4)


def _compressed(loader: Loader, name: str, own: WeightSlice) -> QuantizedWeight:
    num_outputs, bits = own.num_outputs, _bits(name, loader.shape(f"{name}.weight_packed")[1:], own.num_inputs)
    scales = loader.read(f"{name}.weight_scale", None, num_outputs, None)
    zeros = torch.full_like(scales, 2 ** (bits - 1))  # signed values are stored with this added
    if loader.has(f"{name}.weight_zero_point"):
        packed = loader.read(f"{name}.weight_zero_point", torch.int32, -(-num_outputs * bits // 32), scales.shape[1])
        zeros = _fields(packed.T, bits).T[:num_outputs]
    loader.skip(f"{name}.weight_shape")

    def read_codes(part: WeightSlice) -> Tensor:
        words = loader.read(
            f"{name}.weight_packed", torch.int32, num_outputs, None, part=lambda t: part.of(t, 1, 32 // bits)
        )
        return _fields(words, bits)

    return _integers(loader, name, own, read_codes, scales, zeros, bits, f"{name}.weight_g_idx")


def _integers(
    loader: Loader,
    name: str,
    own: WeightSlice,
    read_codes: Callable[[WeightSlice], Tensor],
    scales: Tensor,
    zeros: Tensor,
    bits: int,
    groups_name: str = "",
) -> QuantizedWeight:
    """Repack codes. With act-order, columns are sorted so that each group is one run, and are cut in that order."""
    num_inputs, num_groups = own.num_inputs, scales.shape[1]
    if not num_groups or num_inputs % (num_groups * MIN_GROUP_SIZE):
        raise ConfigError(
            f"{name} has {num_groups} groups over {num_inputs} inputs. Only groups of equal size, "
            f"a multiple of {MIN_GROUP_SIZE}, are supported."
        )
    order = None
    if loader.has(groups_name):
        groups = loader.read(groups_name, torch.int32, num_inputs)
        in_order, order = groups.sort(stable=True)
        if not in_order.equal(torch.arange(num_inputs, device=groups.device).int() // (num_inputs // num_groups)):
            raise ConfigError(f"{groups_name} does not deal the inputs evenly among {num_groups} groups.")
        order = None if in_order.equal(groups) else order[own.columns.start : own.columns.stop].clone()
    codes = read_codes(own) if order is None else read_codes(own.with_all_columns)[:, order]
    scales, zeros = (own.of_groups(each.to(loader.dtype)) for each in (scales, zeros))
    return QuantizedWeight(pack_codes(codes.contiguous(), bits), scales, zeros, bits, order)


def _fp8(loader: Loader, name: str, quantization: Quantization, own: WeightSlice) -> QuantizedWeight:
    num_outputs, num_inputs = own.num_outputs, own.num_inputs
    codes = loader.read(f"{name}.weight", _FP8, num_outputs, num_inputs, part=own.of)
    scale_name = f"{name}.weight_scale" + "_inv" * loader.has(f"{name}.weight_scale_inv")  # both multiply
    if quantization.block_shape and loader.shape(scale_name) not in (
        (),
        (1,),
        (1, 1),
        (num_outputs,),
        (num_outputs, 1),
    ):
        height, width = quantization.block_shape
        if width % MIN_GROUP_SIZE or num_inputs % width:
            raise ConfigError(f"{name} has {num_inputs} inputs, which FP8 blocks {width} wide do not divide.")
        scales = loader.read(scale_name, None, -(-num_outputs // height), num_inputs // width)
        scales = scales.repeat_interleave(height, 0)[:num_outputs]
    else:
        scales = loader.read(scale_name, None).reshape(-1, 1)
        if len(scales) not in (1, num_outputs):
            raise ConfigError(f"{scale_name} has {len(scales)} values, not 1 or one for each of {num_outputs} outputs.")
    # Each token gets its own scale, which is at least as exact as a calibrated one.
    loader.skip(f"{name}.input_scale", f"{name}.input_scale_ub")
    scales = own.of_groups(scales.float().expand(num_outputs, -1))
    return QuantizedWeight(codes, scales, None, 8, rounds_inputs=quantization.rounds_inputs)


def _bits(name: str, num_words: tuple[int, ...], num_inputs: int) -> int:
    if (bits := sum(num_words) * 32 / num_inputs) not in (4, 8):
        raise ConfigError(f"{name} packs its {num_inputs} inputs in {sum(num_words)} words: not 4 or 8 bits each.")
    return int(bits)


def _fields(words: Tensor, bits: int) -> Tensor:  # [rows, num_words] -> [rows, num_words * 32 / bits], uint8
    data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(1)
