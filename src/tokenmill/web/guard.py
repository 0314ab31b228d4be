"""What every request passes before its route: the API key, the limits on its body, and the watch for a hang-up."""

import asyncio
import hashlib
import hmac
import uuid

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.settings.server import ServerArgs
from tokenmill.web.wire import HttpError, error_response, json_response

_OPEN_PATHS = frozenset({"/health", "/ready", "/ping", "/metrics"})
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_INLINE_BYTES = 1 << 16


def check_nesting(body: bytes, limit: int) -> None:
    """Refuse JSON that is nested past the limit, without parsing it."""
    structure = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(structure, np.uint8)
    brackets = marks[(np.cumsum(marks == ord('"'), dtype=np.uint8) % 2 == 0) & (marks != ord('"'))]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > limit:
        raise HttpError(400, f"The JSON is nested more than {limit} deep. Flatten it, or raise --max-json-depth.")


class Guard:
    def __init__(self, app: ASGIApp, args: ServerArgs) -> None:
        self._app, self._args = app, args
        # Digests are equally long, so comparing them does not give away a key's length either.
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in args.api_key or ()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        if self._args.enable_request_id_headers:
            send = _with_request_id(send, headers.get("x-request-id") or uuid.uuid4().hex)
        if scope["path"].removeprefix(scope.get("root_path", "")) not in _OPEN_PATHS and not self._has_key(headers):
            return await json_response({"error": "Unauthorized"}, 401)(scope, receive, send)
        try:
            body = await self._read_body(headers, receive)
        except HttpError as error:
            return await error_response(error)(scope, receive, send)
        if body is not None:
            headers["content-type"] = "application/json"  # `curl -d` calls its body a form
            await self._run_until_hang_up(scope, body, receive, send)
        return None

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in offered]
        matches = [hmac.compare_digest(digest, known) for digest in digests for known in self._key_digests]
        return not self._key_digests or any(matches)

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        limit, chunks, size, has_more = int(self._args.max_body_bytes), [], 0, True
        announced = int(headers.get("content-length", 0))
        while has_more and max(size, announced) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            chunks.append(message.get("body", b""))
            size, has_more = size + len(chunks[-1]), message.get("more_body", False)
        if max(size, announced) > limit:
            raise HttpError(413, f"The body is larger than {limit} bytes. Send less, or raise --max-body-bytes.")
        body = b"".join(chunks)
        if size > _INLINE_BYTES:
            await asyncio.to_thread(check_nesting, body, self._args.max_json_depth)
        elif size:
            check_nesting(body, self._args.max_json_depth)
        return body

    async def _run_until_hang_up(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route in a task of its own, and cancel it if the client leaves. That aborts what it started."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, messages.get, send))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            hang_up.cancel()


def _with_request_id(send: Send, request_id: str) -> Send:
    async def send_with_header(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["x-request-id"] = request_id
        await send(message)

    return send_with_header
