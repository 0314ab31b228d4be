"""The caller's description of how to generate."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tokenmill.core import checks
from tokenmill.core.config import MAX_LOGIT_RULES
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.structured_outputs import StructuredOutputsParams

MAX_SAMPLES = 16384
MAX_BEAM_WIDTH = 256
_MAX_BEAM_STOP_IDS = 256  # each is one more candidate per beam and round
MIN_TEMPERATURE = 0.01

# Called as (output_ids, logits) or (prompt_ids, output_ids, logits); returns the new logits.
LogitsProcessor = Callable[..., Any]


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0  # each output holds everything so far
    DELTA = 1  # each output holds what is new
    FINAL_ONLY = 2


@dataclass
class RepetitionDetectionParams:
    """End an output once its last tokens are a pattern, of a size in this range, `min_count` times in a row."""

    max_pattern_size: int = 0  # 0 turns the detection off
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        self.max_pattern_size = checks.integer("max_pattern_size", self.max_pattern_size, 0, 2**31)
        self.min_pattern_size = checks.integer("min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        if self.max_pattern_size:
            self.min_count = checks.integer("min_count", self.min_count, 2, 2**31)


@dataclass
class SamplingParams:
    """How to generate. The fields are vLLM's, old and new; docs/python-api.md describes them."""

    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    logits_processors: list[LogitsProcessor] | None = None
    truncate_prompt_tokens: int | None = None
    extra_args: dict[str, Any] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # the old name
    thinking_token_budget: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    repetition_detection: RepetitionDetectionParams | None = None
    skip_reading_prefix_cache: bool | None = None
    # These tune vLLM's internals, or a watermark that this engine never adds. They have no effect.
    stream_interval: int | None = None
    flat_logprobs: bool = False
    skip_clone: bool = False
    output_text_buffer_length: int = 0
    watermarking: bool | None = None
    routed_experts_prompt_start: int = 0  # the first position whose experts are returned

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_counts()
        self._check_tokens()
        start = self.routed_experts_prompt_start
        self.routed_experts_prompt_start = checks.integer("routed_experts_prompt_start", start, 0)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise checks.refuse("output_kind", "a RequestOutputKind", self.output_kind)
        for name in ("structured_outputs", "guided_decoding"):
            if not isinstance(getattr(self, name), StructuredOutputsParams | None):
                raise checks.refuse(name, "a StructuredOutputsParams", getattr(self, name))
        if self.structured_outputs and self.guided_decoding:
            raise InvalidRequestError("Give structured_outputs or guided_decoding, not both.", "guided_decoding")
        if self.logits_processors is not None:
            self.logits_processors = checks.items("logits_processors", self.logits_processors, "callables")
            if not all(map(callable, self.logits_processors)):
                raise checks.refuse("logits_processors", "a list of callables", self.logits_processors)
        if self.repetition_detection is not None:
            if not isinstance(self.repetition_detection, RepetitionDetectionParams):
                raise checks.refuse("repetition_detection", "a RepetitionDetectionParams", self.repetition_detection)
            self.repetition_detection = dataclasses.replace(self.repetition_detection)  # which checks it again
        if self.use_beam_search:
            self._check_beams()

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Build from fields in which None asks for the default. For `max_tokens`, it fills the context."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        """Return a deep copy that shares the logits processors, which may be large."""
        return copy.deepcopy(self, {id(processor): processor for processor in self.logits_processors or ()})

    def _check_distribution(self) -> None:
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        if self.temperature:
            self.temperature = max(self.temperature, MIN_TEMPERATURE)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, 0, above=True)
        self.seed = None if self.seed in (None, -1) else checks.integer("seed", self.seed)

    def _check_counts(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        if self.best_of is not None:
            self.best_of = checks.integer("best_of", self.best_of, 1, MAX_SAMPLES)
            # Old programs pass best_of=1 as a default, whatever their n.
            if 1 < self.best_of < self.n:
                raise checks.refuse("best_of", f"at least n ({self.n})", self.best_of)
        if self.temperature == 0 and not self.use_beam_search:
            for name, count in (("n", self.n), ("best_of", self.best_of or 1)):
                if count > 1:
                    raise checks.refuse(name, "1 at temperature 0, where all samples are the same", count)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.thinking_token_budget is not None:
            budget = checks.integer("thinking_token_budget", self.thinking_token_budget, -1, 2**63 - 1)
            self.thinking_token_budget = None if budget == -1 else budget
        if self.stream_interval is not None:
            self.stream_interval = checks.integer("stream_interval", self.stream_interval, 1)
        for name in ("logprobs", "prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), -1))

    def _check_beams(self) -> None:
        for name in ("n", "best_of"):
            width = getattr(self, name) or 1
            if width > MAX_BEAM_WIDTH:
                raise checks.refuse(name, f"at most {MAX_BEAM_WIDTH} in a beam search", width)
        for name, neutral in (("top_p", (1,)), ("top_k", (0, -1)), ("min_p", (0,))):
            if getattr(self, name) not in neutral:
                raise checks.refuse(name, "left out of a beam search, which draws nothing", getattr(self, name))
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -10, 10)
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise checks.refuse("early_stopping", 'True, False or "never"', self.early_stopping)
        num_stop_ids = len(self.stop_token_ids or ())
        if num_stop_ids > _MAX_BEAM_STOP_IDS:
            raise checks.refuse("stop_token_ids", f"at most {_MAX_BEAM_STOP_IDS} ids in a beam search", num_stop_ids)
        if any(hasattr(processor, "clone") for processor in self.logits_processors or ()):
            message = "A logits processor with clone() has state, which cannot follow beams. Use one without state."
            raise InvalidRequestError(message, "logits_processors")

    def _check_tokens(self) -> None:
        self.stop = _strings("stop", self.stop)
        self.bad_words = _strings("bad_words", self.bad_words)
        if self.stop and not self.detokenize:
            raise InvalidRequestError("Stop strings need detokenize=True. Or use stop_token_ids.", "stop")
        stop_token_ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = checks.token_ids("stop_token_ids", stop_token_ids)
        if self.logprob_token_ids is not None:
            self.logprob_token_ids = checks.token_ids("logprob_token_ids", self.logprob_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checks.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise checks.refuse("allowed_token_ids", "None or a list of at least one id", [])
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)


@dataclass
class BeamSearchParams:
    """How to search. For other options, use SamplingParams with `use_beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None


def to_sampling_params(params: BeamSearchParams) -> SamplingParams:
    if not isinstance(params, BeamSearchParams):
        raise checks.refuse("params", "a BeamSearchParams", params)
    shared = {field.name: getattr(params, field.name) for field in dataclasses.fields(BeamSearchParams)}
    width = checks.integer("beam_width", shared.pop("beam_width"), 1, MAX_BEAM_WIDTH)
    return SamplingParams(n=width, use_beam_search=True, logprobs=0, **shared)


def too_many_rules(param: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"logit_bias, bad_words and (with min_tokens) stop_token_ids may name {MAX_LOGIT_RULES} tokens in all. "
        "To rule out more, use allowed_token_ids.",
        param,
    )


def _strings(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    strings = [value] if isinstance(value, str) else checks.items(name, value, "strings")
    if not all(isinstance(string, str) and string for string in strings):
        raise checks.refuse(name, "a list of strings, none of them empty", value)
    return strings


def _logit_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.refuse("logit_bias", "a dict from token id to bias", value)
    if len(value) > MAX_LOGIT_RULES:
        raise too_many_rules("logit_bias")
    # JSON has only string keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key for key in value]
    ban = float("-inf")
    biases = [ban if bias == ban else checks.number("logit_bias", bias, -1e30, 1e30) for bias in value.values()]
    return dict(zip(checks.token_ids("logit_bias", keys), biases, strict=True))
