"""The events of a background response, which any number of clients can follow from any point."""

import asyncio
import sys
from collections.abc import AsyncIterator

_END_OF_EVENT = b"\n\n"  # JSON holds no line break


class EventLog:
    def __init__(self) -> None:
        self.num_bytes = 0
        self._events: list[bytes] = []  # an event's index is its sequence number
        self._is_closed = False
        self._has_news = asyncio.Event()

    def add(self, pieces: list[bytes]) -> None:
        """Add some whole events, in pieces of any size."""
        for data in b"".join(pieces).split(_END_OF_EVENT)[:-1]:
            self._events.append(data + _END_OF_EVENT)
            self.num_bytes += sys.getsizeof(self._events[-1])
        self._wake_followers()

    def close(self) -> None:
        self._is_closed = True
        self._wake_followers()

    async def follow(self, start: int) -> AsyncIterator[list[bytes]]:
        while True:
            if events := self._events[start:]:
                start += len(events)
                yield events
            elif self._is_closed:
                return
            else:
                await self._has_news.wait()

    def _wake_followers(self) -> None:
        self._has_news.set()
        self._has_news.clear()
