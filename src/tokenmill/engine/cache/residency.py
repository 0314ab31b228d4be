"""Times the lives of some of the blocks in the prefix cache."""

import random
import time
from collections.abc import Iterable
from dataclasses import dataclass

from tokenmill.core.notes import Notes


@dataclass(slots=True)
class _Life:
    cached_at: float
    used_at: float  # when a request last took it or gave it back


class Residency:
    def __init__(self, share: float, notes: Notes) -> None:
        self._share = share
        self._notes = notes
        self._luck = random.Random()
        self._lives: dict[bytes, _Life] = {}  # by key

    def note_cached(self, key: bytes) -> None:
        if self._luck.random() < self._share:
            now = time.monotonic()
            self._lives[key] = _Life(cached_at=now, used_at=now)

    def note_hit(self, keys: Iterable[bytes]) -> None:
        now = time.monotonic()
        for key in self._lives.keys() & keys:
            self._notes.block_reuse_gaps_s.append(now - self._lives[key].used_at)
            self._lives[key].used_at = now

    def note_released(self, keys: Iterable[bytes]) -> None:
        now = time.monotonic()
        for key in self._lives.keys() & keys:
            self._lives[key].used_at = now

    def note_evicted(self, keys: Iterable[bytes]) -> None:
        now = time.monotonic()
        for key in self._lives.keys() & keys:
            life = self._lives.pop(key)
            self._notes.block_lifetimes_s.append(now - life.cached_at)
            self._notes.block_idle_times_s.append(now - life.used_at)

    def forget(self, keys: Iterable[bytes]) -> None:
        """Blocks that go for another reason than lack of room say nothing about the cache's size."""
        for key in keys:
            self._lives.pop(key, None)
