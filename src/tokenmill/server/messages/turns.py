"""The turns of an Anthropic conversation, and the chat messages that they become."""

from typing import Annotated, Any, Literal

from tokenmill.server.fields import BOUNDED, Body, Objects
from tokenmill.web.billing_header import without_billing_header
from tokenmill.web.wire import Json

# The types of blocks that are not part of a message's text.
_NOT_TEXT = ("thinking", "redacted_thinking", "tool_use", "tool_result", "tool_addition", "tool_removal")
# The keys under which the various blocks hold their text, or further blocks.
_TEXT_KEYS = ("title", "url", "source", "text", "content", "tool_references", "stdout", "stderr")


class ContentBlock(Body):
    """A block of any type. A client sends its whole history in each request, so one refusal would end a session."""

    model_config = Body.model_config | {"extra": "allow"}

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | Objects | dict[str, Any] = ""
    tool: dict[str, Any] = {}  # that a tool_addition or a tool_removal is about


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[ContentBlock], BOUNDED]

    def blocks(self) -> list[ContentBlock]:
        return [ContentBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content


def system_messages(system: str | list[Json] | None) -> list[Json]:
    blocks = [{"text": system}] if isinstance(system, str) else system or []
    cleaned = (without_billing_header(part) if isinstance(part, str) else part for part in map(_to_part, blocks))
    parts = [part for part in cleaned if part]
    return [{"role": "system", "content": parts}] if parts else []


def to_messages(turn: Turn) -> list[Json]:
    """Each tool result becomes a message, and the turn's other blocks together become one more."""
    blocks = turn.blocks()
    text_blocks = [dict(block) for block in blocks if block.type not in _NOT_TEXT]
    if turn.role == "system":
        return system_messages(text_blocks)
    messages = [_to_tool_message(block) for block in blocks if block.type == "tool_result"]
    if len(messages) == len(blocks):
        return messages
    if turn.role == "assistant":  # a model would imitate a note that stood among its own words
        parts = [text for block in text_blocks for text in _texts_of(block)]
    else:
        parts = [_to_part(block) for block in text_blocks]
    reasoning = "".join(block.thinking for block in blocks)
    calls = [_to_tool_call(block) for block in blocks if block.type == "tool_use"]
    return [*messages, {"role": turn.role, "content": parts, "reasoning": reasoning or None, "tool_calls": calls}]


def _to_tool_call(block: ContentBlock) -> Json:
    return {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}


def _to_tool_message(result: ContentBlock) -> Json:
    blocks = result.content if isinstance(result.content, list) else [result.content]
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": [_to_part(block) for block in blocks]}


def _to_part(block: str | Json) -> Any:
    """Return a block's text. For one that it cannot read, a note tells the model what it is missing."""
    if isinstance(block, str) or block.get("type") == "prompt_embeds":
        return block
    text = "\n".join(_texts_of(block))
    kind = block.get("type", "text")
    if text or kind == "text":
        return text
    note = f"[{kind} left out: only text can be shown]"
    url = _url_of(block.get("source")) if kind == "image" else None
    return {"type": "image_url", "image_url": url, "text": note} if url else note


def _url_of(source: Any) -> Any:
    if not isinstance(source, dict):
        return None
    return f"data:;base64,{source.get('data')}" if source.get("type") == "base64" else source.get("url")


def _texts_of(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value] if value else []
    if isinstance(value, list):
        return [text for each in value for text in _texts_of(each)]
    if not isinstance(value, dict) or value.get("type") == "image":
        return []
    if value.get("type") == "tool_reference":
        return [f"The tool {value.get('tool_name')} is available."]
    if value.get("media_type") == "text/plain":  # a document's source. Other kinds have base64 here
        return _texts_of(value.get("data"))
    return _texts_of([value.get(key) for key in _TEXT_KEYS])
