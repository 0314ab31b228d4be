"""Everything that a worker keeps of sequences, for its model and for a drafter."""

import itertools

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.config import BlockLayout, EngineConfig
from tokenmill.core.step import Step
from tokenmill.kernels.transfer import upload
from tokenmill.models.cache_plan import CachePlan, LayerCache
from tokenmill.worker.cache.arena import Arena
from tokenmill.worker.cache.states import States


class ModelCache:
    def __init__(self, plan: CachePlan, arena: Arena, states: States | None, num_rows: int) -> None:
        self._plan = plan
        self.arena = arena
        self.states = states
        self.state_lengths = torch.zeros(num_rows, dtype=torch.int32, device=arena.slabs.device)
        self.layers = self._list_layers()

    def allocate(self, num_blocks: int, num_rows: int) -> None:
        self.arena.allocate(num_blocks)
        if self.states:
            self.states.allocate(num_rows)
        self.layers = self._list_layers()

    def _list_layers(self) -> list[LayerCache]:
        layers: list[LayerCache] = []
        for index, layer in enumerate(self._plan.layers):
            if layer.group is None and self.states:
                layers.append(self.states.layer(self._plan.place_of(index)))
            else:
                layers.append(self.arena.layer(index))
        return layers


class Storage:
    """A drafter has an arena of its own, in which it uses the first group's blocks. Snapshots all go to the model's."""

    def __init__(
        self, config: EngineConfig, dtype: torch.dtype, device: torch.device, num_rows: int, max_drafts: int
    ) -> None:
        self._dtype = dtype
        self._cache_dtype = getattr(torch, config.kv_cache_dtype) if config.kv_cache_dtype else dtype
        self._block_size = config.block_size
        self._num_rows = num_rows
        self._max_drafts = max_drafts
        self.device = device
        self.caches: list[ModelCache] = []  # the model's, and then a drafter's
        self.windows: tuple[int | None, ...] = ()

    def add(self, plan: CachePlan) -> ModelCache:
        if self.caches:
            plan = plan.in_one_group()
            self.windows = (None, *self.windows[1:])
        else:
            self.windows = plan.windows
        arena = Arena(plan, self._cache_dtype, self.device, self._block_size)
        states = None
        if plan.state_shape:
            home = self.caches[0].arena if self.caches else arena
            num_layers = plan.count(group=None)
            states = States(plan.state_shape, plan.first_key_head, num_layers, self._dtype, self._max_drafts, home)
        self.caches.append(ModelCache(plan, arena, states, self._num_rows))
        return self.caches[-1]

    @property
    def block_bytes(self) -> int:
        return sum(cache.arena.block_bytes for cache in self.caches)

    @property
    def row_bytes(self) -> int:
        return sum(cache.states.row_bytes for cache in self.caches if cache.states)

    @property
    def num_snapshot_blocks(self) -> int:
        return sum(cache.states.num_blocks for cache in self.caches if cache.states)

    @property
    def layouts(self) -> tuple[BlockLayout, ...]:
        """One for each group, and last a snapshot's."""
        layouts = []
        for group in range(len(self.windows)):
            caches = self.caches[:1] if group else self.caches
            layouts.append(BlockLayout(*(cache.arena.sections(group) for cache in caches)))
        snapshot = BlockLayout(*(cache.states.sections if cache.states else () for cache in self.caches))
        return (*layouts, snapshot)

    def allocate(self, num_blocks: int, num_rows: int) -> None:
        for cache in self.caches:
            cache.allocate(num_blocks, num_rows)
        if self.device.type == "cuda":
            for cache in self.caches[1:]:  # a drafter that has rested reads slots that it never wrote
                cache.arena.slabs.zero_()

    def start_rows(self, step: Step) -> None:
        """Give each new row the state of its snapshot. Without one, its length of 0 stands for zeros."""
        caches = [cache for cache in self.caches if cache.states]
        if not caches or not step.new_rows:
            return
        starts = np.array([(start.row, start.num_computed) for start in step.new_rows])
        rows, lengths = upload(starts, self.device).T
        for cache in caches:
            cache.state_lengths[rows] = lengths.int()
        for start in step.new_rows:
            for states, blocks in self.split_snapshot(start.snapshot):
                states.restore(start.row, start.num_computed, blocks)

    def save_snapshots(self, step: Step) -> None:
        for save in step.saves:
            for states, blocks in self.split_snapshot(save.blocks):
                states.save(save.row, save.length, blocks)

    def split_snapshot(self, blocks: tuple[int, ...]) -> list[tuple[States, Tensor]]:
        """Pair each model's states with their blocks. Some may be left over, which only another rank needs."""
        if not blocks:
            return []
        all_states = [cache.states for cache in self.caches if cache.states and cache.states.num_blocks]
        ends = list(itertools.accumulate(states.num_blocks for states in all_states))
        parts = upload(np.array(blocks), self.device).tensor_split(ends)
        return list(zip(all_states, parts, strict=False))
