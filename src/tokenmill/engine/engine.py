"""The step loop: keeps the device fed, and settles results as they arrive."""

import itertools
from collections import deque

import msgspec

from tokenmill.core.log import logger
from tokenmill.core.messages import (
    Abort,
    EditedLogits,
    NewRequest,
    Prefilled,
    Report,
    ResetPrefixCache,
    Stats,
    Update,
)
from tokenmill.core.step import EXPORT, NO_TOKEN, SAMPLE, StepResult
from tokenmill.engine.request import Request
from tokenmill.engine.scheduler import Plan, Scheduler
from tokenmill.executor.base import Executor

_NO_TOKEN_MESSAGE = (
    "No token could be drawn: the logits are not finite, or the request's options rule out every token. "
    "Check allowed_token_ids, bad_words, min_tokens and logits processors; in float16, try bfloat16 or float32."
)


class Engine:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._capacity = executor.info.capacity
        self._stats = Stats()
        self.scheduler = Scheduler(self._capacity, self._stats)
        self._requests: dict[int, Request] = {}
        self._arrivals = itertools.count()
        self._in_flight: deque[Plan] = deque()
        self._updates: list[Update] = []
        self.is_idle = True  # nothing will happen until a command arrives

    def handle(self, command: NewRequest | Abort | EditedLogits | ResetPrefixCache) -> None:
        self.is_idle = False
        match command:
            case NewRequest():
                self._requests[command.id] = Request(command, next(self._arrivals))
                self.scheduler.add(self._requests[command.id])
            case Abort():
                for request in filter(None, map(self._requests.get, command.ids)):
                    self._finish(request, command.error)
            case EditedLogits():
                if waiter := self._requests.get(command.id):
                    waiter.edited_logits, waiter.awaits_logits = command.logits, False
            case ResetPrefixCache():
                self.scheduler.pool.forget_all()

    def step(self) -> Report:
        """Launch steps until enough are in flight, then wait for the oldest."""
        self._launch()
        self.is_idle = not self._in_flight
        if self._in_flight:
            try:
                result = self._executor.collect()
            except Exception as error:
                self._recover(self._in_flight[0], error)
            else:
                self._settle(self._in_flight.popleft(), result)

        updates, self._updates = self._updates, []
        self._stats.num_running = len(self.scheduler.running)
        self._stats.num_waiting = len(self._requests) - self._stats.num_running
        self._stats.cache_usage = 1 - self.scheduler.pool.num_free / self._capacity.num_blocks
        return Report(updates, msgspec.structs.replace(self._stats))

    def _launch(self) -> None:
        while len(self._in_flight) < self._capacity.max_steps_in_flight:
            num_preemptions = self._stats.num_preemptions
            if plan := self.scheduler.plan():
                self._in_flight.append(plan)
                try:
                    self._executor.submit(plan.step)
                except Exception as error:
                    self._recover(plan, error)
            elif num_preemptions == self._stats.num_preemptions:
                break

    def _settle(self, plan: Plan, result: StepResult) -> None:
        for item, scores in result.prompt_scores.items():
            plan.requests[item].prompt_scores += scores
        for item, (request, action) in enumerate(zip(plan.requests, plan.step.actions, strict=True)):
            if request.finished:
                continue
            if action == SAMPLE:
                self._append(request, result, item)
            elif action == EXPORT:
                self._updates.append(Update(request.spec.id, [], logits=result.logits[item]))

    def _append(self, request: Request, result: StepResult, item: int) -> None:
        token_id = result.token_ids[item]
        if token_id == NO_TOKEN:
            self.scheduler.pool.forget(request.blocks)  # they may hold NaN
            self._finish(request, _NO_TOKEN_MESSAGE)
            return
        update = Update(request.spec.id, [token_id])
        if item in result.scores:
            update.scores = [result.scores[item]]
        if len(request.token_ids) == request.num_prompt_tokens:
            update.prefilled = Prefilled(request.num_cached_tokens, request.queued_s or 0.0, request.prompt_scores)
        request.token_ids.append(token_id)
        request.num_drawing -= 1
        request.edited_logits = None
        request.is_suspect = False
        self._stats.num_generated_tokens += 1
        if token_id in request.stop_token_ids:
            update.finish_reason = "stop"
        elif len(request.token_ids) == request.max_length:
            update.finish_reason = "length"
        if update.finish_reason:
            self._finish(request)
        self._updates.append(update)

    def _finish(self, request: Request, error: str | None = None) -> None:
        del self._requests[request.spec.id]
        self.scheduler.finish(request)
        if error is not None:
            self._updates.append(Update(request.spec.id, [], finish_reason="error", error=error))

    def _recover(self, failed: Plan, error: Exception) -> None:
        """Recompute everyone after a failed step. A request that fails again, alone, is the cause."""
        logger.error("A step with %d requests failed.", len(failed.requests), exc_info=error)
        self._executor.reset()
        for plan in self._in_flight:
            for request, action in zip(plan.requests, plan.step.actions, strict=True):
                request.num_drawing = 0
                request.num_scored = len(request.prompt_scores)
                if action == EXPORT:
                    request.awaits_logits = False
        self._in_flight.clear()
        for request in failed.requests:
            if request.is_suspect and not request.finished:
                self._finish(request, f"The request failed in the model: {type(error).__name__}: {error}")
            request.is_suspect = True
        self.scheduler.restart_all()
