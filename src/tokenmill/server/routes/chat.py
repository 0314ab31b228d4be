"""POST /v1/chat/completions."""

from starlette.responses import Response

from tokenmill.server.conversation import ChatRequest, Conversation, new_call_id
from tokenmill.server.generation import Piece
from tokenmill.server.replies import logprobs, rollouts
from tokenmill.server.replies.openai_stream import envelope, streamed_reply, whole_reply
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Service
from tokenmill.text.parsers.parts import Content, Part, Reasoning, ToolCall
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
        self._conversation = conversation
        self._tokenizer = service.frontend.tokenizer
        self._logprobs = logprobs.LogprobWriter(service, body)
        self.prompt_fields: Json = {}  # they are written with the first choice

    def whole_choice(self, piece: Piece) -> Json:
        choice = self._choice(piece, "message")
        message = choice["message"]
        calls = message.pop("tool_calls", [])
        if self._conversation.choices[piece.index].has_unfinished_call:  # a client would try to run it
            calls.pop()
        for call in calls:
            del call["index"]
        if calls:
            message["tool_calls"] = calls
        defaults = {
            "role": self._conversation.role,
            "content": None if message else "",
            "reasoning": None,
            "reasoning_content": None,
        }
        return choice | {"message": defaults | message}

    def chunks(self, piece: Piece) -> list[Json]:
        choice = self._choice(piece, "delta")
        # The role is sent with the first token and no sooner, because benchmarks time the first chunk.
        chunks = [self._opening_chunk(piece.index)] if piece.is_first else []
        if choice["delta"] or choice["finish_reason"] or choice["logprobs"] or choice["token_ids"]:
            chunks.append({"choices": [choice]})
        return chunks

    def _opening_chunk(self, index: int) -> Json:
        delta = {"role": self._conversation.role, "content": ""}
        choice = {"index": index, "delta": delta, "finish_reason": None, "logprobs": None, "token_ids": None}
        return {"choices": [choice]} | (self.prompt_fields if index == 0 else {})

    def _choice(self, piece: Piece, message_key: str) -> Json:
        new = piece.new
        parser = self._conversation.choices[piece.index]
        parts = parser.feed(new.text)
        if piece.is_first:
            parts = parser.echo + parts
            if piece.index == 0:
                self.prompt_fields = logprobs.prompt_fields(piece.request, self._body, self._tokenizer)
        if new.finish_reason:
            parts += parser.finish(new)
        return {
            "index": piece.index,
            message_key: _message(parts),
            "logprobs": None if new.scores is None else {"content": self._logprobs.for_chat(new.scores)},
            "finish_reason": parser.finish_reason,
            "stop_reason": new.stop_reason,
            "token_ids": new.token_ids if self._body.return_token_ids else None,
            **rollouts.closing_fields(new, self._body.return_weight_versions),
        }


async def complete_chat(service: Service, body: ChatRequest) -> Json:
    conversation = await Conversation.start(service, body)
    writer = _ChoiceWriter(service, body, conversation)
    reply = await whole_reply(service, body, conversation.generation, "chat.completion", writer.whole_choice)
    return reply | writer.prompt_fields


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, service: TheService) -> Response:
    if not body.stream:
        return json_response(await complete_chat(service, body))
    conversation = await Conversation.start(service, body)
    writer = _ChoiceWriter(service, body, conversation)
    head = envelope(conversation.generation, "chat.completion.chunk")
    return streamed_reply(service, body, conversation.generation, head, writer.chunks)
