"""POST /v1/completions."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.fields import SamplingFields, Strings, TokenIds
from tokenmill.server.replies import logprobs
from tokenmill.server.replies.openai_stream import envelope, stream_chunks
from tokenmill.server.routing import make_router
from tokenmill.server.service import Generation, Piece, RequestId, Service, TheService
from tokenmill.server.tensors import read_embeds, split_embeds
from tokenmill.web.wire import Json, json_response

router = make_router()

OneOrMorePrompts = str | Strings | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]


class CompletionRequest(SamplingFields):
    prompt: OneOrMorePrompts | None = None
    prompt_embeds: str | list[Any] | None = None
    echo: bool = False
    logprobs: int | None = None
    suffix: str | None = None


def list_prompts(service: Service, prompt: OneOrMorePrompts | None, prompt_embeds: Any = None) -> list[dict[str, Any]]:
    """Return prompt dicts: first the embeddings, then the texts or ids."""
    embeds = split_embeds(prompt_embeds)
    is_one = isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))
    # Clients that require a prompt send an empty one beside their embeddings.
    plain: Any = [] if prompt is None or (embeds and not prompt) else [prompt] if is_one else prompt
    service.check_count(len(embeds) + len(plain))
    prompts = [{"prompt_embeds": read_embeds(each)} for each in embeds]
    return prompts + [{"prompt" if isinstance(each, str) else "prompt_token_ids": each} for each in plain]


async def start_completion(service: Service, body: CompletionRequest) -> Generation:
    if body.suffix:
        raise InvalidRequestError(
            "suffix is not supported. Write the model's fill-in tokens into the prompt.", "suffix"
        )
    changes: Json = {"logprobs": body.logprobs}
    if body.echo and body.logprobs is not None:
        if body.prompt_embeds:
            raise InvalidRequestError("Embeddings have no tokens to echo with logprobs. Use prompt_logprobs.", "echo")
        counts = [body.logprobs, body.prompt_logprobs or 0]
        changes["prompt_logprobs"] = -1 if -1 in counts else max(counts)
    if body.max_tokens == 0:
        if not body.echo:
            raise checks.refuse("max_tokens", "at least 1, unless echo is set", 0)
        changes["max_tokens"] = 1  # the token is dropped
    return await service.generate(
        "cmpl-", body, lambda: list_prompts(service, body.prompt, body.prompt_embeds), changes, default_max_tokens=16
    )


class _Choices:
    """Writes pieces as choices, the same way for a stream and for a whole reply."""

    def __init__(self, service: Service, body: CompletionRequest, generation: Generation) -> None:
        self._body, self._generation = body, generation
        self._logprobs = logprobs.LogprobWriter(service, body, body.logprobs or 0)
        self._offsets: dict[int, int] = {}

    async def batches(self) -> AsyncIterator[list[Json]]:
        async for pieces in self._generation.pieces():
            yield [self._choice(piece) for piece in pieces]

    def _choice(self, piece: Piece) -> Json:
        body, new, prompt = self._body, piece.new, piece.request
        choice = {"index": piece.index, "finish_reason": new.finish_reason, "stop_reason": new.stop_reason}
        text, token_ids, positions = new.text, new.token_ids, list[logprobs.Position](new.logprobs or ())
        if body.max_tokens == 0:
            text, token_ids, positions = "", [], []
            choice |= {"finish_reason": "length", "stop_reason": None}
            self._generation.num_generated[piece.index] = 0
        extra: Json = {}
        if body.return_token_ids:
            extra = {"token_ids": token_ids, "prompt_token_ids": prompt.prompt_token_ids if piece.is_first else None}
        if piece.is_first:
            request = self._generation.requests[piece.index // body.n]
            if body.prompt_logprobs is not None:
                extra["prompt_logprobs"] = logprobs.prompt_logprobs(request.prompt_logprobs or [])
            if body.echo:
                text = request.echo_text() + text
                token_ids, positions = (
                    prompt.prompt_token_ids[request.num_virtual :] + token_ids,
                    [*(request.prompt_logprobs or ())[request.num_virtual :], *positions],
                )
        written = None
        if new.logprobs is not None and len(token_ids) == len(positions):
            written = self._logprobs.for_completion(token_ids, positions, self._offsets.get(piece.index, 0))
            self._offsets[piece.index] = self._offsets.get(piece.index, 0) + sum(map(len, written["tokens"]))
        return {**choice, "text": text, "logprobs": written, **extra}


async def complete(service: Service, body: CompletionRequest) -> Json:
    generation = await start_completion(service, body)
    choices = [choice async for batch in _Choices(service, body, generation).batches() for choice in batch]
    choices.sort(key=lambda choice: choice["index"])
    return envelope(generation, "text_completion") | {"choices": choices, "usage": generation.usage()}


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, service: TheService, request_id: RequestId = None) -> Response:
    body.request_id = request_id or body.request_id
    if not body.stream:
        return json_response(await complete(service, body))
    generation = await start_completion(service, body)
    chunks = (
        [{"choices": [choice]} for choice in batch] async for batch in _Choices(service, body, generation).batches()
    )
    return stream_chunks(service, body, generation, "text_completion", chunks)
