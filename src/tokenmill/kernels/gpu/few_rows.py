"""Products of a dense weight with a few dozen rows, where both are in 16 bits, or both in FP8 with a scale a row."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.gating import activate_tile, own_outputs
from tokenmill.kernels.gpu.parts import add_parts
from tokenmill.kernels.gpu.rounding import round_rows
from tokenmill.kernels.gpu.unpacking import Matrix, describe, find_scales
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import Weight

_MIN_PART_BYTES = 2048  # of an output's weights


class _Tiles(NamedTuple):
    outputs: int
    step_bytes: int  # of an output's weights
    num_warps: int
    num_stages: int
    num_parts: int = 1  # programs that share a tile by its inputs


def multiply(
    x: Tensor, weight: Weight, bias: Tensor | None, gate: Activation | None = None, out: Tensor | None = None
) -> Tensor:
    """With a `gate`, return the product's gated activation."""
    card = card_of(x.device)
    num_outputs, num_inputs = weight.shape
    if out is None:
        out = x.new_empty(len(x), num_outputs // (2 if gate else 1))
    inputs, scales = (x, None) if isinstance(weight, Tensor) else round_rows(x, len(x))
    tile_rows = max(triton.next_power_of_2(len(x)), 16)
    tiles = _tiles(card, tile_rows, num_outputs, num_inputs * inputs.itemsize)
    is_whole = tiles.num_parts == 1
    target = out if is_whole else x.new_empty(tiles.num_parts, len(x), num_outputs, dtype=torch.float32)
    _few_rows[triton.cdiv(num_outputs, tiles.outputs), tiles.num_parts](
        inputs, scales, describe(weight), bias if is_whole else None, target, len(x), gate if is_whole else None,
        tile_rows, tiles.outputs, tiles.step_bytes // inputs.itemsize, tiles.num_parts,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages, **card.chaining,
    )  # fmt: skip
    if not is_whole:
        add_parts(target, bias, out, gate)
    return out


# From benchmarks/tiles.py on an H200.
def _tiles(card: Card, tile_rows: int, num_outputs: int, row_bytes: int) -> _Tiles:
    """A program with a multiprocessor to itself needs more loads in flight. Parts cost a kernel to add them."""
    num_tiles = triton.cdiv(num_outputs, 64)
    if tile_rows == 16 and (card.shared_bytes < 200 << 10 or row_bytes < 8192 or num_tiles < 32):
        if num_outputs >= 6144:
            return _Tiles(64, 256, 4, 4)
        return _Tiles(32, 512, 4, 4) if num_outputs > 2048 else _Tiles(16, 1024, 2, 4)
    if num_tiles > card.num_multiprocessors:
        if tile_rows >= 64:
            return _Tiles(128, 256, 4, 4)
        return _Tiles(64, 256, 4, 3 if triton.cdiv(num_tiles, card.num_multiprocessors) == 3 else 4)
    num_parts = max(min(card.num_multiprocessors // num_tiles, row_bytes // _MIN_PART_BYTES), 1)
    if num_parts == 2 and tile_rows <= 32 and row_bytes <= 8192:
        return _Tiles(64, 256, 4, 8)
    return _Tiles(64, 256, 4, 6, num_parts)


@triton.jit(do_not_specialize=["num_rows"])
def _few_rows(
    x: tl.tensor, row_scales: tl.tensor, weight: Matrix, bias: tl.tensor, out: tl.tensor, num_rows: int,
    GATE: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
    NUM_PARTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    NUM_OUTPUTS: tl.constexpr = weight.NUM_OUTPUTS
    NUM_INPUTS: tl.constexpr = weight.NUM_INPUTS
    NUM_STEPS: tl.constexpr = triton.cdiv(NUM_INPUTS, TILE_INPUTS * NUM_PARTS)
    PART_INPUTS: tl.constexpr = NUM_STEPS * TILE_INPUTS
    own = own_outputs(tl.program_id(0), tl.arange(0, TILE_OUTPUTS)[:, None], NUM_OUTPUTS, GATE)
    row = tl.arange(0, TILE_ROWS)[None, :]
    column = tl.program_id(1) * PART_INPUTS + tl.arange(0, TILE_INPUTS)
    weights = weight.codes + own.to(tl.int64) * NUM_INPUTS + column[None, :]
    inputs = x + row * NUM_INPUTS + column[:, None]
    offset = 0.0 if bias is None else tl.load(bias + own).to(tl.float32)
    scale = 1.0 if row_scales is None else tl.load(find_scales(weight, own, own * 0))
    await_inputs(CHAINED)
    if row_scales is not None:
        scale *= tl.load(row_scales + row, row < num_rows, other=0)
    total = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    # 16-bit weights arrive sooner if the programs do not all read the same columns at once.
    IS_STAGGERED: tl.constexpr = row_scales is None
    for turn in range(0, NUM_STEPS if IS_STAGGERED else PART_INPUTS, 1 if IS_STAGGERED else TILE_INPUTS):
        start = (turn + tl.program_id(0)) % NUM_STEPS * TILE_INPUTS if IS_STAGGERED else turn
        inside = (start + column < NUM_INPUTS) | (PART_INPUTS * NUM_PARTS == NUM_INPUTS)
        tile = tl.load(weights + start, inside[None, :], other=0.0, eviction_policy="evict_first")
        values = tl.load(inputs + start, inside[:, None] & (row < num_rows), other=0.0)
        # In FP8, the tensor cores keep too few bits for a long sum.
        total = tl.dot(tile, values, total, max_num_imprecise_acc=None if row_scales is None else TILE_INPUTS)
    total = total * scale + offset
    if GATE is not None:
        total = activate_tile(total, GATE)
    WIDTH: tl.constexpr = NUM_OUTPUTS if GATE is None else NUM_OUTPUTS // 2
    output = tl.program_id(0) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    tl.store(out + (tl.program_id(1) * num_rows + row) * WIDTH + output, total, (row < num_rows) & (output < WIDTH))
