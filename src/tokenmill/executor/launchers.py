"""What starts an engine's ranks, and the plainest way: as processes on this machine."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
import zmq

from tokenmill.core.children import describe_exit, make_socket_folder, start_child
from tokenmill.core.config import EngineConfig, Parallelism
from tokenmill.core.errors import Cause
from tokenmill.executor.rank import SEAT_FILE, Seat


class DeadRank(NamedTuple):
    rank: int
    description: str  # of how it ended
    cause: Cause


class Launcher(Protocol):
    secret: str
    meeting: str  # see join_ranks

    def start(self, config: EngineConfig, socket: zmq.Socket[bytes]) -> None:
        """Bind the engine's socket, and start the ranks that will connect to it."""

    def find_dead(self) -> DeadRank | None: ...

    def close(self) -> None: ...


class RankProcesses:
    """Those of an engine's ranks that run on this machine."""

    def __init__(self) -> None:
        self._folder = make_socket_folder()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def spawn(self, layout: Parallelism, seat: Seat | None = None, env: dict[str, str] | None = None) -> None:
        if seat:
            Path(self._folder, SEAT_FILE).write_bytes(msgspec.msgpack.encode(seat))
        for rank in layout.local_ranks:
            num_threads = max((os.cpu_count() or 1) // (2 * len(layout.local_workers)), 1)
            defaults = {"OMP_NUM_THREADS": str(num_threads)} | (env or {})
            self._processes[rank] = start_child("tokenmill.executor.rank", self._folder, str(rank), env=defaults)

    def find_dead(self) -> DeadRank | None:
        for rank, process in self._processes.items():
            status = process.poll()
            if status is not None:
                return DeadRank(rank, *describe_exit(status))
        return None

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


class Subprocesses(RankProcesses):
    """The Launcher for an engine whose ranks are all on its own machine."""

    def __init__(self) -> None:
        super().__init__()
        self.secret = ""  # only this user can reach the socket
        self.meeting = f"{self._folder}/meeting"

    def start(self, config: EngineConfig, socket: zmq.Socket[bytes]) -> None:
        socket.bind(f"ipc://{self._folder}/engine")
        self.spawn(config.parallelism)
