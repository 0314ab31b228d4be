"""Takes an address and serves HTTP on it until a signal, for the server and for the proxy."""

import asyncio
import contextlib
import errno
import gc
import logging
import signal
import socket
import ssl
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from tokenmill.core.errors import ConfigError
from tokenmill.core.log import add_default_handler, logger
from tokenmill.settings.server import ServerArgs

_ERROR_GRACE_S = 1  # time for the requests that are cut off to send their error
_KEEP_ALIVE_S = 75  # longer than load balancers keep an idle connection, or they would reuse one as it closes
_THREAD_TURN_S = 0.001  # the event loop waits this long for a busy thread, after each of its system calls


class HttpServer(uvicorn.Server):
    """After a signal it stops listening, gives open requests time to finish, and then calls `end_requests`."""

    def __init__(self, app: ASGIApp, args: ServerArgs, end_requests: Callable[[], None]) -> None:
        add_default_handler(logging.getLogger("uvicorn"))
        logging.getLogger("uvicorn.access").addFilter(_escape_access_line)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_S,
            log_config=None,  # the default installs handlers with uvicorn's own format
            log_level=args.uvicorn_log_level.lower(),
            access_log=not args.disable_uvicorn_access_log,
            ssl_certfile=args.ssl_certfile,
            ssl_keyfile=args.ssl_keyfile,
            ssl_ca_certs=args.ssl_ca_certs,
            ssl_cert_reqs=args.ssl_cert_reqs,
        )
        super().__init__(config)
        self.was_signalled = False
        self._args = args
        self._end_requests = end_requests

    def start(self, listener: socket.socket, name: str) -> asyncio.Task[None]:
        sys.setswitchinterval(_THREAD_TURN_S)
        gc.freeze()  # or each full collection would stop all streams to walk through the imported modules
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drain, self._args.shutdown_timeout)
        loop.add_signal_handler(signal.SIGINT, self._drain, 0)
        try:
            listener.listen(self.config.backlog)
        except OSError as error:  # another server took the port while the model loaded
            raise _cannot_listen(self._args, error) from None
        self._serving = asyncio.create_task(self._serve_until_stopped(listener))
        logger.info("Serving %s on %s", name, _url_of(listener, self._args))
        return self._serving

    def stop(self) -> None:
        self.should_exit = True
        self._end_requests()
        asyncio.get_running_loop().call_later(_ERROR_GRACE_S, self._serving.cancel)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `start` installs our handlers, which uvicorn's must not replace

    async def _serve_until_stopped(self, listener: socket.socket) -> None:
        with contextlib.suppress(asyncio.CancelledError):  # by `stop`
            await self.serve([listener])

    def _drain(self, timeout_s: float) -> None:
        self.was_signalled = True
        self.should_exit = True
        asyncio.get_running_loop().call_later(timeout_s, self.stop)


def _escape_access_line(record: logging.LogRecord) -> bool:
    """The path and the forwarded address are the client's text, and must not break a line or steer a terminal."""
    record.msg = record.getMessage().encode("unicode_escape").decode()
    record.args = ()
    return True


@contextlib.contextmanager
def bound_socket(args: ServerArgs) -> Iterator[socket.socket]:
    """Take the address now, so that a clash shows at once. Until the model is ready, connections are refused."""
    _check_tls(args)
    host = (args.host or "").strip("[]")
    if args.uds:
        family = socket.AF_UNIX
    elif ":" in host:
        family = socket.AF_INET6
    else:
        family = socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM) as listener:
        try:
            if args.uds:
                _remove_stale_socket(Path(args.uds))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(args.uds or (host, args.port))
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


def _url_of(listener: socket.socket, args: ServerArgs) -> str:
    if args.uds:
        return f"unix:{args.uds}"
    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if args.ssl_certfile else "http"
    return f"{scheme}://{host}:{port}"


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
