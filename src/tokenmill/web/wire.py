"""How replies and errors are written: JSON bodies and server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any

import pydantic
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse
from starlette.types import Scope

from tokenmill.core.errors import EngineDeadError, InvalidRequestError, RequestFailedError
from tokenmill.core.log import logger
from tokenmill.web.encoding import encode_in_pieces

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_WRITE_BYTES = 1 << 20


class HttpError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


def route_path(scope: Scope) -> str:
    """Return a request's path without the part that a proxy puts in front."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def event(content: Json, name: str | None = None) -> bytes:
    return b"".join(event_pieces(content, name))


def event_pieces(content: Json, name: str | None = None) -> list[bytes]:
    start = f"event: {name}\ndata: ".encode() if name else b"data: "
    return [start, *encode_in_pieces(content), b"\n\n"]


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    pieces = encode_in_pieces(content)
    size = sum(map(len, pieces))
    if size <= _WRITE_BYTES:
        return Response(b"".join(pieces), status, headers, "application/json")
    headers = (headers or {}) | {"Content-Length": str(size)}
    return StreamingResponse(_writes(pieces), status, headers, "application/json")


def stream_response(
    batches: AsyncIterator[list[bytes]],
    on_error: Callable[[Json], bytes],
    end: bytes = b"",
    media_type: str = "text/event-stream",
) -> Response:
    """The status has been sent by the time a stream fails, so its error travels as one more chunk."""

    async def guarded() -> AsyncIterator[bytes]:
        try:
            async for pieces in batches:
                if sum(map(len, pieces)) > _WRITE_BYTES:
                    async for data in _writes(pieces):
                        yield data
                elif pieces:
                    yield b"".join(pieces)
        except Exception as error:
            yield on_error(error_body(error))
        if end:
            yield end

    return StreamingResponse(guarded(), headers=_STREAM_HEADERS, media_type=media_type)


async def _writes(pieces: list[bytes]) -> AsyncIterator[bytes]:
    """Join pieces only as the client takes them, and let other requests in between."""
    gathered = bytearray()
    for piece in pieces:
        gathered += piece
        if len(gathered) >= _WRITE_BYTES:
            yield bytes(gathered)
            gathered.clear()
            await asyncio.sleep(0)
    yield bytes(gathered)


def error_response(error: Exception) -> Response:
    body = error_body(error)
    status = body["error"]["code"]
    return json_response(body, status, error_headers(error, status))


def error_headers(error: Exception, status: int) -> dict[str, str] | None:
    return {"Retry-After": "1"} if status == 429 else getattr(error, "headers", None)


def error_body(error: Exception) -> Json:
    """Return any error in OpenAI's shape, with the HTTP status as its code."""
    message = str(error)
    param = getattr(error, "param", None)
    match error:
        case HttpError():
            status = error.status
        case HTTPException():
            status = error.status_code
            message = error.detail
        case RequestValidationError() | pydantic.ValidationError():
            status = 400
            message, param = _describe_validation(list(error.errors()))
        case InvalidRequestError():
            status = 400
        case RequestFailedError():
            status = 400 if error.is_callers_fault else 500
        case EngineDeadError():
            status = 503
            message = "The engine has stopped."
        case _:
            logger.error("A request met an unexpected error.", exc_info=error)
            status = 500
            message = "The server met an unexpected error, which is in its log."
    return {"error": {"message": message, "type": _error_type(status), "param": param, "code": status}}


def _error_type(status: int) -> str:
    """Return a name such as BadRequestError or InternalServerError."""
    name = HTTPStatus(status).phrase.title().replace(" ", "")
    return name.removesuffix("Error") + "Error"


def _describe_validation(problems: list[Any]) -> tuple[str, str | None]:
    """Return a message for one of pydantic's problems, and the top-level field that it is about."""
    # Of a union's members, the one that got furthest is the one that the client meant.
    problem = max(problems[:50], key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    location = problem["loc"]
    if location[:1] == ("body",):
        location = location[1:]
    path = [str(part)[:50] for part in location if not _is_type_name(str(part))]
    if not path:
        return "The body must be a JSON object.", None
    return f"{'.'.join(path)}: {problem['msg']}", path[0]


def _is_type_name(part: str) -> bool:
    """pydantic lists the union member that it tried, such as `list[str]`, among the fields of a location."""
    return "[" in part or part in ("str", "int", "float")
