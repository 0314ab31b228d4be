"""From a conversation to the parts of its reply. Chat completions, responses and messages all come through here."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from tokenmill.admission.chat_prompt import chat_prompt
from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.fields import PromptFields, SamplingFields
from tokenmill.server.service import Generation, Piece, Service
from tokenmill.server.tensors import read_embeds
from tokenmill.server.tools import Tool, ToolChoice, ToolPlan, plan_tools
from tokenmill.text.reasoning import THINK_END, THINK_START
from tokenmill.text.reply_parser import Part, Reasoning, ReplyParser, ToolArguments, ToolCall
from tokenmill.text.tool_formats import detect_tool_format
from tokenmill.web.wire import Json

# Lists are checked and translated on the event loop, so their length is bounded.
BOUNDED = Field(fail_fast=True, max_length=16384)
Objects = Annotated[list[dict[str, Any]], BOUNDED]


class ConversationFields(PromptFields):
    messages: Objects | None = None
    tools: Annotated[list[Tool], BOUNDED] = []
    documents: Objects | None = None
    add_special_tokens: bool = False  # the template writes them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def template(self, service: Service) -> str | None:
        if self.chat_template and not service.args.trust_request_chat_template:
            raise InvalidRequestError("A request's chat_template needs --trust-request-chat-template.", "chat_template")
        return self.chat_template or service.chat_template

    def render(self, service: Service) -> dict[str, Any]:
        """Return the prompt. It can take a while, so call it on a thread."""
        options = self.model_dump(
            include={"add_generation_prompt", "continue_final_message", "documents", "reasoning_effort"},
            exclude_none=True,
        )
        options["tools"] = [tool.model_dump(exclude_none=True) for tool in self.tools] or None
        options |= (service.args.default_chat_template_kwargs or {}) | self.chat_template_kwargs
        messages = [_with_tensors(message) for message in self.messages or ()]
        frontend = service.frontend
        return chat_prompt(
            frontend.require_tokenizer(),
            frontend.info,
            messages,
            self.template(service),
            options,
            service.args.chat_template_content_format,
        )


class ChatRequest(ConversationFields, SamplingFields):
    messages: Objects
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    functions: Annotated[list[Any], Field(max_length=0)] | None = None  # OpenAI's old form: use tools


@dataclass(frozen=True)
class ChoiceDelta:
    """What is new in one choice, as parts."""

    piece: Piece
    parts: list[Part]
    finish_reason: str | None


class Conversation:
    def __init__(self, service: Service, body: ChatRequest, generation: Generation, tools: ToolPlan) -> None:
        self.generation = generation
        self._body = body
        reasoning_state = service.frontend.reasoning_after(generation.requests[0].prompt_token_ids)
        tool_names = [tool.function.name for tool in body.tools]
        self._parsers = [ReplyParser(reasoning_state, tools.format, tool_names) for _ in range(body.n)]
        self._choices_with_calls: set[int] = set()

    @classmethod
    async def start(cls, service: Service, body: ChatRequest) -> "Conversation":
        if body.top_logprobs and not body.logprobs:
            raise checks.refuse("top_logprobs", "left out unless logprobs is true", body.top_logprobs)
        format_name = _tool_format_name(service, body) if body.tools else None
        tools = plan_tools(body.tools, body.tool_choice, format_name, body.parallel_tool_calls)
        overrides: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
        if body.max_completion_tokens is not None:
            overrides["max_tokens"] = body.max_completion_tokens
        if tools.structure:  # a forced call leaves no content for a response_format to shape
            overrides["structured_outputs"] = tools.structure
        markers: tuple[str, ...] = ()
        if service.frontend.config.parses_reasoning:
            markers += (THINK_START, THINK_END)
        if tools.format:
            markers += tools.format.markers
        generation = await service.generate(
            "chatcmpl-", body, lambda: [body.render(service)], overrides, markers=markers
        )
        return cls(service, body, generation, tools)

    async def deltas(self) -> AsyncIterator[list[ChoiceDelta]]:
        async for pieces in self.generation.pieces():
            yield [self._parse(piece) for piece in pieces]

    def _parse(self, piece: Piece) -> ChoiceDelta:
        body = self._body
        parser = self._parsers[piece.index]
        finish_reason = piece.new.finish_reason
        parts = parser.feed(piece.new.text)
        if finish_reason:
            parts = parts + parser.finish()
        if not body.include_reasoning:
            parts = [part for part in parts if not isinstance(part, Reasoning)]
        if not body.parallel_tool_calls:
            parts = [part for part in parts if not _is_past_first_call(part)]
        if any(isinstance(part, ToolCall) for part in parts):
            self._choices_with_calls.add(piece.index)
        # As in OpenAI's protocol, a call to the function that tool_choice names ends with "stop".
        is_named_call = isinstance(body.tool_choice, Tool)
        if finish_reason == "stop" and piece.index in self._choices_with_calls and not is_named_call:
            finish_reason = "tool_calls"
        return ChoiceDelta(piece=piece, parts=parts, finish_reason=finish_reason)


def new_call_id() -> str:
    """Nine letters and digits: Mistral's templates refuse any other id when it comes back in the next turn."""
    return "".join(secrets.choice("abcdefghijklmnopqrstuvwxyz0123456789") for _ in range(9))


def _is_past_first_call(part: Part) -> bool:
    return isinstance(part, ToolCall | ToolArguments) and part.index > 0


def _tool_format_name(service: Service, body: ChatRequest) -> str | None:
    template = body.template(service) or service.frontend.require_tokenizer().hf.chat_template or ""
    if isinstance(template, dict):
        template = template.get("tool_use") or template.get("default", "")
    return service.engine_args.tool_call_parser or detect_tool_format(template)


def _with_tensors(message: Json) -> Json:
    content = message.get("content")
    if not isinstance(content, list):
        return message
    return message | {"content": [_with_tensor(part) for part in content]}


def _with_tensor(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") == "prompt_embeds":
        return part | {"data": read_embeds(part.get("data"))}
    return part
