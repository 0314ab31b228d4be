"""Runs an engine between a source of commands and a sink for events, in a thread or a process alike."""

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from tokenmill.core.calls import Call, Reply
from tokenmill.core.messages import Command, Died, Event, Ready, Start, Stats, Stop
from tokenmill.engine.control import Control
from tokenmill.engine.engine import Engine
from tokenmill.engine.peers.link import connect
from tokenmill.executor.base import Executor
from tokenmill.executor.local import LocalExecutor
from tokenmill.executor.ranks import RanksExecutor

# Returns the commands that have arrived. It first waits for one, for this many seconds or, given None, for ever.
Receive = Callable[[float | None], list[Command]]
Send = Callable[[Event | Reply], None]


def run_engine(receive: Receive, send: Send) -> None:
    """Serve until told to stop. Whatever else ends the engine is reported as its last event."""
    try:
        start = receive(None)[0]  # nothing follows it before Ready
        if isinstance(start, Start):
            _start_and_serve(start, receive, send)
    except Exception as error:
        send(Died.of(error))


def _start_and_serve(start: Start, receive: Receive, send: Send) -> None:
    layout = start.config.parallelism
    is_local = layout.num_ranks == 1 and not (layout.uses_ray and layout.data > 1) and not layout.has_remote_ranks
    executor: Executor = LocalExecutor(start.config) if is_local else RanksExecutor(start.config)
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
