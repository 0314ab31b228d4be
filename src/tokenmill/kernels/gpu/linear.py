"""Products with dense weights. With few rows they are bound by memory, and these kernels beat cuBLAS."""

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton import language as tl

from tokenmill.kernels.gpu import few_rows
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.choice import Product, choose_product
from tokenmill.kernels.gpu.layers import activate, gated
from tokenmill.kernels.twins.layers import Activation


def pack_weight(weight: Tensor) -> Tensor:
    return weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    return multiply(choose_product(x, weight), x, weight, bias, out)


def multiply(product: Product, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if product is Product.CUBLAS:
        if out is None:
            return functional.linear(x, weight, bias)
        if x.dtype == out.dtype:
            torch.mm(x, weight.T, out=out)
        else:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
        return out if bias is None else out.add_(bias)
    return _launch(product, x, weight, bias, x.new_empty(len(x), len(weight)) if out is None else out, None)


def gated_linear(x: Tensor, gate_and_up: Tensor, activation: Activation) -> Tensor:
    product = choose_product(x, gate_and_up)
    if product is Product.CUBLAS:
        return activate(functional.linear(x, gate_and_up), activation, is_gated=True)
    return _launch(product, x, gate_and_up, None, x.new_empty(len(x), len(gate_and_up) // 2), activation)


def _launch(
    product: Product, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gate: Activation | None
) -> Tensor:
    if product is Product.FEW_ROWS:
        return few_rows.multiply(x, weight, bias, gate, out)
    num_outputs, num_inputs = weight.shape
    tile_outputs, tile_inputs, num_warps = _vector_tiles(num_inputs)
    # Left alone, Triton 3.9 gives this tile 71 registers, and then only seven programs fit a multiprocessor.
    max_registers = 64 if tile_outputs == 2 and x.itemsize == 2 else None
    _matrix_vector[(triton.cdiv(num_outputs, tile_outputs),)](
        x, weight, bias, out, gate, num_outputs, num_inputs, tile_outputs, tile_inputs,
        num_warps=num_warps, maxnreg=max_registers, **card_of(x.device).chaining,
    )  # fmt: skip
    return out


# From benchmarks/tiles.py on an H200.
def _vector_tiles(num_inputs: int) -> tuple[int, int, int]:
    if num_inputs > 2048:
        return 2, 2048, 4
    return (4, 1024, 4) if num_inputs > 1024 else (4, 512, 2)


@triton.jit
def _matrix_vector(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, GATE: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr, NUM_INPUTS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    if GATE is not None:  # each gate is followed by what it multiplies
        output = output // 2 + output % 2 * (NUM_OUTPUTS // 2)
    column = tl.arange(0, TILE_INPUTS)[None, :]
    weights = weight + (output % NUM_OUTPUTS).to(tl.int64)[:, None] * NUM_INPUTS + column
    # Weights are loaded one tile ahead, and the first while the kernel before this one still runs.
    ahead = tl.load(weights, column < NUM_INPUTS, other=0, eviction_policy="evict_first")
    await_inputs(CHAINED)
    total = tl.zeros((TILE_OUTPUTS, TILE_INPUTS), tl.float32)
    for start in range(0, NUM_INPUTS, TILE_INPUTS):
        tile = ahead
        following = start + TILE_INPUTS
        ahead = tl.load(weights + following, following + column < NUM_INPUTS, other=0, eviction_policy="evict_first")
        total += tile.to(tl.float32) * tl.load(x + start + column, start + column < NUM_INPUTS, other=0).to(tl.float32)
    result = tl.sum(total, 1)
    if bias is not None:
        result += tl.load(bias + output % NUM_OUTPUTS).to(tl.float32)
    if GATE is not None:
        gates, ups = result.reshape(TILE_OUTPUTS // 2, 2).split()
        result = gated(gates, ups, GATE)
    place = tl.program_id(0) * result.numel + tl.arange(0, result.numel)
    tl.store(out + place, result, place < (NUM_OUTPUTS if GATE is None else NUM_OUTPUTS // 2))
