"""The fields of a request to /v1/messages, and the chat request that it stands for."""

from typing import Annotated, Any

from pydantic import Field

from tokenmill.core.log import warn_once
from tokenmill.server.conversation import ChatRequest, thinking_options
from tokenmill.server.fields import BOUNDED, Body, Objects, StopStrings
from tokenmill.server.messages.tools import ToolChoice, ToolDefinition, shown_tools
from tokenmill.server.messages.turns import Turn, system_messages, to_messages


class Thinking(Body):
    type: str
    budget_tokens: int | None = None

    @property
    def is_on(self) -> bool:
        """A template can only switch thinking for a whole reply, and `between_tools` starts without any."""
        return self.type not in ("disabled", "between_tools")


class OutputFormat(Body):
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str | None = None


class ContextManagement(Body):
    edits: Objects = []


class CountRequest(Body):
    model_config = Body.model_config | {"extra": "allow"}  # the fields of a chat request pass through to it

    model: str | None = None
    messages: Annotated[list[Turn], BOUNDED, Field(min_length=1)]
    system: str | Objects | None = None
    tools: Annotated[list[ToolDefinition], BOUNDED] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: dict[str, Any] = {}


class MessagesRequest(CountRequest):
    max_tokens: int
    stream: bool = False
    stop_sequences: StopStrings | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


def to_chat(body: CountRequest) -> ChatRequest:
    if any(edit.get("keep") != "all" for edit in body.context_management.edits):
        warn_once("A request to /v1/messages has context_management. Its edits are not applied.")
    chat = dict(body)
    chat["messages"] = system_messages(body.system) + [each for turn in body.messages for each in to_messages(turn)]
    chat["tools"] = shown_tools(body.tools, body.tool_choice, body.messages)
    chat["tool_choice"] = body.tool_choice.for_chat()
    if body.tool_choice.disable_parallel_tool_use:
        chat["parallel_tool_calls"] = False
    if chat.get("stop_sequences"):
        chat["stop"] = chat["stop_sequences"]
    if body.output_config.effort:
        chat["reasoning_effort"] = body.output_config.effort
    if body.output_config.format:
        chat["guided_json"] = body.output_config.format.json_schema
    if body.thinking:
        chat["chat_template_kwargs"] = thinking_options(body.thinking.is_on) | body.chat_template_kwargs
    if body.messages[-1].role == "assistant" and not chat.get("add_generation_prompt"):  # the reply goes on from it
        chat = {"add_generation_prompt": False, "continue_final_message": True} | chat
    return ChatRequest.model_validate(chat)
