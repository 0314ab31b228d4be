"""The index of the host tier. The pages themselves are the workers', and each holds one block."""

from collections import OrderedDict

from tokenmill.core.step import Step
from tokenmill.engine.cache.moves import Moves

BlocksByKey = dict[bytes, tuple[int, ...]]  # on the device


class HostBlocks:
    """Moves run in order, so a page may be read, or reused, as soon as the move before that is planned."""

    def __init__(self, num_pages: int, moves: Moves) -> None:
        self.num_pages = num_pages
        self._moves = moves
        self._pages_by_key: OrderedDict[bytes, list[int]] = OrderedDict()  # oldest first
        self._num_touched = 0  # pages from here on were never used
        self._empty: list[int] = []
        self.keys = self._pages_by_key.keys()
        self._loads: dict[int, int] = {}  # of the step being planned: the page for each block

    def load(self, keys: list[bytes], blocks: list[int]) -> None:
        """Have the step being planned fill these blocks. The first of the keys will be kept longest."""
        self._loads.update(zip(blocks, self._pages_of(keys), strict=True))
        for key in reversed(keys):
            self._pages_by_key.move_to_end(key)

    def end_plan(self, step: Step, evicted: BlocksByKey, next_to_go: BlocksByKey) -> None:
        """Save what the step has evicted before anything is loaded over it. Then save ahead, for later steps."""
        room = self._save(step, evicted, self.num_pages - len(self._loads))
        self._moves.add_pages(step, "from_host", list(self._loads), list(self._loads.values()))
        self._loads.clear()
        self._save(step, next_to_go, room)

    def forget_all(self) -> None:
        self._pages_by_key.clear()
        self._empty.clear()
        self._num_touched = 0

    def _save(self, step: Step, blocks: BlocksByKey, room: int) -> int:
        """Save the last of these blocks, as many as fit in `room` pages. Return the room that is left."""
        keys = []
        for key in reversed(blocks):
            if key not in self.keys and len(blocks[key]) <= room:
                room -= len(blocks[key])
                keys.append(key)
        keys.reverse()
        for key in keys:
            self._pages_by_key[key] = [self._take_page() for _ in blocks[key]]
        self._moves.add_pages(step, "to_host", [block for key in keys for block in blocks[key]], self._pages_of(keys))
        return room

    def _pages_of(self, keys: list[bytes]) -> list[int]:
        return [page for key in keys for page in self._pages_by_key[key]]

    def _take_page(self) -> int:
        if self._num_touched < self.num_pages:
            self._num_touched += 1
            return self._num_touched - 1
        if not self._empty:
            _, self._empty = self._pages_by_key.popitem(last=False)
        *self._empty, page = self._empty
        return page
