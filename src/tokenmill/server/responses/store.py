"""The responses that a later request can name. They are in the server's memory, so they outlive an engine."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.server.responses.event_log import EventLog
from tokenmill.web.wire import HttpError, Json

_ENTRY_BYTES = 1024  # about what a response's key, timer and objects take


class Key(NamedTuple):
    caller: bytes  # so that one API key can neither read another's responses nor learn that they exist
    id: str


@dataclass(frozen=True, eq=False)
class Running:
    """The queue bounds how many of these there are, so they do not count towards the store's size."""

    describe: Callable[[], Json]
    task: asyncio.Task[object]
    is_background: bool
    events: EventLog | None


@dataclass(frozen=True)
class Finished:
    """It is held as JSON, whose size is known and which the garbage collector need not walk through."""

    status: str
    response: bytes
    history: bytes | None  # the whole conversation, if another response can go on from this one
    is_background: bool
    events: EventLog | None

    @property
    def num_bytes(self) -> int:
        num_event_bytes = self.events.num_bytes if self.events else 0
        return _ENTRY_BYTES + len(self.response) + len(self.history or b"") + num_event_bytes


class ResponseStore:
    """Only the event loop may use it."""

    def __init__(self, max_bytes: int, max_age_s: float) -> None:
        self.is_enabled = max_bytes > 0
        self._max_bytes = max_bytes
        self._max_age_s = max_age_s
        self._running: dict[Key, Running] = {}
        self._finished: OrderedDict[Key, Finished] = OrderedDict()  # the oldest first
        self._expiries: dict[Key, asyncio.TimerHandle] = {}
        self._num_bytes = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._running or key in self._finished

    def find(self, key: Key, param: str) -> Running | Finished:
        found = self._running.get(key) or self._finished.get(key)
        if found is None:
            raise HttpError(404, f"Response with id {key.id[:200]!r} not found. {self._why_missing()}", param)
        return found

    def start(self, key: Key, running: Running) -> None:
        """Hold a response's place until `finish`, or until its task ends without that."""
        self._running[key] = running
        running.task.add_done_callback(lambda _: self._release(key, running))

    def finish(self, key: Key, running: Running, finished: Finished) -> None:
        was_deleted = not self._release(key, running)
        if was_deleted or finished.num_bytes > self._max_bytes:
            return
        while self._num_bytes + finished.num_bytes > self._max_bytes:
            self.delete(next(iter(self._finished)))
        self._finished[key] = finished
        self._num_bytes += finished.num_bytes
        self._expiries[key] = asyncio.get_running_loop().call_later(self._max_age_s, self.delete, key)

    def delete(self, key: Key) -> None:
        self._running.pop(key, None)
        if key in self._finished:
            self._num_bytes -= self._finished.pop(key).num_bytes
            self._expiries.pop(key).cancel()

    def _release(self, key: Key, running: Running) -> bool:
        """Return whether the place was still this response's."""
        if self._running.get(key) is not running:
            return False
        del self._running[key]
        return True

    def _why_missing(self) -> str:
        if not self.is_enabled:
            return "This server stores none (--responses-store-bytes is 0). Send the whole conversation as input."
        return (
            f"It was not stored, was deleted, or has expired: this server keeps responses for {self._max_age_s:g} "
            f"seconds (--responses-store-seconds), within {self._max_bytes} bytes (--responses-store-bytes), and "
            "until it stops. Send the whole conversation as input."
        )
