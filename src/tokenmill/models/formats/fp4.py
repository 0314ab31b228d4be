"""Repacks 4-bit floats, whichever format names their tensors. All store two codes to a byte, the first lowest."""

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.weights import MIN_GROUP_SIZE, pack_fp4
from tokenmill.models.formats.integers import unpack
from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.sharding import WeightSlice

MXFP4_GROUP_SIZE = 32
NVFP4_GROUP_SIZE = 16


def read_mxfp4(stored: StoredStack, weight_slice: WeightSlice, codes: str, scales: str) -> Stack:
    """A scale is the exponent of a float32."""
    exponents = _read_scales(stored, weight_slice, scales, torch.uint8, MXFP4_GROUP_SIZE)
    powers = (exponents.int() << 23).view(torch.float32)
    return _repack(stored, weight_slice, codes, powers, factors=powers.new_ones(len(powers)))


def read_nvfp4(stored: StoredStack, weight_slice: WeightSlice, codes: str, factors: Tensor) -> Stack:
    """A scale is an FP8 number, and each projection has one more factor."""
    scales = _read_scales(stored, weight_slice, "weight_scale", torch.float8_e4m3fn, NVFP4_GROUP_SIZE)
    return _repack(stored, weight_slice, codes, scales.float(), factors)


def read_factors(stored: StoredStack, tensor: str) -> Tensor:  # [num_projections]
    factors = stored.read(tensor, None).float()
    if factors.numel() != len(factors):
        raise ConfigError(f"{stored.name}.{tensor} must be a single number.")
    return factors.flatten()


def _read_scales(
    stored: StoredStack, weight_slice: WeightSlice, tensor: str, dtype: torch.dtype, group_size: int
) -> Tensor:  # [num_projections, num_rows, num_groups]
    num_inputs = weight_slice.num_inputs
    if num_inputs % MIN_GROUP_SIZE:
        raise ConfigError(f"{stored.name} has {num_inputs} inputs. 4-bit floats need a multiple of {MIN_GROUP_SIZE}.")

    def take(mapped: Tensor) -> Tensor:
        return weight_slice.take(mapped, packed_columns=group_size)

    return stored.read(tensor, dtype, weight_slice.num_outputs, num_inputs // group_size, part=take)


def _repack(stored: StoredStack, weight_slice: WeightSlice, tensor: str, scales: Tensor, factors: Tensor) -> Stack:
    def take(mapped: Tensor) -> Tensor:
        return weight_slice.take(mapped.flatten(1), packed_columns=2)

    row_shape: tuple[int, ...] = (weight_slice.num_inputs // 2,)
    if len(stored.shape(tensor)) == 3:  # gpt-oss gives each group a row
        row_shape = (weight_slice.num_inputs // MXFP4_GROUP_SIZE, MXFP4_GROUP_SIZE // 2)
    packed = stored.read(tensor, torch.uint8, weight_slice.num_outputs, *row_shape, part=take)
    codes = unpack(packed.flatten(0, 1), bits=4)
    return Stack(pack_fp4(codes, scales.flatten(0, 1), factors.repeat_interleave(weight_slice.num_rows)))
