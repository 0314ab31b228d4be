"""Masks, biases and penalties: everything that changes logits before the draw."""

import torch
from torch import Tensor

from tokenmill.kernels.batch import NO_ROW, UNTIL_MIN_LENGTH, RowTables


def edit_logits(
    logits: Tensor,  # [num_items, vocab_size], float32
    rows: Tensor,  # [num_items]
    positions: Tensor,  # [num_items]; of the token to draw
    tables: RowTables,
) -> None:
    """Apply allowed tokens, rules, and the repetition, frequency and presence penalties, in place and in order.

    Everything follows from the row's tokens before the position, so there are no counts to keep in step.
    """
    is_real = rows != NO_ROW
    is_penalised = (tables.repetition_penalty != 1) | (tables.frequency_penalty != 0) | (tables.presence_penalty != 0)
    for applies, edit in ((tables.has_allowed, _mask), (tables.num_rules, _apply_rules), (is_penalised, _penalise)):
        items = (is_real & (applies[rows] != 0)).nonzero()[:, 0]
        if len(items):
            edit(logits, items, rows[items], positions[items, None], tables)


def mask_logits(logits: Tensor, items: Tensor, masks: Tensor) -> None:  # masks: a row like `allowed` for each item
    bits = masks[..., None] >> torch.arange(32, dtype=torch.int32, device=masks.device) & 1
    logits[items] = logits[items].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _mask(logits: Tensor, items: Tensor, rows: Tensor, positions: Tensor, tables: RowTables) -> None:
    mask_logits(logits, items, tables.allowed[rows])


def _apply_rules(logits: Tensor, items: Tensor, rows: Tensor, positions: Tensor, tables: RowTables) -> None:
    counts = tables.num_rules[rows, None]
    owner, rule = (torch.arange(int(counts.max()), device=rows.device) < counts).nonzero().T
    rows = rows[owner]
    positions = positions[owner, 0]
    tokens, starts, lengths = tables.rules.unflatten(1, (-1, 3))[rows, rule].T

    offsets = torch.arange(max(int(lengths.max()), 0), device=rows.device)
    in_prefix = offsets < lengths[:, None]
    expected = tables.rule_prefixes[rows[:, None], (starts[:, None] + offsets) * in_prefix]
    found = tables.token_ids[rows[:, None], ((positions - lengths)[:, None] + offsets).clamp(min=0) * in_prefix]
    matches = ((expected == found) | ~in_prefix).all(1) & (positions - lengths >= tables.prompt_length[rows])
    holds = torch.where(lengths == UNTIL_MIN_LENGTH, positions < tables.min_length[rows], matches)
    logits.index_put_((items[owner][holds], tokens[holds]), tables.rule_biases[rows, rule][holds], accumulate=True)


def _penalise(logits: Tensor, items: Tensor, rows: Tensor, positions: Tensor, tables: RowTables) -> None:
    vocab_size = logits.shape[1]
    places = torch.arange(int(positions.max()), device=rows.device)
    tokens = tables.token_ids[rows, : len(places)]
    is_seen = (places < positions) & (tokens >= 0)
    is_output = (places >= tables.prompt_length[rows, None])[is_seen]
    pairs = (torch.arange(len(items), device=rows.device)[:, None] * vocab_size + tokens)[is_seen]
    pairs, inverse = pairs.unique(return_inverse=True)
    counts = logits.new_zeros(len(pairs)).index_add_(0, inverse, is_output.float())

    owner = pairs // vocab_size
    tokens = pairs % vocab_size
    rows = rows[owner]
    values = logits[items[owner], tokens]
    repetition = tables.repetition_penalty[rows]
    values = torch.where(values > 0, values / repetition, values * repetition)
    values -= tables.frequency_penalty[rows] * counts + tables.presence_penalty[rows] * (counts > 0)
    logits[items[owner], tokens] = values
