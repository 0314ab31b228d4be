"""Carries the engine's reports to asyncio readers, on any event loop."""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

from tokenmill.core.errors import EngineDeadError
from tokenmill.core.log import logger
from tokenmill.core.outputs import RequestOutput
from tokenmill.core.threads import run_on_thread
from tokenmill.frontend.frontend import Frontend
from tokenmill.frontend.request import Request
from tokenmill.frontend.sample import SampleDelta

_MAX_INLINE_SCORES = 10_000  # more are decoded on a thread
News = TypeVar("News")


class Streams:
    """A thread absorbs each report, and wakes the streams that it concerns."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.lock = threading.RLock()  # guards the frontend, its requests and the streams
        self.readers: dict[Request, Stream] = {}
        threading.Thread(target=self._listen, name="tokenmill-streams", daemon=True).start()

    def abort(self, request_ids: Iterable[str]) -> None:
        with self.lock:
            aborted = self.frontend.abort(request_ids)
            self._wake(aborted)

    def _wake(self, requests: Iterable[Request]) -> None:
        events_by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        for request in requests:
            if stream := self.readers.get(request):
                stream.changed[request] = None
                events_by_loop.setdefault(stream.loop, []).append(stream.has_news)
        for loop, events in events_by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_set_all, events)

    def _listen(self) -> None:
        try:
            while True:
                report = self.frontend.receive()
                with self.lock:
                    changed = self.frontend.absorb(report)
                    self._wake(changed)
        except EngineDeadError:
            pass
        except Exception:
            logger.exception("The engine's reports can no longer be read.")
            self.frontend.shut_down()
        with self.lock:
            self._wake(self.readers)  # each then finds that the engine is dead


class Stream:
    """Yields what is new in some requests, each with its request's index. A slow reader gets fewer, larger items."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._open: dict[Request, int] = {}
        self._indices = itertools.count()
        self.loop = asyncio.get_running_loop()
        self.has_news = asyncio.Event()
        self.changed: dict[Request, None] = {}  # an ordered set

    def submit(self, requests: list[Request]) -> None:
        """The caller must close the stream afterwards."""
        with self._streams.lock:
            self._streams.frontend.submit(requests)
            self._streams.readers.update(dict.fromkeys(requests, self))
            self._open.update(zip(requests, self._indices, strict=False))

    async def outputs(self) -> AsyncIterator[list[tuple[int, RequestOutput]]]:
        while self._open:
            await self.has_news.wait()
            for request in list(self._open):
                if request.num_undecoded_scores > _MAX_INLINE_SCORES:
                    await run_on_thread(request.decode_scores)
            if outputs := self._take(Request.output):
                yield outputs

    async def deltas(self) -> AsyncIterator[list[tuple[int, list[SampleDelta]]]]:
        while self._open:
            await self.has_news.wait()
            if deltas := self._take(Request.deltas):
                yield deltas

    def close(self) -> None:
        """Abort whatever has not finished."""
        with self._streams.lock:
            for request in self._open:
                del self._streams.readers[request]
            self._streams.frontend.abort(request.id for request in self._open if not request.finished)
            self._open = {}
            self.changed = {}

    def _take(self, read: Callable[[Request], News]) -> list[tuple[int, News]]:
        news = []
        with self._streams.lock:
            self.has_news.clear()
            changed = self.changed
            self.changed = {}
            for request in changed:
                if not request.finished:
                    self._streams.frontend.check_alive()
                elif request.error:
                    raise request.error
                news.append((self._open[request], read(request)))
                if request.finished:
                    del self._open[request]
                    del self._streams.readers[request]
        return news


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
