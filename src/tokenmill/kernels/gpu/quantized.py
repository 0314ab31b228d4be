"""Products with quantized weights on any card: by cuBLAS, or by tiles unpacked on their way to the tensor cores."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton import language as tl

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.choice import Product, choose_product
from tokenmill.kernels.gpu.layers import activate
from tokenmill.kernels.gpu.parts import add_parts
from tokenmill.kernels.gpu.rounding import Rounded, aligned_rows, round_groups, round_rows
from tokenmill.kernels.gpu.unpacking import Matrix, await_product, dequantize, describe, load_tile, scale_outputs
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import QuantizedWeight

_MAX_PARTS = 16
_MAX_PADDED_ROWS = 512  # up to here, Hopper's products in FP8 are slower with a partial tile of rows than a whole one


class _Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    num_warps: int
    num_stages: int
    programs_each: int  # that a multiprocessor runs at once


def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    return multiply(choose_product(x, weight), x, weight, bias)


def quantized_mlp(x: Tensor, gate_and_up: QuantizedWeight, down: QuantizedWeight, activation: Activation) -> Tensor:
    x = quantized_linear(x, gate_and_up)
    if choose_product(x, down) is Product.CUBLAS_FP8:
        return multiply_in_fp8(x, down, None, activation)
    return quantized_linear(activate(x, activation, is_gated=True), down)


def multiply(product: Product, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    if product is Product.CUBLAS_FP8:
        return multiply_in_fp8(x, weight, bias)
    if product is Product.CUBLAS:
        return functional.linear(in_stored_order(x, weight), dequantize(weight, x.dtype), bias)
    return _multiply_rows(in_stored_order(x, weight), weight, bias)


def in_stored_order(x: Tensor, weight: QuantizedWeight) -> Tensor:
    return x if weight.input_order is None else x.index_select(1, weight.input_order)


def multiply_in_fp8(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, gate: Activation | None = None) -> Tensor:
    """With a `gate`, multiply x's gated activation."""
    if weight.scales.shape[1] > 1:
        product = multiply_by_blocks(round_groups(x, aligned_rows(len(x)), gate=gate), weight, x.dtype)[: len(x)]
        return product if bias is None else product.add_(bias)
    is_padded = card_of(x.device).capability == 90 and len(x) < _MAX_PADDED_ROWS
    codes, scales = round_rows(x, triton.cdiv(len(x), 128) * 128 if is_padded else len(x), gate)
    operands = codes, weight.codes.T, scales.view(-1, 1), weight.scales.T
    if x.dtype == torch.bfloat16:
        return torch._scaled_mm(*operands, bias, out_dtype=x.dtype)[: len(x)]
    # On Ada and Blackwell, torch 2.11 writes bfloat16 whatever it is asked for.
    product = torch._scaled_mm(*operands, out_dtype=torch.bfloat16)[: len(x)].to(x.dtype)
    return product if bias is None else product.add_(bias)


def multiply_by_blocks(x: Rounded, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(x.codes, weight.codes.T, x.scales.T, weight.scales.T, out_dtype=torch.bfloat16).to(dtype)


def _multiply_rows(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    card = card_of(x.device)
    num_rows = len(x)
    num_outputs, num_inputs = weight.shape
    tiles = _rows_tiles(card, num_rows)
    num_row_tiles = triton.cdiv(num_rows, tiles.rows)
    num_output_tiles = triton.cdiv(num_outputs, tiles.outputs)
    # Narrow products are split along their inputs, to fill the card.
    parts_that_fill = tiles.programs_each * card.num_multiprocessors // (num_row_tiles * num_output_tiles)
    num_steps = triton.cdiv(num_inputs, tiles.inputs * min(max(parts_that_fill, 1), _MAX_PARTS))
    num_parts = triton.cdiv(num_inputs, tiles.inputs * num_steps)
    out = x.new_empty(num_rows, num_outputs)
    parts = x.new_empty((num_parts, *out.shape) if num_parts > 1 else (1,), dtype=torch.float32)
    _quantized_rows[num_row_tiles, num_output_tiles, num_parts](
        x, describe(weight), bias, out, parts, num_rows, num_steps, tiles.rows, tiles.outputs, tiles.inputs,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages, **card.chaining,
    )  # fmt: skip
    if num_parts > 1:
        add_parts(parts, bias, out)
    return out


# From benchmarks/tiles.py on an H200.
def _rows_tiles(card: Card, num_rows: int) -> _Tiles:
    if num_rows <= 16:
        return _Tiles(16, 64, 256, 4, 3, 4)
    if card.shared_bytes < 200 << 10:
        return _Tiles(64, 128, 64, 8, 3, 2)
    if triton.cdiv(num_rows, 64) % 2:
        return _Tiles(64, 128, 128, 8, 3, 2)
    return _Tiles(128, 128, 64, 8, 4, 2)


@triton.jit(do_not_specialize=["num_rows", "num_steps"])
def _quantized_rows(
    x: tl.tensor, weight: Matrix, bias: tl.tensor, out: tl.tensor, parts: tl.tensor, num_rows: int, num_steps: int,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The weights are the left operand, which the tensor cores can take from registers."""
    NUM_OUTPUTS: tl.constexpr = weight.NUM_OUTPUTS
    NUM_INPUTS: tl.constexpr = weight.NUM_INPUTS
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[None, :]
    output = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    source = (output % NUM_OUTPUTS).to(tl.int64)
    column = tl.arange(0, TILE_INPUTS)[:, None]
    first = tl.program_id(2) * num_steps
    await_inputs(CHAINED)
    total = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for step in range(first, tl.minimum(first + num_steps, tl.cdiv(NUM_INPUTS, TILE_INPUTS))):
        start = step * TILE_INPUTS
        inside = (start + column < NUM_INPUTS) | (NUM_INPUTS % TILE_INPUTS == 0)
        inputs = tl.load(x + row * NUM_INPUTS + start + column, inside & (row < num_rows), other=0)
        total = tl.dot(load_tile(weight, source, start, inputs.dtype, TILE_INPUTS), inputs, total)
        await_product()
    total = scale_outputs(total, weight, source)
    place = row * NUM_OUTPUTS + output
    inside = (row < num_rows) & (output < NUM_OUTPUTS)
    if tl.num_programs(2) > 1:
        tl.store(parts + tl.program_id(2) * num_rows * NUM_OUTPUTS + place, total, inside)
    else:
        tl.store(out + place, total if bias is None else total + tl.load(bias + source).to(tl.float32), inside)
