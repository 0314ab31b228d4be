"""Decides whether a step of latent attention expands keys, and sends the device its rounds."""

import numpy as np

from tokenmill.core.step import Step
from tokenmill.kernels import expansion
from tokenmill.kernels.attention_work import PIECE_WIDTH, AttentionWork, Ints, Items
from tokenmill.kernels.batch import Expansion, RowTables
from tokenmill.kernels.transfer import upload


class Expansions:
    def __init__(self, work: AttentionWork | None, tables: RowTables, block_size: int) -> None:
        self._work = work if work and work.latent_heads else None  # other attention never expands
        self._tables = tables
        self._block_size = block_size
        self.planned: Expansion | None = None

    def are_wanted(self, counts: list[int], starts: list[int], is_small: bool) -> bool:
        """Return whether a step with these items is to expand keys."""
        work = self._work
        if work is None or max(counts, default=0) <= work.max_short:
            return False
        items = Items.of([0] * len(counts), counts, starts)
        expanded = items.where(expansion.is_worth_expanding(work, items))
        return len(expanded.rows) > 0 and (not is_small or expansion.outweighs_graph(work, expanded))

    def plan(self, step: Step) -> None:
        """The rows' blocks must be written. Only drafts make a start uncertain, and an item with drafts is short."""
        work = self._work
        assert work
        items = Items.of(step.rows, step.counts, step.starts)
        ends = items.firsts + items.counts
        is_expanded = expansion.is_worth_expanding(work, items)
        rounds = expansion.plan_rounds(items.where(is_expanded), expansion.max_round_keys(work))
        other_work = work.prefill(items.where(~is_expanded & (items.counts > work.max_short)))
        self._send(rounds, other_work, int(ends[~is_expanded].max(initial=0)))

    def plan_largest(self, num_tokens: int) -> bool:
        """For a step of padding, which then takes as much memory as any that expands. Return whether any can."""
        if self._work is None:
            return False
        keys = np.zeros(expansion.max_round_keys(self._work), np.int32)
        padding = np.zeros((1, PIECE_WIDTH), np.int32)
        self._send([expansion.Round(keys, keys, padding)] * 2, padding, num_tokens)
        return True

    def _send(self, rounds: list[expansion.Round], other_work: Ints, num_other_tokens: int) -> None:
        device = self._tables.length.device
        sent = []
        for each in rounds:
            places = np.stack([each.rows, *divmod(each.positions, self._block_size)])
            rows, blocks, offsets = upload(places, device)
            slots = self._tables.blocks[rows, blocks] * self._block_size + offsets
            sent.append((slots, upload(each.pieces, device)))
        self.planned = Expansion(sent, upload(other_work, device), num_other_tokens)
