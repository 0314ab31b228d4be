"""Beam search, in rounds of one engine sequence and one token per beam. The prefix cache shares the beams' blocks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokenmill.admission.prompts import Prompt
from tokenmill.core.config import LogprobsMode
from tokenmill.core.errors import RequestFailedError
from tokenmill.core.messages import FinishReason, Grammar, NewRequest, Sampling, Scores, Update
from tokenmill.core.outputs import BeamSearchOutput, BeamSearchSequence
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.frontend.beam_logits import edit_logits, log_softmax, top_ids
from tokenmill.frontend.request import Request
from tokenmill.frontend.sample import Sample, TextRules

MaskAfter = Callable[[Grammar, list[int]], bytes]


class _ScoredToken(Struct, gc=False):
    """A token, with the logprob and the rank that the caller sees."""

    token_id: int
    logprob: float
    rank: int


class _Choices(NamedTuple):
    """How one beam may go on."""

    tokens: list[_ScoredToken]  # its best next tokens
    gains: list[float]  # what each of them adds to its score
    reported: list[_ScoredToken]  # the other logprobs to report, whichever token is chosen


class _Candidate(Struct):
    """A beam with one more token."""

    cumulative_logprob: float
    parent: Sample
    token: _ScoredToken
    reported: list[_ScoredToken]


class BeamSearch(Request):
    """A request whose samples are the live beams and, at the end, the best finished ones."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        sequences: list[NewRequest],
        rules: TextRules,
        *,
        sequence_ids: Iterator[int],
        vocab_size: int,
        logprobs_mode: LogprobsMode,
        mask_after: MaskAfter,
    ) -> None:
        """Turn the admitted sequences into the first round, which has a single beam."""
        super().__init__(request_id, prompt, params, sequences, rules)
        admitted = self.sequences[0]
        self._sequence_ids = sequence_ids
        self._logprobs_mode = logprobs_mode
        self._mask_after = mask_after
        self._sampling = admitted.sampling
        self._grammar = admitted.grammar
        self._prompt_ids = admitted.token_ids
        self._max_tokens = admitted.max_tokens
        self._stop_ids = admitted.stop_token_ids
        self._width = len(self.sequences)
        # Each beam has enough choices for all beams to go on, even if its best ones end it.
        self._num_choices = min(self._width + max(self._width, len(self._stop_ids)), vocab_size)
        self._num_logprobs = admitted.sampling.num_logprobs or 0
        self._choices: dict[int, _Choices] = {}  # of this round, by sequence id
        self._ended: list[Sample] = []  # best first

        self._output_kind = RequestOutputKind.FINAL_ONLY
        self._num_unfinished = 1
        self.sequences = [self._first_sequence(admitted)]
        self.samples = {admitted.id: self.samples[admitted.id]}

    def advance(self, update: Update, now: float) -> list[NewRequest]:
        """Take in one beam's step. After a round's last, return the next round, or end the search."""
        if update.prefilled and update.id == self.first_id:
            self._note_prefill(update.prefilled, now)
        if update.scores:
            [scores] = update.scores
            self._choices[update.id] = self._choices_in(scores)
        self._num_unfinished -= 1
        if self._num_unfinished:
            return []

        self.metrics.last_token_time = now
        live = self._branch(now)
        if live and not self._is_settled(live[0]):
            return self._next_round(live)
        if self._ended:
            self.samples = {next(self._sequence_ids): beam for beam in self._ended[: self.params.n]}
        else:
            message = "The request's options rule out every token. Check allowed_token_ids, bad_words and min_tokens."
            self.error = RequestFailedError(message, is_callers_fault=True)
        return []

    @np.errstate(all="ignore")  # tokens without a finite score are left out
    def see_logits(self, sequence_id: int, raw: bytes, processed: bytes) -> None:
        output_ids = self.samples[sequence_id].token_ids
        mask = self._mask_after(self._grammar, output_ids) if self._grammar else None
        edited = edit_logits(np.frombuffer(processed, np.float32), self._sampling, mask, self._prompt_ids, output_ids)
        gains = log_softmax(edited)

        reported = np.frombuffer(raw, np.float32) if self._logprobs_mode.startswith("raw") else edited
        if self._logprobs_mode.endswith("logprobs"):
            reported = log_softmax(reported)
        ascending = np.sort(reported)

        def scored(token_ids: list[int]) -> list[_ScoredToken]:
            values = reported[token_ids]
            ranks = len(reported) + 1 - np.searchsorted(ascending, values, "right")
            return list(map(_ScoredToken, token_ids, values.tolist(), ranks.tolist()))

        best_ids = top_ids(gains, self._num_choices)
        reported_ids = self._sampling.logprob_token_ids + top_ids(reported, self._num_logprobs)
        self._choices[sequence_id] = _Choices(
            tokens=scored(best_ids), gains=gains[best_ids].tolist(), reported=scored(reported_ids)
        )

    def beams(self) -> BeamSearchOutput:
        """Return the result as `LLM.beam_search` gives it: with the prompt in front, and special tokens in the text."""
        if self.error:
            raise self.error
        sequences = [
            BeamSearchSequence(
                tokens=self.prompt_token_ids + beam.token_ids,
                logprobs=beam.logprobs or [],
                cum_logprob=beam.cumulative_logprob or 0.0,
                text=self._tokenizer.decode(self.text_token_ids + beam.token_ids) if self._tokenizer else None,
                finish_reason=beam.finish_reason,
                stop_reason=beam.stop_reason,
                lora_request=self.lora_request,
            )
            for beam in self.output().outputs
        ]
        return BeamSearchOutput(sequences)

    def _first_sequence(self, admitted: NewRequest) -> NewRequest:
        """Ask the engine for its top logprobs if they can rank the beams, and otherwise for the logits."""
        scoring_only = Sampling(
            num_logprobs=self._sampling.num_logprobs,
            num_prompt_logprobs=self._sampling.num_prompt_logprobs,
            logprob_token_ids=self._sampling.logprob_token_ids,
        )
        needs_logits = (
            replace(self._sampling, seed=0, temperature=0) != scoring_only
            or self.params.temperature not in (0, 1)
            or admitted.grammar is not None
            or admitted.exports_logits
            or self._logprobs_mode.endswith("logits")
        )
        num_logprobs = None if needs_logits else max(self._num_choices, self._num_logprobs)
        sampling = replace(scoring_only, num_logprobs=num_logprobs)
        return replace(admitted, max_tokens=1, sampling=sampling, grammar=None, exports_logits=needs_logits)

    def _choices_in(self, scores: Scores) -> _Choices:
        """The engine lists the token that it drew, then those of logprob_token_ids, then the likeliest."""
        _drawn, *tokens = map(_ScoredToken, scores.token_ids, scores.logprobs, scores.ranks)
        num_named = len(self._sampling.logprob_token_ids)
        best = tokens[num_named:]
        return _Choices(
            tokens=best, gains=[token.logprob for token in best], reported=tokens[: num_named + self._num_logprobs]
        )

    def _take_candidates(self) -> list[_Candidate]:
        """Use up this round's choices, and return every way to go on, best first."""
        candidates = []
        for sequence_id, parent in self.samples.items():
            choices = self._choices.pop(sequence_id)
            total = parent.cumulative_logprob or 0.0
            for token, gain in zip(choices.tokens, choices.gains, strict=True):
                if gain > -np.inf:
                    candidates.append(_Candidate(total + gain, parent, token, choices.reported))
        candidates.sort(key=lambda candidate: -candidate.cumulative_logprob)
        return candidates

    def _branch(self, now: float) -> list[Sample]:
        """Extend the beams by their best tokens. Return those that go on, best first."""
        any_beam = next(iter(self.samples.values()))  # all have the same length
        is_last_round = len(any_beam.token_ids) + 1 == self._max_tokens
        candidates_per_beam = 1 if is_last_round else max(2, 1 + len(self._stop_ids))
        candidates = self._take_candidates()[: self._width * candidates_per_beam]

        live: list[Sample] = []
        for place, candidate in enumerate(candidates):
            beam = self._to_beam(candidate, is_last_round, now)
            if beam.finish_reason is None:
                live.append(beam)
            elif place < self._width:  # an ending counts only if it would have earned a beam
                self._ended.append(beam)
            if len(live) == self._width:
                break
        self._ended = sorted(self._ended, key=self._score, reverse=True)[: self._width]
        return live

    def _to_beam(self, candidate: _Candidate, is_last_round: bool, now: float) -> Sample:
        token_id = candidate.token.token_id
        finish_reason: FinishReason | None = None
        if token_id in self._stop_ids:
            finish_reason = "stop"
        elif is_last_round:
            finish_reason = "length"
        tokens = [candidate.token, *candidate.reported]
        scores = Scores(
            token_ids=tuple(token.token_id for token in tokens),
            logprobs=tuple(token.logprob for token in tokens),
            ranks=tuple(token.rank for token in tokens),
        )
        beam = candidate.parent.fork()
        beam.extend(Update(self.first_id, [token_id], scores=[scores], finish_reason=finish_reason), now)
        beam.cumulative_logprob = candidate.cumulative_logprob
        return beam

    def _score(self, beam: Sample, length: int | None = None) -> float:
        length = length or len(beam.token_ids)
        return (beam.cumulative_logprob or 0.0) / length**self.params.length_penalty

    def _is_settled(self, best_live: Sample) -> bool:
        """Whether enough beams have ended, and no live one is expected to beat them."""
        if len(self._ended) < self._width:
            return False
        may_gain_by_length = self.params.early_stopping == "never" and self.params.length_penalty > 0
        best_possible = self._score(best_live, self._max_tokens if may_gain_by_length else None)
        return self.params.early_stopping is True or best_possible <= self._score(self._ended[-1])

    def _next_round(self, live: list[Sample]) -> list[NewRequest]:
        self.samples = {next(self._sequence_ids): beam for beam in live}
        self._num_unfinished = len(live)
        first = self.sequences[0]
        leader = next(iter(self.samples))  # it carries the prompt's embeddings for all of them
        sampling = replace(first.sampling, num_prompt_logprobs=None)
        return [
            replace(
                first,
                id=sequence_id,
                queues_as=self.first_id,
                token_ids=self._prompt_ids + beam.token_ids,
                sampling=sampling,
                embeds=first.embeds if sequence_id == leader else None,
                embeds_of=leader if first.embeds and sequence_id != leader else None,
            )
            for sequence_id, beam in self.samples.items()
        ]
