"""Runs a case's jobs so that they meet every event."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from matrix.cases import Case
from matrix.checkpoints import Checkpoint
from matrix.jobs import NUM_COMMON, NUM_KEPT, Job, make_wave
from matrix.witness import Witness

from tokenmill import LLM


class Outcome(NamedTuple):
    job: Job
    result: object  # a RequestOutput, or the pooled state
    seeds: list[int]  # of its samples
    events: set[str]


@dataclass
class Waves:
    case: Case
    checkpoint: Checkpoint
    witness: Witness
    llm: LLM
    producer: LLM

    def through_sleep_and_update(self):
        """Two requests are open while the engine drops its weights and its cache, and gets them back."""

        def sleep_and_update(requests):
            while not requests[1].output().outputs[0].token_ids:  # its logits processor keeps it from running ahead
                self.llm.llm_engine.step()
            self.llm.sleep(level=2, mode="keep")
            self.llm.wake_up()
            self.llm.load_weights(self.checkpoint.folder, "second")
            self.producer.update_weight_version("second")  # peers share blocks only under the same version

        outcomes = self._run(self.llm, make_wave(self.checkpoint, 4, is_cold=True)[1:3], sleep_and_update)
        assert [each.version for each in outcomes[1].result.outputs[0].weight_versions] == ["default", "second"]
        return outcomes

    def through_the_caches(self):
        """The first wave finds its starts at the peer. The second pushes them to the host, where the third finds them.

        A recurrent state is saved near a prompt's end, so there, they find whole prompts.
        """
        has_state = "recurrent state" in self.case.builds
        first = self._wave(0)
        self.llm.reset_prefix_cache()
        self._run(self.producer, [job.primer(len(job.ids) if has_state else NUM_KEPT) for job in first])
        outcomes = self._run_primed(first)
        self.producer.reset_prefix_cache()
        outcomes += self._run(self.llm, self._wave(1, is_cold=True))
        last = self._run_primed(self._wave(3, repeats_first=has_state))
        if "batch invariance" in self.case.builds:
            self._assert_same_bits_again(last)
        return outcomes + last

    def _assert_same_bits_again(self, outcomes):
        self.llm.reset_prefix_cache()
        again = self._run(self.llm, [replace(each.job, is_interrupted=False) for each in reversed(outcomes)])
        for one, other in zip(outcomes, reversed(again), strict=True):
            assert _figures_of(one) == _figures_of(other), one.job
            one.events.add("batch invariance")

    def _wave(self, number, **options):
        return make_wave(self.checkpoint, number, is_short=self.case.has_short_waves, **options)

    def _run_primed(self, jobs):
        return self._run(self.llm, [each for job in jobs for each in (job.primer(NUM_COMMON), job)])[1::2]

    def _run(self, llm, jobs, meanwhile=None):
        requests = [job.prepare(llm.frontend, str(index), self.checkpoint) for index, job in enumerate(jobs)]
        sequences = [request.sequences for request in requests]
        for job, own in zip(jobs, sequences, strict=True):
            self.witness.to_interrupt.update(each.id for each in own if job.is_interrupted)
        llm.frontend.submit(requests)
        if meanwhile:
            meanwhile(requests)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
        return [
            Outcome(job, _result_of(request), [each.sampling.seed for each in own], self.witness.events[own[0].id])
            for job, request, own in zip(jobs, requests, sequences, strict=True)
        ]


def _result_of(request):
    return torch.frombuffer(bytearray(request.pooled), dtype=torch.float32) if request.pooled else request.output()


def _figures_of(outcome):
    """Each job of a short wave has some: a state, logprobs, or the scores of beams."""
    if "pooling" in outcome.job.options:
        return outcome.result.tolist()
    outputs = outcome.result.outputs
    assert all(each.cumulative_logprob for each in outputs)
    places = [place for each in outputs for place in each.logprobs or ()]
    scores = [(token, each.logprob) for place in places for token, each in place.items()]
    return [*scores, *((each.token_ids, each.cumulative_logprob) for each in outputs)]
