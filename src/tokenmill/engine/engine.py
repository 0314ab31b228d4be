"""The step loop: keeps the device fed, and settles results as they arrive."""

import math
from collections import deque
from collections.abc import Callable

import msgspec

from tokenmill.core.calls import FIRST_VERSION
from tokenmill.core.config import Watching
from tokenmill.core.errors import WorkerLostError, is_out_of_memory
from tokenmill.core.images import ForgetImage, Image
from tokenmill.core.log import logger
from tokenmill.core.messages import (
    Abort,
    EditedLogits,
    ForgetLora,
    Lora,
    NewRequest,
    Order,
    Report,
    Stats,
    Update,
    Vocabulary,
)
from tokenmill.core.step import EXPORT, NO_TOKEN, POOL, SAMPLE, StepResult
from tokenmill.engine.grammar import GrammarError, Guides
from tokenmill.engine.lanes import Lanes
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import NO_ROW, Request
from tokenmill.engine.routes import share_out_routes
from tokenmill.executor.base import Executor

_POLL_S = 0.002  # for news from other threads
_NO_TOKEN_MESSAGE = (
    "No token could be drawn: the logits are not finite, or the request's options rule out every token. "
    "Check allowed_token_ids, bad_words, min_tokens, grammars and logits processors. "
    "In float16, try bfloat16 or float32."
)


class Engine:
    def __init__(self, executor: Executor, stats: Stats | None = None, watching: Watching | None = None) -> None:
        self._executor = executor
        self._capacity = executor.info.capacity
        self._stats = stats or Stats.at_start(self._capacity)
        self.lanes = Lanes(self._capacity, self._stats, watching or Watching())
        self._requests: dict[int, Request] = {}
        self._in_flight: deque[list[Plan]] = deque()  # by lane
        self._updates: list[Update] = []
        self._guides: Guides | None = None
        self._loras: dict[bytes, Lora] = {}
        self._images: dict[bytes, Image] = {}
        self._compiling: list[Request] = []
        self._weights_salt = b""
        self.is_idle = True  # nothing is in flight
        self.is_held = False  # no step is planned
        self.weight_version = FIRST_VERSION

    @property
    def patience_s(self) -> float | None:
        """How long the engine can wait for a command before its next step. None is for ever."""
        if not self.is_idle:
            return 0
        if self.lanes.talks_to_peers or any(request.guide for request in self._requests.values()):
            return _POLL_S
        return self._executor.patience_s

    def handle(self, command: Order) -> None:
        self.is_idle = False
        match command:
            case NewRequest():
                self._add(command)
            case Abort():
                for request_id in command.ids:
                    if request := self._requests.get(request_id):
                        self._finish(request, command.error)
            case EditedLogits():
                if request := self._requests.get(command.id):
                    request.edited_logits = command.logits
                    request.awaits_logits = False
            case Vocabulary():
                self._guides = Guides(command)
            case Lora():
                self._loras[command.key] = command
            case ForgetLora():
                del self._loras[command.key]
            case Image():
                self._images[command.digest] = command
            case ForgetImage():
                del self._images[command.digest]

    def restart_requests(self, weights_salt: bytes) -> None:
        """Have every request computed again, by the weights that this salt stands for. No step may be in flight."""
        self.lanes.restart_all()
        self._weights_salt = weights_salt
        for request in self._requests.values():
            request.start_over(weights_salt)

    def step(self) -> Report:
        """Launch steps until enough are in flight, then wait for the oldest."""
        self._queue_compiled()
        self._launch()
        self.is_idle = not self._in_flight
        if self._in_flight:
            try:
                results = [self._executor.collect() for _ in self._in_flight[0]]
            except Exception as error:
                self._recover(self._in_flight[0], error)
            else:
                for plan, result in zip(self._in_flight.popleft(), results, strict=True):
                    self._settle(plan, result)
        else:
            self._executor.check()
        return self._report()

    def _report(self) -> Report:
        updates = self._updates
        self._updates = []
        self.lanes.update_gauges()
        self._stats.num_deferred += len(self._compiling)
        return Report(updates, msgspec.structs.replace(self._stats), self.lanes.notes.take(), self.weight_version)

    def _add(self, spec: NewRequest) -> None:
        if spec.embeds_of is not None:
            spec = msgspec.structs.replace(spec, embeds=self._requests[spec.embeds_of].spec.embeds)
        guide = self._guides.make(spec.grammar, spec.output_ids) if self._guides and spec.grammar else None
        lora = self._loras[spec.lora_key] if spec.lora_key else None
        images = {span.digest: self._images[span.digest] for span in spec.spans}
        request = Request(spec, guide, lora, images, self._weights_salt)
        if latest := next(reversed(self._requests.values()), None):
            request.share_hashes_with(latest)
        request.lane = self.lanes.enter(spec)
        self._requests[spec.id] = request
        if guide:  # it joins the queue once its grammar is compiled, so that nobody waits behind it
            self._compiling.append(request)
        else:
            self.lanes.of(request).add(request)

    def _queue_compiled(self) -> None:
        compiling = self._compiling
        self._compiling = []
        for request in compiling:
            if request.is_waiting_for_others() and not request.finished:
                self._compiling.append(request)
            else:
                self.lanes.of(request).add(request)

    def _launch(self) -> None:
        while True:
            if self._in_flight and any(plan.step.awaits_masks for plan in self._in_flight[-1]):
                # Its masks depend on the tokens that the step before it is still drawing.
                if len(self._in_flight) > 1 and self._capacity.num_stages == 1:
                    return
                self._send(self._in_flight[-1], self._send_masks)
            if self.is_held or len(self._in_flight) == self._capacity.max_steps_in_flight:
                return
            num_preemptions = self._stats.num_preemptions
            if plans := self.lanes.plan():
                self._in_flight.append(plans)
                self._send(plans, lambda plan: self._executor.submit(plan.step))
            elif num_preemptions == self._stats.num_preemptions:
                return

    def _send(self, plans: list[Plan], send: Callable[[Plan], None]) -> None:
        try:
            for plan in plans:
                send(plan)
        except Exception as error:
            self._recover(plans, error)

    def _send_masks(self, plan: Plan) -> None:
        step = plan.step
        if not step.awaits_masks:
            return
        first_draws = step.first_draws()
        drafts = dict(zip(step.drafting, self._executor.read_drafts(step.lane), strict=True)) if step.drafting else {}
        masks: dict[int, bytes] = {}
        for item, request in enumerate(plan.requests):
            if request.guide and step.actions[item] == SAMPLE and not request.finished:
                try:
                    masks.update(enumerate(request.guide.masks(drafts.get(item, [])), first_draws[item]))
                except GrammarError as error:
                    self._finish(request, str(error), is_callers_fault=True)
        step.awaits_masks = False
        self._executor.submit_masks(masks, step.lane)

    def _settle(self, plan: Plan, result: StepResult) -> None:
        scheduler = self.lanes.schedulers[plan.step.lane]
        scheduler.step_size.note_success()
        scheduler.cache.moves.note_finished(result.finished_move)
        if scheduler.drafts and plan.requests:
            scheduler.drafts.settle(plan, result)
        for item, scores in result.prompt_scores.items():
            plan.requests[item].prompt_scores += scores
        if result.routes:
            share_out_routes(plan, result)
        first_draws = plan.step.first_draws()
        for item, (request, action) in enumerate(zip(plan.requests, plan.step.actions, strict=True)):
            if request.finished:
                continue
            if action == SAMPLE:
                self._append(request, result, range(first_draws[item], first_draws[item + 1]))
            elif action == EXPORT:
                self._updates.append(Update(request.spec.id, [], logits=result.logits[item]))
            elif action == POOL:
                self._settle_pooled(request, result.pooled[item])

    def _settle_pooled(self, request: Request, pooled: bytes) -> None:
        is_finite = math.isfinite(sum(memoryview(pooled).cast("f")))
        if not is_finite:
            self.lanes.of(request).cache.forget(request)
            if request.has_used_cache:
                self._retry_without_cache(request)
                return
            self._stats.num_corrupted += 1
        update = Update(request.spec.id, [], prefilled=request.prefilled(), finish_reason="stop", pooled=pooled)
        self._updates.append(update)
        self._finish(request)

    def _append(self, request: Request, result: StepResult, draws: range) -> None:
        update = Update(request.spec.id, [], scores=[] if draws[0] in result.scores else None)
        if len(request.token_ids) == request.num_prompt_tokens:
            update.prefilled = request.prefilled()
        for draw in draws:
            token_id = result.token_ids[draw]
            if token_id < 0 or update.finish_reason:
                break
            update.token_ids.append(token_id)
            request.add_token(token_id)
            if update.scores is not None:
                update.scores.append(result.scores[draw])
            if draw in result.candidates:
                update.candidates = [*(update.candidates or ()), result.candidates[draw]]
            if token_id in request.spec.stop_token_ids:
                update.finish_reason = "stop"
            elif len(request.token_ids) == request.max_length:
                update.finish_reason = "length"
        request.num_drawing -= len(draws)
        if request.row != NO_ROW:
            request.num_scheduled -= len(draws) - len(update.token_ids)
        if update.token_ids:
            update.routes = request.routes.take() if request.routes else None
            request.edited_logits = None
            request.is_suspect = False
            self._stats.num_generated_tokens += len(update.token_ids)
            self._updates.append(update)
        if update.finish_reason:
            self._finish(request)
            return
        if request.guide and update.token_ids:
            request.guide.advance(update.token_ids)
        if token_id == NO_TOKEN:
            self.lanes.of(request).cache.forget(request)  # its blocks may hold NaN
            if request.has_used_cache:
                self._retry_without_cache(request)
            else:
                is_callers_fault = request.spec.can_rule_out_everything()
                self._stats.num_corrupted += not is_callers_fault
                self._finish(request, _NO_TOKEN_MESSAGE, is_callers_fault)

    def _retry_without_cache(self, request: Request) -> None:
        """NaN at one position spoils its whole chunk, so it may have come with a prefix that another computed."""
        scheduler = self.lanes.of(request)
        scheduler.cache.host.forget_all()
        scheduler.finish(request)
        second_try = request.second_try()
        self._requests[request.spec.id] = second_try
        scheduler.add(second_try)

    def _finish(self, request: Request, error: str | None = None, is_callers_fault: bool = False) -> None:
        del self._requests[request.spec.id]
        self.lanes.leave(request)
        if request.guide:
            request.guide.cancel()
        if error is not None:
            self._updates.append(
                Update(request.spec.id, [], finish_reason="error", error=error, is_callers_fault=is_callers_fault)
            )

    def _recover(self, plans: list[Plan], error: Exception) -> None:
        """Recompute everyone after a failed step. A request that fails again, alone, is the cause."""
        if isinstance(error, WorkerLostError) or len(plans) > 1:  # several ranks cannot take a step back
            raise error
        [failed] = plans
        step_size = self.lanes.schedulers[0].step_size
        num_tokens_before = step_size.num_tokens
        if is_out_of_memory(error):
            step_size.shrink(sum(failed.step.counts))
        has_shrunk = step_size.num_tokens < num_tokens_before
        if has_shrunk:
            logger.warning("A step ran out of memory. Steps now take %d tokens.", step_size.num_tokens)
        else:
            logger.error("A step with %d requests failed.", len(failed.requests), exc_info=error)
        self._drop_steps_in_flight()
        if not has_shrunk:
            self._blame(failed.requests, error)
        self.lanes.restart_all()

    def _drop_steps_in_flight(self) -> None:
        self._executor.reset()
        self.lanes.schedulers[0].cache.moves.drop_all()
        for [plan] in self._in_flight:
            for request, action in zip(plan.requests, plan.step.actions, strict=True):
                request.num_drawing = 0
                request.num_scored = len(request.prompt_scores)
                if action == EXPORT:
                    request.awaits_logits = False
        self._in_flight.clear()

    def _blame(self, requests: list[Request], error: Exception) -> None:
        for request in requests:
            if request.is_suspect and not request.finished:
                self._finish(request, f"The request failed in the model: {type(error).__name__}: {error}")
                if is_out_of_memory(error):  # it was the request, not the size of the steps
                    self.lanes.of(request).step_size.restore()
            request.is_suspect = True
