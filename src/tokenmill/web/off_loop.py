"""Keeps work that grows with a request or a reply away from the event loop."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenmill.core.threads import run_on_thread

Result = TypeVar("Result")

# The size of the body that the current task is answering. The guard sets it.
body_bytes = contextvars.ContextVar("body_bytes", default=0)

_MAX_INLINE_BYTES = 1 << 16
_MIN_BULK_BYTES = 1 << 21
# There are few of these because threads take turns with the event loop, and so each busy one slows it down.
_bulk_threads = ThreadPoolExecutor(3, "tokenmill-bulk")


async def off_loop(work: Callable[[], Result], num_bytes: int) -> Result:
    """Do work on about this much JSON. A little is done at once, which is quicker than handing it to a thread."""
    if num_bytes <= _MAX_INLINE_BYTES:
        return work()
    return await run_on_thread(work, bulk_threads_for(num_bytes))


def bulk_threads_for(num_bytes: int) -> ThreadPoolExecutor | None:
    """Very large requests wait only for each other."""
    return _bulk_threads if num_bytes >= _MIN_BULK_BYTES else None
