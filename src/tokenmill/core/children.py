"""Child processes that need no main guard, and never outlive their parent."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenmill.core.errors import Cause, ConfigError

_PR_SET_PDEATHSIG = 1


def make_socket_folder() -> str:
    """Only this user can enter it. A socket's path must stay under about 100 bytes."""
    try:
        base = tempfile.gettempdir()
        return tempfile.mkdtemp(prefix="tokenmill-", dir=base if len(base) < 70 else "/tmp")
    except OSError as error:
        raise ConfigError(f"No temporary folder can be made: {error}. Free some space, or set TMPDIR.") from None


class Origin(NamedTuple):
    """Where a child starts. The caller may change both later, and a replacement must not follow."""

    folder: str
    env: dict[str, str]

    @classmethod
    def now(cls) -> Self:
        try:
            folder = str(Path.cwd())
        except FileNotFoundError:
            folder = ""
        return cls(folder, {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))})


def start_child(
    module: str, *arguments: str, env: dict[str, str] | None = None, origin: Origin | None = None
) -> subprocess.Popen[bytes]:
    """Run python -m `module`, with this process's id as the last argument. The environment overrides `env`."""
    return start_python("-m", module, *arguments, str(os.getpid()), env=env, origin=origin, stdin=subprocess.DEVNULL)


def start_python(
    *arguments: str, env: dict[str, str] | None = None, origin: Origin | None = None, **streams: Any
) -> subprocess.Popen[Any]:
    """It imports what we would. It has a session of its own, since Ctrl+C in a terminal is for the caller alone."""
    origin = origin or Origin.now()
    has_folder = origin.folder and Path(origin.folder).is_dir()
    return subprocess.Popen(
        [sys.executable, "-P", *arguments],
        cwd=origin.folder if has_folder else None,
        env=(env or {}) | origin.env,
        start_new_session=True,
        **streams,
    )


def describe_exit(status: int) -> tuple[str, Cause]:
    description = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return description, "killed" if status == -signal.SIGKILL else "crashed"


def die_with_parent(parent_pid: int, socket_folder: Path) -> None:
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        shutil.rmtree(socket_folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # a stopped process cannot watch, so have the parent's end wake it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all; the parent decides when we stop
