"""The products of experts, and their weighted sum, for any layout on any card."""

from typing import NamedTuple

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.gating import activate_tile, own_outputs
from tokenmill.kernels.gpu.sorting import read_tile, sorted_into_tiles
from tokenmill.kernels.gpu.unpacking import Matrix, await_product, describe, load_tile, scale_outputs
from tokenmill.kernels.routing import NO_BIASES, Assignment, Biases
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import Weight

_MIX_TILE = tl.constexpr(1024)


class _Tiles(NamedTuple):
    outputs: int
    inputs: int
    num_warps: int
    num_stages: int


def expert_mlp(
    x: Tensor, gate_and_up: Weight, down: Weight, activation: Activation, assignment: Assignment, shared: Tensor | None,
    biases: Biases = NO_BIASES,
) -> Tensor:  # fmt: skip
    assignment = sorted_if_worthwhile(assignment, _tile_pairs(assignment))
    inner = multiply(x, gate_and_up, biases.gate_and_up, assignment, activation)
    return mix_experts(multiply(inner, down, biases.down, assignment, None), assignment, shared)


def expert_linear(x: Tensor, weight: Weight, assignment: Assignment, bias: Tensor | None = None) -> Tensor:
    return multiply(x, weight, bias, sorted_if_worthwhile(assignment, _tile_pairs(assignment)), None)


def mix_experts(results: Tensor, assignment: Assignment, shared: Tensor | None, places: Tensor | None = None) -> Tensor:
    """`places` are the pairs' rows among the results, if those are in another order."""
    num_tokens, top_k = assignment.weights.shape
    width = results.shape[1]
    out = results.new_empty(num_tokens, width)
    _mix_experts[num_tokens, triton.cdiv(width, _MIX_TILE.value)](
        results, assignment.experts, assignment.weights, places, shared, out, top_k, width,
        **card_of(out.device).chaining,
    )  # fmt: skip
    return out


def sorted_if_worthwhile(assignment: Assignment, tile_pairs: int) -> Assignment:
    """Sorting does not pay while few experts are chosen twice."""
    if len(assignment.experts) == 1 or assignment.mean_pairs <= 0.5:
        return assignment
    return sorted_into_tiles(assignment, tile_pairs)


def multiply(x: Tensor, weight: Weight, bias: Tensor | None, assignment: Assignment, gate: Activation | None) -> Tensor:
    card = card_of(x.device)
    num_pairs = assignment.experts.numel()
    num_outputs = weight.shape[0] // assignment.num_experts
    num_tiles = num_pairs if assignment.tiles is None else len(assignment.tiles)
    tiles = _product_tiles(card, x.itemsize, assignment.tile_pairs)
    out = x.new_empty(num_pairs, num_outputs // (2 if gate else 1))
    _expert_product[(num_tiles * triton.cdiv(num_outputs, tiles.outputs),)](
        x, describe(weight, assignment.num_experts), bias, out, assignment.experts, assignment.order, assignment.tiles,
        num_pairs // len(x), gate, max(assignment.tile_pairs, 16), tiles.outputs, tiles.inputs,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages, **card.chaining,
    )  # fmt: skip
    return out


def _tile_pairs(assignment: Assignment) -> int:
    mean = assignment.mean_pairs
    return 16 if mean <= 12 else 64 if mean <= 64 else 128


def _product_tiles(card: Card, itemsize: int, tile_pairs: int) -> _Tiles:
    if itemsize > 2:
        return _Tiles(32, 32, 4, 2)
    if tile_pairs <= 16:
        return _Tiles(32, 256, 4, 3) if tile_pairs == 1 else _Tiles(64, 128, 4, 3)
    if card.shared_bytes < 160 << 10:
        return _Tiles(64, 64, 4, 3)
    return _Tiles(128, 64, 4, 4) if tile_pairs == 64 else _Tiles(128, 64, 8, 4)


@triton.jit
def _expert_product(
    x: tl.tensor, weight: Matrix, bias: tl.tensor, out: tl.tensor, experts: tl.tensor, order: tl.tensor,
    tiles: tl.tensor, PAIRS_PER_ROW: tl.constexpr, GATE: tl.constexpr,
    TILE_PAIRS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply a tile of one expert's pairs. Unsorted, each pair is a tile."""
    NUM_INPUTS: tl.constexpr = weight.NUM_INPUTS
    NUM_SLICES: tl.constexpr = (weight.NUM_OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    tile = tl.program_id(0) // NUM_SLICES
    index = tl.program_id(0) % NUM_SLICES
    lane = tl.arange(0, TILE_PAIRS)[None, :]
    await_inputs(CHAINED)
    if tiles is None:
        expert = tl.load(experts + tile)
        count = (expert >= 0).to(tl.int32)
        pair = lane * 0 + tile
    else:
        expert, pair, _, count = read_tile(order, tiles, tile, lane)
    if count <= 0:
        return

    own = own_outputs(index, tl.arange(0, TILE_OUTPUTS)[:, None], weight.NUM_OUTPUTS, GATE)
    row = expert.to(tl.int64) * weight.NUM_OUTPUTS + own
    column = tl.arange(0, TILE_INPUTS)[:, None]
    source = x + (pair // PAIRS_PER_ROW).to(tl.int64) * NUM_INPUTS + column
    total = tl.zeros((TILE_OUTPUTS, TILE_PAIRS), tl.float32)
    for start in range(0, NUM_INPUTS, TILE_INPUTS):
        inside = (start + column < NUM_INPUTS) | (NUM_INPUTS % TILE_INPUTS == 0)
        inputs = tl.load(source + start, inside & (lane < count), other=0)
        total = tl.dot(load_tile(weight, row, start, inputs.dtype, TILE_INPUTS), inputs, total, input_precision="ieee")
        if weight.scales is not None:
            await_product()
    total = scale_outputs(total, weight, row)
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)
    if GATE is not None:
        total = activate_tile(total, GATE)
    WIDTH: tl.constexpr = weight.NUM_OUTPUTS if GATE is None else weight.NUM_OUTPUTS // 2
    output = index * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    tl.store(out + pair.to(tl.int64) * WIDTH + output, total, (lane < count) & (output < WIDTH))


@triton.jit
def _mix_experts(
    results: tl.tensor, experts: tl.tensor, weights: tl.tensor, places: tl.tensor, shared: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """This is not part of the second product, whose programs would add in an order that changes from run to run."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _MIX_TILE + tl.arange(0, _MIX_TILE)
    # The products have pushed the choices out of the cache, so they travel while the last one still runs.
    choices: tl.tuple = ()
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        place = pair if places is None else tl.maximum(tl.load(places + pair), 0).to(tl.int64)
        choices += ((place, tl.load(experts + pair) >= 0, tl.load(weights + pair)),)
    await_inputs(CHAINED)
    total = tl.zeros((_MIX_TILE,), tl.float32)
    for choice in tl.static_range(TOP_K):
        place, is_held, weight = choices[choice]
        result = tl.load(results + place * WIDTH + column, column < WIDTH).to(tl.float32)
        total += tl.where(is_held, result, 0) * weight
    if shared is not None:
        total += tl.load(shared + token * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
