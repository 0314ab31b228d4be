"""The routes that describe the server."""

from fastapi import Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from tokenmill.core.version import VERSION
from tokenmill.server.routing import make_router
from tokenmill.server.service import Service, TheService
from tokenmill.web.wire import Json, json_response

router = make_router()
development_router = make_router()


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
async def health(service: TheService) -> Response:
    """Answer 200 while the engine runs or restarts, and 503 once only a new server would help."""
    service.frontend.check_alive()
    return Response()


@router.get("/ready")
async def ready(service: TheService) -> Response:
    """Answer 200 if requests start at once, and 503 while they would wait for a restart."""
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


@development_router.post("/reset_prefix_cache")
async def reset_prefix_cache(service: TheService) -> Response:
    return json_response({"success": await service.engine.reset_prefix_cache()})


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
