"""Reads a step's tokens out of the rows, and writes its outcome back."""

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.core import step
from tokenmill.kernels.batch import NO_SLOT, Batch

_SAMPLE = tl.constexpr(step.SAMPLE)
_EXPORT = tl.constexpr(step.EXPORT)
_NO_SLOT = tl.constexpr(NO_SLOT)
_TILE = tl.constexpr(256)


def locate_tokens(batch: Batch) -> None:
    tables, num_items = batch.tables, len(batch.rows)
    _locate_tokens[(num_items + 1,)](
        batch.rows, batch.ends, tables.length, tables.token_ids, tables.blocks,
        batch.token_ids, batch.positions, batch.slots, batch.next_positions,
        num_items, len(batch.token_ids), tables.token_ids.stride(0), tables.blocks.stride(0), batch.block_size,
    )  # fmt: skip


def advance_rows(batch: Batch, drawn: Tensor) -> None:
    tables, num_items = batch.tables, len(batch.rows)
    _advance_rows[(triton.cdiv(num_items, _TILE.value),)](
        batch.rows, batch.actions, batch.next_positions, drawn, tables.length, tables.token_ids,
        num_items, tables.token_ids.stride(0),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_items", "num_tokens", "token_stride", "block_stride"])
def _locate_tokens(
    rows: tl.tensor, ends: tl.tensor, lengths: tl.tensor, row_tokens: tl.tensor, row_blocks: tl.tensor,
    token_ids: tl.tensor, positions: tl.tensor, slots: tl.tensor, next_positions: tl.tensor,
    num_items: int, num_tokens: int, token_stride: int, block_stride: int, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One program per item, and one more for the tokens that pad the batch."""
    item = tl.program_id(0)
    row = tl.load(rows + item, item < num_items, other=-1).to(tl.int64)
    first = tl.load(ends + item - 1, item > 0, other=0)
    end = tl.load(ends + item, item < num_items, other=num_tokens)
    length = tl.load(lengths + row, row >= 0, other=0)
    tl.store(next_positions + item, length + end - first, item < num_items)
    for tile in range(first, end, _TILE):
        token = tile + tl.arange(0, _TILE)
        is_real = (token < end) & (row >= 0)
        position = tl.where(is_real, length + token - first, 0)
        block = tl.load(row_blocks + row * block_stride + position // BLOCK_SIZE, is_real, other=0)
        tl.store(token_ids + token, tl.load(row_tokens + row * token_stride + position, is_real, other=0), token < end)
        tl.store(positions + token, position, token < end)
        tl.store(slots + token, tl.where(is_real, block * BLOCK_SIZE + position % BLOCK_SIZE, _NO_SLOT), token < end)


@triton.jit(do_not_specialize=["num_items", "token_stride"])
def _advance_rows(
    rows: tl.tensor, actions: tl.tensor, next_positions: tl.tensor, drawn: tl.tensor,
    lengths: tl.tensor, row_tokens: tl.tensor, num_items: int, token_stride: int,
) -> None:  # fmt: skip
    item = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    row = tl.load(rows + item, item < num_items, other=-1).to(tl.int64)
    action = tl.load(actions + item, row >= 0, other=0)
    position = tl.load(next_positions + item, row >= 0, other=0)
    token = tl.maximum(tl.load(drawn + item, row >= 0, other=0), 0)
    tl.store(lengths + row, position - (action == _EXPORT).to(tl.int32), row >= 0)
    tl.store(row_tokens + row * token_stride + position, token, (row >= 0) & (action == _SAMPLE))
