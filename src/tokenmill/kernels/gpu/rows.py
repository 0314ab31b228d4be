"""Reads a step's tokens out of the rows, and writes drafts and the step's outcome into them."""

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.core import step
from tokenmill.kernels.batch import NO_SLOT, Batch
from tokenmill.kernels.gpu.card import await_inputs, card_of

_SAMPLE = tl.constexpr(step.SAMPLE)
_EXPORT = tl.constexpr(step.EXPORT)
_DISCARDED = tl.constexpr(step.DISCARDED)
_NO_SLOT = tl.constexpr(NO_SLOT)
_TILE = tl.constexpr(256)
_LOOKUP_TILE = tl.constexpr(2048)


def locate_tokens(batch: Batch) -> None:
    tables = batch.tables
    num_items = len(batch.rows)
    _locate_tokens[(num_items + 1,)](
        batch.rows, batch.ends, batch.draw_ends, tables.length, tables.token_ids, tables.blocks,
        batch.token_ids, batch.positions, batch.slots, batch.next_positions,
        num_items, len(batch.token_ids), tables.token_ids.stride(0), tables.blocks.stride(0), batch.block_size,
    )  # fmt: skip


def advance_rows(batch: Batch, drawn: Tensor) -> None:
    tables = batch.tables
    num_items = len(batch.rows)
    _advance_rows[(triton.cdiv(num_items, _TILE.value),)](
        batch.rows, batch.actions, batch.draw_ends, batch.next_positions, drawn, tables.length, tables.token_ids,
        num_items, tables.token_ids.stride(0), **card_of(drawn.device).chaining,
    )  # fmt: skip


def look_up_drafts(batch: Batch, max_ngram: int) -> None:
    tokens = batch.tables.token_ids
    _look_up_drafts[(len(batch.rows),)](
        batch.rows, batch.draw_ends, batch.tables.length, tokens, tokens.stride(0), max_ngram, num_warps=8
    )


@triton.jit(do_not_specialize=["num_items", "num_tokens", "token_stride", "block_stride"])
def _locate_tokens(
    rows: tl.tensor, ends: tl.tensor, draw_ends: tl.tensor, lengths: tl.tensor, row_tokens: tl.tensor,
    row_blocks: tl.tensor, token_ids: tl.tensor, positions: tl.tensor, slots: tl.tensor, next_positions: tl.tensor,
    num_items: int, num_tokens: int, token_stride: int, block_stride: int, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One program per item, and one more for the tokens that pad the batch."""
    item = tl.program_id(0)
    row = tl.load(rows + item, item < num_items, other=-1).to(tl.int64)
    first = tl.load(ends + item - 1, item > 0, other=0)
    end = tl.load(ends + item, item < num_items, other=num_tokens)
    length = tl.load(lengths + row, row >= 0, other=0)
    first_draw = tl.load(draw_ends + item - 1, item > 0, other=0)
    end_draw = tl.load(draw_ends + item, row >= 0, other=0)
    for tile in range(first, end, _TILE):
        token = tile + tl.arange(0, _TILE)
        is_real = (token < end) & (row >= 0)
        position = tl.where(is_real, length + token - first, 0)
        block = tl.load(row_blocks + row * block_stride + position // BLOCK_SIZE, is_real, other=0)
        tl.store(token_ids + token, tl.load(row_tokens + row * token_stride + position, is_real, other=0), token < end)
        tl.store(positions + token, position, token < end)
        tl.store(slots + token, tl.where(is_real, block * BLOCK_SIZE + position % BLOCK_SIZE, _NO_SLOT), token < end)
        draw = end_draw + token - end  # an item's draws follow its last tokens
        tl.store(next_positions + draw, position + 1, is_real & (draw >= first_draw))


@triton.jit(do_not_specialize=["num_items", "token_stride"])
def _advance_rows(
    rows: tl.tensor, actions: tl.tensor, draw_ends: tl.tensor, next_positions: tl.tensor, drawn: tl.tensor,
    lengths: tl.tensor, row_tokens: tl.tensor, num_items: int, token_stride: int, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    item = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    row = tl.load(rows + item, item < num_items, other=-1).to(tl.int64)
    action = tl.load(actions + item, row >= 0, other=0)
    first = tl.load(draw_ends + item - 1, (row >= 0) & (item > 0), other=0)
    end = tl.load(draw_ends + item, row >= 0, other=0)
    last = first
    position = tl.load(next_positions + last, row >= 0, other=0)
    await_inputs(CHAINED)
    token = tl.load(drawn + last, row >= 0, other=0)
    for offset in range(1, tl.max(end - first)):
        is_draft = first + offset < end
        is_accepted = is_draft & (token == tl.load(row_tokens + row * token_stride + position, is_draft, other=0))
        last = last + is_accepted.to(tl.int32)
        position = position + is_accepted.to(tl.int32)
        token = tl.where(is_accepted, tl.load(drawn + last, is_accepted, other=0), token)
        tl.store(drawn + first + offset, _DISCARDED, is_draft & (first + offset > last))
    tl.store(lengths + row, position - (action == _EXPORT).to(tl.int32), row >= 0)
    tl.store(row_tokens + row * token_stride + position, tl.maximum(token, 0), (row >= 0) & (action == _SAMPLE))


@triton.jit(do_not_specialize=["token_stride"])
def _look_up_drafts(
    rows: tl.tensor, draw_ends: tl.tensor, lengths: tl.tensor, row_tokens: tl.tensor, token_stride: int,
    MAX_NGRAM: tl.constexpr,
) -> None:  # fmt: skip
    item = tl.program_id(0)
    num_drafts = tl.load(draw_ends + item) - tl.load(draw_ends + item - 1, item > 0, other=0) - 1
    if num_drafts < 1:
        return
    row = tl.load(rows + item).to(tl.int64)
    tokens = row_tokens + row * token_stride
    last = tl.load(lengths + row)
    best = tl.zeros((_LOOKUP_TILE,), tl.int32)  # a match's length times `last`, plus its place
    for start in range(0, last, _LOOKUP_TILE):
        place = start + tl.arange(0, _LOOKUP_TILE)
        matches = place < last
        score = tl.where(matches, place, 0)
        for back in tl.static_range(MAX_NGRAM):
            wanted = tl.load(tokens + last - back, back <= last, other=-1)
            earlier = tl.load(tokens + place - back, (place < last) & (place >= back), other=-1)
            matches &= (earlier == wanted) & (wanted >= 0)
            score += tl.where(matches, last, 0)
        best = tl.maximum(best, score)
    source = tl.max(best) % last + 1
    draft = tl.arange(0, _TILE)
    found = tl.load(tokens + source + draft % (last + 1 - source), draft < num_drafts, other=0)
    tl.store(tokens + last + 1 + draft, tl.maximum(found, 0), draft < num_drafts)
