"""One sample of a request, as it grows: tokens, text and log-probabilities."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from tokenmill.core.calls import FIRST_VERSION
from tokenmill.core.messages import FinishReason, Scores, Update
from tokenmill.core.outputs import CompletionOutput, Logprob, SamplingMask, WeightVersionSpan
from tokenmill.core.reasoning_meter import ReasoningBounds, ReasoningMeter
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.frontend.repetition import RepetitionDetector
from tokenmill.frontend.rollout import Rollout
from tokenmill.text.formats.reasoning import AnswerFinder, ReasoningState
from tokenmill.text.formats.reply_formats import ReplyFormat
from tokenmill.text.parsers.spelt_markers import mask_spelt
from tokenmill.text.tokens.detokenizer import Detokenizer
from tokenmill.text.tokens.stop_strings import StopScanner
from tokenmill.text.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextRules:
    """How the samples of one request turn tokens into text."""

    tokenizer: Tokenizer | None
    primary_eos: int | None  # it ends a text without being given as the reason
    reply_format: ReplyFormat | None = None
    reasoning: ReasoningState = ReasoningState.OFF
    reasoning_bounds: ReasoningBounds | None = None  # if the reply may have reasoning
    is_parsed: bool = False  # as a conversation's reply
    markers: tuple[str, ...] = ()  # special tokens that stay in the text, for a parser
    call_markers: tuple[str, ...] = ()  # those that start a tool call, and so end the reasoning
    masks_spelt: bool = False  # in a delta, so that its parser finds a marker only where the marker's token is


@dataclass(slots=True)
class SampleDelta:
    """What is new in a sample. Unlike a CompletionOutput, it makes no object for each log-probability."""

    index: int
    text: str
    token_ids: list[int]
    scores: list[Scores] | None
    text_ends: list[int]  # with scores: the length of the sample's text after each token, before a stop string cuts it
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    num_reasoning_tokens: int = 0  # in the whole sample so far
    sampling_mask: SamplingMask | None = None
    # These come with the finish reason, for the whole sample.
    weight_versions: list[WeightVersionSpan] | None = None
    routed_experts: np.ndarray | None = None


def count_logprobs(score_lists: list[list[Scores] | None]) -> int:
    """Return about how many there are. The positions of one list are of nearly the same width."""
    return sum(len(scores) * len(scores[0].token_ids) for scores in score_lists if scores)


def to_logprobs(scores: Scores, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    logprobs: dict[int, Logprob] = {}
    for token_id, logprob, rank in zip(scores.token_ids, scores.logprobs, scores.ranks, strict=True):
        decoded_token = tokenizer.token_text(token_id) if tokenizer else None
        logprobs[token_id] = Logprob(logprob, rank, decoded_token)
    return logprobs


def _answer_finder(rules: TextRules, stops: list[str]) -> AnswerFinder | None:
    """Stop strings apply to the answer only, unless one is meant to end the reasoning."""
    if not stops or rules.reply_format is None or rules.reasoning is ReasoningState.OFF:
        return None
    if any(rules.reply_format.end in stop for stop in stops):
        return None
    return rules.reply_format.answer_finder(rules.reasoning, rules.call_markers)


class Sample:
    def __init__(self, params: SamplingParams, rules: TextRules) -> None:
        self._params = params
        self._rules = rules
        self._detokenizer = None
        if rules.tokenizer:
            skipped = rules.tokenizer.special_ids_except(rules.markers) if params.skip_special_tokens else frozenset()
            self._detokenizer = Detokenizer(rules.tokenizer, skipped, params.spaces_between_special_tokens)
        stops = params.stop if isinstance(params.stop, list) else []
        self._stops = StopScanner(stops, params.include_stop_str_in_output)
        self._answer_finder = _answer_finder(rules, stops)
        self._meter = ReasoningMeter(rules.reasoning_bounds) if rules.reasoning_bounds else None
        self._repetition = RepetitionDetector(params.repetition_detection) if params.repetition_detection else None

        self.rollout = Rollout()
        self.last_token_time: float | None = None
        self.token_ids: list[int] = []
        self.cumulative_logprob: float | None = None
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._pieces: list[str] = []  # of the text
        self._text_length = 0
        self._delta_start = 0  # in the text
        self._marker_starts: set[int] = set()
        self._shows_logprobs = params.logprobs is not None or bool(params.logprob_token_ids)
        self.new_scores: list[Scores] = []  # until they are decoded, or taken in a delta
        self._text_ends: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._num_shown = 0
        self.has_news = False  # since the last output

    def extend(self, update: Update, now: float, weight_version: str = FIRST_VERSION) -> None:
        """Take in new tokens, up to the one that completes a stop string or a repetition."""
        self.has_news = True
        self.last_token_time = now
        self.rollout.extend(update, len(self.token_ids), weight_version)
        for index, token_id in enumerate(update.token_ids):
            finish_reason = update.finish_reason if index == len(update.token_ids) - 1 else None
            self._add_token(token_id, update.scores[index] if update.scores else None, finish_reason)
            if self.finish_reason:
                return
        if update.finish_reason:
            self.finish(update.finish_reason)

    def fork(self) -> Self:
        """Return a copy that can grow apart from this one."""
        fork = copy.copy(self)
        fork.token_ids = list(self.token_ids)
        fork._pieces = list(self._pieces)
        fork._marker_starts = set(self._marker_starts)
        fork.new_scores = list(self.new_scores)
        fork._text_ends = list(self._text_ends)
        fork._logprobs = list(self._logprobs)
        fork.rollout = copy.deepcopy(self.rollout)
        fork._stops = copy.copy(self._stops)
        fork._answer_finder = copy.copy(self._answer_finder)
        fork._meter = copy.copy(self._meter)
        fork._repetition = copy.copy(self._repetition)
        if self._detokenizer:
            fork._detokenizer = self._detokenizer.fork()
        return fork

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.has_news = True
        if self._answer_finder and self._add_answer(self._answer_finder.flush()):
            return
        if self._detokenizer:
            self._pieces += [self._stops.flush(), self._detokenizer.flush()]

    def decode_scores(self) -> None:
        """Turn the new scores into logprobs. The sample may grow meanwhile, on another thread."""
        scores = self.new_scores[:]
        self._logprobs += [to_logprobs(each, self._rules.tokenizer) for each in scores]
        del self.new_scores[: len(scores)]

    def output(self, index: int, only_new: bool) -> CompletionOutput:
        self.decode_scores()
        text = "".join(self._pieces)
        first = self._num_shown if only_new else 0
        self._pieces = [] if only_new else [text]
        self._num_shown = len(self.token_ids)
        self.has_news = False
        return CompletionOutput(
            index=index,
            text=text,
            token_ids=self.token_ids[first:],
            cumulative_logprob=self.cumulative_logprob,
            logprobs=self._logprobs[first:] if self._shows_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            num_reasoning_tokens=self._num_reasoning_tokens,
            weight_versions=self.rollout.weight_versions(len(self.token_ids)),
            sampling_mask=self.rollout.sampling_mask(first, len(self.token_ids)),
            routed_experts=self.rollout.routed_experts(len(self.token_ids)) if self.finish_reason else None,
        )

    def delta(self, index: int) -> SampleDelta:
        text = "".join(self._pieces)
        delta = SampleDelta(
            index=index,
            text=mask_spelt(text, self._delta_start, self._marker_starts) if self._rules.masks_spelt else text,
            token_ids=self.token_ids[self._num_shown :],
            scores=self.new_scores if self._shows_logprobs else None,
            text_ends=self._text_ends,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            num_reasoning_tokens=self._num_reasoning_tokens,
            sampling_mask=self.rollout.sampling_mask(self._num_shown, len(self.token_ids)),
        )
        if self.finish_reason:
            delta.weight_versions = self.rollout.weight_versions(len(self.token_ids))
            delta.routed_experts = self.rollout.routed_experts(len(self.token_ids))
        self._pieces = []
        self._delta_start += len(text)
        self.new_scores = []
        self._text_ends = []
        self._num_shown = len(self.token_ids)
        self.has_news = False
        return delta

    @property
    def _num_reasoning_tokens(self) -> int:
        return self._meter.num_tokens if self._meter else 0

    @property
    def _may_stop(self) -> bool:
        return len(self.token_ids) > self._params.min_tokens

    def _add_token(self, token_id: int, scores: Scores | None, finish_reason: FinishReason | None) -> None:
        self.token_ids.append(token_id)
        is_stop_token = finish_reason == "stop"
        if is_stop_token and (token_id != self._rules.primary_eos or self._params.ignore_eos):
            self._stop_reason = token_id
        if not is_stop_token or self._params.include_stop_str_in_output:
            self._add_text_of(token_id)
        if self._meter and self._rules.tokenizer and not is_stop_token:
            self._meter.add(self._rules.tokenizer.token_text(token_id))
        if scores:
            self._add_scores(scores)
        is_looping = self._repetition and self._repetition.add(token_id)
        if is_looping and self._may_stop and not finish_reason and not self.finish_reason:
            self._stop_reason = "repetition_detected"
            self.finish("repetition")

    def _add_text_of(self, token_id: int) -> None:
        if not self._detokenizer or not self._rules.tokenizer:
            return
        text = self._detokenizer.add(token_id)
        self._text_length += len(text)
        added = self._rules.tokenizer.added_tokens.get(token_id, "")
        if self._rules.masks_spelt and added in self._rules.markers:
            self._marker_starts.add(self._text_length - len(added))
        if self._answer_finder:
            if not text:
                self._answer_finder.see_marker(added)
            reasoning, text = self._answer_finder.split(text)
            self._pieces.append(reasoning)
        self._add_answer(text)

    def _add_answer(self, text: str) -> bool:
        """Return whether a stop string ended the sample."""
        safe_text, stop = self._stops.add(text, self._may_stop)
        self._pieces.append(safe_text)
        if stop is not None:
            self.finish_reason = "stop"
            self._stop_reason = stop
        return stop is not None

    def _add_scores(self, scores: Scores) -> None:
        self.cumulative_logprob = (self.cumulative_logprob or 0.0) + scores.logprobs[0]
        if self._shows_logprobs:
            self.new_scores.append(scores)
            self._text_ends.append(self._text_length)
