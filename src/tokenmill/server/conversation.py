"""From a conversation to the parts of its reply. Chat completions, responses and messages all come through here."""

import functools
import secrets
from typing import Annotated, Any

from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.frontend.preparer import Parsing
from tokenmill.server.choices import ChoiceParser, Wanted
from tokenmill.server.fields import BOUNDED, MAX_ITEMS, Objects, PromptFields, SamplingFields
from tokenmill.server.generation import Generation
from tokenmill.server.service import Prompts, Service
from tokenmill.server.tensors import read_embeds
from tokenmill.server.tools import Tool, ToolChoice, ToolPlan, plan_tools
from tokenmill.settings.images import without_video_options
from tokenmill.text.chat.messages import image_source
from tokenmill.text.chat.templates import Rendering
from tokenmill.text.formats.tool_detection import detect_tool_format, template_for_tools
from tokenmill.text.parsers.parts import Content, Part
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import Json

_MAX_TEMPLATE_CHARACTERS = 1 << 18
# Others, such as size, could have a picture scaled up until memory runs out.
_BOUNDED_PROCESSOR_OPTIONS = ("min_pixels", "max_pixels", "max_soft_tokens", "do_image_splitting", "do_pan_and_scan")
TemplateText = Annotated[str, Field(max_length=_MAX_TEMPLATE_CHARACTERS)]


class ConversationFields(PromptFields):
    messages: Objects | None = None
    tools: Annotated[list[Tool], BOUNDED] = []
    documents: Objects | None = None
    add_special_tokens: bool = False  # the template writes them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template: TemplateText | None = None
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    media_io_kwargs: dict[str, Any] = {}

    @field_validator("messages")
    @classmethod
    def _limit_lists(cls, messages: list[Json] | None) -> list[Json] | None:
        for message in messages or ():
            for key, name in (("content", "content parts"), ("tool_calls", "tool calls")):
                if isinstance(message.get(key), list) and len(message[key]) > MAX_ITEMS:
                    context = {"limit": MAX_ITEMS, "name": name}
                    raise PydanticCustomError("too_long", "A message may have at most {limit} {name}", context)
        return messages

    def template(self, service: Service) -> str | None:
        if self.chat_template and not service.args.trust_request_chat_template:
            raise InvalidRequestError("A request's chat_template needs --trust-request-chat-template.", "chat_template")
        return self.chat_template or service.chat_template

    def prompts(self, service: Service) -> Prompts:
        contents = (message.get("content") for message in self.messages or ())
        parts = (part for content in contents if isinstance(content, list) for part in content)
        has_images = service.frontend.pictures.has_tower and any(map(image_source, parts))

        def read() -> list[dict[str, Any]]:
            return [service.frontend.preparer.with_images_read(self.render(service), self.add_special_tokens)]

        return Prompts(1, read, bool(self.chat_template), has_images)

    def render(self, service: Service) -> dict[str, Any]:
        """Return the prompt, in which images are still URLs."""
        rendering = Rendering(
            self.template(service),
            self._template_options(service.args.default_chat_template_kwargs or {}),
            content_format=service.args.chat_template_content_format,
            is_trusted=not self.chat_template,
        )
        prompt = service.frontend.preparer.chat_prompt(
            [_with_tensors(message) for message in self.messages or ()], rendering
        )
        if "multi_modal_data" in prompt:
            prompt["mm_processor_kwargs"] = self._processor_options(service)
        return prompt

    def _processor_options(self, service: Service) -> Json:
        if self.media_io_kwargs.get("image"):
            message = "A request cannot change how images are decoded. Start the server with --media-io-kwargs."
            raise InvalidRequestError(message, "media_io_kwargs")
        return allowed_processor_options(service, self.mm_processor_kwargs)

    def _template_options(self, defaults: Json) -> Json:
        options: Json = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools] or None,
        }
        if self.documents is not None:
            options["documents"] = self.documents
        options |= defaults
        if self.reasoning_effort is not None:
            options["reasoning_effort"] = self.reasoning_effort
            options |= thinking_options(self.reasoning_effort != "none")
        return options | self.chat_template_kwargs


class ChatRequest(ConversationFields, SamplingFields):
    messages: Objects
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    functions: Annotated[list[Any], Field(max_length=0)] | None = None  # OpenAI's old form: use tools

    async def tool_plan(self, service: Service) -> ToolPlan:
        if not self.tools and not self.tool_choice:
            return ToolPlan()
        return await off_loop(functools.partial(_plan_tools, service, self), body_bytes.get())

    def overrides(self, tools: ToolPlan) -> Json:
        """Return the fields of SamplingParams that a chat spells in its own way."""
        if self.top_logprobs and not self.logprobs:
            raise checks.refuse("top_logprobs", "left out unless logprobs is true", self.top_logprobs)
        overrides: Json = {"logprobs": self.top_logprobs if self.logprobs else None}
        if tools.structure:  # a forced call leaves no content for a response_format to shape
            overrides["structured_outputs"] = tools.structure
        return overrides

    def parsing(self, tools: ToolPlan) -> Parsing:
        return Parsing(tools.format, is_continued=self.continue_final_message)


class Conversation:
    def __init__(self, service: Service, body: ChatRequest, generation: Generation, tools: ToolPlan) -> None:
        self.generation = generation
        last = body.messages[-1] if body.messages else {}
        self.role = service.args.response_role
        if not body.add_generation_prompt:
            self.role = last.get("role", self.role)
        wanted = Wanted(
            echo=_echo_of(last) if body.echo and last.get("role") == self.role else [],
            includes_reasoning=body.include_reasoning,
            allows_several_calls=body.parallel_tool_calls,
            is_named_call=isinstance(body.tool_choice, Tool),
            stop_token_ids=body.stop_token_ids or [],
        )
        schemas = {tool.function.name: tool.function.parameters or {} for tool in body.tools}
        [request] = generation.requests
        self.choices = []
        for _ in range(body.n):
            parser = service.frontend.parsers.for_reply(
                request.text_token_ids, request.reasoning, tools.format, schemas
            )
            self.choices.append(ChoiceParser(parser, wanted))

    @classmethod
    async def start(cls, service: Service, body: ChatRequest) -> "Conversation":
        tools = await body.tool_plan(service)
        generation = await service.generate(
            "chatcmpl-",
            body,
            body.prompts(service),
            body.overrides(tools),
            calls=tools.calls,
            parsing=body.parsing(tools),
        )
        return cls(service, body, generation, tools)


def allowed_processor_options(service: Service, given: Json) -> Json:
    options = without_video_options(given)
    if options.keys() - _BOUNDED_PROCESSOR_OPTIONS and not service.args.trust_request_mm_kwargs:
        rule = f"among {', '.join(_BOUNDED_PROCESSOR_OPTIONS)}, without --trust-request-mm-kwargs"
        raise checks.refuse("mm_processor_kwargs", rule, list(options))
    return options


def thinking_options(is_on: bool) -> dict[str, bool]:
    """Qwen's and GLM's templates read the first name, and DeepSeek's and Granite's the second."""
    return {"enable_thinking": is_on, "thinking": is_on}


def new_call_id() -> str:
    """Nine letters and digits: Mistral's templates refuse any other id when it comes back in the next turn."""
    return "".join(secrets.choice("abcdefghijklmnopqrstuvwxyz0123456789") for _ in range(9))


def _plan_tools(service: Service, body: ChatRequest) -> ToolPlan:
    format_name = _tool_format_name(service, body) if body.tools else None
    if body.tool_choice not in (None, "auto", "none") and not service.frontend.parsers.reply_format:
        format_name = None  # a forced call can come in the model's own format only out of its reasoning
    return plan_tools(body.tools, body.tool_choice, format_name, body.parallel_tool_calls, body.has_structure())


def _tool_format_name(service: Service, body: ChatRequest) -> str | None:
    template = template_for_tools(body.template(service) or service.frontend.require_tokenizer().hf.chat_template)
    return service.frontend.parsers.tool_call_parser or detect_tool_format(template)


def _echo_of(message: Json) -> list[Part]:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    text = "\n".join(each for each in texts if isinstance(each, str))
    return [Content(text)] if text else []


def _with_tensors(message: Json) -> Json:
    content = message.get("content")
    if not isinstance(content, list):
        return message
    return message | {"content": [_with_tensor(part) for part in content]}


def _with_tensor(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") == "prompt_embeds":
        return part | {"data": read_embeds(part.get("data"))}
    return part
