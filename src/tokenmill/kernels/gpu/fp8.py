"""FP8 on every card. Where Triton lacks the type, e4m3 travels as uint8. e5m2, a short float16, is always int8."""

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import card_of


def for_kernel(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float8_e4m3fn and card_of(tensor.device).capability < 89:
        return tensor.view(torch.uint8)
    return tensor.view(torch.int8) if tensor.dtype == torch.float8_e5m2 else tensor


@triton.jit
def widen(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert what `for_kernel` passed, FP8 or not."""
    if codes.dtype == tl.uint8:
        # e4m3's fields, moved into float16's, give its value over 256.
        bits = codes.to(tl.uint16)
        values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif codes.dtype == tl.int8:
        values = (codes.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    else:
        values = codes
    return values.to(dtype)


@triton.jit
def store_scaled(place: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    """Store values as they are or, in FP8, over `scale` and within its range."""
    dtype: tl.constexpr = place.dtype.element_ty
    if dtype.primitive_bitwidth == 8:
        LARGEST: tl.constexpr = 57344.0 if dtype == tl.int8 else 448.0
        scaled = tl.minimum(tl.maximum(values.to(tl.float32) / scale, -LARGEST), LARGEST)
        if dtype.is_int():
            DROPPED: tl.constexpr = 8 if dtype == tl.int8 else 7  # of float16's bits
            exact = scaled * 256.0 ** (DROPPED - 8)
            half = exact.to(tl.float16)
            bits = half.to(tl.uint16, bitcast=True).to(tl.int32)
            excess = tl.abs(exact) - tl.abs(half.to(tl.float32))
            breaks_tie = tl.where(excess == 0, (bits >> DROPPED) & 1, (excess > 0).to(tl.int32))
            size = ((bits & 0x7FFF) + (1 << (DROPPED - 1)) - 1 + breaks_tie) >> DROPPED
            tl.store(place, (size | (bits >> 15 << 7)).to(dtype), mask)
        else:
            tl.store(place, scaled.to(dtype), mask)
    else:
        tl.store(place, values, mask)
