"""compressed-tensors: integer codes, NVFP4 and MXFP4. Its FP8 layers are stored as those of the FP8 format are."""

import math

import torch
from torch import Tensor

from tokenmill.models.formats.base import Format
from tokenmill.models.formats.fp4 import MXFP4_GROUP_SIZE, NVFP4_GROUP_SIZE, read_factors, read_mxfp4, read_nvfp4
from tokenmill.models.formats.integers import bits_per_code, repack, unpack
from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.quantization import (
    Quantization,
    Settings,
    read_block_shape,
    read_group_size,
    unsupported,
)
from tokenmill.models.sharding import WeightSlice


def _read_settings(settings: Settings) -> Quantization:
    sparsity = settings.get("sparsity_config") or {}
    if settings.get("transform_config") or sparsity.get("format", "dense") != "dense":
        raise unsupported("compressed-tensors with transforms or sparsity")

    block_shape = None
    integer_bits = None
    group_size = -1
    fp4_group_size = None
    rounds_inputs = []  # of each FP8 scheme
    schemes = settings.get("config_groups") or {}
    for scheme in schemes.values():
        weights = scheme.get("weights") or {}
        inputs = scheme.get("input_activations")
        kind = weights.get("type")
        bits = weights.get("num_bits")
        if kind == "float" and bits == 8:
            if weights.get("strategy") in ("group", "tensor_group"):
                raise unsupported("compressed-tensors FP8 in groups")
            block_shape = block_shape or read_block_shape(weights.get("block_structure"))
            rounds_inputs.append(bool(inputs))
        elif kind == "float" and bits == 4 and weights.get("group_size") in (NVFP4_GROUP_SIZE, MXFP4_GROUP_SIZE):
            fp4_group_size = weights["group_size"]
        elif kind == "int" and bits in (4, 8) and not inputs:
            integer_bits = bits
            group_size = read_group_size(weights)
        else:
            input_bits = inputs.get("num_bits") if inputs else 16
            raise unsupported(f"compressed-tensors {kind} W{bits}A{input_bits}")
    return Quantization(
        method="compressed-tensors",
        block_shape=block_shape,
        rounds_inputs=bool(rounds_inputs) and all(rounds_inputs),
        integer_bits=integer_bits,
        group_size=group_size,
        fp4_group_size=fp4_group_size,
        by_module=tuple((module, None) for module in settings.get("ignore") or ()),
    )


def _claims(loader: Loader, name: str) -> bool:
    return loader.has(f"{name}.weight_packed")


def _read(stored: StoredStack, quantization: Quantization, weight_slice: WeightSlice) -> Stack:
    if stored.has("weight_global_scale"):
        stored.skip("input_global_scale")  # activations stay in 16 bits
        factors = 1 / read_factors(stored, "weight_global_scale")
        return read_nvfp4(stored, weight_slice, codes="weight_packed", factors=factors)
    if stored.loader.is_bytes(f"{stored.name}.weight_packed"):
        return read_mxfp4(stored, weight_slice, codes="weight_packed", scales="weight_scale")
    return _read_integers(stored, weight_slice)


def _read_integers(stored: StoredStack, weight_slice: WeightSlice) -> Stack:
    """Its integer codes are packed along the inputs, and its zeros, if it has any, along the outputs."""
    num_outputs = weight_slice.num_outputs
    bits = bits_per_code(stored, "weight_packed", weight_slice.num_inputs, packed_dim=1)
    scales = stored.read("weight_scale", None, num_outputs, None)  # [num_projections, num_outputs, num_groups]
    if stored.has("weight_zero_point"):
        num_words = math.ceil(num_outputs * bits / 32)
        packed_zeros = stored.read("weight_zero_point", torch.int32, num_words, scales.shape[2])
        zeros = unpack(packed_zeros.mT, bits).mT[:, :num_outputs]
    else:
        zeros = torch.full_like(scales, 2 ** (bits - 1))  # signed values are stored with this added
    stored.skip("weight_shape")

    def read_codes(wanted: WeightSlice) -> Tensor:
        def take(mapped: Tensor) -> Tensor:
            return wanted.take(mapped, packed_columns=32 // bits)

        packed = stored.read("weight_packed", torch.int32, num_outputs, None, part=take)
        return unpack(packed, bits)

    return repack(stored, weight_slice, read_codes, scales, zeros, bits, group_index="weight_g_idx")


COMPRESSED_TENSORS = Format(
    name="compressed-tensors",
    read_settings=_read_settings,
    claims=_claims,
    read=_read,
    tensors=("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale"),
)
