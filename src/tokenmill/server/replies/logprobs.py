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
        self._tokenizer, self._named_ids = service.frontend.tokenizer, body.logprob_token_ids or ()
        self._num_top = service.frontend.info.vocab_size if num_top == -1 else num_top
        asked = body.return_tokens_as_token_ids
        self._as_ids = service.args.return_tokens_as_token_ids if asked is None else asked

    def for_completion(self, token_ids: Sequence[int], positions: Sequence[Position], offset: int) -> Json:
        written: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, position in zip(token_ids, positions, strict=True):
            written["tokens"].append(self._text(token_id))
            written["text_offset"].append(offset)
            offset += len(written["tokens"][-1])
            written["token_logprobs"].append(_value(position[token_id]) if position else None)
            top: dict[str, float] = {}
            for token, entry in self._top(position, token_id) if position else ():
                top.setdefault(self._text(token), _value(entry))  # of tokens that read alike, the likeliest
            written["top_logprobs"].append(top or None)
        return written

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[dict[int, Logprob]]) -> Json:
        def entry(token_id: int, logprob: Logprob) -> Json:
            data = list(self._tokenizer.token_bytes(token_id)) if self._tokenizer else None
            return {"token": self._text(token_id), "logprob": _value(logprob), "bytes": data}

        content = [
            entry(token_id, position[token_id]) | {"top_logprobs": [entry(*each) for each in self._top(position)]}
            for token_id, position in zip(token_ids, positions, strict=True)
        ]
        return {"content": content}

    def _top(self, position: dict[int, Logprob], own_id: int | None = None) -> list[tuple[int, Logprob]]:
        ranked = sorted(position.items(), key=lambda item: item[1].rank or 0)
        rest = [item for item in ranked[self._num_top :] if item[0] == own_id or item[0] in self._named_ids]
        return ranked[: self._num_top] + rest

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
