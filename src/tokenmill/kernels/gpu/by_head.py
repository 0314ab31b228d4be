"""Latent attention's products with a matrix for each head, for few tokens."""

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.attention import padded_dim
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.twins import latent

_MAX_TOKENS = 64
_MAX_INPUTS = 512
_TILE_TOKENS = 16
_TILE_OUTPUTS = 64


def multiply_by_head(x: Tensor, weights: Tensor, out: Tensor) -> None:  # [tokens, heads, k] by [heads, k, n]
    """Unlike cuBLAS, the kernel has its weights by the time that its inputs are ready."""
    num_tokens, num_heads, num_inputs = x.shape
    if num_tokens > _MAX_TOKENS or num_inputs > _MAX_INPUTS or x.itemsize > 2:
        latent.multiply_by_head(x, weights, out)
        return
    _multiply_few_by_head[triton.cdiv(out.shape[2], _TILE_OUTPUTS), num_heads](
        x, weights, out, num_tokens, *x.stride()[:2], *weights.stride(), *out.stride()[:2], num_inputs, out.shape[2],
        _TILE_TOKENS, padded_dim(num_inputs), _TILE_OUTPUTS, num_warps=4, num_stages=1, **card_of(x.device).chaining,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens"])
def _multiply_few_by_head(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, num_tokens: int, X_TOKEN: tl.constexpr, X_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr, WEIGHT_INPUT: tl.constexpr, WEIGHT_OUTPUT: tl.constexpr, OUT_TOKEN: tl.constexpr,
    OUT_HEAD: tl.constexpr, NUM_INPUTS: tl.constexpr, NUM_OUTPUTS: tl.constexpr, TILE_TOKENS: tl.constexpr,
    TILE_INPUTS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The constants that end in a dimension are strides. The weights are the tensor cores' wide operand."""
    output = (tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    head = tl.program_id(1)
    column = tl.arange(0, TILE_INPUTS)
    inside = column < NUM_INPUTS
    source = weights + head * WEIGHT_HEAD + column[None, :] * WEIGHT_INPUT + output * WEIGHT_OUTPUT
    weight = tl.load(source, inside[None, :] & (output < NUM_OUTPUTS), other=0)
    await_inputs(CHAINED)
    for first in range(0, num_tokens, TILE_TOKENS):
        token = (first + tl.arange(0, TILE_TOKENS))[None, :]
        is_real = token < num_tokens
        inputs = tl.load(x + token * X_TOKEN + head * X_HEAD + column[:, None], is_real & inside[:, None], other=0)
        target = out + token * OUT_TOKEN + head * OUT_HEAD + output
        tl.store(target, tl.dot(weight, inputs), is_real & (output < NUM_OUTPUTS))
