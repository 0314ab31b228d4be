"""POST /v1/chat/completions."""

from collections.abc import AsyncIterator

from starlette.responses import Response

from tokenmill.server.conversation import ChatRequest, ChoiceDelta, Conversation, new_call_id
from tokenmill.server.replies import logprobs
from tokenmill.server.replies.openai_stream import envelope, stream_chunks
from tokenmill.server.routing import make_router
from tokenmill.server.service import RequestId, Service, TheService
from tokenmill.text.reply_parser import Content, Part, Reasoning, ToolCall
from tokenmill.web.wire import Json, json_response

router = make_router()


def _message(parts: list[Part]) -> Json:
    """Write parts as a delta. A whole message is the delta of all its parts."""
    message: Json = {}
    calls: dict[int, Json] = {}
    for part in parts:
        if isinstance(part, Content):
            message["content"] = message.get("content", "") + part.text
        elif isinstance(part, Reasoning):
            message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + part.text
        elif isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": ""}
            calls[part.index] = {"index": part.index, "id": new_call_id(), "type": "function", "function": function}
        else:
            call = calls.setdefault(part.index, {"index": part.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += part.text
    return message | {"tool_calls": list(calls.values())} if calls else message


class _Choices:
    def __init__(self, service: Service, body: ChatRequest, conversation: Conversation) -> None:
        self._body, self._request = body, conversation.generation.requests[0]
        self._logprobs = logprobs.LogprobWriter(service, body, body.top_logprobs)
        last = body.messages[-1]
        self.role = service.args.response_role if body.add_generation_prompt else last["role"]
        is_echoed = body.echo and last["role"] == self.role and isinstance(last.get("content"), str)
        self._echo: list[Part] = [Content(last["content"])] if is_echoed else []

    def write(self, said: ChoiceDelta, key: str) -> Json:
        new = said.piece.new
        return {
            "index": said.piece.index,
            key: _message(self._echo + said.parts if said.piece.is_first else said.parts),
            "logprobs": None if new.logprobs is None else self._logprobs.for_chat(new.token_ids, new.logprobs),
            "finish_reason": said.finish_reason,
            "stop_reason": new.stop_reason,
            **({"token_ids": new.token_ids} if self._body.return_token_ids else {}),
        }

    def about_prompt(self) -> Json:
        extra: Json = {"prompt_token_ids": self._request.prompt_token_ids} if self._body.return_token_ids else {}
        if self._body.prompt_logprobs is not None:
            extra["prompt_logprobs"] = logprobs.prompt_logprobs(self._request.prompt_logprobs or [])
        return extra


async def complete_chat(service: Service, body: ChatRequest) -> Json:
    conversation = await Conversation.start(service, body)
    writer, generation = _Choices(service, body, conversation), conversation.generation
    choices = [writer.write(said, "message") async for batch in conversation.said() for said in batch]
    for choice in choices:
        message = choice["message"]
        for call in message.get("tool_calls", ()):
            del call["index"]
        blank = {"role": writer.role, "content": None if message else "", "reasoning": None, "reasoning_content": None}
        choice["message"] = blank | message
    head = envelope(generation, "chat.completion")
    return head | {"choices": choices, "usage": generation.usage()} | writer.about_prompt()


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, service: TheService, request_id: RequestId = None) -> Response:
    body.request_id = request_id or body.request_id
    if not body.stream:
        return json_response(await complete_chat(service, body))
    conversation = await Conversation.start(service, body)
    writer = _Choices(service, body, conversation)

    async def batches() -> AsyncIterator[list[Json]]:
        # The role waits for the first token, because benchmarks take the first chunk for it.
        async for batch in conversation.said():
            chunks = []
            for said in batch:
                index = said.piece.index
                if said.piece.is_first:
                    opening = {"index": index, "delta": {"role": writer.role, "content": ""}, "finish_reason": None}
                    chunks.append(
                        {"choices": [opening | {"logprobs": None}], **({} if index else writer.about_prompt())}
                    )
                choice = writer.write(said, "delta")
                if choice["delta"] or said.finish_reason or body.logprobs or body.return_token_ids:
                    chunks.append({"choices": [choice]})
            yield chunks

    return stream_chunks(service, body, conversation.generation, "chat.completion.chunk", batches())
