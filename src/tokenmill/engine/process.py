"""The engine as a child process: python -m tokenmill.engine.process SOCKET_FOLDER PARENT_PID."""

import sys
import threading
import time
from pathlib import Path

import msgspec
import zmq

from tokenmill.core.calls import Call, Reply
from tokenmill.core.children import die_with_parent
from tokenmill.core.frames import from_frames
from tokenmill.core.log import configure_logging
from tokenmill.core.messages import Command, Event, Pulse, Ready
from tokenmill.core.timeouts import BEAT_S
from tokenmill.engine.loop import run_engine


class _Connection:
    def __init__(self, socket_folder: Path) -> None:
        context = zmq.Context()
        self._commands = context.socket(zmq.PULL)
        self._commands.hwm = 0  # no limit on queued messages
        self._commands.bind(f"ipc://{socket_folder}/commands")
        self._events = context.socket(zmq.PUSH)
        self._events.hwm = 0
        self._events.connect(f"ipc://{socket_folder}/events")
        self._send_lock = threading.Lock()
        self._is_waiting = False
        self._num_busy_beats = 0
        self._num_open_calls = 0

    def receive(self, patience_s: float | None) -> list[Command]:
        arrived: list[Command] = []
        self._is_waiting = True
        while self._commands.poll(None if patience_s is None else round(patience_s * 1000)):
            arrived += from_frames([frame.buffer for frame in self._commands.recv_multipart(copy=False)])
            patience_s = 0
        self._is_waiting = False
        self._num_busy_beats = 0
        self._num_open_calls += sum(isinstance(command, Call) for command in arrived)
        return arrived

    def send(self, event: Event | Reply | Pulse) -> None:
        if isinstance(event, Ready | Reply):  # the time of a start or a call must not pass for a step's
            self._num_busy_beats = 0
        if isinstance(event, Reply):
            self._num_open_calls -= 1
        message = msgspec.msgpack.encode(event)
        with self._send_lock:
            self._events.send(message)

    def beat(self) -> None:
        """Time is counted in beats, so that a paused container does not look like a hang."""
        while True:
            self._num_busy_beats += 1
            is_in_call = self._num_open_calls > 0
            self.send(Pulse(0 if self._is_waiting else self._num_busy_beats * BEAT_S, is_in_call))
            time.sleep(BEAT_S)


def main(socket_folder: Path, parent_pid: int) -> None:
    die_with_parent(parent_pid, socket_folder)
    configure_logging()
    connection = _Connection(socket_folder)
    threading.Thread(target=connection.beat, daemon=True).start()
    run_engine(connection.receive, connection.send, owns_process=True)
    threading.Event().wait()  # the parent ends this process, once it has read why


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
