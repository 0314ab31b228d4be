"""Routers that parse and check a large body on a thread, from the text that the guard has measured."""

import functools
import json
import typing
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import pydantic
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute

from tokenmill.server.service import Service
from tokenmill.web import json_bodies
from tokenmill.web.anthropic_errors import error_response_for, is_anthropic_route
from tokenmill.web.guard import BODY_TEXT
from tokenmill.web.off_loop import off_loop
from tokenmill.web.wire import HttpError


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]


def make_router() -> APIRouter:
    return APIRouter(route_class=_GuardedRoute)


class _ParsedRequest(Request):
    """FastAPI takes a body that is an instance of its model already as it is."""

    parsed: pydantic.BaseModel | None = None

    async def json(self) -> Any:
        return self.parsed


class _GuardedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        body_class = typing.get_type_hints(self.endpoint).get("body")

        async def handle_guarded(given: Request) -> Response:
            request = _ParsedRequest(given.scope, given.receive)
            if body_class:  # the text is popped, so that it is not held for as long as the reply takes
                request.parsed = await _parse(request.scope.pop(BODY_TEXT), body_class)
            return await handle(request)

        async def handle_or_refuse(given: Request) -> Response:
            try:
                return await handle_guarded(given)
            except Exception as error:
                if not is_anthropic_route(given.scope):
                    raise  # for the app's handlers, which answer in OpenAI's shape
                return error_response_for(given.scope, error)

        return handle_or_refuse


async def _parse(text: str, body_class: type[pydantic.BaseModel]) -> pydantic.BaseModel | None:
    if not text:
        return None
    return await off_loop(functools.partial(_to_model, text, body_class), len(text))


def _to_model(text: str, body_class: type[pydantic.BaseModel]) -> pydantic.BaseModel:
    try:
        fields = json_bodies.parse(text)
    except json.JSONDecodeError as error:
        raise HttpError(400, f"The body is not valid JSON: {error.msg}") from None
    except ValueError:
        raise HttpError(400, "The body has an integer with thousands of digits. Send a smaller one.") from None
    return body_class.model_validate(fields)
