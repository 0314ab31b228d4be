"""What callers get back."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 is the likeliest token
    decoded_token: str | None = None


@dataclass
class RequestMetrics:
    """Times of a request's life, in seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    time_in_queue: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class SamplingMask:
    token_ids: list[list[int]]  # for each token, those that top-k, top-p, min-p and any masks left to draw from


@dataclass
class WeightVersionSpan:
    """The output's tokens from `start` up to `end` were drawn by the weights of this version."""

    version: str
    start: int
    end: int


@dataclass
class CompletionOutput:
    """One sample of a request."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None  # stop, length, abort or error
    stop_reason: int | str | None = None  # the stop string or id; None for the end-of-sequence token
    lora_request: Any = None
    num_reasoning_tokens: int = 0  # so far, even if each output holds only what is new
    weight_versions: list[WeightVersionSpan] | None = None  # likewise
    sampling_mask: SamplingMask | None = None
    routed_experts: np.ndarray | None = field(default=None, compare=False)  # [positions, layers, top_k], at the end

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """One request's prompt and samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]  # zeros where the prompt was embeddings
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    lora_request: Any = None
    num_cached_tokens: int | None = None
    kv_transfer_params: dict[str, Any] | None = None
    error: Exception | None = None  # why the finish reason is "error"


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # the prompt's, then the output's; so is the text
    logprobs: list[dict[int, Logprob]]  # of the output
    cum_logprob: float
    text: str | None
    finish_reason: str | None
    stop_reason: int | str | None
    lora_request: Any = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first
