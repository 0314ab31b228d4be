"""POST /v1/responses, without storage: translated to and from a chat request."""

import functools
import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.conversation import BOUNDED, ChatRequest, Objects
from tokenmill.server.fields import Body, Strings
from tokenmill.server.replies.content_blocks import Block, Blocks, Change
from tokenmill.server.routing import make_router
from tokenmill.server.service import RequestId, Service, TheService
from tokenmill.server.tools import Function
from tokenmill.web.encoding import LongArray
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import Json, event_pieces, json_response, stream_response

router = make_router()

_NEEDS_STORAGE = ("previous_response_id", "conversation", "background", "prompt")
_TEXT_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class InputItem(Body):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | Objects = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | Objects = ""


class FunctionTool(Function):
    type: Literal["function"]
    strict: bool | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")


class TextOptions(Body):
    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    effort: str | None = None


class ResponsesRequest(Body):
    model_config = Body.model_config | {"extra": "allow"}  # the fields of a chat request pass through to it

    model: str | None = None
    input: str | Annotated[list[InputItem], BOUNDED]
    instructions: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    tools: Annotated[list[FunctionTool], BOUNDED] = []
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, Any] | None = None
    include: Strings = []
    top_logprobs: int | None = None


def _to_chat(body: ResponsesRequest) -> ChatRequest:
    chat = dict(body)
    for name in _NEEDS_STORAGE:
        if chat.get(name):
            raise InvalidRequestError(f"{name} needs stored responses. Send the whole conversation as input.", name)
    if chat.get("truncation") == "auto":
        raise InvalidRequestError("truncation is not supported. Use truncate_prompt_tokens.", "truncation")
    chat["messages"] = _to_messages(body)
    chat["tools"] = [{"function": dict(tool)} for tool in body.tools]
    if isinstance(body.tool_choice, FunctionTool):
        chat["tool_choice"] = {"function": dict(body.tool_choice)}
    if body.max_output_tokens is not None:
        chat["max_completion_tokens"] = body.max_output_tokens
    text_format = body.text.format
    if text_format.type != "text":
        schema = None if text_format.json_schema is None else {"schema": text_format.json_schema}
        chat["response_format"] = {"type": text_format.type, "json_schema": schema}
    if body.reasoning.effort:
        chat["reasoning_effort"] = body.reasoning.effort
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        chat["logprobs"] = True
    return ChatRequest.model_validate(chat)


def _to_messages(body: ResponsesRequest) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [InputItem(content=body.input)] if isinstance(body.input, str) else body.input
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "message" and item.role != "assistant":
            if "content" not in item.model_fields_set:  # a misspelt key would make an empty prompt
                raise InvalidRequestError(f"A {item.role} message has no content. Give it some.", "input")
            messages.append({"role": item.role, "content": item.content})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_to_assistant_message(messages[-1], item)
    return messages


def _add_to_assistant_message(message: Json, item: InputItem) -> None:
    """An assistant's reasoning, text and calls are separate items here, and one message in a chat."""
    parts = [{"text": item.content}] if isinstance(item.content, str) else item.content
    if item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        message["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
    elif item.type == "reasoning":
        text = "".join(str(part.get("text", "")) for part in parts)
        message["reasoning"] = "\n".join(filter(None, [message.get("reasoning"), text]))
    else:
        message["content"] += parts


def _content_part(block: Block) -> Json:
    part: Json = {"type": _TEXT_EVENTS[block.kind], "text": block.text}
    if block.kind == "text":
        part |= {"annotations": [], "logprobs": LongArray.joined(block.logprobs)}
    return part


def _output_item(block: Block, is_open: bool = False) -> Json:
    final_status = "incomplete" if block.is_cut_off else "completed"
    head = {"id": f"item_{block.id}", "status": "in_progress" if is_open else final_status}
    if block.kind == "call":
        return head | {"type": "function_call", "call_id": block.id, "name": block.name, "arguments": block.text}
    content = [] if is_open else [_content_part(block)]
    if block.kind == "text":
        return head | {"type": "message", "role": "assistant", "content": content}
    return head | {"type": "reasoning", "summary": [], "content": content}


def _block_events(change: Change) -> Iterator[tuple[str, Json]]:
    """Yield the name and the fields of each event that reports a change. A call has no content part."""
    block = change.block
    is_call = block.kind == "call"
    name = _TEXT_EVENTS[block.kind]
    location: Json = {"output_index": block.index, "item_id": f"item_{block.id}"}
    if not is_call:
        location["content_index"] = 0
    logprobs: Json = {}
    if block.kind == "text":
        logprobs["logprobs"] = change.logprobs if change.kind == "grow" else LongArray.joined(block.logprobs)
    if change.kind == "open":
        yield "output_item.added", {"output_index": block.index, "item": _output_item(block, is_open=True)}
        if not is_call:
            yield "content_part.added", location | {"part": _content_part(block)}
    elif change.kind == "grow":
        yield f"{name}.delta", location | logprobs | {"delta": change.text}
    else:
        if is_call:
            yield f"{name}.done", location | {"name": block.name, "arguments": block.text}
        else:
            yield f"{name}.done", location | logprobs | {"text": block.text}
            yield "content_part.done", location | {"part": _content_part(block)}
        yield "output_item.done", {"output_index": block.index, "item": _output_item(block)}


class _ResponseWriter:
    """Writes a conversation's reply as one response object, or as a stream of numbered events."""

    def __init__(self, service: Service, body: ResponsesRequest, blocks: Blocks) -> None:
        self._service = service
        self._generation = blocks.generation
        self._blocks = blocks
        self._sequence_numbers = itertools.count()
        echoed_names = ResponsesRequest.model_fields.keys() - {"input", "stream", "include"}
        echoed = body.model_dump(by_alias=True, include=echoed_names)
        self._in_progress: Json = echoed | {
            "id": self._generation.id.replace("chatcmpl-", "resp_"),
            "object": "response",
            "model": self._generation.model,
            "created_at": self._generation.created,
            "store": False,
            "status": "in_progress",
            "output": [],
            "error": None,
        }

    async def whole_response(self) -> Json:
        await self._blocks.wait_until_finished()
        return await self._blocks.ending(self._finished)

    async def events(self) -> AsyncIterator[list[bytes]]:
        opening = {"response": self._in_progress}
        for name in ("created", "in_progress"):
            yield await off_loop(functools.partial(self._event, name, opening), body_bytes.get())
        async for events in self._blocks.written(self._change_events):
            yield events
        response = await self._blocks.ending(self._finished)
        yield self._event(response["status"], {"response": response})

    def error_event(self, body: Json) -> bytes:
        error = {"code": "server_error", "message": body["error"]["message"]}
        return b"".join(self._event("failed", {"response": self._in_progress | {"status": "failed", "error": error}}))

    def _change_events(self, change: Change) -> list[bytes]:
        return [data for name, fields in _block_events(change) for data in self._event(name, fields)]

    def _event(self, name: str, fields: Json) -> list[bytes]:
        event_type = f"response.{name}"
        number = next(self._sequence_numbers)
        return event_pieces({"type": event_type, "sequence_number": number, **fields}, event_type)

    def _finished(self, extras: Json) -> Json:
        counts = self._generation.usage()
        is_incomplete = self._blocks.is_cut_short or any(block.is_cut_off for block in self._blocks.all)
        is_too_long = self._blocks.finish_reason == "length"  # the protocol has no name for the other reasons
        return (
            self._in_progress
            | extras
            | {
                "status": "incomplete" if is_incomplete else "completed",
                "incomplete_details": {"reason": "max_output_tokens"} if is_too_long else None,
                "output": [_output_item(block) for block in self._blocks.all],
                "usage": {
                    "input_tokens": counts["prompt_tokens"],
                    "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
                    "output_tokens": counts["completion_tokens"],
                    "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens()},
                    "total_tokens": counts["total_tokens"],
                },
            }
        )

    def _num_reasoning_tokens(self) -> int:
        reasoning = "".join(block.text for block in self._blocks.all if block.kind == "reasoning")
        tokenizer = self._service.frontend.require_tokenizer()
        return len(tokenizer.encode(reasoning))


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, service: TheService, request_id: RequestId = None) -> Response:
    blocks = await Blocks.start(service, functools.partial(_to_chat, body), request_id)
    writer = await off_loop(functools.partial(_ResponseWriter, service, body, blocks), body_bytes.get())
    if body.stream:
        return stream_response(writer.events(), on_error=writer.error_event)
    return json_response(await writer.whole_response())
