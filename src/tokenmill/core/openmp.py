"""The teams of threads on which torch computes. Each thread that has run a large operation keeps a team of its own.

Between two operations, GNU OpenMP lets a team spin for milliseconds. But if all teams together outnumber the cores, it
has them sleep almost at once. It reads its settings as torch is imported, so later only that rule gives a choice.
"""

import ctypes
import os
from pathlib import Path

_SOFT_PAUSE = 1
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


def can_steer() -> bool:
    """It is left alone if the user has set more than its number of threads."""
    is_tuned = any(name.startswith(("OMP_", "GOMP_", "KMP_")) and name != "OMP_NUM_THREADS" for name in os.environ)
    return not is_tuned and _is_own_linux_process() and hasattr(ctypes.CDLL(None), "omp_pause_resource_all")


def gather_team(num_threads: int) -> None:
    """Give this thread a team, itself included, that has nothing to do."""
    library = ctypes.CDLL(None)
    library.GOMP_parallel(library.omp_get_thread_num, None, num_threads, 0)


def dismiss_team() -> None:
    """End this thread's team, if it has one. Its next large operation starts another."""
    ctypes.CDLL(None).omp_pause_resource_all(_SOFT_PAUSE)


def _is_own_linux_process() -> bool:
    """A fork inherits teams without their threads, and would wait for those for ever."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return not int(fields[6]) & _FORKED_WITHOUT_EXEC
