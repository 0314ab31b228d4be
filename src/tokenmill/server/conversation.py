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
        self.generation, self._body = generation, body
        state = service.frontend.reasoning_after(generation.requests[0].prompt_token_ids)
        names = [tool.function.name for tool in body.tools]
        self._parsers = [ReplyParser(state, tools.format, names) for _ in range(body.n)]
        self._callers: set[int] = set()

    @classmethod
    async def start(cls, service: Service, body: ChatRequest) -> "Conversation":
        if body.top_logprobs and not body.logprobs:
            raise checks.refuse("top_logprobs", "left out unless logprobs is true", body.top_logprobs)
        format_name = _tool_format_name(service, body) if body.tools else None
        tools = plan_tools(body.tools, body.tool_choice, format_name, body.parallel_tool_calls)
        changes: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
        if body.max_completion_tokens is not None:
            changes["max_tokens"] = body.max_completion_tokens
        if tools.structure:  # a forced call leaves no content for a response_format to shape
            changes["structured_outputs"] = tools.structure
        markers: tuple[str, ...] = (THINK_START, THINK_END) if service.frontend.config.parses_reasoning else ()
        markers += tools.format.markers if tools.format else ()
        generation = await service.generate("chatcmpl-", body, lambda: [body.render(service)], changes, markers=markers)
        return cls(service, body, generation, tools)

    async def said(self) -> AsyncIterator[list[ChoiceDelta]]:
        async for pieces in self.generation.pieces():
            yield [self._parse(piece) for piece in pieces]

    def _parse(self, piece: Piece) -> ChoiceDelta:
        body, parser, reason = self._body, self._parsers[piece.index], piece.new.finish_reason
        parts = parser.feed(piece.new.text) + (parser.finish() if reason else [])
        if not body.include_reasoning:
            parts = [part for part in parts if not isinstance(part, Reasoning)]
        if not body.parallel_tool_calls:
            parts = [part for part in parts if not (isinstance(part, ToolCall | ToolArguments) and part.index)]
        if any(isinstance(part, ToolCall) for part in parts):
            self._callers.add(piece.index)
        is_call = reason == "stop" and piece.index in self._callers and not isinstance(body.tool_choice, Tool)
        return ChoiceDelta(piece, parts, "tool_calls" if is_call else reason)


def new_call_id() -> str:
    """Nine letters and digits: Mistral's templates refuse any other id when it comes back in the next turn."""
    return "".join(secrets.choice("abcdefghijklmnopqrstuvwxyz0123456789") for _ in range(9))


def _tool_format_name(service: Service, body: ChatRequest) -> str | None:
    template = body.template(service) or service.frontend.require_tokenizer().hf.chat_template or ""
    if isinstance(template, dict):
        template = template.get("tool_use") or template.get("default", "")
    return service.engine_args.tool_call_parser or detect_tool_format(template)


def _with_tensors(message: Json) -> Json:
    def read(part: Any) -> Any:
        is_embeds = isinstance(part, dict) and part.get("type") == "prompt_embeds"
        return part | {"data": read_embeds(part.get("data"))} if is_embeds else part

    content = message.get("content")
    return message | {"content": list(map(read, content))} if isinstance(content, list) else message
