"""What starts an engine's ranks, and the plainest way: as processes on this machine."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
import zmq

from tokenmill.core.children import describe_exit, make_socket_folder, start_child
from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import Cause
from tokenmill.executor.rank import SEAT_FILE, Seat


class DeadRank(NamedTuple):
    rank: int
    description: str  # of how it ended
    cause: Cause


class Launcher(Protocol):
    def start(self, config: EngineConfig, socket: zmq.Socket[bytes], secret: str) -> None:
        """Bind the engine's socket, and start the ranks that will connect to it."""

    def find_dead(self) -> DeadRank | None: ...

    def close(self) -> None: ...


class RankProcesses:
    """Those of an engine's ranks that run on this machine. If they all do, this is the Launcher."""

    def __init__(self) -> None:
        self._folder = make_socket_folder()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, config: EngineConfig, socket: zmq.Socket[bytes], secret: str) -> None:
        address = f"ipc://{self._folder}/engine"
        socket.bind(address)
        self.spawn(Seat(address, f"{self._folder}/meeting", secret, config), env={})

    def spawn(self, seat: Seat, env: dict[str, str]) -> None:
        Path(self._folder, SEAT_FILE).write_bytes(msgspec.msgpack.encode(seat))
        layout = seat.config.parallelism
        num_threads = max((os.cpu_count() or 1) // (2 * max(len(layout.local_workers), 1)), 1)
        defaults = {"OMP_NUM_THREADS": str(num_threads)} | env
        for rank in layout.local_ranks:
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
