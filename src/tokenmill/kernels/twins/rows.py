"""Reads a step's tokens out of the rows, and writes its outcome back."""

import torch
from torch import Tensor

from tokenmill.core.step import EXPORT, SAMPLE
from tokenmill.kernels.batch import NO_ROW, NO_SLOT, Batch


def locate_tokens(batch: Batch) -> None:
    """Fill the batch's token_ids, positions, slots and next_positions from each row's length."""
    tables, is_real = batch.tables, batch.rows != NO_ROW
    counts = torch.diff(batch.ends, prepend=batch.ends.new_zeros(1))
    next_positions = torch.where(is_real, tables.length[batch.rows] + counts, 0)
    items = torch.repeat_interleave(counts)
    num_real = len(items)
    rows = batch.rows[items]
    positions = torch.arange(num_real, device=items.device) + (next_positions - batch.ends)[items]
    blocks = tables.blocks[rows, positions // batch.block_size]

    batch.next_positions.copy_(next_positions)
    batch.token_ids.fill_(0)[:num_real] = tables.token_ids[rows, positions]
    batch.positions.fill_(0)[:num_real] = positions
    batch.slots.fill_(NO_SLOT)[:num_real] = blocks * batch.block_size + positions % batch.block_size


def advance_rows(batch: Batch, drawn: Tensor) -> None:  # drawn: [num_items]
    """Move each row's length past the step, and append the drawn token where the action asks for one."""
    is_real = batch.rows != NO_ROW
    lengths = batch.next_positions - (batch.actions == EXPORT).int()
    batch.tables.length[batch.rows[is_real]] = lengths[is_real]
    appends = is_real & (batch.actions == SAMPLE)
    batch.tables.token_ids[batch.rows[appends], batch.next_positions[appends]] = drawn[appends].clamp(min=0)
