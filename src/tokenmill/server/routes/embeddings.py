"""POST /v1/embeddings."""

import asyncio
import base64
from typing import Any, Literal

import numpy as np
from starlette.responses import Response

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.pooling import PoolingParams
from tokenmill.frontend.request import Request
from tokenmill.server.conversation import ConversationFields
from tokenmill.server.replies.openai_stream import envelope
from tokenmill.server.routes.completions import OneOrMorePrompts, list_prompts
from tokenmill.server.routing import make_router
from tokenmill.server.service import RequestId, Service, TheService
from tokenmill.web.wire import Json, json_response

router = make_router()


class EmbeddingRequest(ConversationFields):
    input: OneOrMorePrompts | None = None
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native"] = "native"
    normalize: bool | None = None
    use_activation: bool | None = None
    add_generation_prompt: bool = False


async def embed(service: Service, body: EmbeddingRequest) -> Json:
    if bool(body.input) == bool(body.messages):
        raise InvalidRequestError("Give either input or messages, and not an empty one.", "input")
    if body.input and "add_special_tokens" not in body.model_fields_set:
        body.add_special_tokens = True
    params = PoolingParams(dimensions=body.dimensions, normalize=body.normalize, use_activation=body.use_activation)
    lora, prompt_adapter = service.adapters_of(body.model)

    def prompts() -> list[dict[str, Any]]:
        return [body.render(service)] if body.messages else list_prompts(service, body.input)

    def prepare(request_id: str, prompt: dict[str, Any]) -> Request:
        return service.frontend.prepare_pooling(
            request_id, prompt, params, body.priority, body.tokenization(), lora, prompt_adapter
        )

    def write_all(requests: list[Request]) -> list[Json]:
        data = []
        for index, request in enumerate(requests):
            vector = service.frontend.embedding_of(request, params).outputs.embedding
            embedding = _to_base64(vector) if body.encoding_format == "base64" else vector
            data.append({"index": index, "object": "embedding", "embedding": embedding})
        return data

    generation = await service.submit("embd-", body, prompts, prepare)
    async for _ in generation.pieces():
        pass
    data = await asyncio.to_thread(write_all, generation.requests)
    return envelope(generation, "list") | {"data": data, "usage": generation.usage()}


def _to_base64(vector: list[float]) -> str:
    return base64.b64encode(np.array(vector, np.float32).data).decode()


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingRequest, service: TheService, request_id: RequestId = None) -> Response:
    body.request_id = request_id or body.request_id
    return json_response(await embed(service, body))
