"""Chooses where a prompt goes: to whoever has seen most of it, unless they are clearly busier than another."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping

_MAX_CHUNKS_PER_PROMPT = 2048  # bounds the time of a choice, and what one prompt can evict
# A destination is clearly busier once its load passes the least load times the factor, plus the margin.
_LOAD_FACTOR = 1.25
_LOAD_MARGIN = 2


class Turns:
    """Chooses the least busy destination. Equals take turns, so that light traffic fills every cache."""

    def __init__(self) -> None:
        self._turns = itertools.count()
        self._last_turn: dict[int, int] = {}

    def choose(self, candidates: int, loads: Mapping[int, int]) -> int:
        """`candidates` has one bit for each key of `loads` that may be chosen."""
        finalists = (index for index in loads if candidates & (1 << index))
        chosen = min(finalists, key=lambda index: (loads[index], self._last_turn.get(index, -1)))
        self._last_turn[chosen] = next(self._turns)
        return chosen


class Affinity:
    """It remembers what it sent where, which is only a guess at what is cached there."""

    def __init__(self, max_chunks: int = 1 << 17) -> None:
        self._max_chunks = max_chunks
        self._seen_by: OrderedDict[int, int] = OrderedDict()  # a prefix's hash to one bit per destination
        self._turns = Turns()

    def choose(self, namespace: Hashable, chunks: Iterable[Hashable], loads: Mapping[int, int]) -> int:
        """Return a key of `loads`, and remember the prompt there. Prompts match only within a namespace."""
        hashes = _prefix_hashes(namespace, chunks)
        candidates = not_too_busy(loads)
        for prefix in hashes:
            holders = candidates & self._seen_by.get(prefix, 0)
            if not holders:
                break
            candidates = holders
        chosen = self._turns.choose(candidates, loads)
        self._remember(hashes, chosen)
        return chosen

    def _remember(self, hashes: list[int], destination: int) -> None:
        for prefix in reversed(hashes):  # so that a prompt is forgotten from its end
            holders = self._seen_by.pop(prefix, 0)
            self._seen_by[prefix] = holders | (1 << destination)
        while len(self._seen_by) > self._max_chunks:
            self._seen_by.popitem(last=False)


def not_too_busy(loads: Mapping[int, int]) -> int:
    """Return one bit for each destination that is not clearly busier than another."""
    max_load = min(loads.values()) * _LOAD_FACTOR + _LOAD_MARGIN
    return sum(1 << index for index, load in loads.items() if load <= max_load)


def _prefix_hashes(namespace: Hashable, chunks: Iterable[Hashable]) -> list[int]:
    """Python's hash will do, since a collision costs no more than a cache miss."""
    hashes = []
    prefix = hash(namespace)
    for chunk in itertools.islice(chunks, _MAX_CHUNKS_PER_PROMPT):
        prefix = hash((prefix, chunk))
        hashes.append(prefix)
    return hashes
