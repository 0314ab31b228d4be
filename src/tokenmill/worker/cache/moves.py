"""Copies blocks and snapshots between the device and the host, as `BlockLayout` describes them."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.step import SNAPSHOT, Place, Step
from tokenmill.kernels.transfer import download, upload
from tokenmill.worker.cache.storage import Storage

_PIECE_BYTES = 64 << 20  # bounds the device memory that a move takes


def move_blocks(step: Step, storage: Storage) -> Callable[[], list[bytes]]:
    """Queue the step's reads and writes. Call the result for what was read, once the device has caught up."""
    if not step.read_blocks and not step.write_blocks:
        return list
    reads = [(places, _read(storage, places)) for places in _in_pieces(step.read_blocks, storage)]
    for places in _in_pieces(step.write_blocks, storage):
        contents = np.stack([np.frombuffer(step.write_blocks[place], np.uint8) for place in places])
        _write(storage, places, upload(contents, storage.device))

    def collect() -> list[bytes]:
        by_place = {place: row for places, data in reads for place, row in zip(places, data.numpy(), strict=True)}
        return [by_place[place].tobytes() for place in step.read_blocks]

    return collect


def _in_pieces(places: Iterable[Place], storage: Storage) -> list[list[Place]]:
    """A piece is one snapshot, or blocks of one group."""
    by_group: dict[int, list[Place]] = {}
    for place in places:
        by_group.setdefault(place.group, []).append(place)
    pieces = []
    for group, alike in by_group.items():
        size = 1 if group == SNAPSHOT else max(_PIECE_BYTES // storage.block_bytes, 1)
        pieces += [alike[first : first + size] for first in range(0, len(alike), size)]
    return pieces


def _read(storage: Storage, places: list[Place]) -> Tensor:  # -> [len(places), bytes]
    group = places[0].group
    if group == SNAPSHOT:
        parts = [states.read_snapshot(blocks)[None] for states, blocks in storage.split_snapshot(places[0].blocks)]
    else:
        index = _index(storage, places)
        parts = [view[index].flatten(1) for view in storage.by_block(group)]
    if not parts:  # this stage has no recurrent layer
        return torch.empty(1, 0, dtype=torch.uint8)
    return download(torch.cat(parts, dim=1))


def _write(storage: Storage, places: list[Place], data: Tensor) -> None:
    group = places[0].group
    if group == SNAPSHOT:
        shares = storage.split_snapshot(places[0].blocks)
        parts = data[0].split([states.snapshot_bytes for states, _ in shares])
        for (states, blocks), part in zip(shares, parts, strict=True):
            states.write_snapshot(blocks, part)
        return
    index = _index(storage, places)
    views = storage.by_block(group)
    parts = data.split([math.prod(view.shape[1:]) for view in views], dim=1)
    for view, part in zip(views, parts, strict=True):
        view[index] = part.unflatten(1, view.shape[1:])


def _index(storage: Storage, places: list[Place]) -> Tensor:
    return upload(np.array([place.blocks[0] for place in places]), storage.device)
