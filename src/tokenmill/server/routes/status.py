"""The routes that describe the server."""

import asyncio

from fastapi import Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from tokenmill.core import checks
from tokenmill.core.errors import EngineDeadError, RequestFailedError
from tokenmill.core.version import VERSION
from tokenmill.server.probe import wait_for_progress
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Service
from tokenmill.web.wire import Json, json_response

router = make_router()


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
async def health(service: TheService) -> Response:
    """Answer 200 while the engine runs or restarts, and 503 once only a new server would help."""
    service.frontend.check_alive()
    return Response()


@router.get("/health_generate")
async def health_generate(service: TheService, timeout_s: float = 20) -> Response:
    """Answer 200 once the engine has computed something, and 503 if it does not in time."""
    checks.number("timeout_s", timeout_s, 0, 86_400, above=True)
    try:
        await asyncio.wait_for(wait_for_progress(service.engine.streams), timeout_s)
    except TimeoutError:
        return _not_ready("probe_timeout", f"The engine computed nothing in {timeout_s:g} s.")
    except RequestFailedError:
        return _not_ready("probe_failed", "A request for one token failed. The log says why.")
    except EngineDeadError:
        return _not_ready("engine_dead", "The engine has stopped.")
    return Response()


@router.get("/ready")
async def ready(service: TheService) -> Response:
    """Answer 200 if requests start at once, and 503 while they would wait for a restart or a trainer."""
    return Response(status_code=200 if service.frontend.is_ready else 503)


@router.get("/version")
async def version() -> Response:
    return json_response({"version": VERSION})


@router.get("/load")
async def load(service: TheService) -> Response:
    return json_response({"server_load": len(service.frontend.requests)})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def list_models(service: TheService) -> Response:
    names = [*service.model_names, *service.frontend.adapters.named]
    return json_response({"object": "list", "data": [_card(service, name) for name in names]})


@router.get("/v1/models/{name:path}")
async def get_model(name: str, service: TheService) -> Response:
    default = service.check_model(name)
    return json_response(_card(service, name or default))


def _not_ready(reason: str, message: str) -> Response:
    return json_response({"status": "not_ready", "reason": reason, "message": message}, 503)


def _card(service: Service, name: str) -> Json:
    adapter = service.adapter_named(name)
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "tokenmill",
        "root": str(adapter.path if adapter else service.engine_args.model),
        "parent": service.model_names[0] if adapter else None,
        "max_model_len": service.frontend.info.max_model_len,
        "permission": [],
    }
