"""Which requests of a step get drafts, when the drafter rests, and what came of the drafts."""

import time

from tokenmill.core.config import Drafting
from tokenmill.core.messages import Stats
from tokenmill.core.notes import DraftRun, Notes
from tokenmill.core.step import DISCARDED, Step, StepResult
from tokenmill.engine.cache.kv_cache import KvCache
from tokenmill.engine.draft_length import DraftLength
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import Request


class DraftPlanner:
    def __init__(self, limits: Drafting, cache: KvCache, stats: Stats, notes: Notes | None) -> None:
        self._limits = limits
        self._cache = cache
        self._stats = stats
        self._notes = notes  # if each request's runs are wanted
        self._length = DraftLength(limits)
        self._num_able = 0  # of the running requests, those that could take drafts
        self._settled_at = 0.0

    def choose_length(self, step: Step, running: list[Request], given: int | None) -> None:
        self._num_able = sum(map(Request.can_take_drafts, running))
        if running:
            own = self._length.choose(len(running), self._num_able)  # even so, since it counts the steps without drafts
            step.num_drafts = own if given is None else given

    def has_draws_left(self, step: Step, num_draws: int) -> bool:
        return step.num_draws + num_draws <= self._limits.max_draws

    def num_drafts_for(self, request: Request, plan: Plan) -> int:
        """Drafts take only what is spare: nobody is preempted for them."""
        num_drafts = plan.step.num_drafts
        if not num_drafts:
            return 0
        num_tokens = 1 + num_drafts
        length = request.num_scheduled + num_tokens
        fits_step = num_tokens <= plan.budget and self.has_draws_left(plan.step, num_tokens)
        fits_row = length < self._limits.max_length and self._cache.could_hold(request, length)
        snapshots = self._cache.snapshots
        is_near_snapshot = snapshots is not None and not snapshots.allows_drafts(request, length)
        return num_drafts if fits_step and fits_row and not is_near_snapshot and request.can_take_drafts() else 0

    def rest_if_idle(self, plan: Plan) -> None:
        """Spare the drafter a step that it has no use for. It still reads all prompts, since others share them."""
        step = plan.step
        is_wanted = self._num_able and not self._length.lets_drafter_rest
        if is_wanted or not self._limits.upkeep or step.drafting or step.new_rows:
            return
        step.drafter_rests = all(
            request.num_prompt_tokens < request.num_scheduled == start + 1
            for request, start in zip(plan.requests, step.starts, strict=True)
        )
        if step.drafter_rests:
            for request in plan.requests:
                request.has_draft_gap = True

    def settle(self, plan: Plan, result: StepResult) -> None:
        """Count the accepted drafts, and learn from them and from the step's time."""
        step = plan.step
        first_draws = step.first_draws()
        items = [item for item in step.drafting if not plan.requests[item].finished]
        num_accepted = [
            step.num_drafts - result.token_ids[first_draws[item] : first_draws[item + 1]].count(DISCARDED)
            for item in items
        ]
        now = time.perf_counter()
        self._length.observe(step, now - max(self._settled_at, plan.made_at), num_accepted)
        self._settled_at = now

        stats = self._stats
        stats.num_draft_runs += len(num_accepted)
        stats.num_draft_tokens += len(num_accepted) * step.num_drafts
        stats.num_accepted_at = tuple(
            total + sum(count > place for count in num_accepted) for place, total in enumerate(stats.num_accepted_at)
        )
        stats.num_verified_at = tuple(
            total + len(items) * (place < step.num_drafts) for place, total in enumerate(stats.num_verified_at)
        )
        if self._notes is not None:
            for item, count in zip(items, num_accepted, strict=True):
                self._notes.draft_runs.append(DraftRun(plan.requests[item].spec.id, step.num_drafts, count))
