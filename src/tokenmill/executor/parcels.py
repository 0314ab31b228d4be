"""Gets peers' parcels to and from several ranks, each of which holds some layers and heads of every block."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tokenmill.core.config import BlockLayout, Section
from tokenmill.core.parcels import Share
from tokenmill.core.step import Move

Layouts = tuple[BlockLayout, ...]  # by group
CAN_SHARE_MEMORY = hasattr(os, "memfd_create")


def find_shares(layouts: list[Layouts], num_per_stage: int) -> list[Share]:
    """Both lists are by rank, within a lane."""
    stages = layouts[::num_per_stage]
    placed = [_after(own, stages[: rank // num_per_stage]) for rank, own in enumerate(layouts)]
    whole = tuple(BlockLayout(_up_to(last.model), _up_to(last.drafter)) for last in placed[-1])
    return [Share(whole, own) for own in placed]


def _after(own: Layouts, earlier_stages: list[Layouts]) -> Layouts:
    """Put a rank's layers after those of the earlier stages, which have no drafter."""
    placed = []
    for layout, *earlier in zip(own, *earlier_stages, strict=True):
        model = [
            replace(section, first_layer=sum(each.model[index].num_layers for each in earlier if each.model))
            for index, section in enumerate(layout.model)
        ]
        placed.append(replace(layout, model=tuple(model)))
    return tuple(placed)


def _up_to(last: tuple[Section, ...]) -> tuple[Section, ...]:
    return tuple(Section(each.first_layer + each.num_layers, 0, each.end_head, each.head_bytes) for each in last)


@contextlib.contextmanager
def shared_memory(num_bytes: int) -> Iterator[str]:
    """Yield a path at which processes can open new memory, which they then keep. /dev/shm is small in a container."""
    descriptor = os.memfd_create("parcels")
    try:
        os.ftruncate(descriptor, num_bytes)
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


def open_shared(path: str) -> memoryview:
    with Path(path).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0))


class Courier:
    """For ranks that cannot reach the engine's memory. Their parts of each parcel travel with steps and results."""

    def __init__(self, num_bytes: int, shares: list[Share]) -> None:
        self._shares = shares
        self.data = np.empty(num_bytes, np.uint8).data

    def with_part(self, move: Move, rank: int) -> Move:
        if move.direction != "from_peer":
            return move
        return replace(move, data=memoryview(b"".join(view.tobytes() for view in self._views(move, rank))))

    def fill_in(self, move: Move, rank: int, part: memoryview) -> None:
        rest = np.frombuffer(part, np.uint8)
        for view in self._views(move, rank):
            own, rest = np.split(rest, [view.size])
            view[:] = own.reshape(view.shape)

    def _views(self, move: Move, rank: int) -> Iterator[NDArray[np.uint8]]:
        assert move.parcel
        parcel = np.frombuffer(self.data[move.parcel.span], np.uint8)
        for run in self._shares[rank].runs(move.places):
            if move.parcel.has_drafter or not run.is_drafters:
                yield from (parcel[each.span].reshape(each.shape)[each.own] for each in run.regions)
