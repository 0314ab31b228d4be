"""The way of a request through the proxy: a prefill server if one answers, then a decode server."""

import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator

import aiohttp
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.core.log import logger
from tokenmill.proxy import bodies
from tokenmill.proxy.upstreams import FAILURES, Pool, Upstream
from tokenmill.web.wire import DONE, HttpError, encode, error_body, error_response, event

_MAX_PREFILL_ATTEMPTS = 2
_PASSED_ON = (
    b"authorization", b"x-api-key", b"x-request-id", b"content-type", b"user-agent", b"anthropic-", b"traceparent",
    b"tracestate", b"origin", b"access-control-request-",
)  # fmt: skip
_NOT_PASSED_BACK = {
    b"connection", b"keep-alive", b"transfer-encoding", b"content-length", b"content-encoding", b"date", b"server",
}  # fmt: skip


class Proxy:
    """An ASGI app for a Guard, which brings it each body whole and cancels it when the client hangs up."""

    session: aiohttp.ClientSession  # made once there is an event loop

    def __init__(self, prefill: Pool, decode: Pool, prefill_timeout_s: float) -> None:
        self.prefill, self.decode, self._prefill_timeout_s = prefill, decode, prefill_timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response | None
        if not scope["raw_path"].startswith(b"/"):  # anything else could run on into a server's host name
            response = error_response(HttpError(400, "The path must start with a slash."))
        elif scope["path"] == "/health":
            response = Response() if any(server.is_healthy for server in self.decode.servers) else _unavailable()
        else:
            body = (await receive())["body"]
            fields = bodies.read(body)
            if fields.pop(bodies.TRANSFER, None):  # it would tell a server where to connect
                body = bodies.write(fields)
            if not any(name == b"x-request-id" for name, _ in scope["headers"]):
                scope["headers"].append((b"x-request-id", uuid.uuid4().hex.encode()))
            if transfer := await self._prefill(scope, fields):
                body = bodies.write(fields | {bodies.TRANSFER: transfer})
            response = await self._decode(scope, fields, body, send)
        if response:
            await response(scope, receive, send)

    def close(self) -> None:
        self.prefill.close()
        self.decode.close()

    async def _prefill(self, scope: Scope, fields: bodies.Fields) -> bytes | None:
        """Return what the decode server needs to fetch the prompt's blocks, if anything."""
        if not self.prefill.servers or (body := bodies.for_prefill(scope["path"], fields)) is None:
            return None
        candidates = self.prefill.candidates(*bodies.prefix(fields), even_if_down=False)
        for server in itertools.islice(candidates, _MAX_PREFILL_ATTEMPTS):
            with contextlib.suppress(*FAILURES):
                async with self._ask(server, scope, body, self._prefill_timeout_s) as reply:
                    if not _another_may_do_better(server, reply):  # if it is refused, a decode server will say why
                        transfer = bodies.read(await reply.read()).get(bodies.TRANSFER, b"")
                        is_usable = reply.status == 200 and transfer.startswith(b"{")
                        return transfer if is_usable and scope["path"] in bodies.HAND_OFF_PATHS else None
        return None

    async def _decode(self, scope: Scope, fields: bodies.Fields, body: bytes, send: Send) -> Response | None:
        """Return a whole reply, or pass a stream on and return None."""
        response, last_sent, is_sse = _unavailable(), b"", False
        # One that was down at its last check may be back, and there is nothing to lose by asking.
        for server in self.decode.candidates(*bodies.prefix(fields), even_if_down=True):
            try:
                async with self._ask(server, scope, body) as reply:
                    headers = [(k.lower(), v) for k, v in reply.raw_headers if k.lower() not in _NOT_PASSED_BACK]
                    if reply.status != 200 or reply.content_length is not None or "/json" in reply.content_type:
                        response = Response(await reply.read(), reply.status)
                        response.raw_headers += headers
                        if _another_may_do_better(server, reply):
                            continue
                        return response
                    is_sse = reply.content_type == "text/event-stream"
                    async for events in _whole_events(reply, (b"\n\n", b"\r\n\r\n") if is_sse else (b"\0", b"\n")):
                        if not last_sent:
                            await send({"type": "http.response.start", "status": 200, "headers": headers})
                        last_sent = events
                        await send({"type": "http.response.body", "body": events, "more_body": True})
                ending = b""
            except FAILURES:
                if not last_sent:
                    continue
                ending = _error_event(scope["path"], is_sse, last_sent)
            await send({"type": "http.response.body", "body": ending})
            return None
        return response

    @contextlib.asynccontextmanager
    async def _ask(
        self, server: Upstream, scope: Scope, body: bytes, timeout_s: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        url = server.url + target.decode(errors="replace")
        headers = [(k.decode(), v.decode(errors="replace")) for k, v in scope["headers"] if k.startswith(_PASSED_ON)]
        request = self.session.request(scope["method"], url, data=body or None, headers=headers, allow_redirects=False)
        async with server.in_use(timeout_s), request as reply:
            yield reply


def _unavailable() -> Response:
    return error_response(HttpError(503, "No decode server is answering. Try again, or see the proxy's log."))


def _another_may_do_better(server: Upstream, reply: aiohttp.ClientResponse) -> bool:
    """The server stays in the pool: the request may be the cause, and would take them all out."""
    if reply.status >= 500:
        logger.warning("%s answered a request with %d.", server.url, reply.status)
    return reply.status >= 500 or reply.status == 429


async def _whole_events(reply: aiohttp.ClientResponse, ends: tuple[bytes, ...]) -> AsyncIterator[bytes]:
    """Hold back an unfinished event, which would garble an error that follows it. The last item may be empty."""
    held = b""
    while data := await reply.content.readany():
        held += data
        if size := max((place + len(end) for end in ends if (place := held.rfind(end)) >= 0), default=0):
            yield held[:size]
            held = held[size:]
    yield held


def _error_event(path: str, is_sse: bool, last_sent: bytes) -> bytes:
    body = error_body(HttpError(502, "The decode server was lost in the middle of its reply. Send the request again."))
    if not is_sse:
        return encode(body) + last_sent[-1:]
    if path in bodies.HAND_OFF_PATHS:
        return event(body) + DONE
    return event({"type": "error", "code": "server_error", "message": body["error"]["message"]} | body, "error")
