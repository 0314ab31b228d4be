"""The bytes in which peers exchange blocks, which are the same under any parallel sizes.

A parcel has the model's part of all its blocks, and then, if both peers have the same one, the drafter's. Each part is
cut into runs, which are a snapshot or neighbouring blocks of one group. A run has one array for each section of its
layout, [heads, layers, blocks, head_bytes]. So what a rank holds of it is a few long stretches.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

from msgspec import Struct

from tokenmill.core.config import BlockLayout
from tokenmill.core.step import SNAPSHOT, Place


class Region(NamedTuple):
    """One section of a run."""

    span: slice  # of the parcel's bytes
    shape: tuple[int, int, int, int]
    own: tuple[slice, slice]  # a rank's heads and layers


class Run(NamedTuple):
    is_drafters: bool
    places: list[Place]
    regions: list[Region]


class Share(Struct, frozen=True):
    """What one rank holds of whole blocks. The layouts are by group, and last a snapshot's."""

    whole: tuple[BlockLayout, ...]
    own: tuple[BlockLayout, ...]

    @classmethod
    def alone(cls, layouts: tuple[BlockLayout, ...]) -> Self:
        """For parcels that hold nothing but what this rank does."""
        return cls(layouts, layouts)

    def runs(self, places: list[Place]) -> Iterator[Run]:
        """Yield those of which the rank has a part."""
        end = 0
        for is_drafters, alike in itertools.product((False, True), list(_cut_into_runs(places))):
            whole, own = (layouts[alike[0].group] for layouts in (self.whole, self.own))
            sections = (whole.drafter, own.drafter) if is_drafters else (whole.model, own.model)
            regions = []
            for section, part in itertools.zip_longest(*sections):
                start = end
                end += section.num_bytes * len(alike)
                if part:
                    shape = section.num_heads, section.num_layers, len(alike), section.head_bytes
                    heads = slice(part.first_head - section.first_head, part.end_head - section.first_head)
                    layers = slice(part.first_layer, part.first_layer + part.num_layers)
                    regions.append(Region(slice(start, end), shape, (heads, layers)))
            if any(part.num_bytes for part in sections[1]):
                yield Run(is_drafters, alike, regions)


def _cut_into_runs(places: list[Place]) -> Iterator[list[Place]]:
    for group, alike in itertools.groupby(places, key=lambda place: place.group):
        if group == SNAPSHOT:
            yield from ([place] for place in alike)
        else:
            yield list(alike)
