"""POST /v1/messages: Anthropic's protocol, translated to and from a chat request."""

import functools
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from tokenmill.server.choices import parse_arguments
from tokenmill.server.conversation import BOUNDED, ChatRequest, Objects, thinking_options
from tokenmill.server.fields import Body, StopStrings
from tokenmill.server.generation import Generation
from tokenmill.server.replies.content_blocks import Block, Blocks, Change
from tokenmill.server.routes import tokens
from tokenmill.server.routing import make_router
from tokenmill.server.service import RequestId, TheService
from tokenmill.web.encoding import LongArray
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import Json, event, event_pieces, json_response, stream_response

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
    strict: bool | None = None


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
    effort: str | None = None


class CountRequest(Body):
    model_config = Body.model_config | {"extra": "allow"}  # the fields of a chat request pass through to it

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
    stop_sequences: StopStrings | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


def _to_chat(body: CountRequest) -> ChatRequest:
    messages = [{"role": "system", "content": body.system}] if body.system else []
    for turn in body.messages:
        messages += _to_messages(turn)
    chat = dict(body)
    chat["messages"] = messages
    chat["tools"] = [{"function": dict(tool) | {"parameters": tool.input_schema}} for tool in body.tools]
    chat["tool_choice"] = _to_tool_choice(body.tool_choice)
    if body.tool_choice.disable_parallel_tool_use:
        chat["parallel_tool_calls"] = False
    if chat.get("stop_sequences"):
        chat["stop"] = chat["stop_sequences"]
    if body.output_config.effort:
        chat["reasoning_effort"] = body.output_config.effort
    if body.output_config.format:
        chat["guided_json"] = body.output_config.format.json_schema
    if body.thinking:
        chat["chat_template_kwargs"] = thinking_options(body.thinking.type != "disabled") | body.chat_template_kwargs
    if body.messages[-1].role == "assistant" and not chat.get("add_generation_prompt"):  # the reply goes on from it
        chat = {"add_generation_prompt": False, "continue_final_message": True} | chat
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
        logprobs = {"logprobs": LongArray.joined(block.logprobs)} if block.logprobs else {}
        return {"type": "text", "text": block.text} | logprobs
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": parse_arguments(block.text) or {}}


def _stop_fields(blocks: Blocks) -> Json:
    if blocks.is_cut_short:
        reason = "max_tokens"
    elif isinstance(blocks.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": blocks.stop_reason}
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


def _event(name: str, **fields: object) -> list[bytes]:
    return event_pieces({"type": name, **fields}, name)


def _change_event(change: Change) -> list[bytes]:
    block = change.block
    if change.kind == "open":
        return _event("content_block_start", index=block.index, content_block=_content_block(block))
    if change.kind == "close":
        return _event("content_block_stop", index=block.index)
    delta_type, key = _DELTAS[block.kind]
    logprobs = {"logprobs": change.logprobs} if change.logprobs.pieces else {}
    return _event("content_block_delta", index=block.index, delta={"type": delta_type, key: change.text} | logprobs)


async def _events(blocks: Blocks) -> AsyncIterator[list[bytes]]:
    generation = blocks.generation
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(generation)}
    yield _event("message_start", message=_envelope(generation) | empty)
    async for events in blocks.written(_change_event):
        yield events
    ending = await blocks.ending(lambda extras: {"delta": _stop_fields(blocks), "usage": _usage(generation)} | extras)
    yield _event("message_delta", **ending) + _event("message_stop")


def _whole_message(blocks: Blocks, extras: Json) -> Json:
    """A call that was cut off is left out, since its input would be made up."""
    content = [_content_block(block) for block in blocks.all if not (block.kind == "call" and block.is_cut_off)]
    message = _envelope(blocks.generation) | {"content": content, "usage": _usage(blocks.generation)}
    return message | _stop_fields(blocks) | extras


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, service: TheService, request_id: RequestId = None) -> Response:
    blocks = await Blocks.start(service, functools.partial(_to_chat, body), request_id)
    if body.stream:
        return stream_response(_events(blocks), on_error=lambda error: event({"type": "error"} | error, "error"))
    await blocks.wait_until_finished()
    return json_response(await blocks.ending(functools.partial(_whole_message, blocks)))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, service: TheService) -> Response:
    chat = await off_loop(functools.partial(_to_chat, body), body_bytes.get())
    return json_response({"input_tokens": await tokens.count_tokens(service, chat)})
