"""POST /v1/messages: Anthropic's protocol, translated to and from a chat request."""

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from tokenmill.server.conversation import BOUNDED, ChatRequest, Conversation, Objects
from tokenmill.server.fields import Body, Strings
from tokenmill.server.replies.content_blocks import Block, Blocks
from tokenmill.server.routes.tokens import tokenize_conversation
from tokenmill.server.routing import make_router
from tokenmill.server.service import Generation, TheService
from tokenmill.web.wire import Json, event, json_response, stream_response

router = make_router()

# For each kind of block, its deltas' type and the key that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class ContentBlock(Body):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | Objects = ""


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[ContentBlock], BOUNDED]


class ToolDefinition(Body):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Body):
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None


class CountRequest(Body):
    model: str | None = None
    messages: Annotated[list[Turn], BOUNDED, Field(min_length=1)]
    system: str | Objects | None = None
    tools: Annotated[list[ToolDefinition], BOUNDED] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = {}


class MessagesRequest(CountRequest):
    max_tokens: int
    stream: bool = False
    stop_sequences: Strings | None = Field(None, serialization_alias="stop")
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


def _to_chat(body: CountRequest) -> ChatRequest:
    messages = [{"role": "system", "content": body.system}] if body.system else []
    for turn in body.messages:
        messages += _to_messages(turn)
    chat = body.model_dump(by_alias=True, exclude={"messages", "system", "tools"})
    chat["messages"] = messages
    chat["tools"] = [{"function": tool.model_dump() | {"parameters": tool.input_schema}} for tool in body.tools]
    chat["tool_choice"] = _to_tool_choice(body.tool_choice)
    chat["parallel_tool_calls"] = not body.tool_choice.disable_parallel_tool_use
    if body.output_config.format:
        chat["guided_json"] = body.output_config.format.json_schema
    if body.thinking:
        chat["chat_template_kwargs"].setdefault("enable_thinking", body.thinking.type != "disabled")
    if body.messages[-1].role == "assistant":  # the reply goes on from it
        chat |= {"add_generation_prompt": False, "continue_final_message": True}
    return ChatRequest.model_validate(chat)


def _to_tool_choice(choice: ToolChoice) -> str | Json:
    if choice.type == "any":
        return "required"
    if choice.type == "tool":
        return {"function": {"name": choice.name}}
    return choice.type


def _to_messages(turn: Turn) -> list[Json]:
    """Each tool result becomes a message, and the turn's other blocks together become one more."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    blocks = turn.content
    messages: list[Json] = [
        {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.content}
        for block in blocks
        if block.type == "tool_result"
    ]
    if any(block.type != "tool_result" for block in blocks):
        texts = [block.text for block in blocks if block.type == "text"]
        reasoning = "".join(block.thinking for block in blocks)
        calls = [_to_tool_call(block) for block in blocks if block.type == "tool_use"]
        messages.append({"role": turn.role, "content": texts, "reasoning": reasoning or None, "tool_calls": calls})
    return messages


def _to_tool_call(block: ContentBlock) -> Json:
    return {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}


def _content_block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = None
    with contextlib.suppress(ValueError, RecursionError):  # they are not there yet, or max_tokens cut them short
        arguments = json.loads(block.text)
    return {
        "type": "tool_use",
        "id": block.id,
        "name": block.name,
        "input": arguments if isinstance(arguments, dict) else {},
    }


def _stop_fields(blocks: Blocks) -> Json:
    if isinstance(blocks.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": blocks.stop_reason}
    if blocks.finish_reason == "length":
        reason = "max_tokens"
    elif any(block.kind == "call" for block in blocks.all):
        reason = "tool_use"
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _envelope(generation: Generation) -> Json:
    message_id = generation.id.replace("chatcmpl-", "msg_")
    return {"id": message_id, "type": "message", "role": "assistant", "model": generation.model}


def _usage(generation: Generation) -> Json:
    counts = generation.usage()
    return {"input_tokens": counts["prompt_tokens"], "output_tokens": counts["completion_tokens"]}


def _event(name: str, **fields: object) -> bytes:
    return event({"type": name, **fields}, name)


async def _events(generation: Generation, blocks: Blocks) -> AsyncIterator[bytes]:
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(generation)}
    yield _event("message_start", message=_envelope(generation) | empty)
    async for change, block, text in blocks.changes():
        if change == "open":
            yield _event("content_block_start", index=block.index, content_block=_content_block(block))
        elif change == "grow":
            delta_type, key = _DELTAS[block.kind]
            yield _event("content_block_delta", index=block.index, delta={"type": delta_type, key: text})
        else:
            yield _event("content_block_stop", index=block.index)
    yield _event("message_delta", delta=_stop_fields(blocks), usage=_usage(generation)) + _event("message_stop")


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, service: TheService) -> Response:
    conversation = await Conversation.start(service, _to_chat(body))
    generation = conversation.generation
    blocks = Blocks(conversation)
    if body.stream:
        return stream_response(_events(generation, blocks), on_error=lambda error: _event("error", **error))
    await blocks.wait_until_finished()
    content = [_content_block(block) for block in blocks.all]
    message = _envelope(generation) | {"content": content, "usage": _usage(generation)} | _stop_fields(blocks)
    return json_response(message)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, service: TheService) -> Response:
    token_ids = await tokenize_conversation(service, _to_chat(body))
    return json_response({"input_tokens": len(token_ids)})
