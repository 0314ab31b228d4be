"""One sample of a request, as it grows: tokens, text and log-probabilities."""

import copy
from typing import Self

from tokenmill.core.messages import FinishReason, Scores, Update
from tokenmill.core.outputs import CompletionOutput, Logprob
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.stop_strings import StopScanner
from tokenmill.text.tokenizer import Tokenizer


def to_logprobs(scores: Scores, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    logprobs: dict[int, Logprob] = {}
    for token_id, logprob, rank in zip(scores.token_ids, scores.logprobs, scores.ranks, strict=True):
        decoded_token = tokenizer.token_text(token_id) if tokenizer else None
        logprobs[token_id] = Logprob(logprob, rank, decoded_token)
    return logprobs


class Sample:
    def __init__(
        self, params: SamplingParams, tokenizer: Tokenizer | None, primary_eos: int | None, markers: tuple[str, ...]
    ) -> None:
        self._params = params
        self._tokenizer = tokenizer
        self._primary_eos = primary_eos
        self._detokenizer = None
        if tokenizer:
            skipped = tokenizer.special_ids_except(markers) if params.skip_special_tokens else frozenset()
            self._detokenizer = Detokenizer(tokenizer, skipped, params.spaces_between_special_tokens)
        self.last_token_time: float | None = None
        self._stops = StopScanner(list(params.stop or ()), params.include_stop_str_in_output)
        self.token_ids: list[int] = []
        self.cumulative_logprob: float | None = None
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._pieces: list[str] = []  # of the text
        self._logprobs: list[dict[int, Logprob]] | None = None
        if params.logprobs is not None or params.logprob_token_ids:
            self._logprobs = []
        self._num_shown = 0
        self.has_news = False  # since the last output

    def extend(self, update: Update, now: float) -> None:
        """Take in new tokens, up to a stop string if they complete one."""
        self.has_news = True
        self.last_token_time = now
        for index, token_id in enumerate(update.token_ids):
            self.token_ids.append(token_id)
            if update.scores:
                self._add_scores(update.scores[index])
            is_stop_token = update.finish_reason == "stop" and index == len(update.token_ids) - 1
            if is_stop_token and (token_id != self._primary_eos or self._params.ignore_eos):
                self._stop_reason = token_id
            if self._detokenizer and (not is_stop_token or self._params.include_stop_str_in_output):
                may_stop = len(self.token_ids) > self._params.min_tokens
                new_text = self._detokenizer.add(token_id)
                safe_text, stop = self._stops.add(new_text, may_stop)
                self._pieces.append(safe_text)
                if stop is not None:
                    self.finish_reason = "stop"
                    self._stop_reason = stop
                    return
        if update.finish_reason:
            self.finish(update.finish_reason)

    def fork(self) -> Self:
        """Return a copy that can grow apart from this one."""
        fork = copy.copy(self)
        fork.token_ids = list(self.token_ids)
        fork._pieces = list(self._pieces)
        fork._logprobs = copy.copy(self._logprobs)
        fork._stops = copy.copy(self._stops)
        if self._detokenizer:
            fork._detokenizer = self._detokenizer.fork()
        return fork

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.has_news = True
        if self._detokenizer:
            self._pieces += [self._stops.flush(), self._detokenizer.flush()]

    def output(self, index: int, only_new: bool) -> CompletionOutput:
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
            logprobs=None if self._logprobs is None else self._logprobs[first:],
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def _add_scores(self, scores: Scores) -> None:
        self.cumulative_logprob = (self.cumulative_logprob or 0.0) + scores.logprobs[0]
        if self._logprobs is not None:
            self._logprobs.append(to_logprobs(scores, self._tokenizer))
