"""The keys that sparse attention sees. To the attention kernels, each token is then a request with one-slot blocks."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels import attention_work as fields
from tokenmill.kernels.attention_work import AttentionWork
from tokenmill.kernels.batch import Batch

MAX_SCORES = 1 << 27  # that an indexer keeps at once on a GPU, so that a long step of long contexts is taken in parts


class KeyNorm(NamedTuple):
    gain: Tensor
    bias: Tensor
    eps: float


class Selection(NamedTuple):
    """A token that pads the step has slot 0 alone."""

    slots: Tensor  # [num_tokens, top_k], int32, in the order of their positions
    last: Tensor  # [num_tokens], int32: the index of each token's last slot


def rows_by_token(batch: Batch) -> Tensor:  # [num_tokens], int32; undefined for the tokens that pad the step
    return batch.once(_find_rows, batch)


def as_batch(selection: Selection, batch: Batch, work: AttentionWork | None) -> Batch:
    """Attention reads these tables before it awaits its inputs, so another kernel must run between the two."""
    bare = batch.once(_token_by_token, selection, batch.slots, work)
    return replace(bare, tables=replace(bare.tables, blocks=selection.slots, length=selection.last), memo={})


def _find_rows(batch: Batch) -> Tensor:
    tokens = torch.arange(len(batch.slots), dtype=torch.int32, device=batch.slots.device)
    items = torch.searchsorted(batch.ends, tokens, right=True).clamp_(max=len(batch.ends) - 1)
    return batch.rows[items]


def _token_by_token(selection: Selection, slots: Tensor, work: AttentionWork | None) -> Batch:
    num_tokens, top_k = selection.slots.shape
    ends = torch.arange(1, num_tokens + 1, dtype=torch.int32, device=slots.device)
    bare = Batch.bare(selection.slots, selection.last, ends, slots=slots)
    return _with_pieces(bare, work, top_k) if work else bare


def _with_pieces(batch: Batch, work: AttentionWork, top_k: int) -> Batch:
    """All tokens cost about the same, so the pieces need nothing from the host."""
    tokens = batch.rows
    num_splits = max(min(work.num_shares // len(tokens), top_k // fields.MIN_SPLIT_TOKENS, work.max_splits), 1)
    pieces = tokens.new_zeros(len(tokens), num_splits, fields.PIECE_WIDTH)
    pieces[..., fields.ROW] = tokens[:, None]
    pieces[..., fields.FIRST_TOKEN] = tokens[:, None]
    pieces[..., fields.NUM_TOKENS].fill_(1)
    pieces[..., fields.SPLIT] = torch.arange(num_splits, device=tokens.device)
    pieces[..., fields.NUM_SPLITS].fill_(num_splits)
    merges = tokens * num_splits if num_splits > 1 else tokens[:0]
    return replace(batch, decode_work=pieces.flatten(0, 1), merge_work=merges)
