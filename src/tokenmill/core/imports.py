"""Imports of torch and transformers, which take most of a warm start."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def large_imports(owns_process: bool = False) -> Iterator[None]:
    """Pause the garbage collector, which would walk again and again through the many objects that they leave.

    In a process of our own, those objects are then hidden from it for good, so that a full collection stalls no step.
    In a caller's process, that would also keep the caller's own objects from being freed.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if owns_process:
            gc.freeze()
        if was_enabled:
            gc.enable()
