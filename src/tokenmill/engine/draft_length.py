"""Chooses how many tokens to draft: the number that yields the most tokens a second, which may be none.

A step with drafts costs 1 + upkeep + length * price, in plain steps. The price of a draft is learned for each load
(the number of requests, as a power of two) by timing neighbouring steps of different lengths.
"""

import math
from typing import NamedTuple

from tokenmill.core.config import Drafting
from tokenmill.core.step import Step

_MEMORY = 0.95  # what is left, a step later, of the evidence on acceptance
_TRIAL_SHARE = 0.01  # of the throughput goes on trials: of plain steps while drafting, and of a draft while not
_TRIAL_STEPS = 2  # a step is timed only if the next is like it
_STEPS_BEFORE_REST = 16
_HALF_BUSY = 300  # a first guess at the requests that keep a GPU's arithmetic half busy; timing corrects it


class _Timing(NamedTuple):
    load: int
    length: int
    seconds: float


class DraftLength:
    def __init__(self, drafting: Drafting) -> None:
        self._drafting = drafting
        self._num_accepted = 0.0
        self._num_rejected = 0.0
        self._prices: dict[int, float] = {}  # by load
        self._last_timing: _Timing | None = None
        self._chosen = 0
        self._num_plain_steps = 0  # in a row, for which no drafts seemed best
        self._trial_steps_left = 0
        self._trial_credit = 1.0  # the time that trials may waste, in steps

    @property
    def lets_drafter_rest(self) -> bool:
        return self._num_plain_steps > _STEPS_BEFORE_REST

    def choose(self, num_running: int, num_able: int) -> int:
        """Return the next step's draft length. `num_able` of the running requests could take drafts."""
        longest = max(min(self._drafting.max_drafts, self._drafting.max_draws // num_running - 1), 0)
        if not self._drafting.adapts:
            return longest
        rates = self._expected_rates(num_running.bit_length(), longest)
        best = rates.index(max(rates))
        self._num_plain_steps = 0 if best else self._num_plain_steps + 1
        self._trial_credit = min(self._trial_credit + _TRIAL_SHARE, _TRIAL_STEPS)
        if self._trial_steps_left:
            self._trial_steps_left -= 1
            return min(self._chosen, longest)

        trial = 0 if best else min(1, longest)
        loss = _TRIAL_STEPS * max(1 - rates[trial] / rates[best], 0.05)
        would_teach = trial != best and num_able and (trial or self._last_timing)
        if would_teach and loss <= self._trial_credit:
            self._start_trial(trial, loss)
        else:
            self._chosen = best
        return self._chosen

    def observe(self, step: Step, seconds: float, num_accepted: list[int]) -> None:
        """Learn from a step, given how many drafts of each of its runs were accepted."""
        self._num_accepted = self._num_accepted * _MEMORY + sum(num_accepted)
        self._num_rejected = self._num_rejected * _MEMORY + sum(count < step.num_drafts for count in num_accepted)
        length = step.num_drafts if step.drafting else 0
        num_items = len(step.rows)
        items_are_alike = abs(sum(step.counts) - num_items * (1 + length)) <= num_items // 8
        if not items_are_alike:
            self._last_timing = None
        elif length == self._chosen:
            upkeep = 0 if length or step.drafter_rests else self._drafting.upkeep
            timing = _Timing(num_items.bit_length(), length, max(seconds, 1e-9) / (1 + upkeep))
            last = self._last_timing
            if last and last.load == timing.load and last.length != length:
                self._correct_price(last, timing)
            self._last_timing = timing

    def _expected_rates(self, load: int, longest: int) -> list[float]:
        """Return the tokens that a request gets in the time of a plain step, for each length from 0."""
        acceptance = (self._num_accepted + 0.5) / (self._num_accepted + self._num_rejected + 1)
        rates = []
        num_tokens = 0.0
        for length in range(longest + 1):
            num_tokens += acceptance**length
            rates.append(num_tokens / self._cost(load, length))
        return rates

    def _start_trial(self, length: int, loss: float) -> None:
        self._chosen = length
        self._trial_steps_left = _TRIAL_STEPS - 1
        self._trial_credit -= loss
        # The drafter must not rest before the outcome is known.
        self._num_plain_steps = min(self._num_plain_steps, _STEPS_BEFORE_REST - 2 * _TRIAL_STEPS)

    def _correct_price(self, before: _Timing, after: _Timing) -> None:
        """Compare only neighbouring steps: contexts grow, so older times say little."""
        load = after.load
        cost_before = self._cost(load, before.length)
        cost_after = self._cost(load, after.length)
        measured_over_expected = after.seconds / before.seconds * cost_before / cost_after
        surprise = math.log(min(max(measured_over_expected, 0.5), 2))
        # How strongly the ratio of the two costs follows the price.
        leverage = self._prices[load] * (after.length / cost_after - before.length / cost_before)
        correction = 0.5 * surprise * leverage / (leverage**2 + 0.03)
        self._prices[load] = max(self._prices[load] * math.exp(correction), 0.02)
        self._trial_credit += 2 * correction**2  # a price that was far off earns the next trial sooner

    def _cost(self, load: int, length: int) -> float:
        upkeep = self._drafting.upkeep
        num_requests = 0.75 * 2**load
        price = self._prices.setdefault(load, 0.03 + upkeep + num_requests / (num_requests + _HALF_BUSY))
        return 1 + upkeep + length * price if length else 1
