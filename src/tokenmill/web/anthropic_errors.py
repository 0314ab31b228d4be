"""Errors as Anthropic's clients read them, on the routes of that protocol."""

from starlette.responses import Response
from starlette.types import Scope

from tokenmill.core.errors import PromptTooLongError
from tokenmill.web.wire import Json, error_body, error_headers, error_response, json_response, route_path

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def is_anthropic_route(scope: Scope) -> bool:
    return route_path(scope).startswith("/v1/messages")


def error_response_for(scope: Scope, error: Exception) -> Response:
    """Answer in the shape of the protocol that the request's route belongs to."""
    if not is_anthropic_route(scope):
        return error_response(error)
    body = in_anthropic_shape(error_body(error))
    if isinstance(error, PromptTooLongError):
        body["error"]["message"] = f"{_overflow_phrase(error)}. {error}"
    status = body["error"]["code"]
    return json_response(body, status, error_headers(error, status))


def in_anthropic_shape(body: Json) -> Json:
    """Rewrite an error of OpenAI's shape. Its `param` and `code` stay, since clients pass over unknown keys."""
    status = body["error"]["code"]
    general_type = "api_error" if status >= 500 else "invalid_request_error"
    return {"type": "error", "error": body["error"] | {"type": _ERROR_TYPES.get(status, general_type)}}


def _overflow_phrase(error: PromptTooLongError) -> str:
    """Claude Code looks for these words and numbers, to choose between compacting and asking for fewer tokens."""
    if error.num_tokens is None:
        return "prompt is too long"
    if error.max_tokens is None:
        return f"prompt is too long: {error.num_tokens} tokens > {error.context_length - 1} maximum"
    sizes = f"{error.num_tokens} + {error.max_tokens} > {error.context_length}"
    return f"input length and `max_tokens` exceed context limit: {sizes}"
