"""Chooses how many tokens to draft: the number that yields the most tokens a second, which may be none."""

import math

from tokenmill.core.config import Drafting
from tokenmill.core.step import Step

_MEMORY = 0.95  # what is left, a step later, of the evidence on acceptance
_TRIAL_SHARE = 0.01  # of the throughput goes on trials: of plain steps while drafting, and of a draft while not
_TRIAL_STEPS = 2  # a step is timed only if the next is like it
_STEPS_BEFORE_REST = 16
_HALF_BUSY = 300  # a first guess at the requests that keep a GPU's arithmetic half busy; timing corrects it


class DraftLength:
    def __init__(self, drafting: Drafting) -> None:
        self._drafting = drafting
        self._num_accepted = self._num_rejected = 0.0
        self._prices: dict[int, float] = {}  # by load: the time that a draft adds, in plain steps
        self._last_timed: tuple[int, int, float] | None = None  # load, length and seconds
        self._chosen, self._num_plain, self._trial_steps_left, self._credit = 0, 0, 0, 1.0

    @property
    def lets_drafter_rest(self) -> bool:
        return self._num_plain > _STEPS_BEFORE_REST

    def choose(self, num_running: int, num_able: int) -> int:
        """Return the next step's draft length. `num_able` of the running requests could take drafts."""
        longest = max(min(self._drafting.max_drafts, self._drafting.max_draws // num_running - 1), 0)
        if not self._drafting.adapts:
            return longest
        acceptance = (self._num_accepted + 0.5) / (self._num_accepted + self._num_rejected + 1)
        rates, num_tokens = [], 0.0
        for length in range(longest + 1):
            num_tokens += acceptance**length
            rates.append(num_tokens / self._cost(num_running.bit_length(), length))
        best = rates.index(max(rates))
        self._num_plain = 0 if best else self._num_plain + 1
        self._credit = min(self._credit + _TRIAL_SHARE, _TRIAL_STEPS)
        if self._trial_steps_left:
            self._trial_steps_left -= 1
            return min(self._chosen, longest)

        trial = 0 if best else min(1, longest)
        loss = _TRIAL_STEPS * max(1 - rates[trial] / rates[best], 0.05)
        if trial != best and num_able and loss <= self._credit and (trial or self._last_timed):
            self._chosen, self._trial_steps_left, self._credit = trial, _TRIAL_STEPS - 1, self._credit - loss
            self._num_plain = min(self._num_plain, _STEPS_BEFORE_REST - 2 * _TRIAL_STEPS)  # await the outcome
        else:
            self._chosen = best
        return self._chosen

    def observe(self, step: Step, seconds: float, num_accepted: list[int]) -> None:
        """Learn from a step, given how many drafts of each of its runs were accepted."""
        self._num_accepted = self._num_accepted * _MEMORY + sum(num_accepted)
        self._num_rejected = self._num_rejected * _MEMORY + sum(count < step.num_drafts for count in num_accepted)
        length, num_items = step.num_drafts if step.drafting else 0, len(step.rows)
        if abs(sum(step.counts) - num_items * (1 + length)) > num_items // 8:  # its items are not alike
            self._last_timed = None
        elif length == self._chosen:
            upkeep = 0 if length or step.drafter_rests else self._drafting.upkeep
            self._learn_price(num_items.bit_length(), length, max(seconds, 1e-9) / (1 + upkeep))

    def _learn_price(self, load: int, length: int, seconds: float) -> None:
        """Compare only neighbouring steps: contexts grow, so older times say little."""
        last, self._last_timed = self._last_timed, (load, length, seconds)
        if last and last[0] == load and last[1] != length:
            cost, last_cost = self._cost(load, length), self._cost(load, last[1])
            surprise = math.log(min(max(seconds / last[2] * last_cost / cost, 0.5), 2))
            leverage = self._prices[load] * (length / cost - last[1] / last_cost)  # of the price on the costs' ratio
            correction = 0.5 * surprise * leverage / (leverage**2 + 0.03)
            self._prices[load] = max(self._prices[load] * math.exp(correction), 0.02)
            self._credit += 2 * correction**2  # a price that was far off earns the next trial sooner

    def _cost(self, load: int, length: int) -> float:
        upkeep, num_requests = self._drafting.upkeep, 0.75 * 2**load
        price = self._prices.setdefault(load, 0.03 + upkeep + num_requests / (num_requests + _HALF_BUSY))
        return 1 + upkeep + length * price if length else 1
