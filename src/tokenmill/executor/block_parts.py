"""Joins the ranks' parts of cache blocks, and splits them again. A whole block is the same under any parallel sizes."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.config import BlockLayout, Section
from tokenmill.core.step import Place

Bytes = NDArray[np.uint8]


class BlockParts:
    def __init__(self, layouts: list[tuple[BlockLayout, ...]], num_per_stage: int) -> None:  # by rank and group
        self._groups = [_GroupParts(list(by_rank), num_per_stage) for by_rank in zip(*layouts, strict=True)]
        self.whole = tuple(group.whole for group in self._groups)

    def part(self, places: list[Place], whole: memoryview, rank: int) -> memoryview:
        runs = [np.hstack([_flat(view) for view in views]).ravel() for views in self._views(places, whole, rank)]
        return np.concatenate(runs).data

    def fill_in(self, places: list[Place], whole: memoryview, rank: int, part: memoryview) -> None:
        rest = np.frombuffer(part, np.uint8)
        for views in self._views(places, whole, rank):
            run, rest = np.split(rest, [sum(view.size for view in views)])
            columns = run.reshape(len(views[0]), -1)
            for view in views:
                section, columns = np.hsplit(columns, [view[0].size])
                view[:] = section.reshape(view.shape)

    def _views(self, places: list[Place], whole: memoryview, rank: int) -> Iterator[list[Bytes]]:
        """For each run of one group's blocks, yield a rank's part of each section."""
        rest = np.frombuffer(whole, np.uint8)
        for group, run in itertools.groupby(places, key=lambda place: place.group):
            shape = len(list(run)), self.whole[group].num_bytes
            blocks, rest = np.split(rest, [shape[0] * shape[1]])
            yield self._groups[group].views(blocks.reshape(shape), rank) or [np.empty((shape[0], 0), np.uint8)]


class _GroupParts:
    """For the blocks of one group, or for snapshots."""

    def __init__(self, layouts: list[BlockLayout], num_per_stage: int) -> None:  # layouts: by rank
        last = layouts[-1]  # only the last stage has a drafter
        self._sections = [layout.model + layout.drafter for layout in layouts]
        self._earlier_stages = [
            self._sections[: rank - rank % num_per_stage : num_per_stage] for rank in range(len(layouts))
        ]
        whole = [
            Section(self._first_layer(-1, index) + section.num_layers, 0, section.end_head, section.head_bytes)
            for index, section in enumerate(self._sections[-1])
        ]
        self.whole = BlockLayout(model=tuple(whole[: len(last.model)]), drafter=tuple(whole[len(last.model) :]))

    def views(self, blocks: Bytes, rank: int) -> list[Bytes]:
        """Return a rank's layers and heads in each section that it has."""
        whole_sections = _split(blocks, self.whole.model + self.whole.drafter)
        views = []
        for index, section in enumerate(self._sections[rank]):
            first = self._first_layer(rank, index)
            layers = whole_sections[index][:, first : first + section.num_layers]
            views.append(layers[:, :, section.first_head : section.end_head])
        return views

    def _first_layer(self, rank: int, index: int) -> int:
        return sum(sections[index].num_layers for sections in self._earlier_stages[rank] if index < len(sections))


def _split(blocks: Bytes, sections: tuple[Section, ...]) -> list[Bytes]:
    arrays = []
    for section in sections:
        shape = (len(blocks), section.num_layers, section.end_head - section.first_head, section.head_bytes)
        arrays.append(blocks[:, : section.num_bytes].reshape(shape))
        blocks = blocks[:, section.num_bytes :]
    return arrays


def _flat(view: Bytes) -> Bytes:
    return view.reshape(len(view), view[0].size)
