"""POST /v1/chat/completions."""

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
            message["reasoning"] = message.get("reasoning", "") + part.text
            message["reasoning_content"] = message["reasoning"]
        elif isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": ""}
            calls[part.index] = {"index": part.index, "id": new_call_id(), "type": "function", "function": function}
        else:
            call = calls.setdefault(part.index, {"index": part.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += part.text
    if calls:
        message["tool_calls"] = list(calls.values())
    return message


class _ChoiceWriter:
    def __init__(self, service: Service, body: ChatRequest, conversation: Conversation) -> None:
        self._body = body
        self._request = conversation.generation.requests[0]
        self._logprobs = logprobs.LogprobWriter(service, body, body.top_logprobs)
        last = body.messages[-1]
        self._role = service.args.response_role if body.add_generation_prompt else last["role"]
        is_echoed = body.echo and last["role"] == self._role and isinstance(last.get("content"), str)
        self._echo: list[Part] = [Content(last["content"])] if is_echoed else []

    def whole_choice(self, delta: ChoiceDelta) -> Json:
        choice = self._choice(delta, "message")
        message = choice["message"]
        for call in message.get("tool_calls", ()):
            del call["index"]
        defaults = {
            "role": self._role,
            "content": None if message else "",
            "reasoning": None,
            "reasoning_content": None,
        }
        choice["message"] = defaults | message
        return choice

    def chunks(self, deltas: list[ChoiceDelta]) -> list[Json]:
        chunks = []
        for delta in deltas:
            # The role is sent with the first token and no sooner, because benchmarks time the first chunk.
            if delta.piece.is_first:
                chunks.append(self._opening_chunk(delta.piece.index))
            choice = self._choice(delta, "delta")
            if choice["delta"] or delta.finish_reason or self._body.logprobs or self._body.return_token_ids:
                chunks.append({"choices": [choice]})
        return chunks

    def prompt_fields(self) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = self._request.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(self._request.prompt_logprobs or [])
        return fields

    def _opening_chunk(self, index: int) -> Json:
        choice = {"index": index, "delta": {"role": self._role, "content": ""}, "finish_reason": None, "logprobs": None}
        chunk: Json = {"choices": [choice]}
        if index == 0:
            chunk |= self.prompt_fields()
        return chunk

    def _choice(self, delta: ChoiceDelta, message_key: str) -> Json:
        new = delta.piece.new
        parts = self._echo + delta.parts if delta.piece.is_first else delta.parts
        choice: Json = {
            "index": delta.piece.index,
            message_key: _message(parts),
            "logprobs": None if new.logprobs is None else self._logprobs.for_chat(new.token_ids, new.logprobs),
            "finish_reason": delta.finish_reason,
            "stop_reason": new.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = new.token_ids
        return choice


async def complete_chat(service: Service, body: ChatRequest) -> Json:
    conversation = await Conversation.start(service, body)
    generation = conversation.generation
    writer = _ChoiceWriter(service, body, conversation)
    choices = [writer.whole_choice(delta) async for deltas in conversation.deltas() for delta in deltas]
    head = envelope(generation, "chat.completion")
    return head | {"choices": choices, "usage": generation.usage()} | writer.prompt_fields()


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, service: TheService, request_id: RequestId = None) -> Response:
    body.request_id = request_id or body.request_id
    if not body.stream:
        return json_response(await complete_chat(service, body))
    conversation = await Conversation.start(service, body)
    writer = _ChoiceWriter(service, body, conversation)
    batches = (writer.chunks(deltas) async for deltas in conversation.deltas())
    return stream_chunks(service, body, conversation.generation, "chat.completion.chunk", batches)
