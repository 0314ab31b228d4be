"""Runs an engine between a source of commands and a sink for events, in a thread or a process alike."""

import contextlib
from collections.abc import Callable

from tokenmill.core.messages import Call, Command, Died, Event, Ready, Reply, ResetPrefixCache, Start, Stats, Stop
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
    is_local = layout.num_ranks == 1 and not (layout.uses_ray and layout.data > 1)
    executor: Executor = LocalExecutor(start.config) if is_local else RanksExecutor(start.config)
    with contextlib.closing(executor), contextlib.ExitStack() as cleanup:
        engine = Engine(executor, start.stats, start.config.watching)
        if start.config.kv_transfer:
            connect(engine.scheduler, start.config, executor.info)
        if engine.scheduler.producer:
            cleanup.callback(engine.scheduler.producer.close)
        send(Ready(executor.info))
        _serve(engine, executor, receive, send)


def _serve(engine: Engine, executor: Executor, receive: Receive, send: Send) -> None:
    stats = Stats()
    while True:
        for command in receive(engine.patience_s):
            if isinstance(command, Stop | Start):
                return
            if isinstance(command, Call):
                send(_carry_out(command, engine, executor))
            else:
                engine.handle(command)
        report = engine.step()
        if report.updates or report.notes or report.stats != stats:
            stats = report.stats
            send(report)


def _carry_out(call: Call, engine: Engine, executor: Executor) -> Reply:
    if isinstance(call.action, ResetPrefixCache):
        engine.handle(call.action)
        return Reply(call.id)
    return Reply(call.id, error=executor.profile(call.action))
