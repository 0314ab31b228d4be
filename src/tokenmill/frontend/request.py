"""One request on the caller's side: its prompt, its samples, and the outputs made from them."""

import math
import time
from collections.abc import Mapping
from typing import Any

from tokenmill.admission.adapters import Adapter
from tokenmill.admission.prompts import Prompt
from tokenmill.core.messages import EMBEDDED, FinishReason, NewRequest, Prefilled, Scores, Update
from tokenmill.core.notes import DraftRun
from tokenmill.core.outputs import Logprob, RequestMetrics, RequestOutput
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.frontend.rollout import Rollout
from tokenmill.frontend.sample import Sample, SampleDelta, TextRules, count_logprobs, to_logprobs


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        sequences: list[NewRequest],
        rules: TextRules,
    ) -> None:
        self.id = request_id
        self.params = params
        self.sequences = sequences
        self.first_id = sequences[0].id
        self.lora_request: object = None
        self.adapter: Adapter | None = None  # the engine keeps it while it is held here
        self.pictures = prompt.pictures  # likewise
        self.hand_off: dict[str, Any] | None = None
        self.num_places = len(sequences)  # that it holds in the queue
        self.reasoning = rules.reasoning
        self.is_parsed = rules.is_parsed
        self._tokenizer = rules.tokenizer

        self._is_truncated = prompt.is_truncated
        self.written = prompt.written
        self.prompt_text = prompt.text
        self.prompt_token_ids = prompt.token_ids
        self.text_token_ids = prompt.token_ids  # those of the prompt that can be decoded
        if prompt.embeds:
            self.prompt_token_ids = [max(token, 0) for token in prompt.token_ids]  # callers see a zero for each
            self.text_token_ids = [token for token in prompt.token_ids if token != EMBEDDED]
        self.num_virtual = prompt.num_virtual
        self._has_embeds = EMBEDDED in prompt.token_ids[prompt.num_virtual :]

        self.samples = {sequence.id: Sample(params, rules) for sequence in sequences}
        self.prompt_scores: list[Scores] | None = None  # from the second token on, until they are decoded
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self.pooled: bytes | None = None
        self.error: Exception | None = None
        self.metrics = RequestMetrics(arrival_time=time.time())
        self.num_cached_tokens = 0
        self.num_preemptions = 0
        self.draft_runs: list[DraftRun] = []  # only with per_request_spec_decode_metrics
        self.public_id = request_id  # by which its caller knows it
        self.trace_headers: Mapping[str, str] | None = None
        self.is_probe = False  # it only checks the engine's health, so it is neither measured nor traced
        self.decodes_early = False  # its logprobs are made as they come, for a caller with nothing else to do
        self._num_unfinished = len(sequences)
        self._has_shown_prompt = False
        # With best_of, the best samples are known only at the end.
        self._output_kind = RequestOutputKind.FINAL_ONLY if len(sequences) > params.n else params.output_kind

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    @property
    def streams(self) -> bool:
        """Whether it has an output to show before its end. Prompt logprobs come with the first."""
        is_scoring = self.params.prompt_logprobs is not None and self.metrics.first_token_time is None
        return self._output_kind is not RequestOutputKind.FINAL_ONLY and not is_scoring

    @property
    def num_undecoded_scores(self) -> int:
        """Return about how many logprobs the next output would have to make."""
        return count_logprobs([self.prompt_scores, *(sample.new_scores for sample in self.samples.values())])

    def decode_scores(self) -> None:
        """Do the slow part of `output` ahead of it. That needs no lock."""
        if self.prompt_scores is not None:
            logprobs = [to_logprobs(scores, self._tokenizer) for scores in self.prompt_scores]
            self._prompt_logprobs = [None, *logprobs]  # nothing predicts the first token
            self.prompt_scores = None
        for sample in self.samples.values():
            sample.decode_scores()

    @property
    def echoed(self) -> slice:
        """The tokens that an echo lists. As in vLLM, a truncated prompt's lacks those that the tokenizer added."""
        return self.written if self._is_truncated else slice(self.num_virtual, None)

    def echo_text(self) -> str:
        """Return what the caller wrote, as far as the model has seen it."""
        if self._has_embeds or self._tokenizer is None:
            return self.prompt_text or ""
        if self.prompt_text is not None and not self._is_truncated:
            return self.prompt_text
        return self._tokenizer.decode_long(self.prompt_token_ids[self.written])

    def expect_routes(self, route_shape: tuple[int, int, int]) -> None:
        num_prompt_routes = len(self.prompt_token_ids) - self.params.routed_experts_prompt_start
        for sample in self.samples.values():
            sample.rollout = Rollout(route_shape, num_prompt_routes)

    def extend(self, update: Update, now: float, weight_version: str) -> Sample:
        if update.prefilled and update.id == self.first_id:
            self._note_prefill(update.prefilled, now)
        sample = self.samples[update.id]
        sample.extend(update, now, weight_version)
        if self.decodes_early and update.scores:
            sample.decode_scores()
        self.pooled = update.pooled
        self.metrics.last_token_time = now
        if sample.finish_reason is not None:
            self._num_unfinished -= 1
        return sample

    def see_logits(self, sequence_id: int, raw: bytes, processed: bytes) -> None:
        """Look at exported logits, before and after the logits processors, on their thread."""

    def close(self, reason: FinishReason) -> None:
        for sample in self.samples.values():
            if sample.finish_reason is None:
                sample.finish(reason)
        self._num_unfinished = 0
        self.metrics.finished_time = time.time()
        # These may be large.
        self.pictures = []
        self.sequences = []
        self.adapter = None

    def output(self) -> RequestOutput:
        """Return the request as it stands, or what is new in it if that is the output kind."""
        self.decode_scores()
        only_new = self._output_kind is RequestOutputKind.DELTA
        outputs = [
            sample.output(index, only_new)
            for index, sample in enumerate(self._shown_samples())
            if sample.has_news or not only_new
        ]
        prompt_logprobs = None if only_new and self._has_shown_prompt else self._prompt_logprobs
        self._has_shown_prompt = self._prompt_logprobs is not None
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt_text,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=self.finished,
            metrics=self.metrics,
            lora_request=self.lora_request,
            num_cached_tokens=self.num_cached_tokens,
            kv_transfer_params=self.hand_off,
            error=self.error,
        )

    def deltas(self) -> list[SampleDelta]:
        """Return what is new, for a reader that never calls `output`."""
        return [sample.delta(index) for index, sample in enumerate(self._shown_samples()) if sample.has_news]

    def _shown_samples(self) -> list[Sample]:
        samples = list(self.samples.values())
        if len(samples) > self.params.n:
            samples.sort(key=_likelihood, reverse=True)
        return samples[: self.params.n]

    def _note_prefill(self, prefilled: Prefilled, now: float) -> None:
        self.num_cached_tokens = prefilled.num_cached_tokens
        self.metrics.time_in_queue = prefilled.queued_s
        self.metrics.first_scheduled_time = self.metrics.arrival_time + prefilled.queued_s
        self.metrics.first_token_time = now
        if self.params.prompt_logprobs is not None:
            self.prompt_scores = prefilled.scores


def _likelihood(sample: Sample) -> float:
    return -math.inf if sample.cumulative_logprob is None else sample.cumulative_logprob
