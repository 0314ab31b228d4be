"""OpenMP's threads spin only on free cores. What that gains is measured in benchmarks/cpu.py."""

import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tokenmill.core import openmp
from tokenmill.worker import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="OpenMP is left alone elsewhere")


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OMP_", "GOMP_", "KMP_")):
            monkeypatch.delenv(name)


def test_a_team_is_made_of_real_threads_and_can_be_gathered_again():
    def count_new_threads():
        before = set(Path("/proc/self/task").iterdir())
        openmp.gather_team(3)
        return len(set(Path("/proc/self/task").iterdir()) - before)

    assert openmp.can_steer()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(count_new_threads).result() == 2
        assert thread.submit(count_new_threads).result() == 0
        thread.submit(openmp.dismiss_team).result()
        assert thread.submit(count_new_threads).result() == 2


@pytest.mark.parametrize(
    ("name", "is_steered"), [("OMP_NUM_THREADS", True), ("OMP_WAIT_POLICY", False), ("GOMP_SPINCOUNT", False)]
)
def test_a_users_settings_are_left_alone(name, is_steered, monkeypatch):
    monkeypatch.setenv(name, "2")
    assert openmp.can_steer() == is_steered


@pytest.mark.parametrize(
    ("quota", "expected"), [(8, [(0, 6), (2, "dismissed"), (4, 6), (6, "dismissed")]), (2, [(0, 6)])]
)
def test_an_idle_team_outnumbers_the_cores_while_too_few_are_free(quota, expected, monkeypatch):
    """Four threads run on eight cores, of which others leave them these many in each second."""
    usable = [3, 8, 3.9, 3.5, 1, 4]
    clock = SimpleNamespace(second=0)
    changes = []
    watchers = queue.SimpleQueue()

    def sleep(_):
        if clock.second == len(usable):
            watchers.put(threading.current_thread())
            raise SystemExit
        clock.second += 1

    def cpu_times(percpu):  # half of the usable time is idle, and the process has the rest
        return [SimpleNamespace(idle=sum(usable[: clock.second]) / 16, iowait=0)] * 8

    fake_time = SimpleNamespace(
        sleep=sleep, monotonic=lambda: clock.second, process_time=lambda: sum(usable[: clock.second]) / 2
    )
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    monkeypatch.setattr(cores, "time", fake_time)
    monkeypatch.setattr(cores, "_quota_in_cores", lambda: quota)
    monkeypatch.setattr(cores.psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(openmp, "gather_team", lambda size: changes.append((clock.second, size)))
    monkeypatch.setattr(openmp, "dismiss_team", lambda: changes.append((clock.second, "dismissed")))
    cores.watch_cores()
    watchers.get(timeout=60).join()
    assert changes == expected
