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
        logprobs[token_id] = Logprob(logprob, rank, tokenizer.token_text(token_id) if tokenizer else None)
    return logprobs


class Sample:
    def __init__(
        self, params: SamplingParams, tokenizer: Tokenizer | None, primary_eos: int | None, markers: tuple[str, ...]
    ) -> None:
        self._params, self._tokenizer, self._primary_eos = params, tokenizer, primary_eos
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
        self._pieces: list[str] = []
        self._logprobs: list[dict[int, Logprob]] | None = None
        if params.logprobs is not None or params.logprob_token_ids:
            self._logprobs = []
        self._num_shown = 0
        self.has_news = False

    def extend(self, update: Update, now: float) -> None:
        """Take in new tokens, up to a stop string if they complete one."""
        self.has_news, self.last_token_time = True, now
        for index, token_id in enumerate(update.token_ids):
            self.token_ids.append(token_id)
            if update.scores:
                self.cumulative_logprob = (self.cumulative_logprob or 0.0) + update.scores[index].logprobs[0]
                if self._logprobs is not None:
                    self._logprobs.append(to_logprobs(update.scores[index], self._tokenizer))
            is_stop_token = update.finish_reason == "stop" and index == len(update.token_ids) - 1
            if is_stop_token and (token_id != self._primary_eos or self._params.ignore_eos):
                self._stop_reason = token_id
            if self._detokenizer and (not is_stop_token or self._params.include_stop_str_in_output):
                may_stop = len(self.token_ids) > self._params.min_tokens
                text, stop = self._stops.add(self._detokenizer.add(token_id), may_stop)
                self._pieces.append(text)
                if stop is not None:
                    self.finish_reason, self._stop_reason = "stop", stop
                    return
        if update.finish_reason:
            self.finish(update.finish_reason)

    def fork(self) -> Self:
        """Return a copy that can grow apart from this one."""
        twin = copy.copy(self)
        twin.token_ids, twin._pieces, twin._logprobs = self.token_ids[:], self._pieces[:], copy.copy(self._logprobs)
        twin._stops, twin._detokenizer = copy.copy(self._stops), self._detokenizer and self._detokenizer.fork()
        return twin

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason, self.has_news = reason, True
        if self._detokenizer:
            self._pieces += [self._stops.flush(), self._detokenizer.flush()]

    def output(self, index: int, only_new: bool) -> CompletionOutput:
        text, first = "".join(self._pieces), self._num_shown if only_new else 0
        self._pieces = [] if only_new else [text]
        self._num_shown, self.has_news = len(self.token_ids), False
        logprobs = None if self._logprobs is None else self._logprobs[first:]
        return CompletionOutput(
            index,
            text,
            self.token_ids[first:],
            self.cumulative_logprob,
            logprobs,
            self.finish_reason,
            self._stop_reason,
        )
