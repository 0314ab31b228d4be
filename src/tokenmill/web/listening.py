"""Takes an address and serves HTTP on it until a signal, for the server and for the proxy."""

import asyncio
import contextlib
import errno
import signal
import socket
import ssl
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.settings.server import ServerArgs

_LAST_WORDS_S = 1  # for open requests to be told why they end
_KEEP_ALIVE_S = 75  # longer than load balancers keep an idle connection, or they would reuse one as it closes


class HttpServer(uvicorn.Server):
    """After a signal it stops listening, gives open requests time to finish, and then calls `end_requests`."""

    def __init__(self, app: ASGIApp, args: ServerArgs, end_requests: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app, lifespan="off", ws="none", timeout_keep_alive=_KEEP_ALIVE_S,
            log_level=args.uvicorn_log_level.lower(), access_log=not args.disable_uvicorn_access_log,
            ssl_certfile=args.ssl_certfile, ssl_keyfile=args.ssl_keyfile, ssl_ca_certs=args.ssl_ca_certs,
            ssl_cert_reqs=args.ssl_cert_reqs,
        )  # fmt: skip
        super().__init__(config)
        self._args, self._end_requests, self.was_signalled = args, end_requests, False

    def start(self, listener: socket.socket, name: str) -> asyncio.Task[None]:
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
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._serving.cancel)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `start` has taken them

    async def _serve_until_stopped(self, listener: socket.socket) -> None:
        with contextlib.suppress(asyncio.CancelledError):  # by `stop`
            await self.serve([listener])

    def _drain(self, timeout_s: float) -> None:
        self.was_signalled = self.should_exit = True
        asyncio.get_running_loop().call_later(timeout_s, self.stop)


@contextlib.contextmanager
def bound_socket(args: ServerArgs) -> Iterator[socket.socket]:
    """Take the address now, so that a clash shows at once. Until the model is ready, connections are refused."""
    _check_tls(args)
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


def _url_of(listener: socket.socket, args: ServerArgs) -> str:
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
