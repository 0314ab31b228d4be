"""How replies and errors are written: JSON bodies and server-sent events."""

import json
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any

import msgspec
import pydantic
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from tokenmill.core.errors import EngineDeadError, InvalidRequestError, RequestFailedError
from tokenmill.core.log import logger

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"


class HttpError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


def encode(content: object) -> bytes:
    try:
        return msgspec.json.encode(content)
    except (UnicodeEncodeError, OverflowError):  # a client's lone surrogate is echoed as the escape that it came in
        return json.dumps(content).encode()


def event(content: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + encode(content) + b"\n\n"


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(content), status, headers, "application/json")


def stream_response(
    chunks: AsyncIterator[bytes], on_error: Callable[[Json], bytes], end: bytes = b"", kind: str = "text/event-stream"
) -> Response:
    """The status has been sent by the time a stream fails, so its error travels as one more chunk."""

    async def guarded() -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks:
                yield chunk
        except Exception as error:
            yield on_error(error_body(error))
        if end:
            yield end

    return StreamingResponse(
        guarded(), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type=kind
    )


def error_response(error: Exception) -> Response:
    body = error_body(error)
    status = body["error"]["code"]
    return json_response(body, status, {"Retry-After": "1"} if status == 429 else getattr(error, "headers", None))


def error_body(error: Exception) -> Json:
    """Return any error in OpenAI's shape, with the HTTP status as its code."""
    message, param = str(error), getattr(error, "param", None)
    match error:
        case HttpError():
            status = error.status
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestValidationError() | pydantic.ValidationError():
            status, (message, param) = 400, _describe(list(error.errors()))
        case InvalidRequestError():
            status = 400
        case RequestFailedError():
            status = 400 if error.is_callers_fault else 500
        case EngineDeadError():
            status, message = 503, "The engine has stopped."
        case _:
            logger.error("A request met an unexpected error.", exc_info=error)
            status, message = 500, "The server met an unexpected error, which is in its log."
    kind = HTTPStatus(status).phrase.title().replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def _describe(problems: list[Any]) -> tuple[str, str | None]:
    # Of a union's members, the one that got furthest is the one that the client meant.
    problem = max(problems[:50], key=lambda each: len(each["loc"]))
    if problem["type"] == "json_invalid":
        return f"The body is not valid JSON: {problem.get('ctx', {}).get('error', '')}", None
    place = problem["loc"][1:] if problem["loc"][:1] == ("body",) else problem["loc"]
    path = [str(part)[:50] for part in place if "[" not in str(part) and part not in ("str", "int", "float")]
    if not path:
        return "The body must be a JSON object.", None
    return f"{'.'.join(path)}: {problem['msg']}", path[0]
