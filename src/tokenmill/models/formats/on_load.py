"""Quantizes weights while they load: 16-bit ones to FP8, and dummy ones to the config's format."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.weights import FP4_VALUES, Fp8Weight, pack_fp4
from tokenmill.models.formats.integers import repack
from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.loading.quantization import Quantization
from tokenmill.models.sharding import WeightSlice, slice_of


def quantize_on_load(stored: StoredStack, quantization: Quantization, weight_slice: WeightSlice) -> Stack:
    """Quantize 16-bit or dummy weights. Scales follow from whole rows, so that they are the same on any ranks."""
    bits = quantization.integer_bits
    if quantization.fp4_group_size:
        return _round_to_fp4(stored, quantization.fp4_group_size, weight_slice)
    if bits is None and quantization.block_shape:
        return _round_to_fp8_blocks(stored, quantization, weight_slice)
    num_inputs = weight_slice.num_inputs
    rows = stored.load("weight", weight_slice.num_outputs, num_inputs, part=weight_slice.take_rows)
    column_slice = slice_of(weight_slice.num_rows, num_inputs, columns=weight_slice.columns)
    if bits is None:
        return _round_to_fp8(rows, rows.abs().amax(2, keepdim=True), quantization, column_slice)

    group_size = math.gcd(quantization.group_size, num_inputs) if quantization.group_size > 0 else num_inputs
    groups = rows.unflatten(2, (-1, group_size)).float()  # [num_projections, num_rows, num_groups, group_size]
    zero = 2 ** (bits - 1)
    scales = groups.abs().amax(3) / (zero - 1)
    codes = (groups / scales[..., None]).add_(zero).round_().flatten(2).to(torch.uint8)
    zeros = torch.full_like(scales, zero)
    return repack(stored, column_slice, lambda wanted: wanted.take(codes), scales, zeros, bits)


def _round_to_fp4(stored: StoredStack, group_size: int, weight_slice: WeightSlice) -> Stack:
    weights = stored.load("weight", weight_slice.num_outputs, weight_slice.num_inputs, part=weight_slice.take)
    groups = weights.flatten(0, 1).unflatten(1, (-1, group_size)).float()
    scales = (groups.abs().amax(2) / FP4_VALUES[-1]).log2().ceil().exp2()
    midpoints = groups.new_tensor([(low + high) / 2 for low, high in itertools.pairwise(FP4_VALUES)])
    magnitudes = torch.bucketize(groups.abs() / scales[..., None], midpoints, out_int32=True)
    codes = (magnitudes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    return Stack(pack_fp4(codes, scales, factors=scales.new_ones(len(scales))))


def _round_to_fp8_blocks(stored: StoredStack, quantization: Quantization, weight_slice: WeightSlice) -> Stack:
    """Give dummy weights as many scales as real ones have. A block may span ranks, so each looks at all rows."""
    assert quantization.block_shape
    height, width = quantization.block_shape
    num_outputs = weight_slice.num_outputs
    weights = stored.load("weight", num_outputs, weight_slice.num_inputs)
    block_maxima = functional.max_pool1d(weights.abs().amax(2).float(), height, ceil_mode=True)
    maxima = block_maxima.repeat_interleave(height, 1)[:, :num_outputs, None]
    return _round_to_fp8(weights, maxima.expand(-1, -1, weight_slice.num_inputs // width), quantization, weight_slice)


def _round_to_fp8(
    weights: Tensor,  # [num_projections, num_outputs, num_inputs]
    maxima: Tensor,  # [num_projections, num_outputs, num_groups], the same for all groups of an output
    quantization: Quantization,
    weight_slice: WeightSlice,
) -> Stack:
    scales = maxima.float().clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    scales = weight_slice.take_groups(scales)
    codes = (weight_slice.take(weights) / scales[..., :1]).to(torch.float8_e4m3fn)
    return Stack(Fp8Weight(codes.flatten(0, 1), scales.flatten(0, 1), quantization.rounds_inputs))
