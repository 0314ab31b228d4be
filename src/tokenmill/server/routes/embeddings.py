"""POST /v1/embeddings, /classify and /pooling: numbers for each of a request's inputs."""

from collections.abc import Callable
from typing import Any, Literal

from starlette.responses import Response

from tokenmill.admission.pooling_recipe import Vector
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.pooling import PoolingParams
from tokenmill.server.completion import OneOrMorePrompts, list_prompts
from tokenmill.server.conversation import ConversationFields
from tokenmill.server.pooling import check_task, pool, to_base64
from tokenmill.server.replies.openai_stream import envelope
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Service
from tokenmill.web.encoding import LongArray
from tokenmill.web.off_loop import off_loop
from tokenmill.web.wire import Json, json_response

router = make_router()

_MAX_PADDED_TOKENS = 1 << 21  # in one request, since padding makes them from nothing


class EmbeddingRequest(ConversationFields):
    input: OneOrMorePrompts | None = None
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native"] = "native"
    normalize: bool | None = None
    use_activation: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    add_generation_prompt: bool = False
    padding: Literal["max_length", "do_not_pad"] | None = None

    def encoded(self, values: Vector) -> Any:
        if self.encoding_format == "base64":
            return to_base64(values)
        return values.tolist() if values.ndim == 1 else LongArray.of((row.tolist() for row in values), run_length=8)


class PoolingRequest(EmbeddingRequest):
    task: str | None = None


async def embed(service: Service, body: EmbeddingRequest) -> Json:
    def write(vector: Vector) -> Json:
        return {"object": "embedding", "embedding": body.encoded(vector)}

    return await _answer(service, body, "embed", "embd-", write)


async def classify(service: Service, body: EmbeddingRequest) -> Json:
    def write(probabilities: Vector) -> Json:
        classifier = service.engine.pooling.tasks.classifier
        assert classifier
        label = classifier.labels[probabilities.argmax()]
        return {"label": label, "probs": probabilities.tolist(), "num_classes": len(probabilities)}

    return await _answer(service, body, "classify", "classify-", write)


async def pool_any(service: Service, body: PoolingRequest) -> Json:
    def write(values: Vector) -> Json:
        return {"object": "pooling", "data": body.encoded(values)}

    return await _answer(service, body, body.task, "pool-", write)


async def _answer(
    service: Service, body: EmbeddingRequest, task_name: str | None, id_prefix: str, write: Callable[[Vector], Json]
) -> Json:
    if bool(body.input) == bool(body.messages):
        raise InvalidRequestError("Give either input or messages, and not an empty one.", "input")
    if body.input and "add_special_tokens" not in body.model_fields_set:
        body.add_special_tokens = True
    service.check_model(body.model)
    options = body.model_dump(include={"dimensions", "normalize", "use_activation", "activation", "softmax"})
    prompts = body.prompts(service) if body.messages else list_prompts(body.input)
    max_padded = max(_MAX_PADDED_TOKENS // service.frontend.info.max_model_len, 1)
    if body.padding == "max_length" and prompts.num_prompts > max_padded:
        message = f"With padding, a request may have at most {_MAX_PADDED_TOKENS} tokens. Send fewer inputs."
        raise InvalidRequestError(message, "padding")

    task = await check_task(service, PoolingParams(**options), task_name)
    pooled = await pool(service, id_prefix, body, prompts, task, body.tokenization() | {"padding": body.padding})
    generation = pooled.generation
    items = ({"index": index} | write(pooled.values_of(request)) for index, request in enumerate(generation.requests))
    data = await off_loop(lambda: LongArray.of(items, run_length=8), pooled.num_bytes)
    return envelope(generation, "list") | {"data": data, "usage": generation.usage()}


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingRequest, service: TheService) -> Response:
    return json_response(await embed(service, body))


@router.post("/classify")
async def create_classes(body: EmbeddingRequest, service: TheService) -> Response:
    return json_response(await classify(service, body))


@router.post("/pooling")
async def create_pooling(body: PoolingRequest, service: TheService) -> Response:
    return json_response(await pool_any(service, body))
