"""Asks one question in any of the three conversation protocols, and reads the reply with that protocol's own types."""

import json
from dataclasses import dataclass, field

import anthropic
import pydantic
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
_MESSAGE_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
_RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[list[str]] = field(default_factory=list)  # each a name and its arguments, as written
    is_cut_off: bool = False

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def request_body(protocol, text="Hi", max_tokens=400, tools=(), tool_choice="auto", schema=None, **fields):
    """`tools` are functions as chat completions write them, and `tool_choice` may be the name of one."""
    messages = [{"role": "user", "content": text}]
    is_named = tool_choice not in ("auto", "required", "none")
    if protocol == "chat":
        body = {"messages": messages, "max_tokens": max_tokens, "tools": [{"function": each} for each in tools]}
        body["tool_choice"] = {"function": {"name": tool_choice}} if is_named else tool_choice
        body["response_format"] = schema and {"type": "json_schema", "json_schema": {"schema": schema}}
    elif protocol == "messages":
        body = {"messages": messages, "max_tokens": max_tokens}
        body["tools"] = [each | {"input_schema": each["parameters"]} for each in tools]
        kind = tool_choice.replace("required", "any")
        body["tool_choice"] = {"type": "tool", "name": tool_choice} if is_named else {"type": kind}
        body["output_config"] = schema and {"format": {"type": "json_schema", "schema": schema}}
    else:
        body = {"input": messages, "max_output_tokens": max_tokens}
        body["tools"] = [each | {"type": "function"} for each in tools]
        body["tool_choice"] = {"type": "function", "name": tool_choice} if is_named else tool_choice
        body["text"] = schema and {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
    return body | {"temperature": 0} | fields


def ask(server, protocol, stream=False, **options):
    body = request_body(protocol, **options)
    if not stream:
        return _WHOLE_READERS[protocol](server.json(PATHS[protocol], body))
    return _STREAM_READERS[protocol](stream_events(server, PATHS[protocol], body))


def stream_events(server, path, body):
    status, _, data = server.request(path, body | {"stream": True})
    assert status == 200, data
    lines = data.decode().split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def _chat_reply(choice):
    message = choice.message
    calls = [[call.function.name, call.function.arguments] for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning", None) or ""
    return Reply(reasoning, message.content or "", calls, choice.finish_reason == "length")


def _whole_chat(data):
    return _chat_reply(ChatCompletion.model_validate(data).choices[0])


def _streamed_chat(events):
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(ChatCompletionChunk.model_validate(event))
    return _chat_reply(state.current_completion_snapshot.choices[0])


def _whole_message(data):
    message = anthropic.types.Message.model_validate(data)
    return Reply(
        reasoning="".join(block.thinking for block in message.content if block.type == "thinking"),
        content="".join(block.text for block in message.content if block.type == "text"),
        calls=[[block.name, json.dumps(block.input)] for block in message.content if block.type == "tool_use"],
        is_cut_off=message.stop_reason == "max_tokens",
    )


def _streamed_message(events):
    reply = Reply()
    num_open = 0
    for event in map(_MESSAGE_EVENT.validate_python, events):
        num_open += {"content_block_start": 1, "content_block_stop": -1}.get(event.type, 0)
        assert num_open in (0, 1)
        if event.type == "content_block_start" and event.content_block.type == "tool_use":
            reply.calls.append([event.content_block.name, ""])
        elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
            reply.calls[-1][1] += event.delta.partial_json
        elif event.type == "content_block_delta":
            reply.reasoning += getattr(event.delta, "thinking", "")
            reply.content += getattr(event.delta, "text", "")
        elif event.type == "message_delta":
            reply.is_cut_off = event.delta.stop_reason == "max_tokens"
    assert (events[-1]["type"], num_open) == ("message_stop", 0)
    return reply


def _whole_response(data):
    """A call that is marked incomplete is not one to run."""
    response = Response.model_validate(data)
    is_cut_off = response.status == "incomplete"
    if is_cut_off and response.incomplete_details:
        assert response.incomplete_details.reason == "max_output_tokens"
    calls = [item for item in response.output if item.type == "function_call" and item.status == "completed"]
    return Reply(
        reasoning="".join(item.content[0].text for item in response.output if item.type == "reasoning"),
        content=response.output_text,
        calls=[[call.name, call.arguments] for call in calls],
        is_cut_off=is_cut_off,
    )


def _streamed_response(events):
    parsed = list(map(_RESPONSE_EVENT.validate_python, events))
    reply = _whole_response(events[-1]["response"])
    assert parsed[-1].type == ("response.incomplete" if reply.is_cut_off else "response.completed")
    assert "".join(event.delta for event in parsed if event.type == "response.output_text.delta") == reply.content
    assert "".join(event.delta for event in parsed if event.type == "response.reasoning_text.delta") == reply.reasoning
    return reply


_WHOLE_READERS = {"chat": _whole_chat, "messages": _whole_message, "responses": _whole_response}
_STREAM_READERS = {"chat": _streamed_chat, "messages": _streamed_message, "responses": _streamed_response}
