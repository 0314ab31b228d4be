"""The headers that gateways add to any request: its id, its trace, and the wish for a load report."""

import contextvars
import json
from collections.abc import Mapping

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.frontend.frontend import Frontend

# Of the request that the current task is answering: its X-Request-Id, and its trace context in W3C's headers.
request_id_header = contextvars.ContextVar[str | None]("request_id_header", default=None)
trace_headers = contextvars.ContextVar[Mapping[str, str] | None]("trace_headers", default=None)


class GatewayHeaders:
    def __init__(self, app: ASGIApp, frontend: Frontend) -> None:
        self._app = app
        self._frontend = frontend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            request_id_header.set(headers.get("x-request-id"))
            trace_headers.set({name: headers[name] for name in ("traceparent", "tracestate") if name in headers})
            load_format = headers.get("endpoint-load-metrics-format", "").upper()
            if load_format in ("TEXT", "JSON"):
                send = self._with_load_report(send, load_format)
        await self._app(scope, receive, send)

    def _with_load_report(self, send: Send, load_format: str) -> Send:
        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["endpoint-load-metrics"] = self._load_report(load_format)
            await send(message)

        return send_with_header

    def _load_report(self, load_format: str) -> str:
        """Write the load as of now in ORCA's format, which Envoy reads."""
        stats = self._frontend.stats
        load = {"kv_cache_usage_perc": float(stats.cache_usage), "num_requests_waiting": float(stats.num_waiting)}
        if load_format == "JSON":
            return "JSON " + json.dumps({"named_metrics": load})
        return "TEXT " + ", ".join(f"named_metrics.{name}={value}" for name, value in load.items())
