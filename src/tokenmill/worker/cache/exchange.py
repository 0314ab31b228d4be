"""Copies blocks and snapshots to and from the form in which peers exchange them, which `BlockLayout` describes."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.step import SNAPSHOT, Place
from tokenmill.kernels.transfer import PIECE_BYTES, in_words, upload
from tokenmill.worker.cache.storage import Storage


def count_bytes(storage: Storage, places: list[Place]) -> int:
    layouts = storage.layouts
    return sum(layouts[place.group].num_bytes for place in places)


def read(storage: Storage, places: list[Place], data: memoryview) -> Iterator[int]:
    """Like `write`, this yields the bytes of each piece once it is queued."""
    for piece, on_host in _in_pieces(storage, places, data):
        on_host.copy_(_read(storage, piece), non_blocking=True)
        yield on_host.nbytes


def write(storage: Storage, places: list[Place], data: memoryview) -> Iterator[int]:
    for piece, on_host in _in_pieces(storage, places, data):
        _write(storage, piece, on_host.to(storage.device, non_blocking=True))
        yield on_host.nbytes


def _in_pieces(storage: Storage, places: list[Place], data: memoryview) -> Iterator[tuple[list[Place], Tensor]]:
    """A piece is one snapshot, or blocks of one group. Each comes with its data, [len(piece), bytes]."""
    rest = np.frombuffer(bytearray(data) if data.readonly else data, np.uint8)
    layouts = storage.layouts
    for group, run in itertools.groupby(places, key=lambda place: place.group):
        alike = list(run)
        width = layouts[group].num_bytes
        if not width:  # this stage has no such layer
            continue
        size = 1 if group == SNAPSHOT else max(PIECE_BYTES // width, 1)
        for first in range(0, len(alike), size):
            piece = alike[first : first + size]
            own, rest = np.split(rest, [len(piece) * width])
            yield piece, torch.from_numpy(own.reshape(-1, width))


def _read(storage: Storage, places: list[Place]) -> Tensor:
    group = places[0].group
    if group == SNAPSHOT:
        parts = [states.read_snapshot(blocks)[None] for states, blocks in storage.split_snapshot(places[0].blocks)]
    else:
        index = _index(storage, places)
        views = [view for view in storage.by_block(group) if view.numel()]
        parts = [in_words(view)[0].index_select(0, index).flatten(1).view(torch.uint8) for view in views]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _write(storage: Storage, places: list[Place], data: Tensor) -> None:
    group = places[0].group
    if group == SNAPSHOT:
        shares = storage.split_snapshot(places[0].blocks)
        parts = data[0].split([states.snapshot_bytes for states, _ in shares])
        for (states, blocks), part in zip(shares, parts, strict=True):
            states.write_snapshot(blocks, part)
        return
    index = _index(storage, places)
    views = [view for view in storage.by_block(group) if view.numel()]
    parts = data.split([math.prod(view.shape[1:]) for view in views], dim=1)
    for view, part in zip(views, parts, strict=True):
        target, source = in_words(view, part.unflatten(1, view.shape[1:]))
        target.index_copy_(0, index, source)


def _index(storage: Storage, places: list[Place]) -> Tensor:
    return upload(np.array([place.blocks[0] for place in places]), storage.device)
