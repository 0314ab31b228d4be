"""Finds the longest prefix from which every group of layers can go on. Lengths are counted in blocks."""

import itertools
from collections.abc import Callable

from tokenmill.core.config import Capacity
from tokenmill.core.step import SNAPSHOT
from tokenmill.engine.cache.keys import key_of, keys_of


class PrefixSearch:
    def __init__(self, capacity: Capacity, is_cached: Callable[[bytes], bool]) -> None:
        self._windows = capacity.windows
        self._block_size = capacity.block_size
        self._has_state = capacity.num_snapshot_blocks > 0
        self._is_cached = is_cached

    def first_needed(self, group: int, position: int) -> int:
        """Return the first block that a group reads, to compute the token at `position`."""
        window = self._windows[group]
        return max(position - window + 1, 0) // self._block_size if window else 0

    def keys(self, hashes: list[bytes], length: int) -> list[bytes]:
        """Return all that a hit of this length needs: its snapshot, and then each group's blocks in order."""
        firsts = [self.first_needed(group, length * self._block_size) for group in range(len(self._windows))]
        keys = [key_of(hashes[length - 1], SNAPSHOT)] if self._has_state and length else []
        for group, first in enumerate(firsts):
            keys += keys_of(hashes[first:length], group)
        return keys

    def longest_attention_hit(self, hashes: list[bytes]) -> int:
        """Return how far keys and values reach, whether or not a snapshot is there."""
        length = len(hashes)
        for group, window in enumerate(self._windows):
            if window is None:
                length = len(list(itertools.takewhile(self._is_cached, keys_of(hashes[:length], group))))
        return self._cover_windows(hashes, length)

    def longest_hit(self, hashes: list[bytes], attention_hit: int) -> int:
        length = attention_hit
        while self._has_state and length and not self._is_cached(key_of(hashes[length - 1], SNAPSHOT)):
            length = self._cover_windows(hashes, self._last_snapshot(hashes, length))
        return length

    def _last_snapshot(self, hashes: list[bytes], length: int) -> int:
        while length and not self._is_cached(key_of(hashes[length - 1], SNAPSHOT)):
            length -= 1
        return length

    def _cover_windows(self, hashes: list[bytes], length: int) -> int:
        """A miss says nothing of longer lengths, so search down: each gap in a window is the next length to try."""
        while (gap := self._find_gap(hashes, length)) is not None:
            length = gap
        return length

    def _find_gap(self, hashes: list[bytes], length: int) -> int | None:
        for group, window in enumerate(self._windows):
            if window:
                for index in reversed(range(self.first_needed(group, length * self._block_size), length)):
                    if not self._is_cached(key_of(hashes[index], group)):
                        return index
        return None
