"""The recurrent state of every row of one model, and its copies in the arena's blocks."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.core.config import Section
from tokenmill.kernels.recurrence import DeltaShape, DeltaState
from tokenmill.kernels.transfer import in_words, upload
from tokenmill.worker.cache.arena import Arena

_ALIGNED_BYTES = 64


class States:
    """A row has a record, which is what a snapshot holds: all layers' matrices, and then their last inputs.

    Kernels keep the last inputs in a ring, whose size depends on the drafts. The record has them only on their way.
    """

    def __init__(
        self, shape: DeltaShape, first_head: int, num_layers: int, dtype: torch.dtype, max_drafts: int, arena: Arena
    ) -> None:
        self._arena = arena
        self._dtype = dtype
        self._matrices_shape = (num_layers, shape.num_value_heads, shape.key_dim, shape.value_dim)
        self._tail_shape = (num_layers, shape.num_key_heads, shape.num_taps - 1, shape.head_channels)
        self._recent_shape = (num_layers, shape.num_taps + max_drafts, shape.num_key_heads, shape.head_channels)
        self._pending_shape = (num_layers, shape.num_value_heads, max(max_drafts, 1), shape.update_width)

        end_head = first_head + shape.num_key_heads
        self.sections = (
            Section(num_layers, first_head, end_head, shape.group * shape.key_dim * shape.value_dim * 4),
            Section(num_layers, first_head, end_head, math.prod(self._tail_shape[2:]) * dtype.itemsize),
        )
        self.snapshot_bytes = sum(section.num_bytes for section in self.sections)
        self.num_blocks = math.ceil(self.snapshot_bytes / arena.block_bytes)  # of a snapshot
        self.allocate(2)  # for the rehearsal, whose kernels must see the true strides
        self.row_bytes = self._records[0].nbytes + self._recent[0].nbytes + self._pending[0].nbytes

    def allocate(self, num_rows: int) -> None:
        device = self._arena.slabs.device
        record_bytes = math.ceil(self.num_blocks * self._arena.block_bytes / _ALIGNED_BYTES) * _ALIGNED_BYTES
        self._records = torch.empty(num_rows, record_bytes, dtype=torch.uint8, device=device)
        self._recent = torch.zeros(num_rows, *self._recent_shape, dtype=self._dtype, device=device)
        self._pending = torch.zeros(num_rows, *self._pending_shape, dtype=torch.float32, device=device)

    def layer(self, index: int) -> DeltaState:
        matrices = self._records[:, : self.sections[0].num_bytes].view(torch.float32)
        return DeltaState(
            matrices=matrices.unflatten(1, self._matrices_shape)[:, index],
            recent=self._recent[:, index],
            pending=self._pending[:, index],
        )

    def save(self, row: int, length: int, blocks: Tensor) -> None:
        """No token may be pending."""
        self._tail(row).copy_(self._recent[row].index_select(1, self._tail_places(length)))
        self._store(self._records[row], blocks)

    def restore(self, row: int, length: int, blocks: Tensor) -> None:
        cells, record = in_words(self._arena.cells(), self._as_cells(self._records[row]))
        torch.index_select(cells, 1, blocks, out=record)
        self._recent[row].index_copy_(1, self._tail_places(length), self._tail(row))

    def read_snapshot(self, blocks: Tensor) -> Tensor:  # -> [snapshot_bytes]
        [cells] = in_words(self._arena.cells())
        return cells.index_select(1, blocks).view(torch.uint8).flatten()[: self.snapshot_bytes]

    def write_snapshot(self, blocks: Tensor, data: Tensor) -> None:
        self._store(functional.pad(data, (0, self._records.shape[1] - len(data))), blocks)

    def _store(self, record: Tensor, blocks: Tensor) -> None:
        cells, parts = in_words(self._arena.cells(), self._as_cells(record))
        cells.index_copy_(1, blocks, parts)

    def _as_cells(self, record: Tensor) -> Tensor:  # [num_slabs, num_blocks, cell_bytes]
        arena = self._arena
        return record[: self.num_blocks * arena.block_bytes].view(len(arena.slabs), self.num_blocks, arena.cell_bytes)

    def _tail(self, row: int) -> Tensor:  # [num_layers, num_taps - 1, num_key_heads, head_channels]
        data = self._records[row, self.sections[0].num_bytes : self.snapshot_bytes]
        return data.view(self._dtype).view(self._tail_shape).transpose(1, 2)

    def _tail_places(self, length: int) -> Tensor:
        positions = np.arange(length - self._tail_shape[2], length)
        return upload(positions % self._recent_shape[1], self._records.device)
