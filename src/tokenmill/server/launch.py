"""Runs the server: takes the port, starts the engine, serves, and stops on a signal."""

import asyncio
import contextlib
import errno
import logging
import os
import signal
import socket
import ssl
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import uvicorn
import uvloop

from tokenmill.api.args import EngineArgs
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import configure_logging, logger
from tokenmill.server.app import make_app
from tokenmill.server.metrics import Metrics
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerArgs, settle

_LOG_INTERVAL_S = 10
LAST_WORDS_S = 1  # for open requests to be told that the engine has stopped
KEEP_ALIVE_S = 75  # longer than load balancers keep an idle connection, or they would reuse one as it closes


def serve(engine_args: EngineArgs, args: ServerArgs) -> None:
    """Serve until a signal. Raise EngineDeadError if the engine stops first."""
    configure_logging()
    args = settle(args)
    _check_tls(args)
    # As a container's first process, we would otherwise ignore it while the model loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with bound_socket(args) as listener:
        service = Service(engine_args, args)
        try:
            uvloop.run(_run(service, listener))
        finally:
            service.engine.shutdown()
    if service.is_preparing:  # Python would wait for that thread, and nothing can interrupt it
        logging.shutdown()
        os._exit(0)


class QuietServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_run` handles them


async def _run(service: Service, listener: socket.socket) -> None:
    args, loop = service.args, asyncio.get_running_loop()
    metrics = Metrics(service.frontend, service.model_names[0])
    config = uvicorn.Config(
        make_app(service, metrics), lifespan="off", ws="none", timeout_keep_alive=KEEP_ALIVE_S,
        log_level=args.uvicorn_log_level.lower(), access_log=not args.disable_uvicorn_access_log,
        ssl_certfile=args.ssl_certfile, ssl_keyfile=args.ssl_keyfile, ssl_ca_certs=args.ssl_ca_certs,
        ssl_cert_reqs=args.ssl_cert_reqs,
    )  # fmt: skip
    server, was_signalled = QuietServer(config), False

    def stop_engine() -> None:
        server.should_exit = True
        service.engine.shutdown()
        loop.call_later(LAST_WORDS_S, serving.cancel)

    def on_signal(drain_s: float) -> None:
        nonlocal was_signalled
        was_signalled = server.should_exit = True  # it stops listening, and waits for open requests
        loop.call_later(drain_s, stop_engine)

    loop.add_signal_handler(signal.SIGTERM, on_signal, args.shutdown_timeout)
    loop.add_signal_handler(signal.SIGINT, on_signal, 0)
    try:
        listener.listen(config.backlog)
    except OSError as error:  # another server took the port while the model loaded
        raise _cannot_listen(args, error) from None
    serving = asyncio.create_task(server.serve([listener]))
    logger.info("Serving %s on %s", service.model_names[0], url_of(listener, args))
    closed_at = loop.time()
    while not (await asyncio.wait([serving], timeout=0.5))[0]:
        if loop.time() - closed_at >= _LOG_INTERVAL_S:
            closed_at = loop.time()
            metrics.close_interval(logs=not service.engine_args.disable_log_stats)
        if not service.frontend.is_alive and not server.should_exit:
            stop_engine()
    if not serving.cancelled():
        serving.result()
    if not was_signalled:
        service.frontend.check_alive()


@contextlib.contextmanager
def bound_socket(args: ServerArgs) -> Iterator[socket.socket]:
    """Take the address now, so that a clash shows at once. Until the model is ready, connections are refused."""
    family = socket.AF_UNIX if args.uds else socket.AF_INET6 if ":" in (args.host or "") else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM) as listener:
        try:
            if args.uds:
                _remove_stale_socket(Path(args.uds))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(args.uds or ((args.host or "").strip("[]"), args.port))
        except OSError as error:
            raise _cannot_listen(args, error) from None
        yield listener


def _remove_stale_socket(path: Path) -> None:
    if path.exists() and stat.S_ISSOCK(path.stat().st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()


def _cannot_listen(args: ServerArgs, error: OSError) -> ConfigError:
    address = args.uds or f"port {args.port} of {args.host or 'this machine'}"
    fix = "Stop what is using it, or choose another." if error.errno == errno.EADDRINUSE else "Check --host and --port."
    return ConfigError(f"Cannot listen on {address}: {error.strerror}. {fix}")


def url_of(listener: socket.socket, args: ServerArgs) -> str:
    if args.uds:
        return f"unix:{args.uds}"
    host, port = listener.getsockname()[:2]
    return f"{'https' if args.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _check_tls(args: ServerArgs) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if args.ssl_certfile:
            context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
        if args.ssl_ca_certs:
            context.load_verify_locations(args.ssl_ca_certs)
    except OSError as error:
        raise ConfigError(
            f"The TLS files cannot be used ({error}). Check the --ssl flags: they name PEM files."
        ) from None
