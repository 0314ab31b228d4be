"""The step loop: keeps the device fed, and settles results as they arrive."""

import math
import time
from collections import deque
from collections.abc import Callable

import msgspec

from tokenmill.core.errors import WorkerLostError, is_out_of_memory
from tokenmill.core.log import logger
from tokenmill.core.messages import (
    Abort,
    EditedLogits,
    ForgetLora,
    Lora,
    NewRequest,
    Order,
    Report,
    ResetPrefixCache,
    Stats,
    Update,
    Vocabulary,
)
from tokenmill.core.step import DISCARDED, EXPORT, NO_TOKEN, POOL, SAMPLE, StepResult
from tokenmill.engine.grammar import GrammarError, Guides
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import NO_ROW, Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.executor.base import Executor

_POLL_S = 0.002  # for news from other threads
_NO_TOKEN_MESSAGE = (
    "No token could be drawn: the logits are not finite, or the request's options rule out every token. "
    "Check allowed_token_ids, bad_words, min_tokens, grammars and logits processors. "
    "In float16, try bfloat16 or float32."
)


class Engine:
    def __init__(self, executor: Executor, stats: Stats | None = None) -> None:
        self._executor = executor
        self._capacity = executor.info.capacity
        self._stats = stats or Stats.at_start(self._capacity)
        self._settled_at = 0.0
        self.scheduler = Scheduler(self._capacity, self._stats)
        self._requests: dict[int, Request] = {}
        self._in_flight: deque[Plan] = deque()
        self._updates: list[Update] = []
        self._guides: Guides | None = None
        self._loras: dict[bytes, Lora] = {}
        self._compiling: list[Request] = []
        self.is_idle = True  # nothing is in flight

    @property
    def patience_s(self) -> float | None:
        """How long the engine can wait for a command before its next step. None is for ever."""
        if not self.is_idle:
            return 0
        has_peers = self.scheduler.producer or (self.scheduler.consumer and self.scheduler.consumer.fetches)
        return (
            _POLL_S if has_peers or any(each.guide for each in self._requests.values()) else self._executor.patience_s
        )

    def handle(self, command: Order) -> None:
        self.is_idle = False
        match command:
            case NewRequest():
                self._add(command)
            case Abort():
                for request in filter(None, map(self._requests.get, command.ids)):
                    self._finish(request, command.error)
            case EditedLogits():
                if waiter := self._requests.get(command.id):
                    waiter.edited_logits, waiter.awaits_logits = command.logits, False
            case Vocabulary():
                self._guides = Guides(command)
            case Lora():
                self._loras[command.key] = command
            case ForgetLora():
                del self._loras[command.key]
            case ResetPrefixCache():
                self.scheduler.forget_prefixes()

    def step(self) -> Report:
        """Launch steps until enough are in flight, then wait for the oldest."""
        self._queue_compiled()
        self._launch()
        self.is_idle = not self._in_flight
        if self._in_flight:
            try:
                result = self._executor.collect()
            except Exception as error:
                self._recover(self._in_flight[0], error)
            else:
                self._settle(self._in_flight.popleft(), result)
        else:
            self._executor.check()

        updates, self._updates = self._updates, []
        self._stats.num_running = len(self.scheduler.running)
        self._stats.num_waiting = len(self._requests) - self._stats.num_running
        self._stats.cache_usage = 1 - self.scheduler.pool.num_free / self._capacity.num_blocks
        return Report(updates, msgspec.structs.replace(self._stats))

    def _add(self, spec: NewRequest) -> None:
        if spec.embeds_of is not None:
            spec = msgspec.structs.replace(spec, embeds=self._requests[spec.embeds_of].spec.embeds)
        guide = self._guides.make(spec.grammar, spec.output_ids) if self._guides and spec.grammar else None
        lora = self._loras[spec.lora_key] if spec.lora_key else None
        request = self._requests[spec.id] = Request(spec, guide, lora)
        if guide:  # it joins the queue once its grammar is compiled, so that nobody waits behind it
            self._compiling.append(request)
        else:
            self.scheduler.add(request)

    def _queue_compiled(self) -> None:
        compiling, self._compiling = self._compiling, []
        for request in compiling:
            if request.is_waiting_for_others() and not request.finished:
                self._compiling.append(request)
            else:
                self.scheduler.add(request)

    def _launch(self) -> None:
        while True:
            if self._in_flight and self._in_flight[-1].step.awaits_masks:
                if len(self._in_flight) > 1 and self._capacity.num_stages == 1:  # they depend on tokens being drawn
                    return
                self._send(self._in_flight[-1], self._send_masks)
            if len(self._in_flight) == self._capacity.max_steps_in_flight:
                return
            num_preemptions = self._stats.num_preemptions
            if plan := self.scheduler.plan():
                self._in_flight.append(plan)
                self._send(plan, lambda plan: self._executor.submit(plan.step))
            elif num_preemptions == self._stats.num_preemptions:
                return

    def _send(self, plan: Plan, send: Callable[[Plan], None]) -> None:
        try:
            send(plan)
        except Exception as error:
            self._recover(plan, error)

    def _send_masks(self, plan: Plan) -> None:
        step, first_draws = plan.step, plan.step.first_draws()
        drafts = dict(zip(step.drafting, self._executor.read_drafts(), strict=True)) if step.drafting else {}
        masks: dict[int, bytes] = {}
        for item, request in enumerate(plan.requests):
            if request.guide and step.actions[item] == SAMPLE and not request.finished:
                try:
                    masks.update(enumerate(request.guide.masks(drafts.get(item, [])), first_draws[item]))
                except GrammarError as error:
                    self._finish(request, str(error), is_callers_fault=True)
        step.awaits_masks = False
        self._executor.submit_masks(masks)

    def _settle(self, plan: Plan, result: StepResult) -> None:
        self.scheduler.step_size.note_success()
        for reader, block in zip(plan.readers, result.blocks, strict=True):
            reader(block)
        if self.scheduler.draft_length and plan.requests:
            self._count_drafts(plan, result)
        for item, scores in result.prompt_scores.items():
            plan.requests[item].prompt_scores += scores
        first_draws = plan.step.first_draws()
        for item, (request, action) in enumerate(zip(plan.requests, plan.step.actions, strict=True)):
            if request.finished:
                continue
            if action == SAMPLE:
                self._append(request, result, range(first_draws[item], first_draws[item + 1]))
            elif action == EXPORT:
                self._updates.append(Update(request.spec.id, [], logits=result.logits[item]))
            elif action == POOL:
                pooled = result.pooled[item]
                if math.isfinite(sum(memoryview(pooled).cast("f"))) or not self._retry(request):
                    self._updates.append(Update(request.spec.id, [], None, request.prefilled(), "stop", pooled=pooled))
                    self._finish(request)

    def _count_drafts(self, plan: Plan, result: StepResult) -> None:
        assert self.scheduler.draft_length
        step, stats, first_draws, now = plan.step, self._stats, plan.step.first_draws(), time.perf_counter()
        num_accepted = [
            step.num_drafts - result.token_ids[first_draws[item] : first_draws[item + 1]].count(DISCARDED)
            for item in step.drafting
            if not plan.requests[item].finished
        ]
        self.scheduler.draft_length.observe(step, now - max(self._settled_at, plan.made_at), num_accepted)
        self._settled_at = now
        stats.num_draft_runs += len(num_accepted)
        stats.num_draft_tokens += len(num_accepted) * step.num_drafts
        stats.num_accepted_at = tuple(
            total + sum(count > place for count in num_accepted) for place, total in enumerate(stats.num_accepted_at)
        )

    def _append(self, request: Request, result: StepResult, draws: range) -> None:
        update = Update(request.spec.id, [], [] if draws[0] in result.scores else None)
        if len(request.token_ids) == request.num_prompt_tokens:
            update.prefilled = request.prefilled()
        for draw in draws:
            if (token_id := result.token_ids[draw]) < 0 or update.finish_reason:
                break
            update.token_ids.append(token_id)
            request.token_ids.append(token_id)
            if update.scores is not None:
                update.scores.append(result.scores[draw])
            if token_id in request.stop_token_ids:
                update.finish_reason = "stop"
            elif len(request.token_ids) == request.max_length:
                update.finish_reason = "length"
        request.num_drawing -= len(draws)
        if request.row != NO_ROW:
            request.num_scheduled -= len(draws) - len(update.token_ids)
        if update.token_ids:
            request.edited_logits, request.is_suspect = None, False
            self._stats.num_generated_tokens += len(update.token_ids)
            self._updates.append(update)
        if update.finish_reason:
            self._finish(request)
            return
        if request.guide and update.token_ids:
            request.guide.advance(update.token_ids)
        if token_id == NO_TOKEN and not self._retry(request):
            self._finish(request, _NO_TOKEN_MESSAGE, request.spec.can_rule_out_everything())

    def _retry(self, request: Request) -> bool:
        """Withdraw the blocks of a request that met NaN, and return whether it gets a second try."""
        # NaN at one position spoils its whole chunk, so it may have come with a prefix that another request computed.
        self.scheduler.pool.forget(request.blocks)
        if request.has_used_cache:
            self.scheduler.host.forget_all()
            self.scheduler.finish(request)
            self._requests[request.spec.id] = request.second_try()
            self.scheduler.add(self._requests[request.spec.id])
        return request.has_used_cache

    def _finish(self, request: Request, error: str | None = None, is_callers_fault: bool = False) -> None:
        del self._requests[request.spec.id]
        self.scheduler.finish(request)
        if request.guide:
            request.guide.cancel()
        if error is not None:
            self._updates.append(
                Update(request.spec.id, [], finish_reason="error", error=error, is_callers_fault=is_callers_fault)
            )

    def _recover(self, failed: Plan, error: Exception) -> None:
        """Recompute everyone after a failed step. A request that fails again, alone, is the cause."""
        if isinstance(error, WorkerLostError):
            raise error
        shrinks = is_out_of_memory(error) and self.scheduler.step_size.shrink(sum(failed.step.counts))
        if shrinks:
            logger.warning("A step ran out of memory. Steps now take %d tokens.", self.scheduler.step_size.num_tokens)
        else:
            logger.error("A step with %d requests failed.", len(failed.requests), exc_info=error)
        self._executor.reset()
        for plan in self._in_flight:
            for request, action in zip(plan.requests, plan.step.actions, strict=True):
                request.num_drawing = 0
                request.num_scored = len(request.prompt_scores)
                if action == EXPORT:
                    request.awaits_logits = False
        self._in_flight.clear()
        for request in () if shrinks else failed.requests:
            if request.is_suspect and not request.finished:
                self._finish(request, f"The request failed in the model: {type(error).__name__}: {error}")
                if is_out_of_memory(error):  # it was the request, not the size of the steps
                    self.scheduler.step_size.restore()
            request.is_suspect = True
        self.scheduler.restart_all()
