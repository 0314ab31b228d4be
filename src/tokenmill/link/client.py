"""The caller's end of an engine that runs in a thread or in a child process."""

import contextlib
import gc
import math
import os
import queue
import shutil
import threading
from typing import Protocol

import msgspec
import zmq

from tokenmill.core import openmp, timeouts
from tokenmill.core.calls import Action, Outcome, Reply, Status
from tokenmill.core.children import Origin, describe_exit, make_socket_folder, start_child
from tokenmill.core.frames import to_frames
from tokenmill.core.messages import Command, Died, Event, NewRequest, Pulse, Start, Stop
from tokenmill.core.timeouts import CALL, FIRST_WORD_S, SILENCE, START, STEP
from tokenmill.link.calls import Calls
from tokenmill.link.publisher import Publisher, start_publisher

_POLL_MS = 100
_GRACE_S = 5  # in which an engine with several ranks can name the one that is stuck
STOPPED = Died("The engine was shut down.")


class EngineClient(Protocol):
    """Any thread may call any method."""

    events: queue.SimpleQueue[Event]  # Died is the last

    def send(self, commands: list[Command]) -> None:
        """Deliver the commands together, so that the same step sees them all."""

    def call(self, action: Action) -> Outcome:
        """Return once the engine has carried the action out, or failed to."""

    @property
    def status(self) -> Status: ...

    def close(self) -> None: ...


class ThreadClient:
    """Ctrl+C reaches only the main thread, so it cannot leave the engine halfway through a step."""

    def __init__(self) -> None:
        from tokenmill.engine.loop import run_engine

        def run() -> None:
            try:
                run_engine(self._next_commands, self._on_event)
            finally:
                self._on_event(STOPPED)
                if self._publisher:
                    self._publisher.close()
                gc.collect()  # the model's parts refer to each other, and the caller may need their memory now

        self._publisher: Publisher | None = None
        self._steers_openmp = openmp.can_steer()
        self._calls = Calls()
        self._commands: queue.SimpleQueue[list[Command]] = queue.SimpleQueue()
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._thread = threading.Thread(target=run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    def send(self, commands: list[Command]) -> None:
        if commands and isinstance(commands[0], Start):
            self._publisher = start_publisher(commands[0].config)
        if self._steers_openmp and any(isinstance(command, NewRequest) for command in commands):
            openmp.dismiss_team()  # beside the caller's idle team, the engine's would sleep after every operation
        self._commands.put(commands)

    def call(self, action: Action) -> Outcome:
        call, done = self._calls.open(action)
        self.send([call])
        return done.result()

    @property
    def status(self) -> Status:
        return self._calls.status

    def close(self) -> None:
        self.send([Stop()])
        # A thread that is inside torch when Python exits aborts the process.
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _on_event(self, event: Event | Reply) -> None:
        if self._publisher:
            self._publisher.see(event)
        if isinstance(event, Reply):
            self._calls.answer(event)
            return
        if isinstance(event, Died):
            self._calls.close(event)
        self.events.put(event)

    def _next_commands(self, timeout_s: float | None) -> list[Command]:
        """Wait for the first commands, and add any others that have come."""
        commands: list[Command] = []
        with contextlib.suppress(queue.Empty):
            while True:
                commands += self._commands.get(timeout=0 if commands else timeout_s)
        return commands


class ProcessClient:
    """One child, for as long as it lives. A first start may have to download the model, so it has no limit."""

    def __init__(self, origin: Origin, limits_start: bool = False) -> None:
        self._silence_limit_s = timeouts.seconds(SILENCE)
        self._limits_s = {variable: timeouts.seconds(variable) for variable in (STEP, CALL)}
        self._limits_s[START] = timeouts.seconds(START) if limits_start else math.inf
        self._is_ready = False
        self._folder = make_socket_folder()
        self._context = zmq.Context()
        self._commands = self._context.socket(zmq.PUSH)
        self._events = self._context.socket(zmq.PULL)
        self._commands.hwm = 0  # no limit on queued messages
        self._events.hwm = 0
        self._events.bind(f"ipc://{self._folder}/events")
        self._commands.connect(f"ipc://{self._folder}/commands")  # so that it queues until the child is there
        self._decoder = msgspec.msgpack.Decoder(Event | Reply | Pulse)
        self._send_lock = threading.RLock()
        self._receive_lock = threading.RLock()
        self._is_closed = False
        self._owner_pid = os.getpid()
        self._process = start_child("tokenmill.engine.process", self._folder, origin=origin)

    def send(self, commands: list[Command]) -> None:
        frames = to_frames(commands)
        with self._send_lock:
            if not self._is_closed:
                self._commands.send_multipart(frames, copy=False)

    def receive(self) -> Event | Reply:
        """Wait for the next event. An engine that is gone, frozen or stuck gives Died."""
        silent_s = 0.0  # counted in polls, so that a pause of this process does not count
        with self._receive_lock:
            while not self._is_closed:
                status = self._process.poll()  # before the socket, so that the child's last message is not missed
                if self._events.poll(_POLL_MS):
                    silent_s = 0.0
                    event = self._decoder.decode(self._events.recv())
                    if not isinstance(event, Pulse):
                        self._is_ready = True
                        return event
                    if death := self._death_if_hung(event):
                        return death
                elif status is not None and not self._is_closed:
                    description, cause = describe_exit(status)
                    return Died(f"The engine's process {description}.", cause=cause)
                else:
                    silent_s += _POLL_MS / 1000
                    if self._is_frozen(silent_s):
                        return Died(f"The engine's process has stopped answering ({SILENCE}).", cause="frozen")
        return STOPPED

    def close(self) -> None:
        if os.getpid() != self._owner_pid:  # a fork of the caller does not own the engine
            return
        self._is_closed = True
        self._process.kill()  # it holds nothing that must be saved
        self._process.wait()
        with self._send_lock, self._receive_lock:
            self._context.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _death_if_hung(self, pulse: Pulse) -> Died | None:
        variable = START
        if self._is_ready:
            variable = CALL if pulse.is_in_call else STEP
        limit_s = self._limits_s[variable]
        if pulse.busy_s <= limit_s + _GRACE_S:
            return None
        return Died(f"It did not finish in {limit_s:g} s ({variable}).", cause="hung")

    def _is_frozen(self, silent_s: float) -> bool:
        if self._is_ready:
            return silent_s > self._silence_limit_s
        return silent_s > max(self._silence_limit_s, FIRST_WORD_S)
