"""Puts the routes together."""

import pydantic
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from tokenmill.core.config import is_set
from tokenmill.core.errors import EngineDeadError, InvalidRequestError, RequestFailedError
from tokenmill.core.version import VERSION
from tokenmill.server.headers import GatewayHeaders
from tokenmill.server.metrics.engine import Metrics
from tokenmill.server.metrics.http import HttpMetrics
from tokenmill.server.routes import (
    anthropic,
    chat,
    cohere,
    completions,
    embeddings,
    generate,
    inference,
    invocations,
    lora,
    profile,
    render,
    responses,
    scores,
    status,
    tokens,
    training,
)
from tokenmill.server.service import Service
from tokenmill.web.guard import Guard
from tokenmill.web.wire import HttpError, error_response

# A handler for Exception alone would answer these too, but Starlette would then raise them again, into the log.
_EXPECTED_ERRORS = (
    HttpError,
    HTTPException,
    RequestValidationError,
    pydantic.ValidationError,
    InvalidRequestError,
    RequestFailedError,
    EngineDeadError,
)


def make_app(service: Service, metrics: Metrics) -> FastAPI:
    args = service.args
    app = FastAPI(
        title="tokenmill",
        version=VERSION,
        root_path=args.root_path or "",
        openapi_url=None if args.disable_fastapi_docs else "/openapi.json",
    )
    app.state.service = service
    app.state.metrics = metrics
    routes = list(app.routes)  # those of the API's description
    for router in _routers(service):
        app.include_router(router)
        routes += router.routes
    for error_class in (*_EXPECTED_ERRORS, Exception):
        app.add_exception_handler(error_class, _answer_error)
    app.add_middleware(GatewayHeaders, frontend=service.frontend)
    app.add_middleware(Guard, args=args)
    app.add_middleware(HttpMetrics, registry=metrics.registry, routes=routes)
    app.add_middleware(  # outermost, since a browser's preflight carries no key
        CORSMiddleware,
        allow_origins=args.allowed_origins,
        allow_methods=args.allowed_methods,
        allow_headers=args.allowed_headers,
        allow_credentials=args.allow_credentials,
    )
    return app


def _routers(service: Service) -> list[APIRouter]:
    for_text = (completions, chat, generate, responses, anthropic)
    routers = [module.router for module in (*for_text, embeddings, scores, cohere, tokens, invocations, status)]
    is_dev_mode = is_set("VLLM_SERVER_DEV_MODE")
    scales_out = is_dev_mode if service.args.enable_scale_out is None else service.args.enable_scale_out
    for router in (inference.router, render.router):
        routers.append(router if scales_out else _turned_off(router, "--enable-scale-out"))
    if is_dev_mode:
        routers.append(training.router)
    if is_set("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        routers.append(lora.router)
    if service.args.enable_tokenizer_info_endpoint:
        routers.append(tokens.info_router)
    if service.frontend.config.engine.profiling:
        routers.append(profile.router)
    return routers


def _turned_off(router: APIRouter, flag: str) -> APIRouter:
    """Return routes on the same paths that name the flag. GET is refused too, since TRL takes its 405 for a yes."""

    async def refuse() -> Response:
        raise HttpError(403, f"This route is turned off. Start the server with {flag}.")

    refusing = APIRouter()
    for route in router.routes:
        assert isinstance(route, APIRoute)
        refusing.add_api_route(route.path, refuse, methods=["GET", "POST"], include_in_schema=False)
    return refusing


async def _answer_error(request: Request, error: Exception) -> Response:
    return error_response(error)
