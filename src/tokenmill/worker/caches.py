"""One model's KV cache. A drafter's has the same blocks as its target's."""

import math

import torch
from torch import Tensor

from tokenmill.models.base import SlotShape


class Caches(list[Tensor]):
    """A tensor for each layer."""

    def __init__(self, slot_shapes: list[SlotShape], dtype: torch.dtype, device: torch.device, block_size: int) -> None:
        self.block_bytes = sum(map(math.prod, slot_shapes)) * block_size * dtype.itemsize
        self._block_size = block_size
        super().__init__(torch.zeros(block_size, *shape, dtype=dtype, device=device) for shape in slot_shapes)

    def allocate(self, num_blocks: int) -> None:
        # Left uninitialised: no kernel reads a slot before it is written, and a CPU commits pages on first use.
        self[:] = [cache.new_empty(num_blocks * self._block_size, *cache.shape[1:]) for cache in self]

    def by_block(self) -> list[Tensor]:  # each a view, [num_blocks, num_kv_heads, block_size * 2, bytes]
        views = (cache.view(torch.uint8).unflatten(0, (-1, self._block_size)) for cache in self)
        return [view.flatten(1, 2).transpose(1, 2) for view in views]
