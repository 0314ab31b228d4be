"""The blocks of one model."""

import torch
from torch import Tensor

from tokenmill.core.config import Section
from tokenmill.models.cache_plan import CachePlan
from tokenmill.worker.memory import prefer_huge_pages


class Arena:
    """A stack of slabs, each [num_slots, slot_width]. A block is the same slots in all of them.

    A group's first layer uses the first slab, its second the second, and so on. If the layers differ in their slots,
    there is one slab, in which a group's layers lie side by side. Either way, any block can serve any group, and to a
    kernel, a layer's cache is one tensor.
    """

    def __init__(self, plan: CachePlan, dtype: torch.dtype, device: torch.device, block_size: int) -> None:
        self._plan = plan
        self._block_size = block_size
        self._kinds = range(len(plan.kinds))
        widest_group = max(sum(self._widths(group)) for group in range(len(plan.windows)))
        slot_width = plan.kinds[0].width
        num_slabs = max(widest_group // slot_width, 1)
        if len(plan.kinds) > 1:
            slot_width = widest_group
            num_slabs = 1
        self.slabs = torch.zeros(num_slabs, block_size, slot_width, dtype=dtype, device=device)
        self.cell_bytes = block_size * slot_width * dtype.itemsize  # of one block in one slab
        self.block_bytes = num_slabs * self.cell_bytes

    def allocate(self, num_blocks: int) -> None:
        num_slabs, _, slot_width = self.slabs.shape
        # Left uninitialised: no kernel reads a slot before it is written, and a CPU commits pages on first use.
        self.slabs = self.slabs.new_empty(num_slabs, num_blocks * self._block_size, slot_width)
        prefer_huge_pages(self.slabs)

    def layer(self, index: int) -> Tensor:
        group, kind, _ = self._plan.layers[index]
        assert group is not None
        return self._layers(group, kind)[self._plan.place_of(index)]

    def cells(self) -> Tensor:  # [num_slabs, num_blocks, cell_bytes]
        return self.slabs.view(len(self.slabs), -1).view(torch.uint8).unflatten(1, (-1, self.cell_bytes))

    def sections(self, group: int) -> tuple[Section, ...]:
        """One for each kind, even if the group has no such layer on this rank."""
        sections = []
        for index, kind in enumerate(self._plan.kinds):
            head_bytes = self._block_size * kind.width * self.slabs.itemsize // len(kind.kv_heads)
            sections.append(
                Section(self._plan.count(group, index), kind.kv_heads.start, kind.kv_heads.stop, head_bytes)
            )
        return tuple(sections)

    def by_head(self, group: int) -> list[Tensor]:
        """Return a view for each section, [num_kv_heads, num_layers, num_blocks, block_size, keys or values, bytes]."""
        stacks = (self._layers(group, kind).view(torch.uint8) for kind in self._kinds)
        return [stack.unflatten(1, (-1, self._block_size)).movedim(4, 0) for stack in stacks]

    def _widths(self, group: int) -> list[int]:
        """Return how much of a slot the group's layers of each kind take together."""
        return [self._plan.count(group, kind) * self._plan.kinds[kind].width for kind in self._kinds]

    def _layers(self, group: int, kind: int) -> Tensor:  # [num_layers, num_slots, *slot_shape]
        num_layers = self._plan.count(group, kind)
        slot_shape = self._plan.kinds[kind].shape
        if len(self._kinds) == 1:
            return self.slabs[:num_layers].unflatten(2, slot_shape)
        widths = self._widths(group)
        columns = self.slabs[0].narrow(1, sum(widths[:kind]), widths[kind])
        return columns.unflatten(1, (num_layers, *slot_shape)).transpose(0, 1)
