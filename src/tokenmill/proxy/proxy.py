"""The way of a request through the proxy: a prefill server if one answers, then a decode server."""

import contextlib
import functools
import itertools
import uuid
from collections.abc import AsyncIterator, Iterator

import aiohttp
from starlette.datastructures import Headers as RequestHeaders
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.core.log import logger
from tokenmill.proxy import bodies
from tokenmill.proxy.holders import RESPONSES_PATH, Holders, named_response
from tokenmill.proxy.prefixes import Prompt
from tokenmill.proxy.prompts import read_prompt
from tokenmill.proxy.upstreams import FAILURES, Pool, Upstream
from tokenmill.web.anthropic_errors import error_response_for, in_anthropic_shape
from tokenmill.web.encoding import encode
from tokenmill.web.guard import BODY_TEXT
from tokenmill.web.off_loop import off_loop
from tokenmill.web.wire import DONE, HttpError, error_body, error_response, event

Headers = list[tuple[bytes, bytes]]

_MAX_PREFILL_ATTEMPTS = 2
_FORWARDED_HEADER_PREFIXES = (
    b"authorization", b"x-api-key", b"x-request-id", b"content-type", b"user-agent", b"anthropic-", b"traceparent",
    b"tracestate", b"origin", b"access-control-request-",
)  # fmt: skip
_DROPPED_REPLY_HEADERS = {
    b"connection", b"keep-alive", b"transfer-encoding", b"content-length", b"content-encoding", b"date", b"server",
}  # fmt: skip


class Proxy:
    """An ASGI app for a Guard, which brings it each body whole and cancels it when the client hangs up."""

    session: aiohttp.ClientSession  # made once there is an event loop

    def __init__(self, prefill: Pool, decode: Pool, prefill_timeout_s: float) -> None:
        self.prefill = prefill
        self.decode = decode
        self._prefill_timeout_s = prefill_timeout_s
        self._holders = Holders()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response | None
        if not scope["raw_path"].startswith(b"/"):  # appended to a server's URL, it would extend the host name
            response = error_response(HttpError(400, "The path must start with a slash."))
        elif scope["path"] == "/health":
            response = Response() if any(server.is_healthy for server in self.decode.servers) else _unavailable(scope)
        else:
            message = await receive()
            response = await self._forward(scope, message["body"], send)
        if response:
            await response(scope, receive, send)

    def close(self) -> None:
        self.prefill.close()
        self.decode.close()

    async def _forward(self, scope: Scope, body: bytes, send: Send) -> Response | None:
        """Return a whole reply, or pass a stream on and return None."""
        if not any(name == b"x-request-id" for name, _ in scope["headers"]):
            scope["headers"].append((b"x-request-id", uuid.uuid4().hex.encode()))
        fields = await off_loop(lambda: bodies.read(scope.pop(BODY_TEXT)), len(body))
        if bodies.TRANSFER in fields:
            fields = await off_loop(functools.partial(bodies.without_peers, fields), len(body))
            body = bodies.write(fields)
        prompt = await off_loop(functools.partial(read_prompt, fields), len(body))
        response_id = named_response(scope["path"], fields)
        # A prefill server does not have the stored conversation.
        transfer = None if response_id else await self._prefill(scope, prompt, fields)
        if transfer is not None:
            body = bodies.write(bodies.with_transfer(fields, transfer))
        return await self._decode(scope, prompt, body, send, response_id)

    async def _prefill(self, scope: Scope, prompt: Prompt, fields: bodies.Fields) -> bytes | None:
        """Return what the decode server needs to fetch the prompt's blocks, if anything."""
        if not self.prefill.servers:
            return None
        body = bodies.for_prefill(scope["path"], fields)
        if body is None:
            return None
        candidates = self.prefill.candidates(prompt, even_if_down=False)
        for server in itertools.islice(candidates, _MAX_PREFILL_ATTEMPTS):
            with contextlib.suppress(*FAILURES):
                async with self._request(server, scope, body, self._prefill_timeout_s) as reply:
                    _log_server_error(server, reply)
                    if not _is_retriable(reply):
                        return await _read_transfer(scope["path"], reply)
        return None

    async def _decode(
        self, scope: Scope, prompt: Prompt, body: bytes, send: Send, response_id: str | None
    ) -> Response | None:
        """With a `response_id`, go on to the next server for as long as they do not know that response."""
        busy = None
        not_found = None
        has_lost_one = False
        for server in self._decode_candidates(prompt, response_id):
            relay = _StreamRelay(send)
            try:
                async with self._request(server, scope, body) as reply:
                    if reply.status == 200:
                        self._note_holder(scope, server, response_id)
                    if not _is_stream(reply):
                        response = Response(await reply.read(), reply.status)
                        response.raw_headers += _reply_headers(reply)
                        _log_server_error(server, reply)
                        if _is_retriable(reply):
                            busy = response
                            continue
                        if response_id and reply.status == 404:
                            not_found = response
                            continue
                        return response
                    await relay.pass_on(reply)
            except FAILURES:
                if not relay.has_started:
                    has_lost_one = True
                    continue
                await relay.end_with_error(scope["path"])
            else:
                await relay.end()
            return None
        if not_found and has_lost_one:  # a 404 would tell the client to give up on a response that may still exist
            message = (
                "The response may be on a decode server that is not answering. Try again, or send the whole input."
            )
            not_found = error_response(HttpError(503, message))
        return busy or not_found or _unavailable(scope)

    def _decode_candidates(self, prompt: Prompt, response_id: str | None) -> Iterator[Upstream]:
        holder = self._holders.guess(response_id) if response_id else None
        if holder and holder.is_healthy and self.decode.servers:
            yield holder
        else:
            holder = None
        # One that was down at its last check may be back, and there is nothing to lose by asking.
        for server in self.decode.candidates(prompt, even_if_down=True):
            if server is not holder:
                yield server

    def _note_holder(self, scope: Scope, server: Upstream, response_id: str | None) -> None:
        if response_id:
            self._holders.remember(response_id, server)
        if scope["path"] == RESPONSES_PATH:  # a server makes a new response's id from the request's
            self._holders.remember("resp_" + RequestHeaders(scope=scope)["x-request-id"], server)

    @contextlib.asynccontextmanager
    async def _request(
        self, server: Upstream, scope: Scope, body: bytes, timeout_s: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        target = scope["raw_path"]
        if scope["query_string"]:
            target += b"?" + scope["query_string"]
        url = server.url + target.decode(errors="replace")
        headers = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in scope["headers"]
            if name.startswith(_FORWARDED_HEADER_PREFIXES)
        ]
        request = self.session.request(scope["method"], url, data=body or None, headers=headers, allow_redirects=False)
        async with server.in_use(timeout_s), request as reply:
            yield reply


class _StreamRelay:
    """Passes a stream on in whole events. Nothing is sent before the first, so another server can still take over."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._is_sse = False
        self._last_sent = b""

    @property
    def has_started(self) -> bool:
        return bool(self._last_sent)

    async def pass_on(self, reply: aiohttp.ClientResponse) -> None:
        self._is_sse = reply.content_type == "text/event-stream"
        delimiters = (b"\n\n", b"\r\n\r\n") if self._is_sse else (b"\0", b"\n")
        async for events in _whole_events(reply, delimiters):
            if not self.has_started:
                await self._send({"type": "http.response.start", "status": 200, "headers": _reply_headers(reply)})
            self._last_sent = events
            await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def end(self, last_chunk: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": last_chunk})

    async def end_with_error(self, path: str) -> None:
        """Send an error in the form that the route's own streams give one."""
        message = "The decode server was lost in the middle of its reply. Send the request again."
        body = error_body(HttpError(502, message))
        if not self._is_sse:
            delimiter = self._last_sent[-1:]
            await self.end(encode(body) + delimiter)
        elif path in bodies.HAND_OFF_PATHS:
            await self.end(event(body) + DONE)
        elif path == "/v1/messages":
            await self.end(event(in_anthropic_shape(body), "error"))
        else:
            await self.end(event({"type": "error", "code": "server_error", "message": message} | body, "error"))


def _unavailable(scope: Scope) -> Response:
    error = HttpError(503, "No decode server is answering. Try again, or see the proxy's log.")
    return error_response_for(scope, error)


def _is_stream(reply: aiohttp.ClientResponse) -> bool:
    return reply.status == 200 and reply.content_length is None and "/json" not in reply.content_type


def _is_retriable(reply: aiohttp.ClientResponse) -> bool:
    return reply.status >= 500 or reply.status == 429


def _log_server_error(server: Upstream, reply: aiohttp.ClientResponse) -> None:
    """The server stays in the pool: the request may be the cause, and would take them all out."""
    if reply.status >= 500:
        logger.warning("%s answered a request with %d.", server.url, reply.status)


def _reply_headers(reply: aiohttp.ClientResponse) -> Headers:
    return [(name.lower(), value) for name, value in reply.raw_headers if name.lower() not in _DROPPED_REPLY_HEADERS]


async def _read_transfer(path: str, reply: aiohttp.ClientResponse) -> bytes | None:
    """A refusal gives None. The decode server then refuses the request too, and tells the client why."""
    text = await reply.text("utf-8", errors="replace")
    transfer = bodies.read(text).get(bodies.TRANSFER, b"")
    if reply.status == 200 and path in bodies.HAND_OFF_PATHS and transfer.startswith(b"{"):
        return transfer
    return None


async def _whole_events(reply: aiohttp.ClientResponse, delimiters: tuple[bytes, ...]) -> AsyncIterator[bytes]:
    """Hold back an unfinished event, which would garble an error that follows it. The last item may be empty."""
    held = bytearray()
    while data := await reply.content.readany():
        searched = max(len(held) - max(map(len, delimiters)), 0)  # or a long event would take quadratic time
        held += data
        end = 0
        for delimiter in delimiters:
            position = held.rfind(delimiter, searched)
            if position >= 0:
                end = max(end, position + len(delimiter))
        if end:
            yield bytes(held[:end])
            del held[:end]
    yield bytes(held)
