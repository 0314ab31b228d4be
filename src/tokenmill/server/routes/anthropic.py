"""POST /v1/messages: Anthropic's protocol. The reply to the chat that a request stands for, written as a message."""

import functools
from collections.abc import AsyncIterator

from starlette.responses import Response

from tokenmill.server.choices import parse_arguments
from tokenmill.server.messages.request import CountRequest, MessagesRequest, to_chat
from tokenmill.server.replies.content_blocks import Block, Blocks, Change
from tokenmill.server.routes import tokens
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Service
from tokenmill.web.anthropic_errors import in_anthropic_shape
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


class _MessageWriter:
    def __init__(self, service: Service, blocks: Blocks) -> None:
        self._service = service
        self._blocks = blocks
        self._generation = blocks.generation
        message_id = self._generation.id.replace("chatcmpl-", "msg_")
        self._envelope = {"id": message_id, "type": "message", "role": "assistant", "model": self._generation.model}

    async def whole_message(self) -> Json:
        await self._blocks.wait_until_finished()
        return await self._blocks.ending(self._whole_message)

    async def events(self) -> AsyncIterator[list[bytes]]:
        has_started = False
        async for events in self._blocks.written(_change_event):
            if not has_started:  # no sooner, since only the first token tells how much of the prompt was cached
                has_started = True
                yield self._start_event()
            yield events
        ending = await self._blocks.ending(self._last_delta)
        yield _event("message_delta", **ending) + _event("message_stop")

    def _start_event(self) -> list[bytes]:
        usage = self._input_usage() | {"output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", message=self._envelope | empty)

    def _last_delta(self, extras: Json) -> Json:
        return {"delta": _stop_fields(self._blocks), "usage": self._usage()} | extras

    def _whole_message(self, extras: Json) -> Json:
        """A call that was cut off is left out, since its input would be made up."""
        kept = [block for block in self._blocks.all if not (block.kind == "call" and block.is_cut_off)]
        message: Json = {"content": [_content_block(block) for block in kept], "usage": self._usage()}
        return self._envelope | message | _stop_fields(self._blocks) | extras

    def _usage(self) -> Json:
        return self._input_usage() | {
            "output_tokens": self._generation.usage()["completion_tokens"],
            "output_tokens_details": {"thinking_tokens": self._generation.num_reasoning_tokens},
        }

    def _input_usage(self) -> Json:
        """In this protocol, the three counts add up to the prompt's length."""
        counts = self._generation.usage()
        num_read = counts["prompt_tokens_details"]["cached_tokens"]
        num_computed = counts["prompt_tokens"] - num_read
        num_written = 0
        frontend = self._service.frontend
        if self._service.args.enable_prompt_tokens_details and frontend.config.shares_prefixes:
            num_in_open_block = counts["prompt_tokens"] % frontend.info.capacity.block_size
            num_written = max(num_computed - num_in_open_block, 0)
        return {
            "input_tokens": num_computed - num_written,
            "cache_read_input_tokens": num_read,
            "cache_creation_input_tokens": num_written,
        }


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, service: TheService) -> Response:
    chat = await off_loop(functools.partial(to_chat, body), body_bytes.get())
    if body.thinking and body.thinking.type == "enabled" and service.frontend.parsers.reply_format:
        chat.thinking_token_budget = body.thinking.budget_tokens or chat.thinking_token_budget
    writer = _MessageWriter(service, await Blocks.start(service, chat))
    if body.stream:
        return stream_response(writer.events(), on_error=lambda error: event(in_anthropic_shape(error), "error"))
    return json_response(await writer.whole_message())


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, service: TheService) -> Response:
    chat = await off_loop(functools.partial(to_chat, body), body_bytes.get())
    return json_response({"input_tokens": await tokens.count_tokens(service, chat)})
