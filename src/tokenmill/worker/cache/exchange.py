"""Copies blocks and snapshots to and from the parcels in which peers exchange them."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.parcels import Run, Share
from tokenmill.core.step import SNAPSHOT, Move
from tokenmill.kernels.transfer import PIECE_BYTES, in_words, upload
from tokenmill.worker.cache.pinning import pin
from tokenmill.worker.cache.states import States
from tokenmill.worker.cache.storage import Storage


class Exchange:
    """Parcels lie in the staging memory, where the engine's threads reach them too.

    A rank that was given none is on another machine. Its part of a parcel then travels as the move's `data`.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._share: Share | None = None
        self._on_host = torch.empty(0, dtype=torch.uint8)
        self._on_device = self._on_host

    def stage_in(self, memory: memoryview, share: Share) -> None:
        self._share = share
        self._on_host = torch.frombuffer(memory, dtype=torch.uint8)
        pin(self._on_host, self._storage.device, "kv_buffer_size")

    def stage_on_device(self, register: Callable[[int], bool]) -> int | None:
        if self._storage.device.type != "cuda":
            return None
        try:
            memory = torch.empty_like(self._on_host, device=self._storage.device)
        except torch.OutOfMemoryError:
            return None
        if not register(memory.data_ptr()):
            return None
        self._on_device = memory
        return memory.data_ptr()

    def read(self, move: Move) -> Iterator[int]:
        """Like `write`, this yields the bytes of each piece once it is queued."""
        if not self._share:
            layouts = self._storage.layouts
            move.data = np.zeros(sum(layouts[place.group].num_bytes for place in move.places), np.uint8).data
        for run, parts in self._runs(move):
            if parts is None:
                continue
            if run.places[0].group == SNAPSHOT:
                states, blocks = self._find_snapshot(run)
                views, index = _as_one_block(states, states.read_snapshot(blocks))
            else:
                views, index = self._find_blocks(run)
            for view, part in _in_pieces(views, parts):
                [words] = in_words(view)
                part.copy_(words.index_select(2, index).flatten(3).view(torch.uint8), non_blocking=True)
                yield part.nbytes

    def write(self, move: Move) -> Iterator[int]:
        for run, parts in self._runs(move):
            if run.places[0].group == SNAPSHOT:
                states, blocks = self._find_snapshot(run)
                record = blocks.new_empty(states.snapshot_bytes, dtype=torch.uint8)
                yield from _fill(*_as_one_block(states, record), parts)
                states.write_snapshot(blocks, record)
            else:
                yield from _fill(*self._find_blocks(run), parts)

    def _runs(self, move: Move) -> Iterator[tuple[Run, list[Tensor] | None]]:
        """Pair each run with this rank's part of its sections in the parcel, if the parcel has it."""
        assert move.parcel
        if move.data is not None:
            parcel = torch.from_numpy(
                np.frombuffer(bytearray(move.data) if move.data.readonly else move.data, np.uint8)
            )
        else:
            parcel = (self._on_device if move.parcel.is_on_device else self._on_host)[move.parcel.span]
        for run in (self._share or Share.alone(self._storage.layouts)).runs(move.places):
            if run.is_drafters and not move.parcel.has_drafter:
                yield run, None
            else:
                yield run, [parcel[each.span].view(each.shape)[each.own] for each in run.regions]

    def _find_blocks(self, run: Run) -> tuple[list[Tensor], Tensor]:
        views = self._storage.caches[run.is_drafters].arena.by_head(run.places[0].group)
        return views, upload(np.array([place.blocks[0] for place in run.places]), self._storage.device)

    def _find_snapshot(self, run: Run) -> tuple[States, Tensor]:
        states = self._storage.caches[run.is_drafters].states
        assert states
        return states, dict(self._storage.split_snapshot(run.places[0].blocks))[states]


def _as_one_block(states: States, record: Tensor) -> tuple[list[Tensor], Tensor]:
    """View a snapshot as `Arena.by_head` does a cache, and return the index of its only block."""
    parts = zip(states.sections, record.split([section.num_bytes for section in states.sections]), strict=True)
    views = [part.view(each.num_layers, each.num_heads, 1, each.head_bytes).transpose(0, 1) for each, part in parts]
    return views, record.new_zeros(1, dtype=torch.int64)


def _fill(views: list[Tensor], index: Tensor, parts: list[Tensor] | None) -> Iterator[int]:
    """Without parts, write zeros."""
    if parts is None:
        for view in views:
            view.index_fill_(2, index, 0)
        return
    for view, part in _in_pieces(views, parts):
        words, source = in_words(view, part.to(view.device, non_blocking=True).unflatten(3, view.shape[3:]))
        words.index_copy_(2, index, source)
        yield part.nbytes


def _in_pieces(views: list[Tensor], parts: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut both by heads and layers, so that each piece of a part is contiguous. Only then does a copy not block."""
    for view, part in zip(views, parts, strict=True):
        if not part.numel():
            continue
        num_heads, num_layers = part.shape[:2]
        max_layers = max(PIECE_BYTES // part[0, 0].nbytes, 1)
        max_heads = max(max_layers // num_layers, 1) if part.is_contiguous() else 1
        for head, layer in itertools.product(range(0, num_heads, max_heads), range(0, num_layers, max_layers)):
            piece = slice(head, head + max_heads), slice(layer, layer + max_layers)
            yield view[piece], part[piece]
