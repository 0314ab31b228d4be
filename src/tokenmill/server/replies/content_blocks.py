"""A reply as a sequence of blocks that open, grow and close, the way responses and messages want it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from tokenmill.server.conversation import Conversation, new_call_id
from tokenmill.text.reply_parser import Content, Part, Reasoning, ToolCall

Change = Literal["open", "grow", "close"]
BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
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
        block = None
        async for [delta] in self._conversation.deltas():
            self.finish_reason = delta.finish_reason
            self.stop_reason = delta.piece.new.stop_reason
            for part in delta.parts:
                if block is None or isinstance(part, ToolCall) or block.kind != _kind_of(part):
                    if block is not None:
                        yield "close", block, ""
                    block = self._open(part)
                    yield "open", block, ""
                if not isinstance(part, ToolCall):
                    block.text += part.text
                    yield "grow", block, part.text
        if block is not None:
            yield "close", block, ""

    async def wait_until_finished(self) -> None:
        async for _ in self.changes():
            pass

    def _open(self, part: Part) -> Block:
        name = part.name if isinstance(part, ToolCall) else ""
        block = Block(index=len(self.all), kind=_kind_of(part), id=new_call_id(), name=name)
        self.all.append(block)
        return block


def _kind_of(part: Part) -> BlockKind:
    if isinstance(part, Content):
        return "text"
    if isinstance(part, Reasoning):
        return "reasoning"
    return "call"
