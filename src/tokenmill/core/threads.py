"""Work that an event loop hands to a thread, and that stops soon after its caller has left."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

Result = TypeVar("Result")

_caller_has_left: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("caller_has_left")


async def run_on_thread(work: Callable[[], Result], threads: Executor | None = None) -> Result:
    has_left = threading.Event()
    context = contextvars.copy_context()
    context.run(_caller_has_left.set, has_left)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, context.run, work)
    finally:
        has_left.set()


def stop_if_abandoned() -> None:
    """A thread cannot be interrupted, so long work calls this between its parts."""
    has_left = _caller_has_left.get(None)
    if has_left and has_left.is_set():
        raise asyncio.CancelledError
