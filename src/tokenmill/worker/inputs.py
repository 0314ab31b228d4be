"""Turns a step into the tensors of a Batch, at fixed addresses that CUDA graphs can rely on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from tokenmill.core.step import Step
from tokenmill.kernels import recurrence
from tokenmill.kernels.attention_work import PIECE_WIDTH, AttentionWork, Ints, Items, Sharing
from tokenmill.kernels.batch import NO_ROW, Batch, RowTables
from tokenmill.kernels.recurrence import StateTables, StateWork
from tokenmill.kernels.transfer import ALIGNED_WORDS, staged
from tokenmill.worker.expansions import Expansions

_BY_ITEM = ("rows", "ends", "draw_ends", "draw_rows", "draw_tokens", "actions")
_FOR_STATES = ("long_items", "chunks")
_FOR_ATTENTION = ("sharers", "shared_work", "merge_work", "decode_work", "prefill_work")
_PIECES = ("shared_work", "decode_work", "prefill_work")
_BALANCED_TOKENS = 32  # attention is cut up anew whenever the rows have grown by this much

_Lengths = dict[str, int]  # of the lists that the host sends


class Shape(NamedTuple):
    """The sizes that a step is padded to."""

    num_tokens: int
    num_items: int  # and draws
    decodes_only: bool
    has_loras: bool = False
    shares: bool = False  # it has room for the attention of shared prefixes
    trims: bool = False  # see Batch
    expands: bool = False  # likewise; no graph has such a shape


class StepInputs:
    def __init__(
        self,
        largest: Shape,
        tables: RowTables,
        block_size: int,
        works: Sequence[AttentionWork | None],  # for each kind of slot
        later_groups: Sequence[RowTables] = (),
        state_tables: StateTables | None = None,
    ) -> None:
        self._tables = tables
        self._state_tables = state_tables
        self._block_size = block_size
        self._device = tables.length.device
        self._mixed_works = works
        self._decode_works = [work and replace(work, max_short=1, piece_tokens=1) for work in works]
        self.can_share = all(work is not None and work.group <= work.tile_queries for work in works)
        self.expansions = Expansions(works[0], tables, block_size)
        self._written_items: tuple[object, ...] = ()
        self._written_sharing: Sharing | None = None

        # What the host sends shares one buffer, so that it travels in one copy.
        self._offsets: dict[tuple[int, str], int] = {}
        size = 0
        for part, lengths in enumerate(self._lengths(largest._replace(shares=True))):
            for name, length in lengths.items():
                self._offsets[part, name] = size
                size += math.ceil(length / ALIGNED_WORDS) * ALIGNED_WORDS
        self._words = self._zeros(size)
        self._token_ids = self._zeros(largest.num_tokens)
        self._positions = self._zeros(largest.num_tokens)
        self._slots = self._zeros(largest.num_tokens)
        self._later_groups = [(each, self._zeros(largest.num_tokens)) for each in later_groups]  # with their slots
        self._next_positions = self._zeros(largest.num_items)
        self._state_spans = self._zeros(2 * largest.num_items).view(-1, 2)

    def write(self, step: Step, shape: Shape, sharing: Sharing | None = None) -> None:
        """Send `step` to the device, padded so that `batch` may view it in `shape` or with fewer items."""
        if self._is_written(step, shape, sharing):
            return
        lengths = self._lengths(shape)
        last = "decode_work" if shape.decodes_only else "prefill_work"
        words = np.zeros(self._offsets[len(lengths) - 1, last] + lengths[-1][last], np.int32)
        host, *by_kind = self._split(words, lengths)

        items = Items.of(step.rows, step.counts, step.starts)
        rows = items.rows
        counts = items.counts
        ends = items.firsts + counts
        _fill(host["rows"], rows, padding=NO_ROW)
        _fill(host["ends"], ends, padding=ends[-1] if step.rows else 0)
        host["actions"][: len(rows)] = step.actions
        _write_draws(host, step, rows, ends)
        for lists, work in zip(by_kind, self._works_for(shape), strict=True):
            if work:
                _write_attention(lists, work, items, shape, sharing)
        if self._state_tables and not shape.decodes_only:
            long_items = np.flatnonzero(counts > self._state_tables.max_short)
            _fill(host["long_items"], long_items.astype(np.int32), padding=-1)
            _fill(host["chunks"], recurrence.cut_into_chunks(long_items, counts[long_items]).ravel(), padding=-1)
        self._words[: len(words)].copy_(staged(words, self._device), non_blocking=True)

    def _is_written(self, step: Step, shape: Shape, sharing: Sharing | None) -> bool:
        """Most decoding steps are like the last. Their lengths have grown, but those only balance the load."""
        age = step.starts[0] // _BALANCED_TOKENS if step.rows else 0
        items = step.rows, step.counts, step.actions, step.drafting, step.num_drafts, shape, age
        is_same = items == self._written_items and (sharing or None) is self._written_sharing and not step.new_rows
        self._written_items = items
        self._written_sharing = sharing or None
        return is_same

    def batch(self, shape: Shape) -> Batch:
        views, *by_kind = self._split(self._words, self._lengths(shape))
        for lists, work in zip(by_kind, self._works_for(shape), strict=True):
            lists |= {name: lists[name].view(-1, PIECE_WIDTH) for name in _PIECES}
            lists["piece_tokens"] = work.piece_tokens if work else 1
        long_items, chunks = (views.pop(name) for name in _FOR_STATES)
        states = None
        if self._state_tables:
            states = StateWork(self._state_tables, chunks.view(-1, 2), long_items, self._state_spans[: shape.num_items])
        batch = Batch(
            tables=self._tables,
            block_size=self._block_size,
            token_ids=self._token_ids[: shape.num_tokens],
            positions=self._positions[: shape.num_tokens],
            slots=self._slots[: shape.num_tokens],
            next_positions=self._next_positions[: shape.num_items],
            trims=shape.trims,
            expansion=self.expansions.planned if shape.expands else None,
            states=states,
            later_groups=(),
            later_work=tuple(by_kind[1:]),
            memo={},
            **views,
            **by_kind[0],
        )
        if not self._later_groups:
            return batch
        later_groups = (
            replace(batch, tables=tables, slots=slots[: shape.num_tokens], memo={})
            for tables, slots in self._later_groups
        )
        return replace(batch, later_groups=tuple(later_groups))

    def _lengths(self, shape: Shape) -> list[_Lengths]:
        """The first part serves all layers, and each further one the attention over one kind of slot."""
        lengths = dict.fromkeys(_BY_ITEM, shape.num_items) | dict.fromkeys(_FOR_STATES, 0)
        if self._state_tables and not shape.decodes_only:
            lengths["long_items"] = recurrence.max_long_items(shape.num_items, shape.num_tokens)
            lengths["chunks"] = 2 * recurrence.max_chunks(shape.num_items, shape.num_tokens)
        return [lengths, *(_attention_lengths(work, shape) for work in self._works_for(shape))]

    def _split(self, words: Ints | torch.Tensor, parts: list[_Lengths]) -> list[dict[str, Any]]:
        return [
            {name: words[self._offsets[part, name] :][:length] for name, length in lengths.items()}
            for part, lengths in enumerate(parts)
        ]

    def _works_for(self, shape: Shape) -> Sequence[AttentionWork | None]:
        return self._decode_works if shape.decodes_only else self._mixed_works

    def _zeros(self, length: int) -> torch.Tensor:
        return torch.zeros(length, dtype=torch.int32, device=self._device)


def _attention_lengths(work: AttentionWork | None, shape: Shape) -> _Lengths:
    lengths = dict.fromkeys(_FOR_ATTENTION, 0)
    if work is None:
        return lengths
    lengths["merge_work"] = work.max_merge(shape.num_items, shape.num_tokens, shape.shares)
    lengths["decode_work"] = work.max_decode(shape.num_items, shape.num_tokens) * PIECE_WIDTH
    if shape.shares:
        lengths["sharers"] = shape.num_items
        lengths["shared_work"] = work.max_shared(shape.num_items) * PIECE_WIDTH
    if not shape.decodes_only:
        lengths["prefill_work"] = work.max_prefill(shape.num_items, shape.num_tokens) * PIECE_WIDTH
    return lengths


def _write_draws(host: dict[str, Ints], step: Step, rows: Ints, ends: Ints) -> None:
    """An item draws after its last token or, with drafts, after each of its tokens."""
    draw_rows = rows
    draw_tokens = ends - 1
    draw_ends = np.arange(1, len(rows) + 1, dtype=np.int32)
    if step.drafting:
        first_draws = np.array(step.first_draws(), np.int32)
        items = np.repeat(np.arange(len(rows)), np.diff(first_draws))
        draw_rows = rows[items]
        draw_ends = first_draws[1:]
        draw_tokens = (ends - draw_ends)[items] + np.arange(len(items), dtype=np.int32)
    _fill(host["draw_ends"], draw_ends, padding=len(draw_rows))
    _fill(host["draw_rows"], draw_rows, padding=NO_ROW)
    _fill(host["draw_tokens"], draw_tokens)


def _write_attention(
    host: dict[str, Ints], work: AttentionWork, items: Items, shape: Shape, sharing: Sharing | None
) -> None:
    is_short = items.counts <= work.max_short
    prefixes = None
    if sharing and shape.shares:
        shared = work.shared(items, sharing)
        _fill(host["shared_work"], shared.pieces.ravel())
        _fill(host["sharers"], shared.sharers)
        prefixes = shared.prefixes[is_short]
    pieces, merges = work.decode(items.where(is_short), prefixes)
    _fill(host["decode_work"], pieces.ravel())
    _fill(host["merge_work"], merges, padding=-1)
    if not shape.decodes_only:
        _fill(host["prefill_work"], work.prefill(items.where(~is_short)).ravel())


def _fill(target: Ints, values: Ints, padding: int = 0) -> None:
    target[: len(values)] = values
    if padding:  # the buffer starts as zeros
        target[len(values) :] = padding
