"""The items of a Responses conversation, and the chat messages that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.fields import Body, Objects
from tokenmill.server.responses.tools import TOOL_SEARCH, ResponsesTool, Toolbox, Tools, custom_arguments, function_name
from tokenmill.web import json_bodies
from tokenmill.web.encoding import encode
from tokenmill.web.wire import Json

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_MEDIA_PARTS = ("input_image", "input_file", "input_audio")


class Item(Body):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
    ] = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    status: str = "completed"
    content: str | Objects = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = Field(default=None, max_length=4096)
    arguments: str | dict[str, Any] = ""  # an object in a tool search
    input: str = ""  # of a custom tool
    output: str | Objects = ""
    tools: Tools = []  # that a tool search found, or that the client adds


@dataclass
class History:
    """A conversation, without the instructions and the tools that each request gives anew."""

    messages: list[Json] = field(default_factory=list)
    tools: list[ResponsesTool] = field(default_factory=list)  # that its items have brought

    @classmethod
    def from_json(cls, data: bytes) -> "History":
        fields = json_bodies.parse(data.decode())
        return cls(fields["messages"], [ResponsesTool.model_validate(tool) for tool in fields["tools"]])

    def to_json(self) -> bytes:
        return encode({"messages": self.messages, "tools": [tool.model_dump() for tool in self.tools]})

    def add_input(self, items: Iterable[Item]) -> None:
        for item in items:
            self.tools += item.tools
            if item.type in _RESULTS:
                self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _result_of(item)})
            elif item.type == "message" and item.role != "assistant":
                if "content" not in item.model_fields_set:  # a misspelt key would make an empty prompt
                    raise InvalidRequestError(f"A {item.role} message has no content. Give it some.", "input")
                self.messages.append({"role": item.role, "content": item.content})
            elif item.type != "additional_tools":
                self._add_to_assistant_message(item)

    def add_output(self, items: list[Json]) -> None:
        """Add a reply as if the client had sent it back, but for its logprobs and any call that was cut off."""
        for fields in items:
            item = Item.model_validate(fields | {"content": [{"text": p["text"]} for p in fields.get("content", ())]})
            if item.type not in _CALLS or item.status == "completed":
                self._add_to_assistant_message(item)

    def _add_to_assistant_message(self, item: Item) -> None:
        """An assistant's reasoning, text and calls are separate items here, and one message in a chat."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": [], "tool_calls": []})
        message = self.messages[-1]
        parts = [{"text": item.content}] if isinstance(item.content, str) else item.content
        if item.type in _CALLS:
            message["tool_calls"].append({"id": item.call_id, "type": "function", "function": _function_of(item)})
        elif item.type == "reasoning":
            text = "".join(str(part.get("text", "")) for part in parts)
            message["reasoning"] = "\n".join(filter(None, [message.get("reasoning"), text]))
        else:
            message["content"] += parts


def _function_of(call: Item) -> Json:
    name = TOOL_SEARCH if call.type == "tool_search_call" else function_name(call.name, call.namespace)
    arguments = custom_arguments(call.input) if call.type == "custom_tool_call" else call.arguments
    return {"name": name, "arguments": arguments}


def _result_of(item: Item) -> str | list[Any]:
    if item.type == "tool_search_output":
        names = Toolbox(item.tools).names()
        return f"These tools are available: {', '.join(names)}." if names else "No tool was found."
    if isinstance(item.output, str):
        return item.output
    # A tool's file stays in the client's history, so refusing it would end the session. A note may stand in for it.
    return [
        part | {"text": f"[{part['type']} left out: only text can be shown]"}
        if part.get("type") in _MEDIA_PARTS
        else part
        for part in item.output
    ]
