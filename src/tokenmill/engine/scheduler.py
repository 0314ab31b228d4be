"""Chooses the tokens of each step, and lends rows to the requests that it runs."""

import bisect
import math
import time

from tokenmill.core.config import Capacity, Watching
from tokenmill.core.messages import Stats
from tokenmill.core.notes import Notes
from tokenmill.core.step import EXPORT, POOL, SAMPLE, RowStart
from tokenmill.engine.cache.keys import hash_of
from tokenmill.engine.cache.kv_cache import Match
from tokenmill.engine.cache.watched import make_cache
from tokenmill.engine.drafting import DraftPlanner
from tokenmill.engine.images import ImagePlanner
from tokenmill.engine.pacing import prompt_budget
from tokenmill.engine.peers.consumer import Consumer
from tokenmill.engine.peers.producer import Producer
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import NO_ROW, Request
from tokenmill.engine.step_size import StepSize
from tokenmill.engine.waiting import WaitingQueue

# A row's tokens are all written to the device, even if they are cached. This many take the host about 50 ms.
_MAX_STARTED_TOKENS = 1 << 20
_MAX_HELD_BACK = 32  # each is looked up again for the next step


class Scheduler:
    """Plans steps without waiting for the results of earlier ones.

    Steps run on the device in the order in which they were planned. So a row or block may be lent again as soon
    as it is released, and a block may be shared as soon as the step that fills it is planned.
    """

    def __init__(self, capacity: Capacity, stats: Stats, watching: Watching, notes: Notes) -> None:
        self.capacity = capacity
        self.stats = stats
        self.notes = notes
        self.cache = make_cache(capacity, watching, self.notes)
        self.step_size = StepSize(capacity.max_step_tokens)
        self.drafts: DraftPlanner | None = None
        if capacity.drafting:
            self.drafts = DraftPlanner(capacity.drafting, self.cache, stats, notes if watching.draft_runs else None)
        self.images = ImagePlanner(capacity.vision) if capacity.vision else None
        self.producer: Producer | None = None
        self.consumer: Consumer | None = None
        self.waiting = WaitingQueue(capacity.num_lora_slots)
        self.running: list[Request] = []  # by rank
        self._free_rows = list(reversed(range(capacity.num_rows)))

    def add(self, request: Request) -> None:
        self.waiting.add(request)

    def finish(self, request: Request) -> None:
        request.finished = True
        if request.row == NO_ROW:
            self.waiting.drop(request)
        else:
            self._release(request)

    def restart_all(self) -> None:
        """Trust nothing on the device: every request is computed again."""
        for request in reversed(list(self.running)):
            self._release(request)
            self.add(request)
        self.cache.forget_all(self.running)
        self.waiting.empty_lora_slots()
        if self.images:
            self.images.forget_all()

    def forget_prefixes(self) -> None:
        """Nothing that was computed or asked of a peer until now will serve a later request."""
        self.cache.forget_all(self.running)
        if self.consumer:
            self.consumer.cancel_fetches()

    def plan(self, num_drafts: int | None = None) -> Plan:
        """The first lane that has requests in the step chooses the number of drafts for the rest."""
        plan = Plan(budget=self.step_size.num_tokens, other_lanes_run=num_drafts is not None)
        if self.cache.snapshots:
            self.cache.snapshots.publish()
        if self.producer:
            self.producer.plan_reads(self.cache, plan.step)
        if self.consumer:
            for request in self.consumer.plan_writes(plan.step):
                self.add(request)
        self._make_room_for_priority()
        has_suspect = self._plan_suspect(plan)
        if not has_suspect:
            self._plan_batch(plan, num_drafts)
        self.cache.end_plan(plan)
        return plan

    def _plan_suspect(self, plan: Plan) -> bool:
        """Give the step to one suspect alone, so that a second failure has an owner. Return whether one got it."""
        for request in self.running:
            if request.is_suspect and request.num_runnable() and not request.num_drawing:
                return self._extend(request, plan)
        first = self.waiting.peek()
        if first is None or not first.is_suspect:
            return False
        return self._admit(first, plan)

    def _plan_batch(self, plan: Plan, num_drafts: int | None) -> None:
        num_preemptions = self.stats.num_preemptions
        if self.drafts:
            self.drafts.choose_length(plan.step, self.running, num_drafts)
        full_step_tokens = self.capacity.full_step_tokens
        if full_step_tokens and self.capacity.splits_prompts:
            plan.prompt_budget = prompt_budget(full_step_tokens, self.running, len(self.waiting), plan.step.num_drafts)
        self._plan_running(plan)
        if num_preemptions == self.stats.num_preemptions:  # a step that had to preempt has no room for newcomers
            self._plan_waiting(plan)
        if self.drafts:
            self.drafts.rest_if_idle(plan)

    def _plan_running(self, plan: Plan) -> None:
        num_stages = self.capacity.num_stages
        max_items = math.ceil(len(self.running) / num_stages)  # a step for each stage keeps them all busy
        # Preemption shortens the list from its end, so it never takes a request that is already in the plan.
        for request in self.running:
            if not plan.budget or len(plan.requests) == max_items:
                break
            is_in_pipeline = num_stages > 1 and request.num_drawing
            if not request.is_suspect and not is_in_pipeline:
                self._extend(request, plan)

    def _plan_waiting(self, plan: Plan) -> None:
        while plan.budget and plan.prompt_budget != 0 and len(plan.held_back) < _MAX_HELD_BACK:
            request = self.waiting.peek()
            if request is None or request.is_suspect:
                break
            has_left_queue = self._admit(request, plan)
            if not has_left_queue:
                break
        for request in plan.held_back:
            self.add(request)

    def _make_room_for_priority(self) -> None:
        while self.running:
            first = self.waiting.peek()
            if first is None or first.spec.priority >= self.running[-1].spec.priority or self._find_room(first):
                break
            self._preempt(self.running[-1])
        if lacks_slot := self.waiting.most_urgent_set_aside():
            self._make_room_for_adapter(lacks_slot.spec.priority)

    def _make_room_for_adapter(self, priority: int) -> None:
        """Preempt the users of the least urgent adapter, if all of them are less urgent than `priority`."""
        best_priorities = {each.lora.key: each.spec.priority for each in reversed(self.running) if each.lora}
        least_urgent = max(best_priorities, key=best_priorities.__getitem__)
        if priority < best_priorities[least_urgent]:
            for request in [each for each in self.running if each.spec.lora_key == least_urgent]:
                self._preempt(request)

    def _find_room(self, request: Request) -> Match | None:
        return self.cache.match(request) if self._free_rows else None

    def _admit(self, request: Request, plan: Plan) -> bool:
        """Start the first waiting request, or let it wait for a longer hit. Return whether the next may follow."""
        if plan.num_started_tokens >= _MAX_STARTED_TOKENS:
            return False
        if not self.capacity.splits_prompts:
            if not plan.requests:  # alone, it runs however small steps have become
                plan.budget = max(plan.budget, len(request.token_ids))
            if len(request.token_ids) > plan.budget:
                return False
        would_delay_others = plan.requests or plan.other_lanes_run
        if would_delay_others and self.cache.is_prefetching(request):
            return False
        match = self._find_room(request)
        if match is None:
            return False
        if would_delay_others and self.cache.prefetch(request, match):
            return False
        self.waiting.pop()
        if not self._awaits_longer_hit(request, match, plan):
            self._start_row(request, match, plan)
            return self._extend(request, plan)
        return True

    def _awaits_longer_hit(self, request: Request, match: Match, plan: Plan) -> bool:
        """Set a request aside for a snapshot that another is about to save, or for what peers may send."""
        snapshots = self.cache.snapshots
        num_cached = match.length * self.capacity.block_size
        if snapshots and not request.is_suspect and snapshots.is_worth_waiting(request, match.hashes, num_cached):
            plan.held_back.append(request)
            return True
        may_ask_peers = request.may_ask_peers
        request.may_ask_peers = False
        # Peers are asked only once there is room, so that what they send is not evicted again.
        if self.consumer and may_ask_peers and (keys := self.cache.keys_for_peers(request, match)):
            return self.consumer.take(request, keys)
        return False

    def _start_row(self, request: Request, match: Match, plan: Plan) -> None:
        snapshot = self.cache.take(request, match)
        if self.cache.snapshots:
            fork = match.attention_length * self.capacity.block_size
            self.cache.snapshots.start(request, fork, serves_peers=self.producer is not None)
        bisect.insort(self.running, request)
        request.row = self._free_rows.pop()
        self.waiting.take_lora_slot(request, plan.step)
        request.has_used_cache |= request.num_scheduled > 0
        if request.queued_s is None:
            request.queued_s = time.monotonic() - request.arrived_at
            request.num_cached_tokens = request.num_scheduled
            self.stats.num_prompt_tokens += request.num_prompt_tokens
            self.stats.num_cached_tokens += request.num_cached_tokens
            if request.keys_from_peers or request.keys_from_host:
                self._count_sources(request, match)
        request.keys_from_host = []
        start = RowStart(
            row=request.row,
            token_ids=list(request.token_ids),
            num_prompt_tokens=request.num_prompt_tokens,
            num_computed=request.num_scheduled,
            blocks=[list(table) for table in request.blocks],
            snapshot=snapshot,
            sampling=request.spec.sampling,
            embeds=request.spec.embeds,
            spans=request.spec.spans,
        )
        plan.step.new_rows.append(start)
        plan.num_started_tokens += len(request.token_ids)

    def _count_sources(self, request: Request, match: Match) -> None:
        """A block's tokens count for the farthest place that any group's part of them came from."""
        from_peers = {hash_of(key) for key in set(match.keys).intersection(request.keys_from_peers)}
        from_host = {hash_of(key) for key in set(match.keys).intersection(request.keys_from_host)} - from_peers
        self.stats.num_peer_tokens += len(from_peers) * self.capacity.block_size
        self.stats.num_host_tokens += len(from_host) * self.capacity.block_size

    def _extend(self, request: Request, plan: Plan) -> bool:
        """Add as many of a running request's next tokens as fit. Return whether any did."""
        num_tokens = self._cut(request, plan)
        if not num_tokens:
            return False
        snapshots = self.cache.snapshots
        if snapshots:
            num_tokens = snapshots.cut(request, num_tokens)
        num_drafts = 0
        if self.drafts:
            if not self.drafts.has_draws_left(plan.step, 1):
                return False
            num_drafts = self.drafts.num_drafts_for(request, plan)
        num_tokens += num_drafts
        length = request.num_scheduled + num_tokens
        has_just_prefilled = request.num_scheduled == request.num_prompt_tokens  # its last chunk can leave the windows
        if has_just_prefilled or not self.cache.holds(request, length):
            self._grow(request, length, plan)
            if request.row == NO_ROW:
                return False
        self._add_item(request, plan, num_tokens, num_drafts)
        self.cache.publish(request)
        if snapshots:
            snapshots.note_progress(request)
        return True

    def _cut(self, request: Request, plan: Plan) -> int:
        """Return how many tokens the step's budgets and the request's images allow."""
        num_tokens = min(request.num_runnable(), plan.budget)
        limit = plan.prompt_budget if num_tokens > 1 else None
        paced = num_tokens if limit is None else min(num_tokens, limit)
        if self.images and request.images and paced:
            paced = self.images.cut(request, min(self.images.with_rest_of_span(request, paced), num_tokens), plan)
        if limit is not None:
            plan.prompt_budget = max(limit - paced, 0)
        return paced

    def _grow(self, request: Request, length: int, plan: Plan) -> None:
        """Find blocks for a longer sequence. That may preempt others, and last of all the request itself."""
        self.cache.trim(request)
        while not self.cache.could_hold(request, length):
            self._preempt(self.running[-1])
            if request.row == NO_ROW:
                return
        self.cache.grow(request, length, plan.step)

    def _add_item(self, request: Request, plan: Plan, num_tokens: int, num_drafts: int) -> None:
        step = plan.step
        item = len(step.rows)
        start = request.num_scheduled
        end = start + num_tokens
        action = request.action_after(num_tokens)
        step.rows.append(request.row)
        step.counts.append(num_tokens)
        step.starts.append(start)
        step.actions.append(action)
        plan.requests.append(request)
        plan.spend(num_tokens)
        request.num_scheduled = end

        if self.images and request.images:
            self.images.provide(request, start, end, plan)
        if self.capacity.num_stages > 1:
            step.first_tokens.append((request.row, start, request.token_ids[start]))
        if request.lora:
            step.lora_slots[item] = request.lora_slot
        if num_drafts:
            step.drafting.append(item)
        if request.spec.pool:
            step.pools[item] = request.spec.pool
        if action in (SAMPLE, POOL):
            request.num_drawing += 1 + num_drafts
            step.awaits_masks |= request.guide is not None
            if request.edited_logits is not None:
                step.edited_logits[item] = request.edited_logits
        elif action == EXPORT:
            request.awaits_logits = True
            request.num_scheduled -= 1
        if request.num_scored < request.num_to_score and request.num_scored < end:
            scored_end = min(end, request.num_to_score)
            step.scored_positions[item] = (request.num_scored, scored_end)
            request.num_scored = scored_end

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.add(request)
        self.stats.num_preemptions += 1
        self.notes.preempted.append(request.spec.id)

    def _release(self, request: Request) -> None:
        del self.running[bisect.bisect_left(self.running, request)]
        self._free_rows.append(request.row)
        request.row = NO_ROW
        self.cache.release(request)
        self.waiting.release_lora_slot(request)
