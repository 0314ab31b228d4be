"""The routes that add and remove LoRA adapters while the server runs."""

import itertools

from pydantic import BaseModel, Field
from starlette.responses import PlainTextResponse, Response

from tokenmill.core.adapters import LoRARequest
from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.routing import TheService, make_router
from tokenmill.web.wire import HttpError

router = make_router()
_ids = itertools.count(1 << 20)  # past those of --lora-modules


class UnloadRequest(BaseModel):
    lora_name: str = Field(min_length=1, max_length=1024)


class LoadRequest(UnloadRequest):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(body: LoadRequest, service: TheService) -> Response:
    name = body.lora_name
    adapters = service.frontend.adapters
    if name in service.model_names or (name in adapters.named and not body.load_inplace):
        message = f"The name {name!r} is in use. Choose another or, to replace an adapter, set load_inplace."
        raise InvalidRequestError(message, "lora_name")

    def load() -> None:
        lora_id = next(_ids)
        adapters.add(LoRARequest(lora_name=name, lora_int_id=lora_id, lora_path=body.lora_path))

    await service.on_thread(load)
    return PlainTextResponse(f"Success: LoRA adapter {name!r} is loaded.")


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(body: UnloadRequest, service: TheService) -> Response:
    """Requests that are open keep the adapter until they end."""
    removed = service.frontend.adapters.named.pop(body.lora_name, None)
    if removed is None:
        raise HttpError(404, f"There is no adapter {body.lora_name!r}. /v1/models lists them.", "lora_name")
    return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} is unloaded.")
