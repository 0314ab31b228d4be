"""Turns a step into the tensors of a Batch, at fixed addresses that CUDA graphs can rely on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from tokenmill.core.step import Step
from tokenmill.kernels.attention_work import PIECE_WIDTH, AttentionWork, Sharing
from tokenmill.kernels.batch import NO_ROW, Batch, RowTables
from tokenmill.worker.transfer import staged


class Shape(NamedTuple):
    """The sizes that a step is padded to."""

    num_tokens: int
    num_items: int  # and draws
    decodes_only: bool
    has_loras: bool = False
    shares: bool = False  # it has room for the attention of shared prefixes
    trims: bool = False  # see Batch


class StepInputs:
    def __init__(self, largest: Shape, tables: RowTables, block_size: int, work: AttentionWork | None) -> None:
        self._tables, self._block_size, self._work = tables, block_size, work
        self._single_work = work and replace(work, max_short=1, piece_tokens=1)
        self.can_share = work is not None and work.group <= work.tile_queries
        self._device = tables.length.device
        self._offsets: dict[str, int] = {}
        size = 0
        for name, length in self._lengths(largest._replace(shares=True)).items():
            self._offsets[name] = size
            size += -(-length // 4) * 4
        # What the host sends shares one buffer, so that it travels in one copy.
        self._words = self._zeros(size)
        self._token_ids, self._positions, self._slots = (self._zeros(largest.num_tokens) for _ in range(3))
        self._next_positions = self._zeros(largest.num_items)

    def write(self, step: Step, shape: Shape, sharing: Sharing | None = None) -> None:
        """Send `step` to the device, padded so that `batch` may view it in `shape` or with fewer items."""
        lengths = self._lengths(shape)
        last = "decode_work" if shape.decodes_only else "prefill_work"
        words = np.zeros(self._offsets[last] + lengths[last], np.int32)
        host = {name: words[offset : offset + lengths[name]] for name, offset in self._offsets.items()}

        num_items = len(step.rows)
        rows, counts = np.array(step.rows, np.int32), np.array(step.counts, np.int32)
        ends = np.cumsum(counts, dtype=np.int32)
        host["rows"][:num_items], host["rows"][num_items:] = rows, NO_ROW
        host["ends"][:num_items], host["ends"][num_items:] = ends, ends[-1] if num_items else 0
        draw_rows, draw_tokens, draw_ends = rows, ends - 1, np.arange(1, num_items + 1)
        if step.drafting:
            first_draws = np.array(step.first_draws())
            items, draw_ends = np.repeat(np.arange(num_items), np.diff(first_draws)), first_draws[1:]
            draw_rows, draw_tokens = rows[items], (ends - draw_ends)[items].astype(np.int32)
            draw_tokens += np.arange(len(items), dtype=np.int32)
        num_draws = len(draw_rows)
        host["draw_ends"][:num_items], host["draw_ends"][num_items:] = draw_ends, num_draws
        host["draw_rows"][:num_draws], host["draw_rows"][num_draws:] = draw_rows, NO_ROW
        host["draw_tokens"][:num_draws] = draw_tokens
        host["actions"][:num_items] = step.actions
        host["merge_work"][:] = -1
        if work := self._work_for(shape):
            items, is_short = (
                np.stack([rows, ends - counts, counts, np.array(step.starts, np.int32)]),
                counts <= work.max_short,
            )
            shared = None
            if sharing and shape.shares:
                pieces, sharers, shared = work.shared(rows, ends - counts, sharing)
                host["shared_work"][: pieces.size], host["sharers"][: len(sharers)] = pieces.ravel(), sharers
            short = items[:, is_short]
            pieces, merges = work.decode(
                short[0], short[1], short[2], short[3], None if shared is None else shared[is_short]
            )
            host["decode_work"][: pieces.size], host["merge_work"][: len(merges)] = pieces.ravel(), merges
            if not shape.decodes_only:
                pieces = work.prefill(*items[:, ~is_short])
                host["prefill_work"][: pieces.size] = pieces.ravel()
        self._words[: len(words)].copy_(staged(words, self._device), non_blocking=True)

    def batch(self, shape: Shape) -> Batch:
        views = {name: self._words[self._offsets[name] :][:length] for name, length in self._lengths(shape).items()}
        for name in ("shared_work", "decode_work", "prefill_work"):
            views[name] = views[name].view(-1, PIECE_WIDTH)
        return Batch(
            tables=self._tables,
            block_size=self._block_size,
            token_ids=self._token_ids[: shape.num_tokens],
            positions=self._positions[: shape.num_tokens],
            slots=self._slots[: shape.num_tokens],
            next_positions=self._next_positions[: shape.num_items],
            piece_tokens=work.piece_tokens if (work := self._work_for(shape)) else 1,
            trims=shape.trims,
            memo={},
            **views,
        )

    def _lengths(self, shape: Shape) -> dict[str, int]:
        lengths = dict.fromkeys(("rows", "ends", "draw_ends", "draw_rows", "draw_tokens", "actions"), shape.num_items)
        lengths |= {"sharers": 0, "shared_work": 0, "merge_work": 0, "decode_work": 0, "prefill_work": 0}
        if work := self._work_for(shape):
            lengths["merge_work"] = work.max_merge(shape.num_items, shape.num_tokens, shape.shares)
            if shape.shares:
                lengths["sharers"], lengths["shared_work"] = (
                    shape.num_items,
                    work.max_shared(shape.num_items) * PIECE_WIDTH,
                )
            lengths["decode_work"] = work.max_decode(shape.num_items, shape.num_tokens) * PIECE_WIDTH
            if not shape.decodes_only:
                lengths["prefill_work"] = work.max_prefill(shape.num_items, shape.num_tokens) * PIECE_WIDTH
        return lengths

    def _work_for(self, shape: Shape) -> AttentionWork | None:
        return self._single_work if shape.decodes_only else self._work

    def _zeros(self, length: int) -> torch.Tensor:
        return torch.zeros(length, dtype=torch.int32, device=self._device)
