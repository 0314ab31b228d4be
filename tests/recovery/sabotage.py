"""Faults that a prompt or a file sets off in an engine's process. `arm` has every Python child import this."""

import os
import signal
import sys
import time
from pathlib import Path

POISONS = {
    name: [290, 291, 292, index] for index, name in enumerate(("abort", "kill", "hang", "illegal", "memory", "decode"))
}


def arm(folder, monkeypatch):
    """In `folder`, a file named `broken` then makes every start fail, and one named `sick` every step."""
    folder.joinpath("sitecustomize.py").write_text(Path(__file__).read_text())
    folder.joinpath("hangs").touch()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def illegal_access():
    import torch
    import triton
    from triton import language as tl

    globals()["tl"] = tl

    @triton.jit
    def store_far_away(place):
        tl.store(place + (1 << 44), 1.0)

    store_far_away[(1,)](torch.zeros(1, device="cuda"))


def hang():
    with Path(__file__).with_name("hangs").open("a") as tally:
        tally.write("|")
    time.sleep(600)


def install():
    from tokenmill.core.imports import large_imports

    with large_imports(owns_process=True):
        from tokenmill.worker.runner import Runner

    launch, marked_rows = Runner.launch_forward, {}
    faults = {
        "abort": os.abort,
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hang": hang,
        "illegal": illegal_access,
    }

    def launch_forward(runner, step):
        for name, fault in faults.items():
            if any(row.token_ids[:4] == POISONS[name] for row in step.new_rows):
                fault()
        if any(map(marked_rows.pop, set(step.rows) & marked_rows.keys())) or Path(__file__).with_name("sick").exists():
            os.abort()
        marked_rows.update({row.row: row.token_ids[:4] == POISONS["decode"] for row in step.new_rows})
        if any(row.token_ids[:4] == POISONS["memory"] for row in step.new_rows) and sum(step.counts) > 100:
            raise MemoryError
        launch(runner, step)

    Runner.launch_forward = launch_forward


if __name__ == "sitecustomize" and {"tokenmill.engine.process", "tokenmill.executor.rank"} & set(sys.orig_argv):
    if Path(__file__).with_name("broken").exists():
        os._exit(7)
    install()
