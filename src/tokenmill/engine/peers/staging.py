"""Lends room for parcels in the memory that the engine's threads share with the workers."""

import threading
from typing import NamedTuple

from tokenmill.core.step import Parcel

_ALIGNED_BYTES = 256


class Registered(NamedTuple):
    """Where Mooncake finds a lane's staging memory. That on the device has the same places as that on the host."""

    address: int
    is_on_device: bool


class Staging:
    """A producer's or a consumer's span of a lane's memory. Any thread may use it."""

    def __init__(self, memory: memoryview, span: range, registered: Registered | None) -> None:
        self._memory = memory
        self._span = span
        self._registered = registered
        self._ends: dict[int, int] = {}  # of the parcels that are lent, by their starts
        self._lock = threading.Lock()

    def take(self, num_bytes: int) -> Parcel | None:
        with self._lock:
            start = self._span.start
            for lent in sorted(self._ends):
                if start + num_bytes <= lent:
                    break
                start = aligned(self._ends[lent])
            if start + num_bytes > self._span.stop:
                return None
            self._ends[start] = start + num_bytes
        return Parcel(start, num_bytes)

    def give_back(self, parcel: Parcel) -> None:
        with self._lock:
            del self._ends[parcel.start]

    def bytes_of(self, parcel: Parcel) -> memoryview:
        return self._memory[parcel.span]

    def hand_to_mooncake(self, parcel: Parcel) -> int:
        """Have the parcel lie where Mooncake reaches it, and return its address."""
        assert self._registered
        parcel.is_on_device = self._registered.is_on_device
        return self._registered.address + parcel.start


def aligned(num_bytes: int) -> int:
    return num_bytes + -num_bytes % _ALIGNED_BYTES
