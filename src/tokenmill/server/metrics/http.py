"""The http_* series, as vLLM has them from prometheus-fastapi-instrumentator. No label is ever a client's text."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram, Summary
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.web.wire import route_path

# Probes and scrapes would drown the requests that matter.
_UNMEASURED = frozenset({"/metrics", "/health", "/health_generate", "/ready", "/load", "/ping", "/version"})
_COARSE_S = (0.1, 0.5, 1)
_FINE_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10, 30, 60)
_HUNG_UP = 499  # nginx's status for a client that left before its answer began


@dataclass
class _Exchange:
    """Passes one request's messages on, and keeps count."""

    inner_receive: Receive
    inner_send: Send
    status: int | None = None
    request_bytes: int = 0
    response_bytes: int = 0

    async def receive(self) -> Message:
        message = await self.inner_receive()
        self.request_bytes += len(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self.response_bytes += len(message.get("body", b""))
        await self.inner_send(message)


class HttpMetrics:
    """It matches routes itself, because the guard refuses some requests before they are routed."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        self._routes = [route for route in routes if isinstance(route, Route)]
        self._requests = Counter(
            "http_requests", "Requests that have ended.", ["method", "status", "handler"], registry=registry
        )
        self._request_bytes = Summary("http_request_size_bytes", "A request's body.", ["handler"], registry=registry)
        self._response_bytes = Summary("http_response_size_bytes", "A reply's body.", ["handler"], registry=registry)
        text = "From a request's start to the end of its reply."
        self._coarse_durations = Histogram(
            "http_request_duration_seconds", text, ["method", "handler"], buckets=_COARSE_S, registry=registry
        )
        self._fine_durations = Histogram(
            "http_request_duration_highr_seconds", text, buckets=_FINE_S, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._handler_of(scope) if scope["type"] == "http" else None
        if handler is None or handler in _UNMEASURED:
            await self._app(scope, receive, send)
            return
        exchange = _Exchange(receive, send)
        started = time.monotonic()
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except Exception:
            exchange.status = exchange.status or 500  # it is answered further out
            raise
        finally:
            self._record(scope["method"], handler, exchange, time.monotonic() - started)

    def _handler_of(self, scope: Scope) -> str:
        path = route_path(scope)
        return next((route.path_format for route in self._routes if route.path_regex.match(path)), "none")

    def _record(self, method: str, handler: str, exchange: _Exchange, duration_s: float) -> None:
        if method not in HTTPMethod.__members__:
            method = "OTHER"
        status_class = (exchange.status or _HUNG_UP) // 100
        self._requests.labels(method, f"{status_class}xx", handler).inc()
        self._request_bytes.labels(handler).observe(exchange.request_bytes)
        self._response_bytes.labels(handler).observe(exchange.response_bytes)
        self._coarse_durations.labels(method, handler).observe(duration_s)
        self._fine_durations.observe(duration_s)
