"""Log-probabilities in the shapes of OpenAI's two protocols."""

from collections.abc import Sequence

from tokenmill.core.outputs import Logprob
from tokenmill.server.fields import SamplingFields
from tokenmill.server.service import Service
from tokenmill.web.wire import Json

Position = dict[int, Logprob] | None
_FLOOR = -9999.0  # JSON has no -inf


class LogprobWriter:
    def __init__(self, service: Service, body: SamplingFields, num_top: int) -> None:
        self._tokenizer = service.frontend.tokenizer
        self._requested_ids = body.logprob_token_ids or ()
        self._num_top = service.frontend.info.vocab_size if num_top == -1 else num_top
        self._as_ids = body.return_tokens_as_token_ids
        if self._as_ids is None:
            self._as_ids = service.args.return_tokens_as_token_ids

    def for_completion(self, token_ids: Sequence[int], positions: Sequence[Position], offset: int) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, position in zip(token_ids, positions, strict=True):
            text = self._text(token_id)
            result["tokens"].append(text)
            result["token_logprobs"].append(_value(position[token_id]) if position else None)
            result["top_logprobs"].append(self._top_by_text(position, token_id) if position else None)
            result["text_offset"].append(offset)
            offset += len(text)
        return result

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[dict[int, Logprob]]) -> Json:
        content = []
        for token_id, position in zip(token_ids, positions, strict=True):
            entry = self._chat_entry(token_id, position[token_id])
            entry["top_logprobs"] = [self._chat_entry(top_id, logprob) for top_id, logprob in self._top(position)]
            content.append(entry)
        return {"content": content}

    def _chat_entry(self, token_id: int, logprob: Logprob) -> Json:
        data = list(self._tokenizer.token_bytes(token_id)) if self._tokenizer else None
        return {"token": self._text(token_id), "logprob": _value(logprob), "bytes": data}

    def _top_by_text(self, position: dict[int, Logprob], sampled_id: int) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in self._top(position, sampled_id):
            top.setdefault(self._text(token_id), _value(logprob))  # of tokens with the same text, the likeliest
        return top

    def _top(self, position: dict[int, Logprob], sampled_id: int | None = None) -> list[tuple[int, Logprob]]:
        """Return the likeliest tokens, and after them the sampled one and those of `logprob_token_ids`."""
        ranked = sorted(position.items(), key=lambda item: item[1].rank or 0)
        extra = [
            (token_id, logprob)
            for token_id, logprob in ranked[self._num_top :]
            if token_id == sampled_id or token_id in self._requested_ids
        ]
        return ranked[: self._num_top] + extra

    def _text(self, token_id: int) -> str:
        if self._as_ids or self._tokenizer is None:
            return f"token_id:{token_id}"
        return self._tokenizer.token_text(token_id)


def prompt_logprobs(positions: Sequence[Position]) -> list[Json | None]:
    """vLLM's own shape: a map from token id at each position."""

    def write(position: dict[int, Logprob]) -> Json:
        return {
            str(token_id): {"logprob": _value(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
            for token_id, entry in position.items()
        }

    return [None if position is None else write(position) for position in positions]


def _value(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _FLOOR else _FLOOR
