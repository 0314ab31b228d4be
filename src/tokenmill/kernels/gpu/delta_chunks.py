"""The gated delta rule for long items, as matrix products over chunks of tokens. The twin states the formulas.

Only the third of four kernels goes through an item's chunks in order. All that does not depend on the state is done
before it, or after it, for all chunks at once. The lists of work are padded for the worst case, so programs walk them.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.delta_layer import (
    Item,
    Layer,
    convolve,
    matrix_of,
    normalise_output,
    read_gain,
    read_item,
    read_scalars,
    remember_inputs,
    to_unit_length,
)
from tokenmill.kernels.recurrence import CHUNK_TOKENS, DeltaShape, StateWork

_CHUNK = tl.constexpr(CHUNK_TOKENS)
_NUM_DOUBLINGS = tl.constexpr(CHUNK_TOKENS.bit_length() - 1)
_SPARE_CHUNK_PROGRAMS = 4  # for the chunks that are not full
_MAX_ITEM_PROGRAMS = 8


class _Scratch(NamedTuple):
    mixed: Any  # [num_tokens, num_key_heads, head_channels]: queries, keys and values
    squares: Any  # [num_tokens, num_value_heads, 2, chunk]: a token's rows of its chunk's inverse, and of its scores
    sums: Any  # [num_tokens, num_value_heads]: of the logarithms of the decays, from the chunk's start


class _Tiles(NamedTuple):
    convolve_warps: int
    solve_warps: int
    scan_warps: int
    scan_columns: int
    scan_stages: int


def run_long_items(layer: Layer, shape: DeltaShape, work: StateWork, out: Tensor) -> None:
    card = card_of(out.device)
    num_tokens = len(out)
    num_heads = shape.num_value_heads
    # No entry of the squares exceeds 1, so float16 has the range. In bfloat16, a token that repeats would be 6% off.
    squares_dtype = torch.float16 if out.itemsize == 2 else out.dtype
    scratch = _Scratch(
        mixed=out.new_empty(num_tokens, shape.num_key_heads, shape.head_channels),
        squares=out.new_empty(num_tokens, num_heads, 2, CHUNK_TOKENS, dtype=squares_dtype),
        sums=out.new_empty(num_tokens, num_heads, dtype=torch.float32),
    )
    chunks = work.chunks, len(work.chunks)
    num_walkers = min(len(work.chunks), num_tokens // CHUNK_TOKENS + _SPARE_CHUNK_PROGRAMS)
    tiles = _tiles(card, out.itemsize)
    _convolve[shape.num_key_heads * (2 + shape.group), num_walkers](
        layer, scratch, *chunks, num_warps=tiles.convolve_warps, **card.chaining
    )
    _solve[num_heads, num_walkers](layer, scratch, *chunks, num_warps=tiles.solve_warps, **card.chaining)
    tile_columns = min(layer.TILE.value, tiles.scan_columns)
    grid = triton.cdiv(shape.value_dim, tile_columns), num_heads, min(len(work.long_items), _MAX_ITEM_PROGRAMS)
    _scan[grid](
        layer, scratch, work.long_items, len(work.long_items), out, tile_columns, tiles.scan_stages,
        num_warps=tiles.scan_warps, **card.chaining,
    )  # fmt: skip
    _finish[num_heads, num_walkers](layer, *chunks, out, num_warps=8, **card.chaining)


def _tiles(card: Card, itemsize: int) -> _Tiles:
    if itemsize > 2:  # exact products in float32 do without tensor cores
        return _Tiles(8, 16, 16, 16, 1)
    return _Tiles(8, 4, 4, 64, 2 if card.shared_bytes >= 160 << 10 else 1)


@triton.jit(do_not_specialize=["num_chunks"])
def _convolve(layer: Layer, scratch: _Scratch, chunks: tl.tensor, num_chunks: int, CHAINED: tl.constexpr) -> None:
    """A program takes a key head's queries, or its keys, or the values of one head in its group."""
    key_head = tl.program_id(0) // (2 + layer.GROUP)
    part = tl.program_id(0) % (2 + layer.GROUP)
    column = tl.arange(0, layer.TILE)[None, :]
    channel = tl.minimum(part, 2) * layer.KEY_DIM + tl.maximum(part - 2, 0) * layer.VALUE_DIM + column
    is_channel = column < tl.where(part < 2, layer.KEY_DIM, layer.VALUE_DIM)
    await_inputs(CHAINED)
    chunk = tl.program_id(1)
    while _is_listed(chunks, chunk, num_chunks, 2):
        item, offset = _read_chunk(layer, chunks, chunk)
        reaches_ring = tl.load(chunks + 2 * chunk + 1) == 0
        x = convolve(layer, item, offset[:, None], key_head, channel, is_channel, reaches_ring)
        if part < 2:
            x = to_unit_length(x) * tl.where(part == 0, layer.KEY_DIM**-0.5, 1.0)
        place = _mixed_of(layer, scratch, item.first_token + offset, key_head)
        tl.store(place[:, None] + channel, x, is_channel & (offset < item.count)[:, None])
        chunk += tl.num_programs(1)


@triton.jit(do_not_specialize=["num_chunks"])
def _solve(layer: Layer, scratch: _Scratch, chunks: tl.tensor, num_chunks: int, CHAINED: tl.constexpr) -> None:
    head = tl.program_id(0)
    later = tl.arange(0, _CHUNK)[:, None]
    earlier = tl.arange(0, _CHUNK)[None, :]
    await_inputs(CHAINED)
    chunk = tl.program_id(1)
    while _is_listed(chunks, chunk, num_chunks, 2):
        item, offset = _read_chunk(layer, chunks, chunk)
        token = item.first_token + offset
        is_real = offset < item.count
        queries = _load_heads(layer, scratch, token, is_real, head, 0)
        keys = _load_heads(layer, scratch, token, is_real, head, layer.KEY_DIM)
        strengths, log_decays = read_scalars(layer, item, offset, head)
        sums = tl.cumsum(log_decays, 0)
        decays = tl.where(later >= earlier, tl.exp(tl.minimum(sums[:, None] - sums[None, :], 0)), 0)
        squares = _squares_of(layer, scratch, token, head)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * decays
        tl.store(squares + _CHUNK, scores, is_real[:, None])
        overlaps = tl.dot(keys, tl.trans(keys), input_precision="ieee") * decays * strengths[:, None]
        inverse = _invert(tl.where(later > earlier, overlaps, 0), scratch.squares.dtype.element_ty)
        tl.store(squares, inverse * strengths[None, :], is_real[:, None])
        tl.store(scratch.sums + token * layer.NUM_VALUE_HEADS + head, sums, is_real)
        chunk += tl.num_programs(1)


@triton.jit
def _invert(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Invert the identity plus a strictly lower triangle, by joining the inverses of ever larger diagonal blocks.

    Summing the triangle's powers would take as many products, but they grow huge when a token repeats.
    """
    distance = tl.arange(0, _CHUNK)[:, None] ^ tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0)).to(dtype)
    negated = (-lower).to(dtype)
    for level in range(1, _NUM_DOUBLINGS):
        between = tl.where(distance >> level == 1, negated, 0)
        half = tl.dot(inverse, between, input_precision="ieee").to(dtype)
        inverse += tl.dot(half, inverse, input_precision="ieee").to(dtype)  # where the inverse was 0 so far
    return inverse


@triton.jit(do_not_specialize=["num_items"])
def _scan(
    layer: Layer, scratch: _Scratch, items: tl.tensor, num_items: int, out: tl.tensor,
    TILE_COLUMNS: tl.constexpr, NUM_STAGES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Everything here is transposed, with values down the side: then each product's left factor is in registers."""
    dtype: tl.constexpr = out.dtype.element_ty
    column = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[:, None]
    is_column = column < layer.VALUE_DIM
    line = tl.arange(0, layer.TILE)[None, :]
    inside = is_column & (line < layer.KEY_DIM)
    head = tl.program_id(1)
    value_channel = 2 * layer.KEY_DIM + head % layer.GROUP * layer.VALUE_DIM + column
    await_inputs(CHAINED)
    turn = tl.program_id(2)
    while _is_listed(items, turn, num_items, 1):
        index = tl.load(items + turn)
        item = read_item(layer, index)
        stored = matrix_of(layer, item, head) + line * layer.VALUE_DIM + column
        matrix = tl.load(stored, inside & (tl.load(layer.spans + 2 * index) > 0), other=0)
        for start in tl.range(0, item.count, _CHUNK, num_stages=NUM_STAGES):
            offset = start + tl.arange(0, _CHUNK)
            token = item.first_token + offset
            is_real = offset < item.count
            is_value = is_column & is_real[None, :]
            values = tl.load(
                _mixed_of(layer, scratch, token, head // layer.GROUP)[None, :] + value_channel, is_value, 0
            )
            squares = _squares_of(layer, scratch, token, head)
            sums = tl.load(scratch.sums + token * layer.NUM_VALUE_HEADS + head, is_real, other=0)[None, :]
            last_token = item.first_token + tl.minimum(start + _CHUNK, item.count) - 1
            total = tl.load(scratch.sums + last_token * layer.NUM_VALUE_HEADS + head)

            rounded = matrix.to(dtype)
            queries = _load_heads(layer, scratch, token, is_real, head, 0)
            results = tl.exp(sums) * tl.dot(rounded, tl.trans(queries), input_precision="ieee")
            keys = _load_heads(layer, scratch, token, is_real, head, layer.KEY_DIM)
            misses = values - tl.exp(sums) * tl.dot(rounded, tl.trans(keys), input_precision="ieee")
            inverse = tl.load(squares, is_real[:, None], other=0)
            corrections = tl.dot(misses.to(inverse.dtype), tl.trans(inverse), input_precision="ieee")
            scores = tl.load(squares + _CHUNK, is_real[:, None], other=0)
            results = tl.dot(corrections.to(scores.dtype), tl.trans(scores), results, input_precision="ieee")
            tl.store(
                out + (token[None, :] * layer.NUM_VALUE_HEADS + head) * layer.VALUE_DIM + column, results, is_value
            )
            remaining = (corrections * tl.exp(total - sums)).to(dtype)
            matrix = tl.dot(remaining, keys, matrix * tl.exp(total), input_precision="ieee")
        tl.store(stored, matrix, inside)
        turn += tl.num_programs(2)


@triton.jit(do_not_specialize=["num_chunks"])
def _finish(layer: Layer, chunks: tl.tensor, num_chunks: int, out: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Normalise and gate the outputs in place, and leave each item's last inputs in its ring."""
    head = tl.program_id(0)
    key_head = head // layer.GROUP
    column = tl.arange(0, layer.TILE)[None, :]
    is_column = column < layer.VALUE_DIM
    await_inputs(CHAINED)
    chunk = tl.program_id(1)
    while _is_listed(chunks, chunk, num_chunks, 2):
        item, offset = _read_chunk(layer, chunks, chunk)
        place = out + ((item.first_token + offset[:, None]) * layer.NUM_VALUE_HEADS + head) * layer.VALUE_DIM + column
        inside = is_column & (offset < item.count)[:, None]
        results = tl.load(place, inside, other=0).to(tl.float32)
        gain = read_gain(layer, item, offset[:, None], head, column)
        tl.store(place, normalise_output(layer, results) * gain, inside)
        if (tl.load(chunks + 2 * chunk + 1) == 0) & (head % layer.GROUP == 0):
            channel = tl.arange(0, triton.next_power_of_2(layer.HEAD_CHANNELS))
            for last in range(tl.maximum(item.count - layer.NUM_TAPS + 1, 0), item.count):
                remember_inputs(layer, item, last, key_head, channel, channel < layer.HEAD_CHANNELS)
        chunk += tl.num_programs(1)


@triton.jit
def _is_listed(entries: tl.tensor, index: tl.tensor, length: int, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(entries + index * WIDTH, index < length, other=-1) >= 0


@triton.jit
def _read_chunk(layer: Layer, chunks: tl.tensor, chunk: tl.tensor) -> tuple[Item, tl.tensor]:
    return read_item(layer, tl.load(chunks + 2 * chunk)), tl.load(chunks + 2 * chunk + 1) + tl.arange(0, _CHUNK)


@triton.jit
def _load_heads(
    layer: Layer, scratch: _Scratch, token: tl.tensor, is_real: tl.tensor, head: tl.tensor, FIRST_CHANNEL: tl.constexpr
) -> tl.tensor:
    """Return a chunk's queries, or its keys."""
    line = tl.arange(0, layer.TILE)[None, :]
    place = _mixed_of(layer, scratch, token, head // layer.GROUP)[:, None] + FIRST_CHANNEL + line
    return tl.load(place, is_real[:, None] & (line < layer.KEY_DIM), other=0)


@triton.jit
def _mixed_of(layer: Layer, scratch: _Scratch, token: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    return scratch.mixed + (token * layer.NUM_KEY_HEADS + key_head) * layer.HEAD_CHANNELS


@triton.jit
def _squares_of(layer: Layer, scratch: _Scratch, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (
        scratch.squares + (token[:, None] * layer.NUM_VALUE_HEADS + head) * 2 * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    )
