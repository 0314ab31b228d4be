"""Finds the rows of a step that start with the same blocks, so that full attention reads those once."""

import math

import numpy as np

from tokenmill.core.step import RowStart, Step
from tokenmill.kernels.attention_work import MIN_SHARERS, SharedPrefix, Sharing

_STRIDE_TOKENS = 128  # prefixes are compared at about this interval
_MIN_SAVED_TOKENS = 4096  # for less, the extra kernel costs more than it saves
_NO_BLOCK = -1


class Prefixes:
    def __init__(self, num_rows: int, max_model_len: int, block_size: int) -> None:
        self._block_size = block_size
        self._stride_blocks = math.ceil(_STRIDE_TOKENS / block_size)
        self._stride = self._stride_blocks * block_size
        # Each row's full blocks. One stands for all tokens up to its end, since only the prefix cache gives it to two.
        self._blocks = np.empty((num_rows, (max_model_len // self._stride + 2) * self._stride_blocks), np.int32)
        self._marks = self._blocks[:, self._stride_blocks - 1 :: self._stride_blocks]
        self._last_items: tuple[list[int], list[int]] = ([], [])
        self._last_sharing: Sharing = []

    def find(self, step: Step) -> Sharing:
        """Call this for every step. Each decoding row joins the longest prefix that enough others have."""
        for start in step.new_rows:
            self._mark(start)
        items = (step.rows, step.counts)
        if step.new_rows or items != self._last_items:
            self._last_items = items
            self._last_sharing = self._group(step) if len(step.rows) >= MIN_SHARERS else []
        return self._last_sharing

    def _mark(self, start: RowStart) -> None:
        full_blocks = start.blocks[0][: len(start.token_ids) // self._block_size]
        self._blocks[start.row, : len(full_blocks)] = full_blocks
        self._blocks[start.row, len(full_blocks) :] = _NO_BLOCK

    def _group(self, step: Step) -> Sharing:
        rows = np.array(step.rows)
        starts = np.array(step.starts)
        items = np.flatnonzero(np.array(step.counts) == 1)
        items = items[_is_common(self._marks[rows[items], 0])]
        if not len(items):
            return []
        marks = self._marks[rows[items], : starts[items].max() // self._stride]
        is_computed = np.arange(1, marks.shape[1] + 1) * self._stride <= starts[items, None]
        depths = (_is_common(marks) & is_computed).cumprod(1).sum(1)  # each item's leading strides that are common

        sharers = np.flatnonzero(depths)
        items = items[sharers]
        depths = depths[sharers]
        last_blocks = marks[sharers, depths - 1]
        blocks, firsts, counts = np.unique(last_blocks, return_index=True, return_counts=True)
        sharing = []
        for block, first, count in zip(blocks, firsts, counts, strict=True):
            if count >= MIN_SHARERS:
                members = items[last_blocks == block]
                sharing.append(SharedPrefix(members, self._exact_length(rows[members], starts[members], depths[first])))
        num_saved = sum((len(prefix.items) - 1) * prefix.length for prefix in sharing)
        return sharing if num_saved >= _MIN_SAVED_TOKENS else []

    def _exact_length(self, rows: np.ndarray, starts: np.ndarray, num_strides: int) -> int:
        """Add the blocks of the next stride that all of these rows have too."""
        first = num_strides * self._stride_blocks
        end = min(first + self._stride_blocks, starts.min() // self._block_size)
        blocks = self._blocks[rows, first:end]
        is_common = (blocks == blocks[0]).all(0) & (blocks[0] != _NO_BLOCK)
        return int(first + is_common.cumprod().sum()) * self._block_size


def _is_common(blocks: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(blocks, return_inverse=True, return_counts=True)
    return (counts[inverse].reshape(blocks.shape) >= MIN_SHARERS) & (blocks != _NO_BLOCK)
