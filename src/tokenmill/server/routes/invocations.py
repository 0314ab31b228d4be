"""POST /invocations, SageMaker's one route, which leaves it to the body to say what is asked for."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Header
from pydantic import RootModel
from starlette.responses import Response

from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.completion import CompletionRequest
from tokenmill.server.conversation import ChatRequest
from tokenmill.server.fields import Body
from tokenmill.server.routes.chat import create_chat_completion
from tokenmill.server.routes.completions import create_completion
from tokenmill.server.routes.embeddings import EmbeddingRequest, create_classes, create_embeddings
from tokenmill.server.routes.scores import RerankRequest, ScoreRequest, create_ranking, create_scores
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Service
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import Json

router = make_router()

AdapterName = Annotated[str | None, Header(alias="X-Amzn-SageMaker-Adapter-Identifier")]
Endpoint = Callable[[Any, Service], Awaitable[Response]]


class Invocation(RootModel[dict[str, Any]]):
    """The body of a chat completion, a completion, an embedding, a classification, a score or a ranking."""


@router.post("/invocations")
async def invoke(body: Invocation, service: TheService, adapter: AdapterName = None) -> Response:
    fields = body.root | {"model": adapter} if adapter else body.root
    body_class, endpoint = _choose_route(fields, service.frontend.info)
    parsed = await off_loop(lambda: body_class.model_validate(fields), body_bytes.get())
    return await endpoint(parsed, service)


def _choose_route(fields: Json, info: EngineInfo) -> tuple[type[Body], Endpoint]:
    given = {name for name in ("messages", "prompt", "prompt_embeds", "input") if fields.get(name) is not None}
    if "messages" in given and info.can_generate:
        return ChatRequest, create_chat_completion
    if given & {"prompt", "prompt_embeds"}:
        return CompletionRequest, create_completion
    if given:
        return EmbeddingRequest, create_classes if info.classifier else create_embeddings
    if "query" in fields:
        return RerankRequest, create_ranking
    if fields.keys() & {"text_1", "queries", "data_1"}:
        return ScoreRequest, create_scores
    raise InvalidRequestError("Give messages for a chat, prompt for a completion, or input for embeddings.")
