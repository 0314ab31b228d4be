"""Log-probabilities in the shapes of OpenAI's protocols."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tokenmill.core.messages import Scores
from tokenmill.frontend.request import Request
from tokenmill.server.fields import SamplingFields
from tokenmill.server.service import Service
from tokenmill.text.tokens.tokenizer import Tokenizer
from tokenmill.web.encoding import LongArray
from tokenmill.web.wire import Json

_FLOOR = -9999.0  # JSON has no -inf
_ENTRIES_PER_RUN = 4096


class Columns(NamedTuple):
    """A completion's logprobs."""

    tokens: LongArray
    token_logprobs: LongArray
    top_logprobs: LongArray
    text_offset: LongArray

    def followed_by(self, other: "Columns") -> "Columns":
        return Columns(*map(LongArray.joined, zip(self, other, strict=True)))


class LogprobWriter:
    def __init__(self, service: Service, body: SamplingFields) -> None:
        self._tokenizer = service.frontend.tokenizer
        self._names_ids = bool(body.logprob_token_ids)
        self._as_ids = body.return_tokens_as_token_ids
        if self._as_ids is None:
            self._as_ids = service.args.return_tokens_as_token_ids

    def for_completion(
        self,
        token_ids: Sequence[int],
        positions: Sequence[Scores | None],
        offsets: Iterable[int],
        num_top: int | None = None,  # if the positions hold more than are wanted
    ) -> Columns:
        tops = (scores and self._top_by_text(scores, num_top) for scores in positions)
        return Columns(
            tokens=LongArray.of(map(self._text, token_ids), _ENTRIES_PER_RUN),
            token_logprobs=LongArray.of((each and _floored(each.logprobs[0]) for each in positions), _ENTRIES_PER_RUN),
            top_logprobs=LongArray.of(tops, _positions_per_run(positions)),
            text_offset=LongArray.of(offsets, _ENTRIES_PER_RUN),
        )

    def for_chat(self, positions: Sequence[Scores]) -> LongArray:
        return LongArray.of(map(self._chat_position, positions), _positions_per_run(positions))

    def _chat_position(self, scores: Scores) -> Json:
        first = 0 if self._names_ids else 1  # the likeliest tokens need not include the sampled one
        top = dict(zip(scores.token_ids[first:], scores.logprobs[first:], strict=True))
        entry = self._chat_entry(scores.token_ids[0], scores.logprobs[0])
        return entry | {"top_logprobs": [self._chat_entry(token_id, logprob) for token_id, logprob in top.items()]}

    def _chat_entry(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token_id)) if self._tokenizer else None
        return {"token": self._text(token_id), "logprob": _floored(logprob), "bytes": data}

    def _top_by_text(self, scores: Scores, num_top: int | None) -> dict[str, float]:
        """The position's own token comes first. Of others with the same text, the likeliest is shown."""
        end = None if num_top is None else 1 + num_top
        top: dict[str, float] = {}
        for token_id, logprob in zip(scores.token_ids[:end], scores.logprobs, strict=False):
            top.setdefault(self._text(token_id), _floored(logprob))
        return top

    def _text(self, token_id: int) -> str:
        if self._as_ids or self._tokenizer is None:
            return f"token_id:{token_id}"
        return self._tokenizer.token_text(token_id)


def by_token_id(positions: Sequence[Scores]) -> LongArray:
    """Write logprobs without any text. A position's own token is also the first of its top ones."""

    def write(scores: Scores) -> Json:
        top: dict[int, Json] = {}
        for token_id, logprob, rank in zip(scores.token_ids, scores.logprobs, scores.ranks, strict=True):
            top.setdefault(token_id, {"token_id": token_id, "logprob": _floored(logprob), "rank": rank})
        return top[scores.token_ids[0]] | {"top_logprobs": list(top.values())}

    return LongArray.of(map(write, positions), _positions_per_run(positions))


def prompt_fields(request: Request, body: SamplingFields, tokenizer: Tokenizer | None) -> Json:
    """Return what vLLM adds to a reply about its prompt. Clients read these keys even when they are null."""

    def write(scores: Scores | None) -> Json | None:
        if scores is None:
            return None
        return {
            str(token_id): {
                "logprob": _floored(logprob),
                "rank": rank,
                "decoded_token": tokenizer.token_text(token_id) if tokenizer else None,
            }
            for token_id, logprob, rank in zip(scores.token_ids, scores.logprobs, scores.ranks, strict=True)
        }

    fields: Json = {"prompt_logprobs": None, "prompt_token_ids": None}
    if body.return_prompt_text:
        fields["prompt_text"] = request.prompt_text
        if request.prompt_text is None and tokenizer:  # it came as ids
            fields["prompt_text"] = tokenizer.decode_long(request.text_token_ids)
    if body.prompt_logprobs is not None:
        positions = prompt_positions(request)
        fields["prompt_logprobs"] = LongArray.of(map(write, positions), _positions_per_run(positions))
    if body.return_token_ids:
        fields["prompt_token_ids"] = LongArray.of(request.prompt_token_ids, _ENTRIES_PER_RUN)
    return fields


def prompt_positions(request: Request) -> list[Scores | None]:
    return [None, *(request.prompt_scores or ())]  # nothing predicts the first token


def _positions_per_run(positions: Sequence[Scores | None]) -> int:
    width = len(positions[-1].token_ids) if positions and positions[-1] else 0
    return _ENTRIES_PER_RUN // (width + 1) + 1


def _floored(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR
