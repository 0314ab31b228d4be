"""Runs an engine between a source of commands and a sink for events, in a thread or a process alike."""

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from tokenmill.core.calls import Call, Reply
from tokenmill.core.config import EngineConfig
from tokenmill.core.imports import large_imports
from tokenmill.core.messages import Command, Died, Event, Ready, Start, Stats, Stop
from tokenmill.engine.control import Control
from tokenmill.engine.engine import Engine
from tokenmill.engine.peers.link import connect
from tokenmill.executor.base import Executor
from tokenmill.executor.ranks import RanksExecutor

# Returns the commands that have arrived. It first waits for one, for this many seconds or, given None, for ever.
Receive = Callable[[float | None], list[Command]]
Send = Callable[[Event | Reply], None]


def run_engine(receive: Receive, send: Send, owns_process: bool = False) -> None:
    """Serve until told to stop. Whatever else ends the engine is reported as its last event."""
    try:
        start = receive(None)[0]  # nothing follows it before Ready
        if isinstance(start, Start):
            with large_imports(owns_process):
                new_executor = _choose_executor(start.config)
            _start_and_serve(start, new_executor(start.config), receive, send)
    except Exception as error:
        send(Died.of(error))


def _choose_executor(config: EngineConfig) -> Callable[[EngineConfig], Executor]:
    layout = config.parallelism
    if layout.num_ranks > 1 or (layout.uses_ray and layout.data > 1) or layout.has_remote_ranks:
        return RanksExecutor
    from tokenmill.executor.local import LocalExecutor  # this imports torch, for which ranks need not wait

    return LocalExecutor


def _start_and_serve(start: Start, executor: Executor, receive: Receive, send: Send) -> None:
    with contextlib.closing(executor), contextlib.ExitStack() as cleanup:
        engine = Engine(executor, start.stats, start.config.watching)
        if start.config.kv_transfer:
            connect(engine.lanes.schedulers, start.config, executor, cleanup)
        send(Ready(replace(executor.info, capacity=executor.info.capacity.of_all_lanes())))
        _serve(engine, executor, receive, send)


def _serve(engine: Engine, executor: Executor, receive: Receive, send: Send) -> None:
    control = Control(engine, executor, send)
    stats = Stats()
    while True:
        for command in receive(engine.patience_s):
            if isinstance(command, Stop | Start):
                return
            if isinstance(command, Call):
                send(control.carry_out(command))
            else:
                engine.handle(command)
        report = engine.step()
        if report.updates or report.notes or report.stats != stats:
            stats = report.stats
            send(report)
