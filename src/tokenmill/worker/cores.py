"""Lets a CPU worker's threads spin between operations only while each has a core to itself.

Spinning saves a wake-up in each of a step's hundreds of operations. On shared cores, though, a thread spins away its
turn while it waits for one that is not running, and every operation takes a whole time slice. So while the cores are
crowded, a watcher keeps an idle team, which makes OpenMP put waiting threads to sleep (see core/openmp.py).
"""

import math
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from tokenmill.core import openmp

_PERIOD_S = 0.25
_SLACK_CORES = 0.25  # others may take this much, as a server's own front end does
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # of cgroups v2 and v1


class _Reading(NamedTuple):
    time_s: float
    usable_s: float  # the cores' time that was idle, or spent on this process


def watch_cores() -> None:
    """Watch for as long as the calling thread lives."""
    num_threads = torch.get_num_threads()
    if num_threads > 1 and openmp.can_steer():
        arguments = threading.current_thread(), num_threads
        threading.Thread(target=_watch, args=arguments, name="tokenmill-cores", daemon=True).start()


def _watch(worker: threading.Thread, num_threads: int) -> None:
    cores = os.sched_getaffinity(0)
    quota = _quota_in_cores()
    team_size = max(len(cores) - num_threads, 0) + 2  # with the worker's own, one thread more than there are cores
    is_crowded = True  # until it is known, since needless sleep costs far less than needless spinning
    openmp.gather_team(team_size)
    reading = _read(cores)
    while worker.is_alive():
        time.sleep(_PERIOD_S)
        last, was_crowded = reading, is_crowded
        reading = _read(cores)
        num_usable = min((reading.usable_s - last.usable_s) / (reading.time_s - last.time_s), quota)
        is_crowded = num_usable < num_threads - _SLACK_CORES
        if is_crowded and not was_crowded:
            openmp.gather_team(team_size)
        elif was_crowded and not is_crowded:
            openmp.dismiss_team()


def _read(cores: set[int]) -> _Reading:
    by_core = enumerate(psutil.cpu_times(percpu=True))
    idle_s = sum(times.idle + times.iowait for core, times in by_core if core in cores)
    return _Reading(time.monotonic(), idle_s + time.process_time())


def _quota_in_cores() -> float:
    """A container may see idle cores that it is not allowed to keep busy."""
    for names in _QUOTA_FILES:
        try:
            quota_us, period_us = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
        except (OSError, ValueError):  # "max" is no limit
            continue
        if quota_us > 0:
            return quota_us / period_us
    return math.inf
