"""Serves an engine that the caller has started, from a web server that the caller runs."""

import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI
from starlette.datastructures import State
from starlette.types import Receive, Scope, Send

from tokenmill.api.async_engine import AsyncLLMEngine
from tokenmill.core.errors import ConfigError
from tokenmill.server.app import make_app
from tokenmill.server.metrics.engine import Metrics
from tokenmill.server.service import Service
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.server import ServerArgs, settle


def make_outer_app() -> FastAPI:
    """Our routes depend on the engine, so this passes on to them whatever no route of the caller's matches."""
    app = FastAPI(openapi_url=None, lifespan=_measure_rates)

    async def pass_on(scope: Scope, receive: Receive, send: Send) -> None:
        await _inner_app(app)(scope, receive, send)

    app.router.default = pass_on
    return app


def attach_engine(state: State, engine: AsyncLLMEngine, engine_args: EngineArgs, args: ServerArgs) -> None:
    service = Service(engine_args, settle(args), engine)
    metrics = Metrics(service.frontend, service.intake, service.model_names[0])
    state.engine_client = engine
    state.inner_app = make_app(service, metrics)


def _inner_app(app: FastAPI) -> FastAPI:
    if not hasattr(app.state, "inner_app"):
        raise ConfigError("The app has no engine. Await init_app_state before serving it.")
    return app.state.inner_app


@contextlib.asynccontextmanager
async def _measure_rates(app: FastAPI) -> AsyncIterator[None]:
    inner = _inner_app(app).state
    async with inner.metrics.measuring_rates(logs=not inner.service.engine_args.disable_log_stats):
        yield
