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
from tokenmill.server.service import TheService
from tokenmill.web.wire import Json, event, json_response, stream_response

router = make_router()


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
    messages += [message for turn in body.messages for message in _to_messages(turn)]
    choice = body.tool_choice
    chat: Json = body.model_dump(by_alias=True, exclude={"messages", "system", "tools"}) | {
        "messages": messages,
        "tools": [{"function": tool.model_dump() | {"parameters": tool.input_schema}} for tool in body.tools],
        "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "guided_json": body.output_config.format and body.output_config.format.json_schema,
    }
    if body.thinking:
        chat["chat_template_kwargs"].setdefault("enable_thinking", body.thinking.type != "disabled")
    if body.messages[-1].role == "assistant":  # the reply goes on from it
        chat |= {"add_generation_prompt": False, "continue_final_message": True}
    return ChatRequest.model_validate(chat)


def _to_messages(turn: Turn) -> list[Json]:
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results = [block for block in turn.content if block.type == "tool_result"]
    messages: list[Json] = [{"role": "tool", "tool_call_id": b.tool_use_id, "content": b.content} for b in results]
    calls = [block for block in turn.content if block.type == "tool_use"]
    own = {
        "role": turn.role,
        "content": [block.text for block in turn.content if block.type == "text"],
        "reasoning": "".join(block.thinking for block in turn.content) or None,
        "tool_calls": [
            {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.input}} for b in calls
        ],
    }
    return [*messages, own] if len(results) < len(turn.content) else messages


def _write(block: Block) -> Json:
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


def _ending(blocks: Blocks) -> Json:
    if isinstance(blocks.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": blocks.stop_reason}
    reason = "tool_use" if any(block.kind == "call" for block in blocks.all) else "end_turn"
    return {"stop_reason": "max_tokens" if blocks.finish_reason == "length" else reason, "stop_sequence": None}


def _event(name: str, **fields: object) -> bytes:
    return event({"type": name, **fields}, name)


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, service: TheService) -> Response:
    conversation = await Conversation.start(service, _to_chat(body))
    generation, blocks = conversation.generation, Blocks(conversation)
    head = {
        "id": generation.id.replace("chatcmpl-", "msg_"),
        "type": "message",
        "role": "assistant",
        "model": generation.model,
    }

    def usage() -> Json:
        counts = generation.usage()
        return {"input_tokens": counts["prompt_tokens"], "output_tokens": counts["completion_tokens"]}

    if not body.stream:
        async for _ in blocks.changes():
            pass
        return json_response(head | {"content": list(map(_write, blocks.all)), "usage": usage()} | _ending(blocks))

    async def events() -> AsyncIterator[bytes]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage()}
        yield _event("message_start", message=head | empty)
        async for change, block, text in blocks.changes():
            if change == "open":
                yield _event("content_block_start", index=block.index, content_block=_write(block))
            elif change == "grow":
                kind, key = _DELTAS[block.kind]
                yield _event("content_block_delta", index=block.index, delta={"type": kind, key: text})
            else:
                yield _event("content_block_stop", index=block.index)
        yield _event("message_delta", delta=_ending(blocks), usage=usage()) + _event("message_stop")

    return stream_response(events(), lambda error: _event("error", **error))


_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, service: TheService) -> Response:
    return json_response({"input_tokens": len(await tokenize_conversation(service, _to_chat(body)))})
