"""The fields of a request to /v1/responses, and the chat request that it stands for."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log import warn_once
from tokenmill.server.conversation import ChatRequest
from tokenmill.server.fields import BOUNDED, Body, Strings
from tokenmill.server.responses.history import History, Item
from tokenmill.server.responses.tools import Toolbox, ToolChoice, Tools
from tokenmill.web.wire import Json

# The fields that are refused, each with what to do instead.
_UNSUPPORTED = {
    "conversation": "Use previous_response_id.",
    "prompt": "Send the template's text as instructions and input.",
    "previous_input_messages": "Use previous_response_id, or send the conversation as input.",
    "moderation": "Check the text with a service of your own.",
}
_NOT_ECHOED = {"input", "stream", "include", "tools", "enable_response_messages"}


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
    input: str | Annotated[list[Item], BOUNDED]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Strings = []
    top_logprobs: int | None = None
    enable_response_messages: bool = False  # vLLM's: adds the prompt and the reply as text and tokens

    # These cannot change a result here, and are only echoed.
    metadata: dict[str, Any] | None = None
    user: str | None = None
    safety_identifier: str | None = None
    service_tier: str = "auto"
    max_tool_calls: int | None = None  # it limits the tools that a server runs
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None

    def echo(self) -> Json:
        """Return the fields that a response repeats. Its `tools` are those that the model was given."""
        fields = self.model_dump(by_alias=True, include=ResponsesRequest.model_fields.keys() - _NOT_ECHOED)
        return fields | {"tools": [tool.echo() for tool in self.tools if not tool.skipped_kind()]}


@dataclass(frozen=True)
class Translation:
    chat: ChatRequest
    history: History  # up to the reply
    toolbox: Toolbox


def translate(body: ResponsesRequest, earlier: bytes | None) -> Translation:
    """`earlier` is the stored history of the previous response."""
    chat = dict(body)
    for name, fix in _UNSUPPORTED.items():
        if chat.get(name):
            raise InvalidRequestError(f"{name} is not supported. {fix}", name)
    if chat.get("context_management"):
        warn_once('A request to /v1/responses has context_management, which is not applied. Use truncation: "auto".')
    history = History.from_json(earlier) if earlier else History()
    items = [Item(content=body.input)] if isinstance(body.input, str) else body.input
    history.add_input(items)
    toolbox = Toolbox(body.tools + history.tools)
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    chat["messages"] = instructions + history.messages
    chat |= toolbox.for_chat(body.tool_choice)
    chat |= _output_options(body)
    if items and items[-1].role == "assistant" and items[-1].status != "completed":  # the reply goes on from it
        chat = {"add_generation_prompt": False, "continue_final_message": True} | chat
    return Translation(ChatRequest.model_validate(chat), history, toolbox)


def _output_options(body: ResponsesRequest) -> Json:
    options: Json = {}
    if body.max_output_tokens is not None:
        options["max_completion_tokens"] = body.max_output_tokens
    text_format = body.text.format
    if text_format.type != "text":
        schema = None if text_format.json_schema is None else {"schema": text_format.json_schema}
        options["response_format"] = {"type": text_format.type, "json_schema": schema}
    if body.reasoning.effort:
        options["reasoning_effort"] = body.reasoning.effort
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        options["logprobs"] = True
    return options
