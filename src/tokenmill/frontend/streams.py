"""Carries the engine's reports to asyncio readers, on any event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Iterable
from typing import Self

from tokenmill.core.errors import EngineDeadError
from tokenmill.core.log import logger
from tokenmill.core.outputs import RequestOutput
from tokenmill.frontend.frontend import Frontend
from tokenmill.frontend.request import Request


class Streams:
    """A thread absorbs each report, and wakes the streams that it concerns."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.lock = threading.RLock()  # guards the frontend, its requests and the streams
        self.readers: dict[Request, Stream] = {}
        threading.Thread(target=self._listen, name="tokenmill-streams", daemon=True).start()

    def open(self, requests: list[Request]) -> "Stream":
        """Submit the requests. The caller must close the stream."""
        stream = Stream(self, requests)
        with self.lock:
            self.frontend.submit(requests)
            self.readers.update(dict.fromkeys(requests, stream))
        return stream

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
    """Yields the outputs of some requests, each with its request's index. A slow reader gets fewer, larger ones."""

    def __init__(self, streams: Streams, requests: list[Request]) -> None:
        self._streams = streams
        self._open = {request: index for index, request in enumerate(requests)}
        self.loop = asyncio.get_running_loop()
        self.has_news = asyncio.Event()
        self.changed: dict[Request, None] = {}  # an ordered set

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[tuple[int, RequestOutput]]:
        outputs: list[tuple[int, RequestOutput]] = []
        while self._open and not outputs:
            await self.has_news.wait()
            with self._streams.lock:
                self.has_news.clear()
                outputs = self._take_outputs()
        if not outputs:
            raise StopAsyncIteration
        return outputs

    def close(self) -> None:
        """Abort whatever has not finished."""
        with self._streams.lock:
            for request in self._open:
                del self._streams.readers[request]
            self._streams.frontend.abort(request.id for request in self._open if not request.finished)
            self._open = {}
            self.changed = {}

    def _take_outputs(self) -> list[tuple[int, RequestOutput]]:
        changed = self.changed
        self.changed = {}
        outputs = []
        for request in changed:
            if not request.finished:
                self._streams.frontend.check_alive()
            elif request.error:
                raise request.error
            outputs.append((self._open[request], request.output()))
            if request.finished:
                del self._open[request]
                del self._streams.readers[request]
        return outputs


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
