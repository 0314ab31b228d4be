"""Tensors of attention heads, as arguments of kernels."""

from typing import NamedTuple

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import constants


class Heads(NamedTuple):
    data: tl.tensor
    TOKEN_STRIDE: tl.constexpr
    HEAD_STRIDE: tl.constexpr
    SIZE: tl.constexpr
    TILE: tl.constexpr  # the size, padded for a product


class Operands(NamedTuple):
    """With tails, a score is the sum of two products. The keys' tails are the same for all heads."""

    query: Heads
    key: Heads
    value: Heads
    out: Heads
    query_tail: Heads | None
    key_tail: Heads | None


def describe_heads(
    queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, tails: tuple[Tensor, Tensor] | None = None
) -> Operands:  # each [num_tokens, num_heads, size]
    query_tails, key_tails = map(_describe, tails) if tails else (None, None)
    return Operands(_describe(queries), _describe(keys), _describe(values), _describe(out), query_tails, key_tails)


def _describe(heads: Tensor) -> Heads:
    head_stride = heads.stride(1) if heads.shape[1] > 1 else 0
    size = heads.shape[2]
    return Heads(heads, *constants(heads.stride(0), head_stride, size, 1 << max(size - 1, 15).bit_length()))


@triton.jit
def add_sink(peak: tl.tensor, mass: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold a score without a value into a softmax in base 2. Also return the factor for what it has summed."""
    score = sink * 1.4426950408889634
    new_peak = tl.maximum(peak, score)
    decay = tl.exp2(peak - new_peak)
    return new_peak, mass * decay + tl.exp2(score - new_peak), decay


@triton.jit
def last_seen(
    token: tl.tensor, count: tl.tensor, num_ahead: tl.tensor, first_token: tl.tensor, IS_CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the last token that one attends to, both counted within their item. It may lie past the item's end."""
    if not IS_CAUSAL:
        token += WINDOW - 1 if WINDOW else count
    elif num_ahead is not None:
        token += tl.load(num_ahead + first_token + token, (token >= 0) & (token < count), other=0)
    return token


@triton.jit
def find_heads(heads: Heads, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return heads.data + token.to(tl.int64) * heads.TOKEN_STRIDE + head * heads.HEAD_STRIDE
