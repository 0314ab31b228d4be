"""Faults that a prompt or a file sets off in an engine's process. `arm` has every Python child import this."""

import os
import signal
import sys
import time
from pathlib import Path

POISONS = {name: [290, 291, 292, index] for index, name in enumerate(("abort", "kill", "hang", "illegal", "memory"))}


def arm(folder, monkeypatch):
    """Return a file whose presence makes every start fail."""
    folder.joinpath("sitecustomize.py").write_text(Path(__file__).read_text())
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    return folder / "broken"


def illegal_access():
    import torch
    import triton
    from triton import language as tl

    globals()["tl"] = tl

    @triton.jit
    def store_far_away(place):
        tl.store(place + (1 << 44), 1.0)

    store_far_away[(1,)](torch.zeros(1, device="cuda"))


def install():
    from tokenmill.worker.runner import Runner

    launch = Runner.launch_forward
    faults = {
        "abort": os.abort,
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hang": lambda: time.sleep(600),
        "illegal": illegal_access,
    }

    def launch_forward(runner, step):
        for name, fault in faults.items():
            if any(row.token_ids[:4] == POISONS[name] for row in step.new_rows):
                fault()
        if any(row.token_ids[:4] == POISONS["memory"] for row in step.new_rows) and sum(step.counts) > 128:
            raise MemoryError
        launch(runner, step)

    Runner.launch_forward = launch_forward


if __name__ == "sitecustomize" and {"tokenmill.engine.process", "tokenmill.executor.rank"} & set(sys.orig_argv):
    if Path(__file__).with_name("broken").exists():
        os._exit(7)
    install()
