"""Notes what the steps really did for each request, and preempts those that are meant to be."""

from collections import defaultdict

from tokenmill.core.step import CONTINUE, NO_BLOCK
from tokenmill.engine.scheduler import Scheduler
from tokenmill.link import starting


class Witness:
    def __init__(self, monkeypatch, drafter):
        """It watches the engine of this process that fetches from a peer."""
        self.events = defaultdict(set)  # by sequence id; a beam's are those of its search's first
        self.to_interrupt = set()
        self.num_steps = 0
        self._drafter = drafter
        self._admitted, self._interrupted = set(), set()
        self._received_hashes, self._unclaimed_blocks, self._loaded_blocks = set(), set(), set()
        plan = Scheduler.plan

        def watched_plan(scheduler, num_drafts):
            if not scheduler.consumer:
                return plan(scheduler, num_drafts)
            self._interrupt(scheduler)
            made = plan(scheduler, num_drafts)
            self._note(scheduler, made)
            return made

        monkeypatch.setattr(Scheduler, "plan", watched_plan)
        # An engine with several ranks would otherwise run in a child, out of sight. The ranks still do.
        monkeypatch.setattr(starting, "runs_in_process", lambda *_: True)

    def _interrupt(self, scheduler):
        """Preempt once within the prompt and once within the output. A full cache does too, but whom it hits varies."""
        for request in list(scheduler.running):
            is_decoding = len(request.token_ids) >= request.num_prompt_tokens + 3
            is_due = is_decoding or request.num_scheduled < request.num_prompt_tokens
            if is_due and request.spec.id in self.to_interrupt and (request, is_decoding) not in self._interrupted:
                self._interrupted.add((request, is_decoding))
                scheduler._preempt(request)

    def _note(self, scheduler, plan):
        step, block_size = plan.step, scheduler.capacity.block_size
        self.num_steps += bool(step.rows)
        by_direction = {"from_host": set(), "from_peer": set()}
        for move in step.moves:
            by_direction.get(move.direction, set()).update(move.blocks)
        key_of_block = scheduler.cache.pool._key_by_block
        received = {block: key_of_block[block] for block in by_direction["from_peer"] if block in key_of_block}
        self._loaded_blocks |= by_direction["from_host"]
        self._received_hashes.update(received.values())
        self._unclaimed_blocks.update(received)
        starts = {start.row: start for start in step.new_rows}
        for item, request in enumerate(plan.requests):
            spec = request.spec
            events = self.events[spec.id if spec.queues_as is None else spec.queues_as]
            if step.actions[item] == CONTINUE:
                events.add("chunking")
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
                if block in self._loaded_blocks and block not in received:
                    events.add("host tier")
                    if block_hash in self._received_hashes:
                        events.add("disaggregation")
                elif block in self._unclaimed_blocks and block_hash in self._received_hashes:
                    events.add("disaggregation")
                elif spec.id not in self._admitted and spec.queues_as is None:  # its own blocks would prove little
                    events.add("prefix hits")
            self._unclaimed_blocks.difference_update(*start.blocks)
            self._loaded_blocks.difference_update(*start.blocks)
            if spec.id in self._admitted:
                events.add("preemption")
            self._admitted.add(spec.id)
