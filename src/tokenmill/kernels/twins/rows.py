"""Reads a step's tokens out of the rows, and writes drafts and the step's outcome into them."""

import torch
from torch import Tensor

from tokenmill.core.step import DISCARDED, EXPORT, SAMPLE
from tokenmill.kernels.batch import NO_ROW, NO_SLOT, Batch


def locate_tokens(batch: Batch) -> None:
    """Fill the batch's token_ids, positions, slots and next_positions from each row's length."""
    tables = batch.tables
    counts = _counts(batch.ends)
    items = torch.repeat_interleave(counts)
    num_real = len(items)
    rows = batch.rows[items]
    token_to_position = tables.length[batch.rows] + counts - batch.ends  # by item
    positions = torch.arange(num_real, device=items.device) + token_to_position[items]
    blocks = tables.blocks[rows, positions // batch.block_size]

    batch.token_ids[:num_real] = tables.token_ids[rows, positions]
    batch.token_ids[num_real:] = 0
    batch.positions[:num_real] = positions
    batch.positions[num_real:] = 0
    batch.slots[:num_real] = blocks * batch.block_size + positions % batch.block_size
    batch.slots[num_real:] = NO_SLOT
    batch.next_positions.copy_(batch.positions[batch.draw_tokens] + 1)


def advance_rows(batch: Batch, drawn: Tensor) -> None:  # drawn: [num_draws]
    """Move each row past its step and its accepted drafts, and append the drawn token where the action asks for one.

    A draft is accepted if it is what was drawn in its place. Draws after a rejected one become DISCARDED.
    """
    tables = batch.tables
    is_real = batch.rows != NO_ROW
    counts = _counts(batch.draw_ends)
    rows = batch.rows[is_real]
    actions = batch.actions[is_real]
    ends = batch.draw_ends[is_real]
    last = ends - counts[is_real]
    for offset in range(1, int(counts.max())):
        draw = ends - counts[is_real] + offset
        is_draft = draw < ends
        last += is_draft & (drawn[last] == tables.token_ids[rows, batch.next_positions[last] * is_draft])
        drawn[draw[is_draft & (draw > last)]] = DISCARDED
    positions = batch.next_positions[last]
    appends = actions == SAMPLE
    tables.length[rows] = positions - (actions == EXPORT).int()
    tables.token_ids[rows[appends], positions[appends]] = drawn[last][appends].clamp(min=0)


def look_up_drafts(batch: Batch, max_ngram: int) -> None:
    """Draft what followed the row's ending when it last came up. The longest match wins, up to `max_ngram` tokens."""
    for row, num_draws in zip(batch.rows.tolist(), _counts(batch.draw_ends).tolist(), strict=True):
        if num_draws > 1:
            tokens = batch.tables.token_ids[row]
            last = int(batch.tables.length[row])
            places = torch.arange(last, device=tokens.device)
            matches = places >= 0
            scores = places.clone()
            for back in range(min(max_ngram, last)):
                wanted = tokens[last - back]
                matches &= (places >= back) & (tokens[places - back] == wanted) & (wanted >= 0)
                scores += matches * last
            source = int(scores.argmax()) + 1
            offsets = torch.arange(num_draws - 1, device=tokens.device) % (last + 1 - source)  # a short loop goes on
            tokens[last + 1 : last + num_draws] = tokens[source + offsets].clamp(min=0)


def _counts(ends: Tensor) -> Tensor:
    return torch.diff(ends, prepend=ends.new_zeros(1))
