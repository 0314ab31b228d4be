"""A reply as a sequence of blocks that open, grow and close, the way responses and messages want it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from tokenmill.server.conversation import Conversation, new_call_id
from tokenmill.text.reply_parser import Content, Reasoning, ToolCall

Change = Literal["open", "grow", "close"]


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    id: str
    name: str = ""
    text: str = ""  # for a call, its arguments


class Blocks:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self.all: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    async def changes(self) -> AsyncIterator[tuple[Change, Block, str]]:
        """Yield each change, its block, and the text that it adds."""
        async for [said] in self._conversation.said():
            self.finish_reason, self.stop_reason = said.finish_reason, said.piece.new.stop_reason
            for part in said.parts:
                kind: Literal["reasoning", "text", "call"]
                kind = "text" if isinstance(part, Content) else "reasoning" if isinstance(part, Reasoning) else "call"
                if isinstance(part, ToolCall) or not self.all or self.all[-1].kind != kind:
                    if self.all:
                        yield "close", self.all[-1], ""
                    self.all.append(Block(len(self.all), kind, new_call_id(), getattr(part, "name", "")))
                    yield "open", self.all[-1], ""
                if not isinstance(part, ToolCall):
                    self.all[-1].text += part.text
                    yield "grow", self.all[-1], part.text
        if self.all:
            yield "close", self.all[-1], ""
