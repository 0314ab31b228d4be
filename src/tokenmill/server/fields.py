"""The request fields that several protocols share, and their meaning as SamplingParams."""

import dataclasses
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.sampling_params import RepetitionDetectionParams, SamplingParams
from tokenmill.core.structured_outputs import StructuredOutputsParams

MAX_ITEMS = 16384  # in a list of messages, parts, tools and the like


def _check_in_runs(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would copy the whole list, and let no other thread run meanwhile."""
    if not isinstance(value, list):
        return check(value)
    checked = []
    for run in checks.in_runs(value):
        checked += check(run)
    return checked


# Without fail_fast, a long list of wrong items makes one error for each.
TokenIds = Annotated[list[int], Field(fail_fast=True, strict=True), WrapValidator(_check_in_runs)]
Strings = Annotated[list[str], Field(fail_fast=True)]
StopStrings = Annotated[list[str], Field(fail_fast=True, max_length=256)]
BOUNDED = Field(fail_fast=True, max_length=MAX_ITEMS)
Objects = Annotated[list[dict[str, Any]], BOUNDED]


class Body(BaseModel):
    """Unknown fields are ignored, and null asks for the default."""

    model_config = ConfigDict(extra="ignore", populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class JsonSchemaFormat(Body):
    name: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    # A structural tag has the first of these or, in its old form, the other two. They are checked with its grammar.
    format: Any = None
    structures: Any = None
    triggers: Any = None

    def structural_tag(self) -> str:
        return json.dumps({name: getattr(self, name) for name in sorted(self.model_fields_set - {"json_schema"})})


class StructuredOutputs(Body):
    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class RepetitionDetection(Body):
    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


class PromptFields(Body):
    model: str | None = None
    request_id: str | None = Field(None, max_length=4096)  # every chunk of a stream repeats it
    priority: int = 0
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool = True

    def tokenization(self) -> dict[str, Any]:
        return self.model_dump(include={"add_special_tokens", "truncate_prompt_tokens", "truncation_side"})


class SamplingOptions(Body):
    """The fields that SamplingParams has under the same names."""

    max_tokens: int | None = None
    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | StopStrings | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logit_bias: dict[str, Any] | None = None  # checked once it is known to be short
    allowed_token_ids: TokenIds | None = None
    bad_words: Strings | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: TokenIds | None = None
    use_beam_search: bool = False
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    repetition_detection: RepetitionDetection | None = None
    thinking_token_budget: int | None = None
    stream_interval: int | None = None
    routed_experts_prompt_start: int = 0
    structured_outputs: StructuredOutputs | None = None
    logits_processors: Annotated[list[Any], Field(max_length=0)] | None = None  # a request cannot name code to run


class SamplingFields(SamplingOptions, PromptFields):
    max_completion_tokens: int | None = None
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_prompt_text: bool = False
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool = False
    kv_transfer_params: dict[str, Any] | None = None

    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def sampling(self) -> dict[str, Any]:
        """Return the fields of SamplingParams that this request sets."""
        given = {name: getattr(self, name) for name in _SAMPLING_PARAMS_FIELDS & self.model_fields_set}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if self.repetition_detection:
            given["repetition_detection"] = RepetitionDetectionParams(**self.repetition_detection.model_dump())
        if self.kv_transfer_params:
            given["extra_args"] = {"kv_transfer_params": self.kv_transfer_params}
        if self.logit_bias:
            given["logit_bias"] = {token: _clamped(bias) for token, bias in self.logit_bias.items()}
        return given | {"structured_outputs": self.structure()}

    def shows_prompt(self) -> bool:
        return self.echo or self.return_token_ids or self.return_prompt_text or self.prompt_logprobs is not None

    def prefilled_token_ids(self) -> Any:
        """Return the ids that a router passes on from a prefill server, to stand in for the prompt."""
        return (self.kv_transfer_params or {}).get("prompt_token_ids")

    def has_structure(self) -> bool:
        return self.structure() is not None

    def structure(self) -> StructuredOutputsParams | None:
        given: dict[str, Any] = {
            "whitespace_pattern": self.guided_whitespace_pattern,
            "json": self.guided_json,
            "regex": self.guided_regex,
            "choice": self.guided_choice,
            "grammar": self.guided_grammar,
        }
        if self.structured_outputs:
            fields = self.structured_outputs
            given |= {name.replace("json_schema", "json"): getattr(fields, name) for name in fields.model_fields_set}
        if self.response_format and self.response_format.type == "json_schema":
            if self.response_format.json_schema is None:
                raise InvalidRequestError("A response_format of type json_schema needs json_schema.", "response_format")
            given["json"] = self.response_format.json_schema.json_schema
        elif self.response_format and self.response_format.type == "structural_tag":
            given["structural_tag"] = self.response_format.structural_tag()
        elif self.response_format and self.response_format.type == "json_object" and given["json"] is None:
            given["json_object"] = True  # old clients send it beside a schema, and then the schema wins
        return StructuredOutputsParams.from_optional(**given)


def _clamped(bias: Any) -> Any:
    """OpenAI's range. What is no number is left for SamplingParams to refuse."""
    try:
        return min(max(float(bias), -100), 100)
    except (TypeError, ValueError, OverflowError):
        return bias


# The request's fields that SamplingParams has under the same name.
_SAMPLING_PARAMS_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} & set(
    SamplingFields.model_fields
)
