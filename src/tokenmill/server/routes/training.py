"""The routes by which a trainer controls the engine. They exist only with VLLM_SERVER_DEV_MODE=1."""

from typing import Annotated, Any, Literal

from fastapi import Query
from starlette.responses import Response

from tokenmill.api.training import PauseMode
from tokenmill.core.vllm_config import describe_as_vllm
from tokenmill.server.fields import Body
from tokenmill.server.routing import TheService, make_router
from tokenmill.web.wire import HttpError, json_response

router = make_router()


class InitRequest(Body):
    init_info: dict[str, Any]


class StartRequest(Body):
    is_checkpoint_format: bool = True


class UpdateRequest(Body):
    update_info: Any


class FinishRequest(Body):
    weight_version: str | None = None
    baseline: None = None  # vLLM's checksums are those of its own layout


class VersionRequest(Body):
    new_version: str


class RpcRequest(Body):
    method: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    timeout: float | None = None


_PLAIN_START = StartRequest()
_PLAIN_FINISH = FinishRequest()


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(service: TheService, reset_running_requests: bool = False) -> Response:
    return json_response({"success": await service.engine.reset_prefix_cache(reset_running_requests)})


@router.post("/reset_mm_cache")
async def reset_mm_cache(service: TheService) -> Response:
    await service.engine.reset_mm_cache()
    return Response()


@router.post("/reset_encoder_cache")
async def reset_encoder_cache(service: TheService) -> Response:
    await service.engine.reset_encoder_cache()
    return Response()


@router.post("/pause")
async def pause(
    service: TheService, mode: PauseMode = "abort", wait_for_inflight_requests: bool = False, clear_cache: bool = True
) -> Response:
    await service.engine.pause_generation(
        mode=mode, wait_for_inflight_requests=wait_for_inflight_requests, clear_cache=clear_cache
    )
    return json_response({"status": "paused"})


@router.post("/resume")
async def resume(service: TheService) -> Response:
    await service.engine.resume_generation()
    return json_response({"status": "resumed"})


@router.get("/is_paused")
async def is_paused(service: TheService) -> Response:
    return json_response({"is_paused": await service.engine.is_paused()})


@router.post("/sleep")
async def sleep(service: TheService, level: int = 1, mode: PauseMode = "abort") -> Response:
    await service.engine.sleep(level, mode)
    return json_response({"status": "sleeping", "level": level})


@router.post("/wake_up")
async def wake_up(service: TheService, tags: Annotated[list[str] | None, Query()] = None) -> Response:
    is_awake = await service.engine.wake_up(tags)
    return json_response({"status": "awake" if is_awake else "sleeping", "tags": tags})


@router.get("/is_sleeping")
async def is_sleeping(service: TheService) -> Response:
    return json_response({"is_sleeping": await service.engine.is_sleeping()})


@router.post("/init_weight_transfer_engine")
async def init_weight_transfer_engine(service: TheService, body: InitRequest) -> Response:
    await service.engine.init_weight_transfer_engine(body)
    return json_response({"message": "Weight transfer initialized"})


@router.post("/shutdown_weight_transfer_engine")
async def shutdown_weight_transfer_engine(service: TheService) -> Response:
    await service.engine.shutdown_weight_transfer_engine()
    return json_response({"message": "Weight transfer shut down"})


@router.post("/start_weight_update")
async def start_weight_update(service: TheService, body: StartRequest = _PLAIN_START) -> Response:
    await service.engine.start_weight_update(body.is_checkpoint_format)
    return json_response({"message": "Weight update started"})


@router.post("/update_weights")
async def update_weights(service: TheService, body: UpdateRequest) -> Response:
    await service.engine.update_weights(body)
    return json_response({"message": "Weights updated"})


@router.post("/finish_weight_update")
async def finish_weight_update(service: TheService, body: FinishRequest = _PLAIN_FINISH) -> Response:
    await service.engine.finish_weight_update(body.weight_version)
    return json_response({"message": "Weight update finished"})


@router.post("/update_weight_version")
async def update_weight_version(service: TheService, body: VersionRequest) -> Response:
    await service.engine.update_weight_version(body.new_version)
    return json_response({"success": True, "new_version": body.new_version})


@router.get("/weight_info")
async def weight_info(service: TheService) -> Response:
    return json_response({"weight_version": await service.engine.get_weight_version()})


@router.post("/collective_rpc")
async def collective_rpc(service: TheService, body: RpcRequest) -> Response:
    try:
        results = await service.engine.collective_rpc(body.method, body.timeout, body.args, body.kwargs)
    except TimeoutError:
        raise HttpError(504, f"The workers have not finished in {body.timeout:g} s. They go on.") from None
    shown = [each if isinstance(each, dict | list | None) else str(each) for each in results]
    return json_response({"results": shown})


@router.get("/get_world_size")
async def get_world_size(service: TheService, include_dp: bool = True) -> Response:
    layout = service.frontend.config.engine.parallelism
    return json_response({"world_size": layout.num_workers if include_dp else layout.lane_size})


@router.get("/server_info")
async def server_info(service: TheService, config_format: Literal["text", "json"] = "text") -> Response:
    config = describe_as_vllm(service.frontend.config.engine, service.frontend.info)
    return json_response({"vllm_config": config if config_format == "json" else str(config)})
