"""Routers whose routes parse the text that the guard has decoded and checked, and not the body's bytes."""

import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from tokenmill.web.guard import BODY_TEXT


def make_router() -> APIRouter:
    return APIRouter(route_class=_GuardedRoute)


class _GuardedRequest(Request):
    async def json(self) -> Any:
        return json.loads(self.scope.pop(BODY_TEXT))  # popped, so that it is not held for as long as the reply takes


class _GuardedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_guarded(request: Request) -> Response:
            return await handle(_GuardedRequest(request.scope, request.receive))

        return handle_guarded
