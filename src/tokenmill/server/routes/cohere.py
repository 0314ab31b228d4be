"""POST /v2/embed: embeddings in Cohere's shapes."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from starlette.responses import Response

from tokenmill.admission.pooling_recipe import Vector
from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.pooling import PoolingParams
from tokenmill.server.conversation import ConversationFields
from tokenmill.server.fields import BOUNDED, Body, Objects, PromptFields
from tokenmill.server.pooling import check_task, pool, to_base64
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Prompts, Service
from tokenmill.web.encoding import LongArray
from tokenmill.web.off_loop import off_loop
from tokenmill.web.wire import Json, json_response

router = make_router()

_WRITERS: dict[str, Callable[[Vector], Any]] = {
    "float": lambda vector: vector.tolist(),
    "base64": to_base64,
    "ubinary": lambda vector: np.packbits(vector > 0).tolist(),
    "binary": lambda vector: (np.packbits(vector > 0).astype(int) - 128).tolist(),
}
# The names under which checkpoints keep the prefix for each of Cohere's kinds of text.
_PREFIX_NAMES = {"search_query": ("query",), "search_document": ("document", "passage"), "image": ()}
_PREFIX_NAMES |= {"classification": (), "clustering": ()}


class Input(Body):
    content: Objects


class CohereEmbedRequest(PromptFields):
    texts: Annotated[list[str], BOUNDED] = []
    images: Annotated[list[str], BOUNDED] = []
    inputs: Annotated[list[Input], BOUNDED] = []
    input_type: str | None = None
    output_dimension: int | None = None
    embedding_types: Annotated[list[Literal["float", "base64", "binary", "ubinary"]], BOUNDED] = ["float"]
    truncate: Literal["END", "START", "NONE"] = "END"
    max_tokens: int | None = None

    def tokenization(self) -> Json:
        if self.truncate == "NONE":
            return {"truncation": False}
        side = "right" if self.truncate == "END" else "left"
        return {"truncate_prompt_tokens": self.max_tokens or -1, "truncation_side": side}


@router.post("/v2/embed")
async def create_embeddings(body: CohereEmbedRequest, service: TheService) -> Response:
    if sum(map(bool, (body.texts, body.images, body.inputs))) != 1:
        raise InvalidRequestError("Give one of texts, images and inputs, and not an empty one.", "texts")
    service.check_model(body.model)
    task = await check_task(service, PoolingParams(dimensions=body.output_dimension), "embed")
    prompts = _prompts(service, body, _prefix_for(body.input_type, service.engine.pooling.tasks.recipe.prefixes))
    pooled = await pool(service, "embd-", body, prompts, task, body.tokenization())

    def write() -> Json:
        vectors = [pooled.values_of(request) for request in pooled.generation.requests]
        return {kind: LongArray.of(map(_WRITERS[kind], vectors), run_length=8) for kind in set(body.embedding_types)}

    billed = {"input_tokens": pooled.generation.usage()["prompt_tokens"], "image_tokens": 0}
    reply = {
        "id": pooled.generation.id,
        "response_type": "embeddings_by_type",
        "embeddings": await off_loop(write, pooled.num_bytes),
        "texts": LongArray.of(body.texts, run_length=8) if body.texts else None,
        "meta": {"api_version": {"version": "2"}, "billed_units": billed},
    }
    return json_response(reply)


def _prefix_for(input_type: str | None, prefixes: dict[str, str]) -> str:
    if input_type is not None and input_type not in prefixes and input_type not in _PREFIX_NAMES:
        raise checks.refuse("input_type", f"one of {', '.join(_PREFIX_NAMES | prefixes)}", input_type)
    names = (input_type, *_PREFIX_NAMES.get(input_type or "", ()))
    return next((prefixes[name] for name in names if name and prefixes.get(name)), "")


def _prompts(service: Service, body: CohereEmbedRequest, prefix: str) -> Prompts:
    contents = [each.content for each in body.inputs]
    contents += [[{"type": "image_url", "image_url": url}] for url in body.images]
    contents += [[{"type": "text", "text": text}] for text in body.texts]

    def is_text(content: list[Json]) -> bool:
        return all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in content)

    def read(content: list[Json]) -> Json:
        if is_text(content):
            return {"prompt": prefix + "".join(part["text"] for part in content)}
        messages = [{"role": "system", "content": prefix}] if prefix else []
        chat = ConversationFields(messages=[*messages, {"role": "user", "content": content}])  # type: ignore[call-arg]
        chat.add_generation_prompt = False
        [prompt] = chat.prompts(service).read()
        return prompt

    return Prompts(len(contents), lambda: map(read, contents), has_images=not all(map(is_text, contents)))
