"""Runs the server: takes the port, starts the engine, and serves until a signal or the engine's end."""

import asyncio
import logging
import os
import signal
import socket
import sys

import uvloop

from tokenmill.core.log import configure_logging
from tokenmill.server.app import make_app
from tokenmill.server.metrics.engine import Metrics
from tokenmill.server.service import Service
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.server import ServerArgs, settle
from tokenmill.web.listening import HttpServer, bound_socket

_POLL_INTERVAL_S = 0.5


def serve(engine_args: EngineArgs, args: ServerArgs) -> None:
    """Serve until a signal. Raise EngineDeadError if the engine stops first."""
    configure_logging()
    args = settle(args)
    # Without a handler, a container's first process would ignore SIGTERM while the model loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with bound_socket(args) as listener:
        service = Service(engine_args, args)
        try:
            uvloop.run(_run(service, listener))
        finally:
            service.engine.shutdown()
    if service.intake.is_preparing:  # a normal exit would wait for the preparing thread, which nothing can interrupt
        logging.shutdown()
        os._exit(0)


async def _run(service: Service, listener: socket.socket) -> None:
    model_name = service.model_names[0]
    metrics = Metrics(service.frontend, service.intake, model_name)
    server = HttpServer(make_app(service, metrics), service.args, end_requests=service.engine.shutdown)
    serving = server.start(listener, model_name)
    async with metrics.measuring_rates(logs=not service.engine_args.disable_log_stats):
        while not serving.done():
            if not service.frontend.is_alive and not server.should_exit:
                server.stop()
            await asyncio.wait([serving], timeout=_POLL_INTERVAL_S)
    serving.result()
    if not server.was_signalled:
        service.frontend.check_alive()
