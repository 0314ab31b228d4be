"""Tells the engine of a large thing once, before the first request that names it, and again once nothing holds it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from tokenmill.core.messages import Command

Holder = TypeVar("Holder")


class Introductions(Generic[Holder]):
    def __init__(self, forget: Callable[[bytes], Command]) -> None:
        self._forget = forget
        self._alive: weakref.WeakValueDictionary[bytes, Holder] = weakref.WeakValueDictionary()
        self._known: set[bytes] = set()  # to the engine

    def intern(self, key: bytes, holder: Holder) -> Holder:
        """Return the one object that stands for this key. The engine keeps the thing while that object lives."""
        return self._alive.setdefault(key, holder)

    def introduce(self, things: Mapping[bytes, Command]) -> list[Command]:
        """Return what the engine must be told before requests that name these. Calls must not overlap."""
        new = {key: thing for key, thing in things.items() if key not in self._known}
        if not new:
            return []
        gone = {key for key in self._known if key not in self._alive}
        self._known = (self._known - gone) | new.keys()
        return [*map(self._forget, gone), *new.values()]
