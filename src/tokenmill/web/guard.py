"""What every request passes before its route: the API key, the limits on its body, and the watch for a hang-up."""

import asyncio
import hashlib
import hmac
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.settings.server import ServerArgs
from tokenmill.web.anthropic_errors import error_response_for, is_anthropic_route
from tokenmill.web.json_bodies import checked_text
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import HttpError, json_response, route_path

BODY_TEXT = "tokenmill.body_text"  # the key in a request's scope under which the guard leaves the text that it checked
CALLER = "tokenmill.caller"  # and the one for the digest of the caller's API key, which is empty if none is needed

_OPEN_PATHS = frozenset({"/health", "/health_generate", "/ready", "/ping", "/metrics"})


class Guard:
    def __init__(self, app: ASGIApp, args: ServerArgs) -> None:
        self._app = app
        self._args = args
        # Digests are equally long, so comparing them does not give away a key's length either.
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in args.api_key or ()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = MutableHeaders(scope=scope)
        if self._args.enable_request_id_headers:
            send = _with_request_id(send, headers.get("x-request-id") or uuid.uuid4().hex)
        path = route_path(scope)
        scope[CALLER] = self._caller(headers)
        if path not in _OPEN_PATHS and scope[CALLER] is None:
            response = _unauthorized(scope)
            await response(scope, receive, send)
            return
        try:
            # Anyone may reach the open paths, and none of them has a use for a body.
            body = b"" if path in _OPEN_PATHS else await self._read_body(headers, receive)
            if body is None:
                return
            body_bytes.set(len(body))
            scope[BODY_TEXT] = await self._decode_body(body)
        except HttpError as error:
            response = error_response_for(scope, error)
            await response(scope, receive, send)
            return
        headers["content-type"] = "application/json"  # `curl -d` labels its body as a form
        await self._run_until_hang_up(scope, body, receive, send)

    def _caller(self, headers: Headers) -> bytes | None:
        """Return the digest of the key that lets the request in, or None if it has no such key."""
        if not self._key_digests:
            return b""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer_key = token.strip() if scheme.lower() == "bearer" else ""
        offered_keys = [bearer_key, headers.get("x-api-key", "")]
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in offered_keys]
        matches = [known for digest in digests for known in self._key_digests if hmac.compare_digest(digest, known)]
        return matches[0] if matches else None

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """Return the whole body, or None if the client hangs up first."""
        self._check_size(int(headers.get("content-length", 0)))
        chunks = []
        size = 0
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            chunk = message.get("body", b"")
            size += len(chunk)
            self._check_size(size)
            chunks.append(chunk)
            if not message.get("more_body", False):
                return await off_loop(lambda: b"".join(chunks), size)

    def _check_size(self, size: int) -> None:
        limit = int(self._args.max_body_bytes)
        if size > limit:
            raise HttpError(413, f"The body is larger than {limit} bytes. Send less, or raise --max-body-bytes.")

    async def _decode_body(self, body: bytes) -> str:
        if not body:
            return ""
        try:
            return await off_loop(lambda: checked_text(body, self._args), len(body))
        except UnicodeDecodeError as error:
            raise HttpError(400, f"The body is not valid JSON: {error}. Send it as UTF-8.") from None

    async def _run_until_hang_up(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route in a task of its own, and cancel it if the client leaves. That aborts what it started."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, messages.get, send))
        hang_up = asyncio.ensure_future(_wait_for_hang_up(receive))
        try:
            await asyncio.wait([route, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            hang_up.cancel()


def _unauthorized(scope: Scope) -> Response:
    if is_anthropic_route(scope):
        error = HttpError(401, "The API key is missing or wrong. Send the server's key as x-api-key or a bearer token.")
        return error_response_for(scope, error)
    return json_response({"error": "Unauthorized"}, 401)


async def _wait_for_hang_up(receive: Receive) -> None:
    """A body that was left unread is thrown away as it comes."""
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return


def _with_request_id(send: Send, request_id: str) -> Send:
    async def send_with_header(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["x-request-id"] = request_id
        await send(message)

    return send_with_header
