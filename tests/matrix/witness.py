"""Notes what the steps really did for each request, and preempts those that are meant to be."""

from collections import defaultdict

from tokenmill.core.step import CONTINUE, NO_BLOCK
from tokenmill.engine.lanes import Lanes


class Witness:
    def __init__(self, monkeypatch, drafter):
        """It watches the engine of this process that fetches from a peer."""
        self.events = defaultdict(set)  # by sequence id; a beam's are those of its search's first
        self.to_interrupt = set()
        self.num_steps = 0
        self._drafter = drafter
        self._admitted, self._interrupted = set(), set()
        self._received_hashes = set()
        self._unclaimed_blocks, self._loaded_blocks = defaultdict(set), defaultdict(set)  # by lane
        plan = Lanes.plan

        def watched_plan(lanes):
            if not lanes.schedulers[0].consumer:
                return plan(lanes)
            for scheduler in lanes.schedulers:
                self._interrupt(scheduler)
            plans = plan(lanes)
            num_busy = sum(bool(each.requests) for each in plans)
            self.num_steps += bool(num_busy)
            for each in plans:
                self._note(lanes.schedulers[each.step.lane], each, meets_other_lanes=num_busy > 1)
            return plans

        monkeypatch.setattr(Lanes, "plan", watched_plan)

    def _interrupt(self, scheduler):
        """Preempt once within the prompt and once within the output. A full cache does too, but whom it hits varies."""
        for request in list(scheduler.running):
            is_decoding = len(request.token_ids) >= request.num_prompt_tokens + 3
            is_due = is_decoding or request.num_scheduled < request.num_prompt_tokens
            if is_due and request.spec.id in self.to_interrupt and (request, is_decoding) not in self._interrupted:
                self._interrupted.add((request, is_decoding))
                scheduler._preempt(request)

    def _note(self, scheduler, plan, meets_other_lanes):
        step, block_size = plan.step, scheduler.capacity.block_size
        unclaimed, loaded = self._unclaimed_blocks[step.lane], self._loaded_blocks[step.lane]
        by_direction = {"from_host": set(), "from_peer": set()}
        for move in step.moves:
            by_direction.get(move.direction, set()).update(move.blocks)
        key_of_block = scheduler.cache.pool._key_by_block
        received = {block: key_of_block[block] for block in by_direction["from_peer"] if block in key_of_block}
        loaded.update(by_direction["from_host"])
        self._received_hashes.update(received.values())
        unclaimed.update(received)
        starts = {start.row: start for start in step.new_rows}
        for item, request in enumerate(plan.requests):
            spec = request.spec
            events = self.events[spec.id if spec.queues_as is None else spec.queues_as]
            if step.actions[item] == CONTINUE:
                events.add("chunking")
            if meets_other_lanes:
                events.add("lanes")
            if item in step.drafting:
                events.add(self._drafter)
            if (start := starts.get(step.rows[item])) is None:
                continue
            count = start.num_computed // block_size
            for block, block_hash in zip(
                start.blocks[0][:count], request.block_hashes(count, block_size), strict=False
            ):
                if block == NO_BLOCK:
                    continue
                if block in loaded and block not in received:
                    events.add("host tier")
                    if block_hash in self._received_hashes:
                        events.add("disaggregation")
                elif block in unclaimed and block_hash in self._received_hashes:
                    events.add("disaggregation")
                elif spec.id not in self._admitted and spec.queues_as is None:  # its own blocks would prove little
                    events.add("prefix hits")
            unclaimed.difference_update(*start.blocks)
            loaded.difference_update(*start.blocks)
            if spec.id in self._admitted:
                events.add("preemption")
            self._admitted.add(spec.id)
