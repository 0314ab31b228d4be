"""POST /v1/completions."""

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
    texts_or_ids: list[Any]
    if prompt is None or (embeds and not prompt):  # clients that require a prompt send an empty one beside embeddings
        texts_or_ids = []
    elif isinstance(prompt, str) or (prompt and isinstance(prompt[0], int)):
        texts_or_ids = [prompt]
    else:
        texts_or_ids = prompt
    service.check_count(len(embeds) + len(texts_or_ids))
    prompts = [{"prompt_embeds": read_embeds(each)} for each in embeds]
    for each in texts_or_ids:
        key = "prompt" if isinstance(each, str) else "prompt_token_ids"
        prompts.append({key: each})
    return prompts


async def start_completion(service: Service, body: CompletionRequest) -> Generation:
    if body.suffix:
        raise InvalidRequestError(
            "suffix is not supported. Write the model's fill-in tokens into the prompt.", "suffix"
        )
    overrides: Json = {"logprobs": body.logprobs}
    if body.echo and body.logprobs is not None:
        if body.prompt_embeds:
            raise InvalidRequestError("Embeddings have no tokens to echo with logprobs. Use prompt_logprobs.", "echo")
        counts = [body.logprobs, body.prompt_logprobs or 0]
        overrides["prompt_logprobs"] = -1 if -1 in counts else max(counts)  # -1 asks for all tokens
    if body.max_tokens == 0:
        if not body.echo:
            raise checks.refuse("max_tokens", "at least 1, unless echo is set", 0)
        overrides["max_tokens"] = 1  # the token is dropped
    return await service.generate(
        "cmpl-", body, lambda: list_prompts(service, body.prompt, body.prompt_embeds), overrides, default_max_tokens=16
    )


class _ChoiceWriter:
    """Writes pieces as choices, the same way for a stream and for a whole reply."""

    def __init__(self, service: Service, body: CompletionRequest, generation: Generation) -> None:
        self._body = body
        self._generation = generation
        self._logprobs = logprobs.LogprobWriter(service, body, body.logprobs or 0)
        self._text_offsets: dict[int, int] = {}  # by choice

    def chunks(self, pieces: list[Piece]) -> list[Json]:
        return [{"choices": [self.choice(piece)]} for piece in pieces]

    def choice(self, piece: Piece) -> Json:
        body = self._body
        new = piece.new
        choice: Json = {
            "index": piece.index,
            "finish_reason": new.finish_reason,
            "stop_reason": new.stop_reason,
            "text": new.text,
            "logprobs": None,
        }
        token_ids = new.token_ids
        positions: list[logprobs.Position] = list(new.logprobs or ())
        if body.max_tokens == 0:  # only the echo is wanted, but the engine had to generate one token
            choice |= {"finish_reason": "length", "stop_reason": None, "text": ""}
            token_ids = []
            positions = []
            self._generation.num_generated[piece.index] = 0
        if body.return_token_ids:
            choice["token_ids"] = token_ids
            choice["prompt_token_ids"] = piece.request.prompt_token_ids if piece.is_first else None
        if piece.is_first:
            request = self._generation.requests[piece.index // body.n]
            prompt_positions = request.prompt_logprobs or []
            if body.prompt_logprobs is not None:
                choice["prompt_logprobs"] = logprobs.prompt_logprobs(prompt_positions)
            if body.echo:
                choice["text"] = request.echo_text() + choice["text"]
                token_ids = piece.request.prompt_token_ids[request.num_virtual :] + token_ids
                positions = [*prompt_positions[request.num_virtual :], *positions]
        if new.logprobs is not None and len(token_ids) == len(positions):
            choice["logprobs"] = self._write_logprobs(piece.index, token_ids, positions)
        return choice

    def _write_logprobs(self, index: int, token_ids: list[int], positions: list[logprobs.Position]) -> Json:
        offset = self._text_offsets.get(index, 0)
        result = self._logprobs.for_completion(token_ids, positions, offset)
        self._text_offsets[index] = offset + sum(map(len, result["tokens"]))
        return result


async def complete(service: Service, body: CompletionRequest) -> Json:
    generation = await start_completion(service, body)
    writer = _ChoiceWriter(service, body, generation)
    choices = [writer.choice(piece) async for pieces in generation.pieces() for piece in pieces]
    choices.sort(key=lambda choice: choice["index"])
    return envelope(generation, "text_completion") | {"choices": choices, "usage": generation.usage()}


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, service: TheService, request_id: RequestId = None) -> Response:
    body.request_id = request_id or body.request_id
    if not body.stream:
        return json_response(await complete(service, body))
    generation = await start_completion(service, body)
    writer = _ChoiceWriter(service, body, generation)
    batches = (writer.chunks(pieces) async for pieces in generation.pieces())
    return stream_chunks(service, body, generation, "text_completion", batches)
