"""What LLM, LLMEngine and AsyncLLMEngine share: an engine, and every open request's state on the caller's side."""

import threading
import time
from collections.abc import Iterable
from typing import Protocol

from tokenmill.admission.adapters import Adapters
from tokenmill.admission.pictures import Pictures
from tokenmill.core.calls import Action, Outcome, Repeatable, ResetPrefixCache, Status
from tokenmill.core.errors import EngineDeadError, InvalidRequestError, RequestFailedError
from tokenmill.core.log import configure_logging, logger
from tokenmill.core.messages import Abort, Command, Died, FinishReason, NewRequest, Report, Stats, Update
from tokenmill.core.notes import Notes
from tokenmill.frontend.beams import BeamSearch
from tokenmill.frontend.logits_processors import LogitsProcessors
from tokenmill.frontend.preparer import Preparer
from tokenmill.frontend.request import Request
from tokenmill.frontend.tracing import Tracer
from tokenmill.link.client import STOPPED
from tokenmill.link.starting import runs_in_process, start_engine
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.translate import translate
from tokenmill.text.tokens.tokenizer import Tokenizer, required


class Observer(Protocol):
    """Sees what happens to requests, for metrics."""

    def on_report(self, report: Report, token_gaps_s: list[float]) -> None: ...

    def on_first_token(self, request: Request) -> None: ...

    def on_close(self, request: Request) -> None: ...


class Frontend:
    """Any thread may use the preparer, or wait in `receive` or `call`. The other methods must not overlap."""

    def __init__(self, args: EngineArgs, offline: bool) -> None:
        configure_logging()
        config = translate(args)
        self.config = config
        self._tracer = Tracer(config.traces_endpoint) if config.traces_endpoint else None
        started = start_engine(config, offline)
        self._client, self.info, self.tokenizer, self.parsers, self.sampling_defaults = started
        self.shares_process = runs_in_process(config, offline)  # with the engine
        self.adapters = Adapters(config, self.info)
        self.pictures = Pictures(config, self.info)
        self.preparer = Preparer(config, started, self.adapters, self.pictures)
        if not offline:
            self.preparer.warm_up()
        self.observer: Observer | None = None
        self.stats = Stats.at_start(self.info.capacity)
        self.update_lock = threading.RLock()  # is held while a whole weight update is sent
        self.requests: dict[str, Request] = {}
        self.num_sequences = 0  # that are open. A beam search counts for its width
        self._by_sequence: dict[int, Request] = {}
        self._held: list[Request] | None = None
        self._processors = LogitsProcessors(self._client)
        self._death: Died | None = None

    def submit(self, requests: list[Request]) -> None:
        self.check_alive()
        for request in requests:
            if request.id in self.requests:
                raise InvalidRequestError(f"The request id {request.id!r} is in use. Give a new one.", "request_id")
        for request in requests:
            self.requests[request.id] = request
            self.num_sequences += request.num_places
            self._by_sequence.update(dict.fromkeys(request.samples, request))
        if self._held is None:
            self._send(requests)
        else:
            self._held += requests

    def hold_new(self) -> None:
        """Keep new requests on this side until `release_held`, so that the others can drain."""
        self._held = self._held or []

    def release_held(self) -> None:
        held = self._held or []
        self._held = None
        self._send([request for request in held if not request.finished])

    @property
    def num_draining(self) -> int:
        """The open requests that are not held."""
        return len(self.requests) - sum(not request.finished for request in self._held or ())

    def abort(self, request_ids: Iterable[str]) -> list[Request]:
        """End these requests, and return those that were open."""
        requests = [self.requests[request_id] for request_id in set(request_ids) if request_id in self.requests]
        commands: list[Command] = []
        for request in requests:
            self._close(request, "abort")
            commands.append(Abort(list(request.samples)))
        if commands:
            self._client.send(commands)
        return requests

    def receive(self) -> Report:
        """Wait for the engine's next report."""
        self.check_alive()
        event = self._client.events.get()
        if isinstance(event, Died):
            self._death = self._death or event
            self.check_alive()
        assert isinstance(event, Report)
        return event

    def receive_or_refuse(self) -> Report:
        """For a caller who would wait for ever, since nobody else is there to wake the engine or to send weights."""
        with self.update_lock:
            reason = self.status.why_held
        if reason and not self.has_report:
            raise RequestFailedError(reason)
        return self.receive()

    @property
    def has_report(self) -> bool:
        return not self._client.events.empty()

    def absorb(self, report: Report) -> list[Request]:
        """Apply a report, and return the requests that have an output to show."""
        self.stats = report.stats
        if report.notes:
            self._absorb_notes(report.notes)
        now = time.time()
        changed: dict[str, Request] = {}
        commands: list[Command] = []
        token_gaps_s = []
        for update in report.updates:
            request = self._by_sequence.get(update.id)
            if request is None:
                continue  # it ended here while the engine ran ahead
            if update.logits is not None:
                self._processors.submit(request, update.id, update.logits)
                continue
            if update.token_ids:
                last_token_time = request.samples[update.id].last_token_time
                if last_token_time:
                    token_gaps_s.append(now - last_token_time)
            if update.error is not None:
                commands += self._fail(request, RequestFailedError(update.error, update.is_callers_fault))
            elif isinstance(request, BeamSearch):
                commands += self._advance_search(request, update, now)
            else:
                sample = request.extend(update, now, report.weight_version)
                if sample.finish_reason:
                    commands += self._end_sample(request, update)
            if self.observer and update.prefilled and update.id == request.first_id:
                self.observer.on_first_token(request)
            if request.finished or request.streams:
                changed[request.id] = request
        if commands:
            self._client.send(commands)
        if self.observer:
            self.observer.on_report(report, token_gaps_s)
        return list(changed.values())

    def reset_prefix_cache(self, restarts_requests: bool = False) -> None:
        """Wait until it is done. Any thread may call this."""
        self.call(ResetPrefixCache(bool(restarts_requests)))

    def call(self, action: Action) -> Outcome:
        """Wait until the engine has carried it out. Any thread may call this."""
        outcome = self._client.call(action)
        if outcome.is_lost and isinstance(action, Repeatable):
            outcome = self._client.call(action)
        if outcome.error is None:
            return outcome
        raise InvalidRequestError(outcome.error) if outcome.is_callers_fault else RequestFailedError(outcome.error)

    @property
    def status(self) -> Status:
        return self._client.status

    @property
    def is_ready(self) -> bool:
        """Whether a request would start now, rather than wait for a restart or a trainer."""
        is_up = self.is_alive and self.stats.num_restarting < self.config.engine.parallelism.data
        return is_up and not self.status.why_held

    @property
    def is_alive(self) -> bool:
        return self._death is None

    def require_tokenizer(self) -> Tokenizer:
        return required(self.tokenizer)

    def check_alive(self) -> None:
        if self._death:
            raise EngineDeadError(self._death.message)

    def shut_down(self) -> None:
        self._death = self._death or STOPPED
        self._client.close()
        self.preparer.close()
        if self._tracer:
            self._tracer.close()

    def _send(self, requests: list[Request]) -> None:
        sequences = [sequence for request in requests for sequence in request.sequences]
        lora_commands = self.adapters.introduce(request.adapter for request in requests)
        image_commands = self.pictures.introduce(picture for request in requests for picture in request.pictures)
        self._client.send([*lora_commands, *image_commands, *sequences])

    def _absorb_notes(self, notes: Notes) -> None:
        for sequence_id in notes.preempted:
            if request := self._by_sequence.get(sequence_id):
                request.num_preemptions += 1
        for run in notes.draft_runs:
            if request := self._by_sequence.get(run.id):
                request.draft_runs.append(run)

    def _fail(self, request: Request, error: RequestFailedError) -> list[Abort]:
        request.error = request.error or error  # a logits processor's own error says more than the engine's
        logger.error("Request %r failed: %r", request.id, str(request.error))
        self._close(request, "error")
        return [Abort(list(request.samples))]

    def _end_sample(self, request: Request, update: Update) -> list[Abort]:
        self._forget(update.id)
        request.num_places -= 1
        self.num_sequences -= 1
        if request.finished:
            self._close(request, "stop")
        if update.finish_reason:
            return []
        return [Abort([update.id])]  # a stop string ended it, which the engine cannot see

    def _advance_search(self, search: BeamSearch, update: Update, now: float) -> list[NewRequest]:
        self._forget(update.id)
        next_round = search.advance(update, now)
        self._by_sequence.update({sequence.id: search for sequence in next_round})
        if search.finished:
            self._close(search, "error" if search.error else "stop")
        return next_round

    def _close(self, request: Request, reason: FinishReason) -> None:
        """Let go of a request on this side. The engine is not told."""
        request.close(reason)
        for sequence_id in request.samples:
            self._forget(sequence_id)
        del self.requests[request.id]
        self.num_sequences -= request.num_places
        if self.observer:
            self.observer.on_close(request)
        if self._tracer and not request.is_probe:
            self._tracer.record(request)

    def _forget(self, sequence_id: int) -> None:
        self._by_sequence.pop(sequence_id, None)
        self._processors.forget(sequence_id)
