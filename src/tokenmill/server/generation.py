"""The requests that one HTTP request has started, and the pieces in which their output arrives."""

import functools
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from tokenmill.frontend.request import Request
from tokenmill.frontend.sample import SampleDelta, count_logprobs
from tokenmill.frontend.streams import Stream
from tokenmill.web.off_loop import off_loop
from tokenmill.web.wire import Json

Written = TypeVar("Written")

# Rough sizes in a reply, by which its writing is judged large or small.
_PIECE_BYTES = 256
TOKEN_BYTES = 32
_LOGPROB_BYTES = 48


@dataclass(frozen=True)
class Piece:
    """What is new in one choice. Without streaming, each choice comes as a single piece."""

    index: int
    is_first: bool
    new: SampleDelta
    request: Request


@dataclass
class Generation:
    id: str
    model: str
    requests: list[Request]
    stream: Stream
    created: int = field(default_factory=lambda: int(time.time()))
    num_generated: dict[int, int] = field(default_factory=dict)  # by choice
    _num_reasoning: dict[int, int] = field(default_factory=dict)  # likewise

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        n = self.requests[0].params.n
        async for deltas_by_prompt in self.stream.deltas():
            pieces = []
            for prompt_index, deltas in deltas_by_prompt:
                for new in deltas:
                    index = prompt_index * n + new.index
                    is_first = index not in self.num_generated
                    pieces.append(Piece(index=index, is_first=is_first, new=new, request=self.requests[prompt_index]))
                    self.num_generated[index] = self.num_generated.get(index, 0) + len(new.token_ids)
                    self._num_reasoning[index] = new.num_reasoning_tokens
            yield pieces

    async def written(self, write: Callable[[list[Piece]], Written], shows_prompt: bool) -> AsyncIterator[Written]:
        """Yield what `write` makes of each batch of pieces. It gets large ones on a thread."""
        async for pieces in self.pieces():
            num_bytes = sum(_size_of(piece, shows_prompt) for piece in pieces)
            yield await off_loop(functools.partial(write, pieces), num_bytes)

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(self._num_reasoning.values())

    def usage(self) -> Json:
        num_prompt = sum(len(request.prompt_token_ids) for request in self.requests)
        num_generated = sum(self.num_generated.values())
        usage: Json = {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_generated,
            "total_tokens": num_prompt + num_generated,
            "prompt_tokens_details": {"cached_tokens": sum(request.num_cached_tokens for request in self.requests)},
        }
        if self.requests[0].is_parsed:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.num_reasoning_tokens}
        return usage


def _size_of(piece: Piece, shows_prompt: bool) -> int:
    num_tokens = len(piece.new.token_ids)
    score_lists = [piece.new.scores]
    if piece.is_first and shows_prompt:
        num_tokens += len(piece.request.prompt_token_ids)
        score_lists.append(piece.request.prompt_scores)
    if piece.new.sampling_mask:
        num_tokens += sum(map(len, piece.new.sampling_mask.token_ids))
    route_bytes = 0 if piece.new.routed_experts is None else piece.new.routed_experts.nbytes
    return _PIECE_BYTES + num_tokens * TOKEN_BYTES + count_logprobs(score_lists) * _LOGPROB_BYTES + route_bytes
