"""Finds the rows of a step that start with the same blocks, so that attention reads those once."""

import numpy as np

from tokenmill.core.step import Step
from tokenmill.kernels.attention_work import MIN_SHARERS, Sharing

_STRIDE_TOKENS = 128  # prefixes are compared at about this interval
_MIN_SAVED_TOKENS = 4096  # for less, the extra kernel costs more than it saves


class Prefixes:
    def __init__(self, num_rows: int, max_model_len: int, block_size: int) -> None:
        self._stride_blocks, self._block_size = -(-_STRIDE_TOKENS // block_size), block_size
        self._stride = self._stride_blocks * block_size
        # A block stands for all tokens up to its end, since only the prefix cache gives one to two rows.
        self._marks = np.full((num_rows, max_model_len // self._stride + 1), -1, np.int32)
        self._last: tuple[list[int], list[int], Sharing] = [], [], []

    def find(self, step: Step) -> Sharing:
        """Call this for every step. Each decoding row joins the longest prefix that enough others have."""
        for start in step.new_rows:
            marks = start.blocks[
                self._stride_blocks - 1 : len(start.token_ids) // self._block_size : self._stride_blocks
            ]
            self._marks[start.row, : len(marks)], self._marks[start.row, len(marks) :] = marks, -1
        if step.new_rows or self._last[:2] != (step.rows, step.counts):
            self._last = step.rows, step.counts, self._group(step) if len(step.rows) >= MIN_SHARERS else []
        return self._last[2]

    def _group(self, step: Step) -> Sharing:
        rows, starts = np.array(step.rows), np.array(step.starts)
        items = np.flatnonzero(np.array(step.counts) == 1)
        items = items[_is_common(self._marks[rows[items], 0])]
        if not len(items):
            return []
        marks = self._marks[rows[items], : starts[items].max() // self._stride]
        is_computed = np.arange(1, marks.shape[1] + 1) * self._stride <= starts[items, None]
        depths = (_is_common(marks) & is_computed).cumprod(1).sum(1)
        items, lasts, depths = (
            items[depths > 0],
            marks[np.flatnonzero(depths), depths[depths > 0] - 1],
            depths[depths > 0],
        )
        blocks, firsts, counts = np.unique(lasts, return_index=True, return_counts=True)
        sharing = [
            (items[lasts == block], int(depths[first]) * self._stride)
            for block, first, count in zip(blocks, firsts, counts, strict=True)
            if count >= MIN_SHARERS
        ]
        return sharing if sum((len(own) - 1) * length for own, length in sharing) >= _MIN_SAVED_TOKENS else []


def _is_common(blocks: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(blocks, return_inverse=True, return_counts=True)
    return (counts[inverse].reshape(blocks.shape) >= MIN_SHARERS) & (blocks >= 0)
