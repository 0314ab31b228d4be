"""The request whose prompt is token ids: /inference/v1/generate reads it, and the routes that render write it."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from tokenmill.core.errors import InvalidRequestError, suggestion
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.server.conversation import ChatRequest, TemplateText
from tokenmill.server.fields import BOUNDED, Body, SamplingFields, SamplingOptions, StreamOptions, TokenIds
from tokenmill.server.image_features import Features
from tokenmill.server.tools import Tool, ToolChoice
from tokenmill.web.wire import Json

# These change no result. Whether the output comes in pieces is for `stream` to say.
_INERT_OPTIONS = frozenset({"output_kind", "flat_logprobs", "skip_clone", "output_text_buffer_length", "watermarking"})
_FIXES_FOR_UNSUPPORTED = {
    "content_parts": "Get the images' features from /v1/chat/completions/render.",
    "ec_transfer_params": "Leave it out.",
    "reasoning_ended": "Leave it out: the prompt's tokens show whether the reasoning has ended.",
    "reasoning_parser_kwargs": "Leave it out: the prompt's tokens show whether the reasoning has ended.",
}


class TokenSampling(SamplingOptions):
    model_config = ConfigDict(extra="allow")  # to be refused by name

    logprobs: int | None = None
    detokenize: bool = True
    skip_reading_prefix_cache: bool | None = None
    extra_args: Annotated[dict[str, Any], Field(max_length=0)] | None = None  # there are no plugins to read them


class ParseContext(Body):
    """What decides a chat's tokens, besides its prompt and its sampling parameters."""

    tools: Annotated[list[Tool], BOUNDED] = []
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    chat_template: TemplateText | None = None  # it shows the format of calls


class TokenRequest(Body):
    model_config = ConfigDict(extra="allow")  # some are refused by name

    token_ids: TokenIds
    sampling_params: TokenSampling
    features: Features | None = None
    parse_context: ParseContext | None = None
    output_mode: Literal["tokens"] = "tokens"

    model: str | None = None
    request_id: str | None = Field(None, max_length=4096)
    priority: int = 0
    cache_salt: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    kv_transfer_params: dict[str, Any] | None = None

    def refuse_ignored(self) -> None:
        """A trainer would not notice that its samples came from other settings than it asked for."""
        for name in self.sampling_params.model_extra or ():
            if name not in _INERT_OPTIONS:
                fix = suggestion(name[:80], TokenSampling.model_fields) or " Leave it out."
                raise InvalidRequestError(f"sampling_params does not support {name[:80]!r}.{fix}", "sampling_params")
        for name in self.model_extra or ():
            if name in _FIXES_FOR_UNSUPPORTED:
                raise InvalidRequestError(f"{name} is not supported. {_FIXES_FOR_UNSUPPORTED[name]}", name)
            if name in TokenSampling.model_fields:
                raise InvalidRequestError(f"{name} has no effect here. Move it into sampling_params.", name)
            if name in ChatRequest.model_fields and not name.startswith("return_"):
                raise InvalidRequestError(f"{name} is not a field of this route. Give it to one that renders.", name)

    def as_chat(self) -> ChatRequest:
        """Return the same settings as a chat without messages, which is the form that the service reads."""
        fields = _given(self, SamplingFields) | _given(self.sampling_params, SamplingOptions)
        if self.parse_context:
            fields |= _given(self.parse_context, ParseContext)
        return ChatRequest.model_construct(messages=[], **fields)  # they have been checked

    def overrides(self, model_defaults: Json) -> Json:
        """As in vLLM, only the length has the model's default: a trainer must know what its samples are drawn from."""
        sampling = self.sampling_params
        omitted = model_defaults.keys() - sampling.model_fields_set - {"max_tokens"}
        own = ("logprobs", "detokenize", "skip_reading_prefix_cache", "logit_bias")  # OpenAI's range is not imposed
        neutral = {name: getattr(SamplingParams, name) for name in omitted}
        return neutral | {name: getattr(sampling, name) for name in own}


def write_sampling(params: SamplingParams) -> Json:
    """Return the `sampling_params` that stand for these parameters."""
    plain = SamplingParams(max_tokens=None)
    written = {}
    for name in TokenSampling.model_fields.keys() - {"extra_args"}:
        value = getattr(params, name)
        if value != getattr(plain, name):
            written[name] = _without_defaults(value) if dataclasses.is_dataclass(value) else value
    return dict(sorted(written.items()))


def write_parse_context(chat: ChatRequest) -> Json:
    context = chat.model_dump(include=set(ParseContext.model_fields), exclude_none=True)
    for written, tool in zip(context["tools"], chat.tools, strict=True):
        if tool.function.strict:  # a dump is made for the prompt, and leaves it out
            written["function"]["strict"] = True
    return context


def _given(body: Body, kind: type[Body]) -> Json:
    """Return the fields that were set, of those that both the body's own class and `kind` declare."""
    names = body.model_fields_set & type(body).model_fields.keys() & kind.model_fields.keys()
    return {name: getattr(body, name) for name in names}


def _without_defaults(options: Any) -> Json:
    values = vars(options)
    return {each.name: values[each.name] for each in dataclasses.fields(options) if values[each.name] != each.default}
