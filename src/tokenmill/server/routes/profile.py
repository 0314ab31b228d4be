"""POST /start_profile and /stop_profile, which exist only with --profiler-config."""

from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from tokenmill.server.fields import Body
from tokenmill.server.routing import TheService, make_router

router = make_router()


class ProfileRequest(Body):
    """What one profile does otherwise than --profiler-config says."""

    profile_prefix: str | None = None
    delay_iterations: int | None = None
    max_iterations: int | None = None
    profiler_kwargs: Annotated[dict[str, Any], Field(max_length=0)] | None = None  # for vLLM's profiler plugins


_NO_CHANGES = ProfileRequest()


@router.post("/start_profile")
async def start_profile(service: TheService, body: ProfileRequest = _NO_CHANGES) -> Response:
    await service.engine.start_profile(body.profile_prefix, body.delay_iterations, body.max_iterations)
    return Response()


@router.post("/stop_profile")
async def stop_profile(service: TheService) -> Response:
    await service.engine.stop_profile()
    return Response()
