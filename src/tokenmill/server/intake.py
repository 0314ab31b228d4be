"""The places in the queue, and the threads on which requests are prepared for the engine."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.threads import run_on_thread
from tokenmill.frontend.frontend import Frontend
from tokenmill.web.off_loop import body_bytes, bulk_threads_for
from tokenmill.web.wire import HttpError

Result = TypeVar("Result")
Lane = Literal["plain", "grammar", "template", "images"]


class Intake:
    def __init__(self, frontend: Frontend, max_queued: int) -> None:
        self._frontend = frontend
        self._max_queued = max_queued
        self._num_reserved = 0
        self.num_rejections = 0  # for lack of places
        self._busy_threads: set[int] = set()
        # What waits for a helper process or a download has threads of its own, so that it cannot hold up the rest.
        self._lanes: dict[Lane, ThreadPoolExecutor] = {
            "plain": ThreadPoolExecutor(32, "tokenmill-prepare"),
            "grammar": ThreadPoolExecutor(16, "tokenmill-prepare-grammar"),
            "template": ThreadPoolExecutor(4, "tokenmill-prepare-template"),
            "images": ThreadPoolExecutor(8, "tokenmill-prepare-images"),
        }

    @property
    def is_preparing(self) -> bool:
        return bool(self._busy_threads)

    @contextlib.contextmanager
    def reserve(self, num_sequences: int) -> Iterator[None]:
        """Hold places in the queue until the sequences are submitted, so that requests which come together see them."""
        self._frontend.check_alive()
        num_places = self._frontend.info.capacity.num_rows + self._max_queued
        if num_sequences > num_places:
            raise InvalidRequestError(
                f"The request has {num_sequences} prompts, times n, but the server holds only {num_places}. "
                "Send fewer, or raise --max-queued-requests.",
                "prompt",
            )
        num_free = num_places - self._frontend.num_sequences - self._num_reserved
        if num_sequences > num_free:
            self.num_rejections += 1
            raise HttpError(
                429,
                f"The queue is full: the request needs {num_sequences} places, and {max(num_free, 0)} are free. "
                "Try again, or raise --max-queued-requests.",
            )
        self._num_reserved += num_sequences
        try:
            yield
        finally:
            self._num_reserved -= num_sequences

    async def prepare(self, work: Callable[[], Result], lane: Lane) -> Result:
        def tracked_work() -> Result:
            self._busy_threads.add(threading.get_ident())
            try:
                return work()
            finally:
                self._busy_threads.discard(threading.get_ident())

        bulk_threads = bulk_threads_for(body_bytes.get()) if lane == "plain" else None
        return await run_on_thread(tracked_work, bulk_threads or self._lanes[lane])
