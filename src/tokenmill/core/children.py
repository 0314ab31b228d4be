"""Child processes that need no main guard, and never outlive their parent."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path


def make_socket_folder() -> str:
    """Only this user can enter it. A socket's path must stay under about 100 bytes."""
    base = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="tokenmill-", dir=base if len(base) < 70 else "/tmp")


def start_child(module: str, *arguments: str, env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Run python -m `module`, with this process's id as the last argument. The environment overrides `env`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments, str(os.getpid())],
        env={
            **(env or {}),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        },  # it imports what we would
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl+C in a terminal is for the caller alone
    )


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def die_with_parent(parent_pid: int, socket_folder: Path) -> None:
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        shutil.rmtree(socket_folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all; the parent decides when we stop
