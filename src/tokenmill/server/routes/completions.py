"""POST /v1/completions."""

import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.responses import Response

from tokenmill.core.messages import Scores
from tokenmill.frontend.request import Request
from tokenmill.frontend.sample import SampleDelta
from tokenmill.server.completion import CompletionRequest, start_completion
from tokenmill.server.generation import Generation, Piece
from tokenmill.server.replies import logprobs, rollouts
from tokenmill.server.replies.openai_stream import envelope, streamed_reply, whole_reply
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Service
from tokenmill.text.tokens.offsets import text_offsets
from tokenmill.web.wire import Json, json_response

router = make_router()


class _WrittenPrompt(NamedTuple):
    """What all the choices of a prompt show of it. It is written once."""

    fields: Json
    echo: str
    echo_logprobs: logprobs.Columns | None


@dataclass
class _Unwritten:
    """A choice's tokens whose logprobs wait for their text, which may be the start of a stop string."""

    token_ids: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])  # of each token, and of the one to come
    text_length: int = 0  # that has been sent, not counting the echo


class _ChoiceWriter:
    """Writes pieces as choices, the same way for a stream and for a whole reply."""

    def __init__(self, service: Service, body: CompletionRequest, generation: Generation) -> None:
        self._body = body
        self._generation = generation
        self._tokenizer = service.frontend.tokenizer
        self._logprobs = logprobs.LogprobWriter(service, body)
        self._prompts: dict[Request, _WrittenPrompt] = {}
        self._unwritten: dict[int, _Unwritten] = defaultdict(_Unwritten)  # by choice

    def chunks(self, piece: Piece) -> list[Json]:
        return [{"choices": [self.choice(piece)]}]

    def choice(self, piece: Piece) -> Json:
        new = piece.new
        if self._body.only_echoes():  # the engine had to generate one token
            no_scores: list[Scores] | None = None if new.scores is None else []
            new = SampleDelta(new.index, "", [], no_scores, [], finish_reason="length", stop_reason=None)
            new.routed_experts = piece.new.routed_experts  # they are all the prompt's
            self._generation.num_generated[piece.index] = 0
        if piece.request not in self._prompts:
            self._prompts[piece.request] = self._write_prompt(piece.request)
        prompt = self._prompts[piece.request]

        columns = self._write_logprobs(piece.index, new, len(prompt.echo))
        if columns and prompt.echo_logprobs and piece.is_first:
            columns = prompt.echo_logprobs.followed_by(columns)
        choice = {
            "index": piece.index,
            "finish_reason": new.finish_reason,
            "stop_reason": new.stop_reason,
            "text": prompt.echo + new.text if piece.is_first else new.text,
            "logprobs": columns._asdict() if columns else None,
            "token_ids": new.token_ids if self._body.return_token_ids else None,
            **rollouts.closing_fields(new, self._body.return_weight_versions),
        }
        return choice | (prompt.fields if piece.is_first else dict.fromkeys(prompt.fields))

    def _write_prompt(self, request: Request) -> _WrittenPrompt:
        body = self._body
        echo = request.echo_text() if body.echo else ""
        echo_logprobs = None
        if body.scores_echo():
            shown = request.echoed
            echo_logprobs = self._logprobs.for_completion(
                request.prompt_token_ids[shown],
                logprobs.prompt_positions(request)[shown],
                self._echo_offsets(request, echo)[shown],
                num_top=None if body.logprobs == -1 else body.logprobs or 0,
            )
        return _WrittenPrompt(logprobs.prompt_fields(request, body, self._tokenizer), echo, echo_logprobs)

    def _echo_offsets(self, request: Request, echo: str) -> list[int]:
        """The tokens that the tokenizer added have no text."""
        token_ids = request.prompt_token_ids
        if self._tokenizer is None:
            return [0] * len(token_ids)
        offsets = text_offsets(self._tokenizer, token_ids[request.written], echo)
        return [0] * request.written.start + offsets + [len(echo)] * (len(token_ids) - request.written.stop)

    def _write_logprobs(self, index: int, new: SampleDelta, echo_length: int) -> logprobs.Columns | None:
        if new.scores is None:
            return None
        waiting = self._unwritten[index]
        waiting.token_ids += new.token_ids
        waiting.scores += new.scores
        waiting.offsets += new.text_ends
        waiting.text_length += len(new.text)
        count = len(waiting.token_ids)
        if not new.finish_reason:
            count = bisect.bisect_right(waiting.offsets, waiting.text_length, hi=count)
        # A stop string may have cut the last tokens from the text.
        offsets = [echo_length + min(offset, waiting.text_length) for offset in waiting.offsets[:count]]
        columns = self._logprobs.for_completion(waiting.token_ids[:count], waiting.scores[:count], offsets)
        for values in (waiting.token_ids, waiting.scores, waiting.offsets):
            del values[:count]
        return columns


async def complete(service: Service, body: CompletionRequest) -> Json:
    generation = await start_completion(service, body)
    writer = _ChoiceWriter(service, body, generation)
    return await whole_reply(service, body, generation, "text_completion", writer.choice)


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, service: TheService) -> Response:
    if not body.stream:
        return json_response(await complete(service, body))
    generation = await start_completion(service, body)
    head = envelope(generation, "text_completion")
    return streamed_reply(service, body, generation, head, _ChoiceWriter(service, body, generation).chunks)
