"""The index of the host tier. The pages themselves are the workers', and each holds one block."""

from collections import OrderedDict

from tokenmill.core.step import Place, Step
from tokenmill.engine.cache.moves import Moves


class HostBlocks:
    """Moves run in order, so a page may be read, or reused, as soon as the move before that is planned."""

    def __init__(self, num_pages: int, moves: Moves) -> None:
        self.num_pages = num_pages
        self._moves = moves
        self._pages_by_key: OrderedDict[bytes, list[int]] = OrderedDict()  # oldest first
        self._num_touched = 0  # pages from here on were never used
        self._empty: list[int] = []
        self._loads: dict[Place, list[int]] = {}  # of the step being planned

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages_by_key

    def load(self, places: dict[bytes, Place]) -> None:
        """Have the step being planned fill the places of these keys, of which the first will be kept longest."""
        for key in reversed(places):
            self._pages_by_key.move_to_end(key)
            self._loads[places[key]] = self._pages_by_key[key]

    def end_plan(self, step: Step, evicted: list[tuple[Place, bytes]], next_to_go: list[tuple[Place, bytes]]) -> None:
        """Save what the step has evicted before anything is loaded over it. Then save ahead, for later steps."""
        loaded = [page for pages in self._loads.values() for page in pages]
        room = self._save(step, evicted, self.num_pages - len(loaded))
        self._moves.add(step, "from_host", list(self._loads), loaded)
        self._loads.clear()
        self._save(step, next_to_go, room)

    def forget_all(self) -> None:
        self._pages_by_key.clear()
        self._empty.clear()
        self._num_touched = 0

    def _save(self, step: Step, blocks: list[tuple[Place, bytes]], room: int) -> int:
        """Save the last of these blocks, as many as fit in `room` pages. Return the room that is left."""
        chosen = {}
        for place, key in reversed(blocks):
            if len(place.blocks) <= room and key not in self and key not in chosen:
                room -= len(place.blocks)
                chosen[key] = place
        keys = list(reversed(chosen))
        for key in keys:
            self._pages_by_key[key] = [self._take_page() for _ in chosen[key].blocks]
        pages = [page for key in keys for page in self._pages_by_key[key]]
        self._moves.add(step, "to_host", [chosen[key] for key in keys], pages)
        return room

    def _take_page(self) -> int:
        if self._num_touched < self.num_pages:
            self._num_touched += 1
            return self._num_touched - 1
        if not self._empty:
            _, self._empty = self._pages_by_key.popitem(last=False)
        *self._empty, page = self._empty
        return page
