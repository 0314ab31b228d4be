"""POST /v1/responses, without storage: translated to and from a chat request."""

import itertools
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.conversation import BOUNDED, ChatRequest, Conversation, Objects
from tokenmill.server.fields import Body
from tokenmill.server.replies.content_blocks import Block, Blocks, Change
from tokenmill.server.routing import make_router
from tokenmill.server.service import TheService
from tokenmill.server.tools import Function
from tokenmill.web.wire import Json, event, json_response, stream_response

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
    model_config = Body.model_config | {"extra": "allow"}  # vLLM's sampling fields pass through to the chat request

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


def _to_chat(body: ResponsesRequest) -> ChatRequest:
    given = body.model_dump(exclude={"input"})
    for name in _NEEDS_STORAGE:
        if given.get(name):
            raise InvalidRequestError(f"{name} needs stored responses. Send the whole conversation as input.", name)
    if given.get("top_logprobs") or given.get("truncation") == "auto":
        name = "top_logprobs" if given.get("top_logprobs") else "truncation"
        raise InvalidRequestError(f"{name} is not supported here. Use /v1/chat/completions.", name)
    choice, form = given["tool_choice"], body.text.format
    schema = None if form.json_schema is None else {"schema": form.json_schema}
    return ChatRequest.model_validate(
        given
        | {
            "messages": _to_messages(body),
            "n": 1,
            "max_tokens": body.max_output_tokens,
            "tools": [{"function": tool} for tool in given["tools"]],
            "tool_choice": choice if isinstance(choice, str) else {"function": choice},
            "response_format": {"type": form.type, "json_schema": schema},
            "reasoning_effort": body.reasoning.effort,
        }
    )


def _to_messages(body: ResponsesRequest) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in [InputItem(content=body.input)] if isinstance(body.input, str) else body.input:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
        else:  # an assistant's reasoning, text and calls are items of their own here, and one message in a chat
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            parts = [{"text": item.content}] if isinstance(item.content, str) else item.content
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
            elif item.type == "reasoning":
                messages[-1]["reasoning"] = "".join(str(part.get("text", "")) for part in parts)
            else:
                messages[-1]["content"] += parts
    return messages


def _part(block: Block) -> Json:
    extra: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _TEXT_EVENTS[block.kind], "text": block.text, **extra}


def _item(block: Block, status: str = "completed") -> Json:
    head = {"id": f"item_{block.id}", "status": status}
    if block.kind == "call":
        return head | {"type": "function_call", "call_id": block.id, "name": block.name, "arguments": block.text}
    kind: Json = (
        {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    )
    return head | kind | {"content": [_part(block)] if status == "completed" else []}


def _events(change: Change, block: Block, text: str) -> list[tuple[str, Json]]:
    is_call, name = block.kind == "call", _TEXT_EVENTS[block.kind]
    place: Json = {"output_index": block.index, "item_id": f"item_{block.id}"} | (
        {} if is_call else {"content_index": 0}
    )
    logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
    if change == "grow":
        return [(f"{name}.delta", place | logprobs | {"delta": text})]
    if change == "open":
        added = ("output_item.added", {"output_index": block.index, "item": _item(block, "in_progress")})
        return [added] if is_call else [added, ("content_part.added", place | {"part": _part(block)})]
    done = ("output_item.done", {"output_index": block.index, "item": _item(block)})
    if is_call:
        return [(f"{name}.done", place | {"name": block.name, "arguments": block.text}), done]
    return [
        (f"{name}.done", place | logprobs | {"text": block.text}),
        ("content_part.done", place | {"part": _part(block)}),
        done,
    ]


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, service: TheService) -> Response:
    conversation = await Conversation.start(service, _to_chat(body))
    generation, blocks = conversation.generation, Blocks(conversation)
    echoed = body.model_dump(by_alias=True, include=ResponsesRequest.model_fields.keys() - {"input", "stream"})
    head = echoed | {"id": generation.id.replace("chatcmpl-", "resp_"), "object": "response", "model": generation.model}
    head |= {"created_at": generation.created, "store": False, "status": "in_progress", "output": [], "error": None}

    def num_reasoning_tokens() -> int:
        thoughts = "".join(block.text for block in blocks.all if block.kind == "reasoning")
        return len(service.frontend.require_tokenizer().encode(thoughts, add_special_tokens=False))

    def finished() -> Json:
        counts, is_cut = generation.usage(), blocks.finish_reason == "length"
        return head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(_item, blocks.all)),
            "usage": {
                "input_tokens": counts["prompt_tokens"],
                "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": counts["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": num_reasoning_tokens()},
                "total_tokens": counts["total_tokens"],
            },
        }

    if not body.stream:
        async for _ in blocks.changes():
            pass
        return json_response(finished())

    numbers = itertools.count()

    def write(name: str, fields: Json) -> bytes:
        return event({"type": f"response.{name}", "sequence_number": next(numbers), **fields}, f"response.{name}")

    async def events() -> AsyncIterator[bytes]:
        yield write("created", {"response": head}) + write("in_progress", {"response": head})
        async for change in blocks.changes():
            yield b"".join(itertools.starmap(write, _events(*change)))
        yield write("completed", {"response": finished()})  # vLLM's name, whatever the status

    def failed(body: Json) -> bytes:
        error = {"code": "server_error", "message": body["error"]["message"]}
        return write("failed", {"response": head | {"status": "failed", "error": error}})

    return stream_response(events(), failed)
