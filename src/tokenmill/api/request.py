"""One request on the caller's side: its prompt, its samples, and the outputs made from them."""

import math
import time

from tokenmill.api.prompts import Prompt
from tokenmill.api.sample import Sample, to_logprobs
from tokenmill.core.messages import FinishReason, NewRequest, Prefilled, Update
from tokenmill.core.outputs import Logprob, RequestMetrics, RequestOutput
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.text.tokenizer import Tokenizer


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        sequences: list[NewRequest],
        tokenizer: Tokenizer | None,
        primary_eos: int | None,
    ) -> None:
        self.id, self.params, self.sequences = request_id, params, sequences
        self._text = prompt.text
        self._tokenizer = tokenizer if params.detokenize else None
        self.prompt_token_ids = [max(token, 0) for token in prompt.token_ids] if prompt.embeds else prompt.token_ids
        self.samples = {sequence.id: Sample(params, self._tokenizer, primary_eos) for sequence in sequences}
        self.error: Exception | None = None
        self._first_id, self._num_unfinished = sequences[0].id, len(sequences)
        self.metrics = RequestMetrics(time.time())
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._num_cached_tokens = 0
        # The best samples are known only at the end.
        self._kind = RequestOutputKind.FINAL_ONLY if len(sequences) > params.n else params.output_kind

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    @property
    def streams(self) -> bool:
        return self._kind is not RequestOutputKind.FINAL_ONLY

    @property
    def has_news(self) -> bool:
        return any(sample.has_news for sample in self.samples.values())

    def extend(self, update: Update, now: float) -> Sample:
        if update.prefilled and update.id == self._first_id:
            self._note_prefill(update.prefilled, now)
        sample = self.samples[update.id]
        sample.extend(update)
        self.metrics.last_token_time = now
        self._num_unfinished -= sample.finish_reason is not None
        return sample

    def cut_short(self, reason: FinishReason) -> None:
        for sample in self.samples.values():
            if sample.finish_reason is None:
                sample.finish(reason)
        self._num_unfinished = 0

    def output(self) -> RequestOutput:
        """Return the request as it stands, or what is new in it if that is the output kind."""
        samples = list(self.samples.values())
        if len(samples) > self.params.n:
            samples.sort(key=lambda s: math.inf if s.cumulative_logprob is None else -s.cumulative_logprob)
        only_new = self._kind is RequestOutputKind.DELTA
        outputs = [
            sample.output(index, only_new)
            for index, sample in enumerate(samples[: self.params.n])
            if sample.has_news or not only_new
        ]
        if self.finished:
            self.metrics.finished_time = time.time()
        prompt_logprobs = self._prompt_logprobs
        if only_new:
            self._prompt_logprobs = None
        return RequestOutput(
            self.id, self._text, self.prompt_token_ids, prompt_logprobs, outputs, self.finished, self.metrics,
            num_cached_tokens=self._num_cached_tokens, error=self.error,
        )  # fmt: skip

    def _note_prefill(self, prefilled: Prefilled, now: float) -> None:
        self._num_cached_tokens = prefilled.num_cached_tokens
        self.metrics.time_in_queue = prefilled.queued_s
        self.metrics.first_scheduled_time = self.metrics.arrival_time + prefilled.queued_s
        self.metrics.first_token_time = now
        if self.params.prompt_logprobs is not None:
            self._prompt_logprobs = [None, *(to_logprobs(scores, self._tokenizer) for scores in prefilled.scores)]
