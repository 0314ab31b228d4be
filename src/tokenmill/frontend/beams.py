"""Beam search, in rounds of one engine sequence and one token per beam. The prefix cache shares the beams' blocks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tokenmill.core.config import LogprobsMode
from tokenmill.core.errors import RequestFailedError
from tokenmill.core.messages import EMBEDDED, FinishReason, Grammar, NewRequest, Sampling, Scores, Update
from tokenmill.core.outputs import BeamSearchOutput, BeamSearchSequence
from tokenmill.core.sampling_params import RequestOutputKind
from tokenmill.frontend.request import Request
from tokenmill.frontend.sample import Sample

Logits = NDArray[np.float32]  # [vocab_size]
MaskAfter = Callable[[Grammar, list[int]], bytes]
Column = tuple[int, float, int]  # of Scores: a token, its reported logprob and its rank
# A beam's best next tokens, each with what it adds to the beam's score; and the columns reported beside any of them.
Offer = tuple[list[tuple[float, Column]], list[Column]]


class BeamSearch(Request):
    """A request whose samples are the live beams and, at the end, the best finished ones."""

    def start(self, ids: Iterator[int], vocab_size: int, mode: LogprobsMode, mask_after: MaskAfter) -> None:
        """Turn the admitted sequences into the first round."""
        params, admitted = self.params, self.sequences[0]
        self._ids, self._mode, self._mask_after = ids, mode, mask_after
        self._rules, self._grammar, self._prompt_ids = admitted.sampling, admitted.grammar, admitted.token_ids
        self._max_tokens, self._stop_ids = admitted.max_tokens, frozenset(admitted.stop_token_ids)
        self._width = len(self.sequences)
        # Each beam offers enough tokens for all beams to go on, even if its best ones end it.
        self._num_offered = min(self._width + max(self._width, len(self._stop_ids)), vocab_size)
        self._num_top = self._rules.num_logprobs or 0
        self._offers: dict[int, Offer] = {}
        self._ended: list[Sample] = []
        self._kind, self._num_unfinished = RequestOutputKind.FINAL_ONLY, 1

        # The engine's scores serve if they are logprobs and nothing edits the logits. Otherwise, those come here.
        scoring = Sampling(
            num_logprobs=self._rules.num_logprobs,
            num_prompt_logprobs=self._rules.num_prompt_logprobs,
            logprob_token_ids=self._rules.logprob_token_ids,
        )
        has_edits = replace(self._rules, seed=0, temperature=0) != scoring or params.temperature not in (0, 1)
        exports = bool(has_edits or admitted.grammar or admitted.exports_logits or mode.endswith("logits"))
        sampling = replace(scoring, num_logprobs=None if exports else max(self._num_offered, self._num_top))
        self.sequences = [replace(admitted, max_tokens=1, sampling=sampling, grammar=None, exports_logits=exports)]
        self.samples = {admitted.id: self.samples[admitted.id]}

    def advance(self, update: Update, now: float) -> list[NewRequest]:
        """Take in one beam's step. After a round's last, return the next round, or end the search."""
        if update.prefilled and update.id == self.first_id:
            self._note_prefill(update.prefilled, now)
        if update.scores:
            [scores], num_named = update.scores, len(self._rules.logprob_token_ids)
            columns = list(zip(scores.token_ids, scores.logprobs, scores.ranks, strict=True))[1:]
            best = [(column[1], column) for column in columns[num_named:]]
            self._offers[update.id] = best, columns[: num_named + self._num_top]
        self._num_unfinished -= 1
        if self._num_unfinished:
            return []

        self.metrics.last_token_time = now
        live = self._branch(now)
        if live and not self._is_settled(live[0]):
            return self._next_round(live)
        if self._ended:
            self.samples = {next(self._ids): beam for beam in self._ended[: self.params.n]}
        else:
            message = "The request's options rule out every token. Check allowed_token_ids, bad_words and min_tokens."
            self.error = RequestFailedError(message, is_callers_fault=True)
        return []

    @np.errstate(all="ignore")  # tokens without a finite score are left out
    def see_logits(self, sequence_id: int, raw: bytes, processed: bytes) -> None:
        edited = self._edit(np.frombuffer(processed, np.float32).copy(), self.samples[sequence_id].token_ids)
        gains = _normalise(edited)
        reported = np.frombuffer(raw, np.float32) if self._mode.startswith("raw") else edited
        reported = _normalise(reported) if self._mode.endswith("logprobs") else reported
        ascending = np.sort(reported)

        def columns(ids: list[int]) -> list[Column]:
            ranks = len(reported) + 1 - np.searchsorted(ascending, reported[ids], "right")
            return list(zip(ids, reported[ids].tolist(), ranks.tolist(), strict=True))

        best = _largest(gains, self._num_offered)
        shown = columns(self._rules.logprob_token_ids + _largest(reported, self._num_top))
        self._offers[sequence_id] = list(zip(gains[best].tolist(), columns(best), strict=True)), shown

    def beams(self) -> BeamSearchOutput:
        """Return the result as `LLM.beam_search` gives it: with the prompt in front, and special tokens in the text."""
        if self.error:
            raise self.error
        sequences, readable = [], [token for token in self._prompt_ids if token != EMBEDDED]
        for beam in self.output().outputs:
            text = self._tokenizer.decode(readable + beam.token_ids) if self._tokenizer else None
            tokens, total = self.prompt_token_ids + beam.token_ids, beam.cumulative_logprob or 0.0
            sequences.append(
                BeamSearchSequence(
                    tokens, beam.logprobs or [], total, text, beam.finish_reason, beam.stop_reason, self.lora_request
                )
            )
        return BeamSearchOutput(sequences)

    def _branch(self, now: float) -> list[Sample]:
        """Extend the beams by their best tokens. Return those that go on, best first."""
        candidates = []
        for sequence_id, parent in self.samples.items():
            best, shown = self._offers.pop(sequence_id)
            total = parent.cumulative_logprob or 0.0
            candidates += [(total + gain, parent, column, shown) for gain, column in best if gain > -np.inf]
        candidates.sort(key=lambda candidate: -candidate[0])

        live: list[Sample] = []
        is_last = len(parent.token_ids) + 1 == self._max_tokens
        num_considered = self._width * (1 if is_last else max(2, 1 + len(self._stop_ids)))
        for place, (total, parent, column, shown) in enumerate(candidates[:num_considered]):
            reason: FinishReason | None = "stop" if column[0] in self._stop_ids else "length" if is_last else None
            beam, scores = parent.fork(), Scores(*map(list[Any], zip(column, *shown, strict=True)))
            beam.extend(Update(self.first_id, [column[0]], [scores], finish_reason=reason), now)
            beam.cumulative_logprob = total
            if beam.finish_reason is None:
                live.append(beam)
            elif place < self._width:  # an ending counts only if it would have earned a beam
                self._ended.append(beam)
            if len(live) == self._width:
                break
        self._ended = sorted(self._ended, key=self._score, reverse=True)[: self._width]
        return live

    def _score(self, beam: Sample, length: int | None = None) -> float:
        return (beam.cumulative_logprob or 0.0) / (length or len(beam.token_ids)) ** self.params.length_penalty

    def _is_settled(self, best_live: Sample) -> bool:
        if len(self._ended) < self._width:
            return False
        may_gain_by_length = self.params.early_stopping == "never" and self.params.length_penalty > 0
        hope = self._score(best_live, self._max_tokens if may_gain_by_length else None)
        return self.params.early_stopping is True or hope <= self._score(self._ended[-1])

    def _next_round(self, live: list[Sample]) -> list[NewRequest]:
        self.samples, self._num_unfinished = {next(self._ids): beam for beam in live}, len(live)
        first, leader = self.sequences[0], next(iter(self.samples))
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

    def _edit(self, logits: Logits, output: list[int]) -> Logits:
        """Do to the logits what the worker does before a draw."""
        rules = self._rules
        if self._grammar:
            mask = np.frombuffer(self._mask_after(self._grammar, output), np.uint8)
            logits[np.unpackbits(mask, count=len(logits), bitorder="little") == 0] = -np.inf
        if rules.allowed_token_ids:
            logits[~np.isin(np.arange(len(logits)), rules.allowed_token_ids)] = -np.inf
        logits[list(rules.logit_bias)] += list(rules.logit_bias.values())
        if len(output) < rules.min_tokens:
            logits[rules.masked_until_min_tokens] = -np.inf
        logits[[last for *lead, last in rules.bad_words if not lead or output[-len(lead) :] == lead]] = -np.inf
        seen, factor = list({*self._prompt_ids, *output} - {EMBEDDED}), rules.repetition_penalty
        logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
        tokens, counts = np.unique(np.array(output, np.int64), return_counts=True)
        logits[tokens] -= rules.frequency_penalty * counts + rules.presence_penalty
        return logits / np.float32(rules.temperature or 1)


def _normalise(logits: Logits) -> Logits:
    below_best = logits - logits.max()
    return below_best - np.log(np.exp(below_best).sum())


def _largest(values: Logits, count: int) -> list[int]:
    """Return the indices of the `count` largest values, in order."""
    indices = np.argpartition(-values, min(count, len(values) - 1))[:count]
    return indices[np.argsort(-values[indices])].tolist()
