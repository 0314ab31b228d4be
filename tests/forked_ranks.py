"""Forks an engine's ranks from a process that has imported torch already, which saves seconds for each."""

import multiprocessing
import os
import runpy
import sys

import torch

from tokenmill.executor import launchers
from tokenmill.link import starting

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tokenmill.worker.start"])


def install(monkeypatch):
    """Engines with several ranks then run in this process too, where a test can watch them."""
    monkeypatch.setattr(starting, "runs_in_process", lambda config, _: config.engine.parallelism.data == 1)
    if not torch.cuda.is_available():  # an import may start CUDA, which does not survive a fork
        monkeypatch.setattr(launchers, "start_child", _fork)


def _fork(module, *arguments, env):
    rank = _Rank(target=_run, args=(module, arguments, env | dict(os.environ)), daemon=True)
    rank.start()
    return rank


class _Rank(_FORKS.Process):
    """It answers as a Popen does."""

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()


def _run(module, arguments, env):
    os.environ.clear()
    os.environ.update(env)
    torch.set_num_threads(1)
    sys.argv[1:] = [*arguments, str(os.getppid())]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
