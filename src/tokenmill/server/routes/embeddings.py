"""POST /v1/embeddings, and /pooling, which gives the same vectors under other names."""

import base64
import itertools
from typing import Any, Literal, NamedTuple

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
from tokenmill.web.encoding import LongArray
from tokenmill.web.off_loop import off_loop
from tokenmill.web.wire import Json, json_response

router = make_router()

_MAX_PADDED_TOKENS = 1 << 21  # in one request, since padding makes them from nothing
_NUMBER_BYTES = 20


class EmbeddingRequest(ConversationFields):
    input: OneOrMorePrompts | None = None
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native"] = "native"
    normalize: bool | None = None
    use_activation: bool | None = None
    add_generation_prompt: bool = False
    padding: Literal["max_length", "do_not_pad"] | None = None


class PoolingRequest(EmbeddingRequest):
    task: str | None = None


class _ReplyNames(NamedTuple):
    id_prefix: str
    item: str
    vector: str


_FOR_EMBEDDINGS = _ReplyNames(id_prefix="embd-", item="embedding", vector="embedding")
_FOR_POOLING = _ReplyNames(id_prefix="pool-", item="pooling", vector="data")


async def embed(service: Service, body: EmbeddingRequest, names: _ReplyNames = _FOR_EMBEDDINGS) -> Json:
    if bool(body.input) == bool(body.messages):
        raise InvalidRequestError("Give either input or messages, and not an empty one.", "input")
    if body.input and "add_special_tokens" not in body.model_fields_set:
        body.add_special_tokens = True
    params = PoolingParams(dimensions=body.dimensions, normalize=body.normalize, use_activation=body.use_activation)
    lora, prompt_adapter = service.adapters_of(body.model)

    tokenization = body.tokenization() | {"padding": body.padding}
    prompts = body.prompts(service) if body.messages else list_prompts(body.input)
    info = service.frontend.info
    if body.padding == "max_length" and prompts.num_prompts > max(_MAX_PADDED_TOKENS // info.max_model_len, 1):
        message = f"With padding, a request may have at most {_MAX_PADDED_TOKENS} tokens. Send fewer inputs."
        raise InvalidRequestError(message, "padding")

    def prepare(request_id: str, prompt: dict[str, Any]) -> Request:
        return service.frontend.prepare_pooling(
            request_id, prompt, params, body.priority, tokenization, lora, prompt_adapter
        )

    def write(index: int, request: Request) -> Json:
        vector = service.frontend.embedding_of(request, params).outputs.embedding
        embedding = _to_base64(vector) if body.encoding_format == "base64" else vector
        return {"index": index, "object": names.item, names.vector: embedding}

    generation = await service.submit(names.id_prefix, body, prompts, lambda: prepare)
    async for _ in generation.pieces():
        pass
    items = itertools.starmap(write, enumerate(generation.requests))
    num_bytes = prompts.num_prompts * info.hidden_size * _NUMBER_BYTES
    data = await off_loop(lambda: LongArray.of(items, run_length=8), num_bytes)
    return envelope(generation, "list") | {"data": data, "usage": generation.usage()}


def _to_base64(vector: list[float]) -> str:
    return base64.b64encode(np.array(vector, np.float32).data).decode()


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingRequest, service: TheService, request_id: RequestId = None) -> Response:
    body.request_id = request_id or body.request_id
    return json_response(await embed(service, body))


@router.post("/pooling")
async def create_pooling(body: PoolingRequest, service: TheService, request_id: RequestId = None) -> Response:
    if body.task not in (None, "embed"):
        raise InvalidRequestError(f"Unsupported task: {body.task[:50]!r}. The only one is embed.", "task")
    body.request_id = request_id or body.request_id
    return json_response(await embed(service, body, _FOR_POOLING))
