"""Products in which one program adds all of an output's terms, from the first input to the last.

Hopper's tensor cores give the same bits whatever the tile's shape, so there, that follows the number of rows.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu import experts
from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.gating import activate_tile, own_outputs
from tokenmill.kernels.gpu.quantized import in_stored_order
from tokenmill.kernels.gpu.sorting import sorted_into_tiles
from tokenmill.kernels.gpu.unpacking import Matrix, await_product, describe, load_tile, scale_outputs
from tokenmill.kernels.routing import NO_BIASES, Assignment, Biases
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import QuantizedWeight, Weight

_TILE_PAIRS = 64
_BAND_ROWS = tl.constexpr(1024)  # programs go through the outputs for this many rows, which stay in the L2 cache


class _Tiles(NamedTuple):
    outputs: int
    rows: int
    inputs: int
    num_warps: int
    num_stages: int


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    return _multiply(x, weight, bias, None, out)


def gated_linear(x: Tensor, gate_and_up: Tensor, activation: Activation) -> Tensor:
    return _multiply(x, gate_and_up, None, activation)


def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """Inputs are never rounded to FP8."""
    return _multiply(in_stored_order(x, weight), weight, bias, None)


def quantized_mlp(x: Tensor, gate_and_up: QuantizedWeight, down: QuantizedWeight, activation: Activation) -> Tensor:
    return quantized_linear(_multiply(in_stored_order(x, gate_and_up), gate_and_up, None, activation), down)


def expert_mlp(
    x: Tensor, gate_and_up: Weight, down: Weight, activation: Activation, assignment: Assignment, shared: Tensor | None,
    biases: Biases = NO_BIASES,
) -> Tensor:  # fmt: skip
    assignment = sorted_into_tiles(assignment, _TILE_PAIRS)
    inner = experts.multiply(x, gate_and_up, biases.gate_and_up, assignment, activation)
    return experts.mix_experts(experts.multiply(inner, down, biases.down, assignment, None), assignment, shared)


def expert_linear(x: Tensor, weight: Weight, assignment: Assignment, bias: Tensor | None = None) -> Tensor:
    return experts.multiply(x, weight, bias, sorted_into_tiles(assignment, _TILE_PAIRS), None)


def multiply_by_head(x: Tensor, weights: Tensor, out: Tensor) -> None:  # [tokens, heads, k] by [heads, k, n]
    num_tokens, num_heads, num_inputs = x.shape
    _multiply_by_head[triton.cdiv(num_tokens, 32), triton.cdiv(out.shape[2], 64), num_heads](
        x, weights, out, num_tokens, *x.stride()[:2], *weights.stride(), *out.stride()[:2], num_inputs, out.shape[2]
    )


def _multiply(
    x: Tensor, weight: Weight, bias: Tensor | None, gate: Activation | None, out: Tensor | None = None
) -> Tensor:
    card = card_of(x.device)
    num_outputs = weight.shape[0]
    if out is None:
        out = x.new_empty(len(x), num_outputs // (2 if gate else 1))
    tiles = _tiles(card, x, weight)
    _product_in_order[(triton.cdiv(len(x), tiles.rows) * triton.cdiv(num_outputs, tiles.outputs),)](
        x, describe(weight), bias, out, len(x), x.stride(0), gate, tiles.outputs, tiles.rows, tiles.inputs,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages, **card.chaining,
    )  # fmt: skip
    return out


def _tiles(card: Card, x: Tensor, weight: Weight) -> _Tiles:
    """Unpacking may take a tile's inputs in an order of its own, so a quantized weight has only one tile."""
    if x.itemsize > 2:
        return _Tiles(32, 32, 32, 4, 2)
    if not isinstance(weight, Tensor) or card.capability != 90:
        return _Tiles(64, 64, 64, 4, 3)
    is_narrow = len(weight) <= 64 * card.num_multiprocessors
    if len(x) <= 16:
        return _Tiles(64, 16, 128, 4, 8 if is_narrow else 4)
    if len(x) <= 64 or (len(x) <= 128 and is_narrow):
        return _Tiles(64, 64, 128, 4, 5 if is_narrow else 3)
    if len(x) <= 512 and is_narrow:
        return _Tiles(64, 128, 64, 4, 4 if len(weight) <= 32 * card.num_multiprocessors else 3)
    if len(x) <= 1024:
        return _Tiles(128, 128, 64, 4, 3)
    return _Tiles(128, 256, 64, 8, 4)


@triton.jit(do_not_specialize=["num_rows"])
def _product_in_order(
    x: tl.tensor, weight: Matrix, bias: tl.tensor, out: tl.tensor, num_rows: int, ROW_STRIDE: tl.constexpr,
    GATE: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    NUM_INPUTS: tl.constexpr = weight.NUM_INPUTS
    NUM_SLICES: tl.constexpr = (weight.NUM_OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    BAND_TILES: tl.constexpr = _BAND_ROWS // TILE_ROWS
    first_tile = tl.program_id(0) // (NUM_SLICES * BAND_TILES) * BAND_TILES
    in_band = tl.program_id(0) % (NUM_SLICES * BAND_TILES)
    band_height = tl.minimum(tl.cdiv(num_rows, TILE_ROWS) - first_tile, BAND_TILES)
    index = in_band // band_height
    row = ((first_tile + in_band % band_height) * TILE_ROWS + tl.arange(0, TILE_ROWS))[None, :]
    own = own_outputs(index, tl.arange(0, TILE_OUTPUTS)[:, None], weight.NUM_OUTPUTS, GATE).to(tl.int64)
    column = tl.arange(0, TILE_INPUTS)[:, None]
    source = x + tl.minimum(row, num_rows - 1).to(tl.int64) * ROW_STRIDE + column
    await_inputs(CHAINED)
    total = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for start in range(0, NUM_INPUTS, TILE_INPUTS):
        inputs = tl.load(source + start, (start + column < NUM_INPUTS) | (NUM_INPUTS % TILE_INPUTS == 0), other=0)
        total = tl.dot(load_tile(weight, own, start, inputs.dtype, TILE_INPUTS), inputs, total, input_precision="ieee")
        if weight.scales is not None:
            await_product()
    total = scale_outputs(total, weight, own)
    if bias is not None:
        total += tl.load(bias + own).to(tl.float32)
    if GATE is not None:  # it is rounded as in a step with adapters, where the activation has a kernel of its own
        total = activate_tile(total.to(x.dtype.element_ty).to(tl.float32), GATE)
    WIDTH: tl.constexpr = weight.NUM_OUTPUTS if GATE is None else weight.NUM_OUTPUTS // 2
    output = index * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    tl.store(out + row.to(tl.int64) * WIDTH + output, total, (row < num_rows) & (output < WIDTH))


@triton.jit(do_not_specialize=["num_tokens"])
def _multiply_by_head(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, num_tokens: int, X_TOKEN: tl.constexpr, X_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr, WEIGHT_INPUT: tl.constexpr, WEIGHT_OUTPUT: tl.constexpr,
    OUT_TOKEN: tl.constexpr, OUT_HEAD: tl.constexpr, NUM_INPUTS: tl.constexpr, NUM_OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """The constants that end in a dimension are strides."""
    token = (tl.program_id(0) * 32 + tl.arange(0, 32))[:, None].to(tl.int64)
    output = (tl.program_id(1) * 64 + tl.arange(0, 64))[None, :]
    head = tl.program_id(2)
    total = tl.zeros((32, 64), tl.float32)
    for start in range(0, NUM_INPUTS, 32):
        column = start + tl.arange(0, 32)
        inside = column < NUM_INPUTS
        source = x + token * X_TOKEN + head * X_HEAD + column[None, :]
        inputs = tl.load(source, (token < num_tokens) & inside[None, :], other=0)
        place = weights + head * WEIGHT_HEAD + column[:, None] * WEIGHT_INPUT + output * WEIGHT_OUTPUT
        weight = tl.load(place, inside[:, None] & (output < NUM_OUTPUTS), other=0)
        total = tl.dot(inputs, weight, total, input_precision="ieee")
    tl.store(out + token * OUT_TOKEN + head * OUT_HEAD + output, total, (token < num_tokens) & (output < NUM_OUTPUTS))
