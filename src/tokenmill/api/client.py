"""The caller's end of an engine that runs in a thread or in a child process."""

import contextlib
import ctypes
import os
import queue
import shutil
import threading
from typing import Protocol

import msgspec
import zmq

from tokenmill.core.children import describe_exit, make_socket_folder, start_child
from tokenmill.core.messages import Command, Died, Event, Stop

_POLL_MS = 100
STOPPED = Died("The engine was shut down.")


class EngineClient(Protocol):
    """Any thread may call any method."""

    def send(self, commands: list[Command]) -> None:
        """Deliver the commands together, so that the same step sees them all."""

    def receive(self) -> Event:
        """Wait for the next event. An engine that is gone gives Died."""

    def close(self) -> None: ...


def has_gpu() -> bool:
    """Ask the NVIDIA driver, which takes milliseconds where importing torch takes seconds."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        driver = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    if driver.nvmlInit_v2() != 0:
        return False
    count = ctypes.c_uint()
    driver.nvmlDeviceGetCount_v2(ctypes.byref(count))
    driver.nvmlShutdown()
    return count.value > 0


class ThreadClient:
    """Ctrl+C reaches only the main thread, so it cannot leave the engine halfway through a step."""

    def __init__(self) -> None:
        from tokenmill.engine.loop import run_engine

        self._commands: queue.SimpleQueue[list[Command]] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=run_engine, args=(self._next_commands, self._events.put), name="tokenmill-engine", daemon=True
        )
        self._thread.start()

    def send(self, commands: list[Command]) -> None:
        self._commands.put(commands)

    def receive(self) -> Event:
        while self._thread.is_alive() or not self._events.empty():
            try:
                return self._events.get(timeout=_POLL_MS / 1000)
            except queue.Empty:
                continue
        return STOPPED

    def close(self) -> None:
        self.send([Stop()])
        # A thread that is inside torch when Python exits aborts the process.
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _next_commands(self, patience_s: float | None) -> list[Command]:
        commands: list[Command] = []
        with contextlib.suppress(queue.Empty):
            while True:
                commands += self._commands.get(timeout=0 if commands else patience_s)
        return commands


class ProcessClient:
    def __init__(self) -> None:
        self._folder = make_socket_folder()
        self._context = zmq.Context()
        self._commands, self._events = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        self._commands.hwm = self._events.hwm = 0
        self._events.bind(f"ipc://{self._folder}/events")
        self._commands.connect(f"ipc://{self._folder}/commands")  # so that it queues until the child is there
        self._decoder = msgspec.msgpack.Decoder(Event)
        self._send_lock, self._receive_lock = threading.RLock(), threading.RLock()
        self._is_closed, self._owner_pid = False, os.getpid()
        self._process = start_child("tokenmill.engine.process", self._folder)

    def send(self, commands: list[Command]) -> None:
        message = msgspec.msgpack.encode(commands)
        with self._send_lock:
            if not self._is_closed:
                self._commands.send(message, copy=False)

    def receive(self) -> Event:
        with self._receive_lock:
            while not self._is_closed:
                status = self._process.poll()
                if self._events.poll(_POLL_MS):
                    return self._decoder.decode(self._events.recv())
                if status is not None and not self._is_closed:
                    return Died(f"The engine's process {describe_exit(status)}.")
        return STOPPED

    def close(self) -> None:
        if self._is_closed or os.getpid() != self._owner_pid:  # a fork of the caller does not own the engine
            return
        self._is_closed = True
        self._process.kill()  # it holds nothing that must be saved
        self._process.wait()
        with self._send_lock, self._receive_lock:
            self._context.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)
