"""Chooses the tokens of each step, and lends rows and blocks to the requests that it runs."""

import bisect
import heapq
import time

from tokenmill.core.config import Capacity
from tokenmill.core.messages import Stats
from tokenmill.core.step import EXPORT, POOL, SAMPLE, RowStart, Step
from tokenmill.engine.block_pool import BlockPool
from tokenmill.engine.draft_length import DraftLength
from tokenmill.engine.host_blocks import HostBlocks
from tokenmill.engine.lora_slots import LoraSlots
from tokenmill.engine.peers.consumer import Consumer
from tokenmill.engine.peers.producer import Producer
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import NO_ROW, Request
from tokenmill.engine.step_size import StepSize


class Scheduler:
    """Plans steps without waiting for the results of earlier ones.

    Steps run on the device in the order in which they were planned. So a row or block may be lent again as soon
    as it is released, and a block may be shared as soon as the step that fills it is planned.
    """

    def __init__(self, capacity: Capacity, stats: Stats) -> None:
        self.capacity = capacity
        self.stats = stats
        self.pool = BlockPool(capacity.num_blocks)
        self.host = HostBlocks(capacity.num_host_blocks)
        self.step_size = StepSize(capacity.max_step_tokens)
        self.producer: Producer | None = None
        self.consumer: Consumer | None = None
        self.draft_length = DraftLength(capacity.drafting) if capacity.drafting else None
        self.running: list[Request] = []  # by rank
        self._waiting: list[Request] = []  # a heap; finished requests are dropped when they surface
        self._loras = LoraSlots(capacity.num_lora_slots)
        self._set_aside: list[Request] = []  # they wait for a slot for their adapter
        self._last_arrival = self._last_overtaker = -1
        self._free_rows = list(reversed(range(capacity.num_rows)))

    def add(self, request: Request) -> None:
        self._last_arrival = max(self._last_arrival, request.rank[1])
        heapq.heappush(self._waiting, request)

    def finish(self, request: Request) -> None:
        request.finished = True
        if request.row != NO_ROW:
            self._release(request)
        elif request in self._set_aside:
            self._queue_set_aside()

    def restart_all(self) -> None:
        """Trust nothing on the device: every request is computed again."""
        for request in reversed(list(self.running)):
            self._release(request)
            self.add(request)
        self.forget_prefixes()
        self._loras = LoraSlots(self.capacity.num_lora_slots)

    def forget_prefixes(self) -> None:
        self.pool.forget_all()
        self.host.forget_all()

    def plan(self) -> Plan | None:
        plan = Plan(self.step_size.num_tokens)
        if self.producer:
            self.producer.plan_reads(self.pool, plan)
        for fetched in self.consumer.plan_writes(plan) if self.consumer else ():
            self.add(fetched)
        self._make_room_for_priority()
        if not self._plan_suspect(plan):
            num_preemptions = self.stats.num_preemptions
            num_able = sum(map(Request.can_take_drafts, self.running)) if self.draft_length else 0
            if self.draft_length and self.running:
                plan.step.num_drafts = self.draft_length.choose(len(self.running), num_able)
            self._plan_running(plan)
            # A step that had to preempt has no room for newcomers.
            while plan.budget and num_preemptions == self.stats.num_preemptions:
                request = self._next_waiting()
                if request is None or request.is_suspect or not self._admit(request, plan):
                    break
            if self.draft_length and (self.draft_length.lets_drafter_rest or not num_able):
                self._rest_drafter(plan)
        self.host.save(self.pool.evicted, plan)
        self.pool.evicted.clear()
        return None if plan.is_empty() else plan

    def _rest_drafter(self, plan: Plan) -> None:
        """Spare the drafter a step that it has no use for. It still reads all prompts, since others share them."""
        step, drafting = plan.step, self.capacity.drafting
        if drafting and drafting.upkeep and not step.drafting and not step.new_rows:
            step.drafter_rests = all(
                each.num_prompt_tokens < each.num_scheduled == start + 1
                for each, start in zip(plan.requests, step.starts, strict=True)
            )
            for request in plan.requests if step.drafter_rests else ():
                request.has_draft_gap = True

    def _plan_suspect(self, plan: Plan) -> bool:
        """Give the step to one suspect alone, so that a second failure has an owner."""
        for request in self.running:
            if request.is_suspect and request.num_runnable() and not request.num_drawing:
                return self._extend(request, plan)
        waiting = self._next_waiting()
        return waiting is not None and waiting.is_suspect and self._admit(waiting, plan)

    def _plan_running(self, plan: Plan) -> None:
        # Preemption shortens the list from its end, so it never takes a request that is already in the plan.
        num_stages = self.capacity.num_stages
        share = -(-len(self.running) // num_stages)  # a step for each stage keeps them all busy
        for request in self.running:
            if not plan.budget or len(plan.requests) == share:
                break
            if not request.is_suspect and not (request.num_drawing and num_stages > 1):
                self._extend(request, plan)

    def _make_room_for_priority(self) -> None:
        while (
            self.running
            and (request := self._next_waiting())
            and request.spec.priority < self.running[-1].spec.priority
            and self._find_room(request) is None
        ):
            self._preempt(self.running[-1])
        if self._set_aside:  # the users of the least urgent adapter may have to make way
            best = {each.lora.key: each.spec.priority for each in reversed(self.running) if each.lora}
            key = max(best, key=best.__getitem__)
            if min(self._set_aside).spec.priority < best[key]:
                for request in [each for each in self.running if each.spec.lora_key == key]:
                    self._preempt(request)

    def _queue_set_aside(self) -> None:
        while self._set_aside:
            self.add(self._set_aside.pop())

    def _next_waiting(self) -> Request | None:
        """Return the first waiting request, if it is ready to run. Nothing overtakes it, so nothing starves."""
        while self._waiting and (self._waiting[0].finished or self._lacks_slot(self._waiting[0])):
            if not (request := heapq.heappop(self._waiting)).finished:
                self._last_overtaker = self._last_overtaker if self._set_aside else self._last_arrival
                self._set_aside.append(request)
        if not self._waiting or self._waiting[0].num_drawing or self._waiting[0].is_waiting_for_others():
            return None
        return self._waiting[0]

    def _lacks_slot(self, request: Request) -> bool:
        """While one waits for a slot, those that were queued by then may use the others. Later ones would starve it."""
        if request.lora is None:
            return False
        is_late = bool(self._set_aside) and request.rank[1] > self._last_overtaker and self._set_aside[0] < request
        return is_late or not self._loras.can_take(request.lora)

    def _find_room(self, request: Request) -> tuple[list[int], int] | None:
        """Return the cached blocks and the number of new ones that hold all its tokens, if they can be had."""
        if not self._free_rows:
            return None
        cached = self.pool.match(self._skippable_hashes(request))
        num_new = -(-len(request.token_ids) // self.capacity.block_size) - len(cached)
        return (cached, num_new) if self.pool.can_take(cached, num_new) else None

    def _skippable_hashes(self, request: Request) -> list[bytes]:
        count = request.num_skippable() // self.capacity.block_size if self.capacity.splits_prompts else 0
        return request.block_hashes(count, self.capacity.block_size)[:count]

    def _admit(self, request: Request, plan: Plan) -> bool:
        if not self.capacity.splits_prompts and not plan.requests:  # however small steps have become
            plan.budget = max(plan.budget, len(request.token_ids))
        fits = self.capacity.splits_prompts or len(request.token_ids) <= plan.budget
        if not fits or (room := self._find_room(request)) is None:
            return False
        (cached, num_new), hashes = room, self._skippable_hashes(request)
        swapped = self.host.match(hashes[len(cached) :])
        # A request keeps its place until there is room for it, so that what is fetched for it is not evicted again.
        if self.consumer and request.may_ask_peers and len(cached) + len(swapped) < len(hashes):
            request.may_ask_peers = False
            if self.consumer.take(request, hashes, cached):
                return heapq.heappop(self._waiting) is request
        heapq.heappop(self._waiting)
        bisect.insort(self.running, request)
        request.row = self._free_rows.pop()
        request.blocks = self.pool.take(cached, num_new)
        request.lora_slot = self._loras.take(request.lora, plan.step) if request.lora else 0
        plan.step.write_blocks.update(zip(request.blocks[len(cached) :], swapped, strict=False))
        request.num_published, request.may_ask_peers = len(cached), False
        request.num_scheduled = (len(cached) + len(swapped)) * self.capacity.block_size
        request.has_used_cache |= request.num_scheduled > 0
        if request.queued_s is None:
            request.queued_s = time.monotonic() - request.arrived_at
            request.num_cached_tokens = request.num_scheduled
            self.stats.num_prompt_tokens += request.num_prompt_tokens
            self.stats.num_cached_tokens += request.num_cached_tokens
        start = RowStart(
            row=request.row,
            token_ids=list(request.token_ids),
            num_prompt_tokens=request.num_prompt_tokens,
            num_computed=request.num_scheduled,
            blocks=list(request.blocks),
            sampling=request.spec.sampling,
            embeds=request.spec.embeds,
        )
        plan.step.new_rows.append(start)
        return self._extend(request, plan)

    def _extend(self, request: Request, plan: Plan) -> bool:
        """Add as many of a running request's next tokens as fit."""
        step, start = plan.step, request.num_scheduled
        count = min(request.num_runnable(), plan.budget)
        if not count or not self._has_draws_left(step, 1):
            return False
        num_drafts = step.num_drafts if step.num_drafts and self._has_room_for_drafts(request, plan) else 0
        count += num_drafts
        while start + count > len(request.blocks) * self.capacity.block_size:
            if not self._grow(request, step):
                return False

        item, action = len(step.rows), request.action_after(count)
        step.rows.append(request.row)
        step.counts.append(count)
        step.starts.append(start)
        step.actions.append(action)
        plan.requests.append(request)
        plan.budget -= count
        request.num_scheduled += count
        if self.capacity.num_stages > 1:
            step.first_tokens.append((request.row, start, request.token_ids[start]))
        if request.lora:
            step.lora_slots[item] = request.lora_slot
        if num_drafts:
            step.drafting.append(item)
        if request.spec.pooling:
            step.poolings[item] = request.spec.pooling
        if action in (SAMPLE, POOL):
            request.num_drawing += 1 + num_drafts
            step.awaits_masks |= request.guide is not None
            if request.edited_logits is not None:
                step.edited_logits[item] = request.edited_logits
        elif action == EXPORT:
            request.awaits_logits = True
            request.num_scheduled -= 1
        if request.num_scored < request.num_to_score and request.num_scored < start + count:
            end = min(start + count, request.num_to_score)
            step.scored_positions[item] = (request.num_scored, end)
            request.num_scored = end
        if request.num_scheduled >= (request.num_published + 1) * self.capacity.block_size:
            self._publish(request)
        return True

    def _has_room_for_drafts(self, request: Request, plan: Plan) -> bool:
        """Drafts take only what is spare: nobody is preempted for them."""
        assert self.capacity.drafting
        count = 1 + plan.step.num_drafts
        end = request.num_scheduled + count
        has_blocks = end <= (len(request.blocks) + self.pool.num_free) * self.capacity.block_size
        fits = (
            count <= plan.budget and end < self.capacity.drafting.max_length and self._has_draws_left(plan.step, count)
        )
        return has_blocks and fits and request.can_take_drafts()

    def _has_draws_left(self, step: Step, count: int) -> bool:
        drafting = self.capacity.drafting
        return not drafting or len(step.rows) + len(step.drafting) * step.num_drafts + count <= drafting.max_draws

    def _grow(self, request: Request, step: Step) -> bool:
        """Add a block, preempting for it if need be. Return False if `request` itself had to go."""
        while not self.pool.num_free:
            if self._preempt(self.running[-1]) is request:
                return False
        [block] = self.pool.take([], 1)
        step.new_blocks.append((request.row, len(request.blocks), block))
        request.blocks.append(block)
        return True

    def _publish(self, request: Request) -> None:
        block_size = self.capacity.block_size
        num_full = min(request.num_scheduled, len(request.token_ids)) // block_size
        hashes = request.block_hashes(num_full, block_size)
        for index in range(request.num_published, num_full):
            self.pool.publish(request.blocks[index], hashes[index])
        request.num_published = num_full

    def _preempt(self, request: Request) -> Request:
        self._release(request)
        self.add(request)
        self.stats.num_preemptions += 1
        return request

    def _release(self, request: Request) -> None:
        del self.running[bisect.bisect_left(self.running, request)]
        self._free_rows.append(request.row)
        self.pool.release(request.blocks)
        if request.lora and self._loras.release(request.lora):
            self._queue_set_aside()
        request.row, request.blocks, request.num_scheduled = NO_ROW, [], 0
