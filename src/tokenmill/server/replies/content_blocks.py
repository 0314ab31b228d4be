"""A reply as a sequence of blocks that open, grow and close, the way responses and messages want it."""

import functools
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenmill.core import checks
from tokenmill.core.messages import Scores
from tokenmill.server.conversation import ChatRequest, Conversation, new_call_id
from tokenmill.server.generation import TOKEN_BYTES, Piece
from tokenmill.server.replies.logprobs import LogprobWriter, prompt_fields
from tokenmill.server.service import Service
from tokenmill.text.parsers.parts import Content, Part, Reasoning, ToolCall
from tokenmill.web.encoding import LongArray
from tokenmill.web.off_loop import off_loop
from tokenmill.web.wire import Json

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    id: str
    name: str = ""
    text: str = ""  # for a call, its arguments
    logprobs: list[LongArray] = field(default_factory=list)
    is_cut_off: bool = False


class Change(NamedTuple):
    kind: Literal["open", "grow", "close"]
    block: Block
    text: str = ""  # that it adds
    logprobs: LongArray = LongArray([])


class _Token(NamedTuple):
    text_start: int
    text_end: int
    scores: Scores


class Blocks:
    def __init__(self, service: Service, body: ChatRequest, conversation: Conversation) -> None:
        self.generation = conversation.generation
        self.all: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._tokenizer = service.frontend.require_tokenizer()
        self._body = body
        self._choice = conversation.choices[0]
        self.token_ids: list[int] = []
        self._logprobs = LogprobWriter(service, body)
        # With logprobs, the text is parsed a token at a time, to see which block each token belongs to.
        self._unparsed_text = ""
        self._unparsed_tokens: deque[_Token] = deque()
        self._held_tokens: list[_Token] = []  # parsed, with no part to show for it yet
        self._text_end = 0

    @classmethod
    async def start(cls, service: Service, body: ChatRequest) -> "Blocks":
        if body.n != 1:
            raise checks.refuse("n", "1 here, where a reply has no choices. Use /v1/chat/completions", body.n)
        return cls(service, body, await Conversation.start(service, body))

    def written(self, write: Callable[[Change], list[bytes]]) -> AsyncIterator[list[bytes]]:
        """Yield what `write` makes of the changes. It sees each block as it stands at that change."""

        def write_all(pieces: list[Piece]) -> list[bytes]:
            return [data for piece in pieces for change in self._changes(piece) for data in write(change)]

        return self.generation.written(write_all, shows_prompt=self._body.echo)

    async def wait_until_finished(self) -> None:
        async for _ in self.written(lambda change: []):
            pass

    async def ending(self, write: Callable[[Json], Json]) -> Json:
        """Return what `write` makes of the finished blocks. It is given the fields that only vLLM has."""
        num_tokens = self.generation.usage()["total_tokens" if self._body.shows_prompt() else "completion_tokens"]
        return await off_loop(functools.partial(self._write_ending, write), num_tokens * TOKEN_BYTES)

    def _write_ending(self, write: Callable[[Json], Json]) -> Json:
        request = self.generation.requests[0]
        fields = prompt_fields(request, self._body, self._tokenizer)
        fields["token_ids"] = self.token_ids if self._body.return_token_ids else None
        fields["kv_transfer_params"] = request.hand_off
        return write({name: value for name, value in fields.items() if value is not None})

    def _changes(self, piece: Piece) -> Iterator[Change]:
        new = piece.new
        self.token_ids += new.token_ids
        if piece.is_first:
            yield from self._add(self._choice.echo)
        if new.scores is None:
            yield from self._add(self._choice.feed(new.text))
        else:
            yield from self._add_by_token(piece)
        if new.finish_reason:
            yield from self._add(self._choice.finish(new))
            self.finish_reason = self._choice.finish_reason
            self.stop_reason = new.stop_reason
            if self.all:
                last = self.all[-1]
                last.is_cut_off = self._choice.has_unfinished_call if last.kind == "call" else self.is_cut_short
                yield Change("close", last)

    @property
    def is_cut_short(self) -> bool:
        return self.finish_reason in ("length", "repetition")

    def _add_by_token(self, piece: Piece) -> Iterator[Change]:
        new = piece.new
        for text_end, scores in zip(new.text_ends, new.scores or (), strict=True):
            self._unparsed_tokens.append(_Token(self._text_end, text_end, scores))
            self._text_end = text_end
        text = self._unparsed_text + new.text
        position = 0
        while self._unparsed_tokens:
            token = self._unparsed_tokens[0]
            end = position + token.text_end - token.text_start
            if end > len(text) and not new.finish_reason:  # the rest is held back, since it may be a stop string
                break
            self._held_tokens.append(self._unparsed_tokens.popleft())
            yield from self._add(self._choice.feed(text[position:end]))
            position = end
        self._unparsed_text = text[position:]
        if new.finish_reason:
            yield from self._add(self._choice.feed(self._unparsed_text))

    def _add(self, parts: list[Part]) -> Iterator[Change]:
        for part in parts:
            if not self.all or isinstance(part, ToolCall) or self.all[-1].kind != _kind_of(part):
                if self.all:
                    yield Change("close", self.all[-1])
                yield Change("open", self._open(part))
            if not isinstance(part, ToolCall):
                yield self._grow(self.all[-1], part.text)
        if parts:
            self._held_tokens = []

    def _open(self, part: Part) -> Block:
        name = part.name if isinstance(part, ToolCall) else ""
        block = Block(index=len(self.all), kind=_kind_of(part), id=new_call_id(), name=name)
        self.all.append(block)
        return block

    def _grow(self, block: Block, text: str) -> Change:
        block.text += text
        if block.kind != "text" or not self._held_tokens:
            return Change("grow", block, text)
        # The tokens that were held before this text's start were markup.
        text_start = self._held_tokens[-1].text_end - len(text)
        tokens = [token for token in self._held_tokens if token.text_end > text_start or token.text_start == text_start]
        self._held_tokens = []
        block.logprobs.append(self._logprobs.for_chat([token.scores for token in tokens]))
        return Change("grow", block, text, block.logprobs[-1])


def _kind_of(part: Part) -> BlockKind:
    if isinstance(part, Content):
        return "text"
    if isinstance(part, Reasoning):
        return "reasoning"
    return "call"
