"""Keeps an engine running in a child process. When it is lost, a new one takes over its open sequences.

A sequence may have caused the loss. So those that could have been running first take a few tokens each, alone, and the
one that loses another engine there fails. A process that was killed or frozen was likelier hit from outside: then
nobody is tried, unless it happens again before their next token.
"""

import queue
import threading
from typing import get_args

from msgspec.structs import replace

from tokenmill.core.children import Origin
from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import Cause
from tokenmill.core.log import logger
from tokenmill.core.messages import Command, Died, Event, NewRequest, Ready, Report, Sampling, Start, Stats, Update
from tokenmill.engine.step_size import MIN_STEP_TOKENS
from tokenmill.link.client import STOPPED, ProcessClient
from tokenmill.link.journal import Entry, Journal

_MAX_FRUITLESS_STARTS = 3
_STRIKES_FOR_TRIAL = 2
_MAX_TRIAL_TOKENS = 16  # everyone else waits for them
_CLOSE_S = 5


class Supervisor:
    """An EngineClient. Its own thread does the work, so that Ctrl+C cannot leave a restart half done."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._origin = Origin.now()
        self._client, self._journal = ProcessClient(self._origin), Journal()
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._stats, self._num_fruitless = Stats(), 0
        self._is_up = True  # the engine takes commands
        self._suspects: list[Entry] = []  # the last is on trial, and every other sequence is held back
        self._is_trial_fair = True  # no step of an aborted suspect can still be running
        self._thread = threading.Thread(target=self._supervise, name="tokenmill-supervisor", daemon=True)
        self._thread.start()

    def send(self, commands: list[Command]) -> None:
        with self._lock:
            for command in commands:
                self._journal.note_command(command)
                if isinstance(command, Start):
                    self._config = self._first_config = command.config
            if self._is_up:
                self._client.send([each for each in commands if not (self._suspects and isinstance(each, NewRequest))])
                if self._suspects and self._suspects[-1].spec.id not in self._journal.open:
                    self._is_trial_fair = False
                    self._next_trial()
            if not self._is_up or self._suspects:
                self._report([])  # the queue has changed

    def close(self) -> None:
        self._closed.set()
        self._client.close()
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_S)  # it may just have started another child

    def _supervise(self) -> None:
        try:
            event = self._client.receive()
            if isinstance(event, Ready):
                self._stats = Stats.at_start(event.info.capacity)
                self.events.put(event)
                event = self._serve(event.info)
        except Exception as error:
            event = Died.of(error)
        self._client.close()
        self.events.put(STOPPED if self._closed.is_set() else event)

    def _serve(self, info: EngineInfo) -> Died:
        while not self._closed.is_set():
            event = self._client.receive()
            if isinstance(event, Report):
                self._pass_on(event)
            elif isinstance(event, Died) and not self._closed.is_set():
                has_culprit = self._note_loss(event, info)
                if last_death := self._restart(event, info, checks_steps=has_culprit):
                    return last_death
        return STOPPED

    def _pass_on(self, report: Report) -> None:
        with self._lock:
            self._stats, is_acquitted = report.stats, False
            for update in report.updates:
                if self._suspects and update.finish_reason and update.id == (tried := self._suspects[-1]).spec.id:
                    is_acquitted = True
                    self._is_trial_fair |= update.error is None  # steps run in order
                    tried.num_trial_tokens = min(2 * tried.num_trial_tokens, _MAX_TRIAL_TOKENS)
                    num_tokens = len(tried.output_ids) + len(update.token_ids)
                    if update.finish_reason == "length" and num_tokens < tried.spec.max_tokens:
                        update.finish_reason = None
                self._journal.note_update(update)
            if report.updates:
                self._num_fruitless = 0
            self._report(report.updates)
            if is_acquitted:
                self._suspects.pop()
                self._next_trial()

    def _note_loss(self, death: Died, info: EngineInfo) -> bool:
        """Return whether a sequence has failed for it."""
        with self._lock:
            self._is_up, updates = False, []
            logger.error("The engine was lost (%s), and restarts. %s", death.cause, death.message)
            num_tokens = self._config.max_num_batched_tokens or info.capacity.max_step_tokens
            # Several ranks cannot take a step back, to retry a smaller one.
            shrinks = death.cause == "out_of_memory" and num_tokens > MIN_STEP_TOKENS
            if shrinks:
                self._config = replace(self._config, max_num_batched_tokens=max(num_tokens // 2, MIN_STEP_TOKENS))
            elif self._suspects and self._is_trial_fair:
                if death.cause == "out_of_memory":  # it was the request, not the size of the steps
                    self._config = self._first_config
                reason = death.message.strip().rpartition("\n")[2]
                message = f"The request brought the engine down again when it ran alone. {reason}"
                updates.append(Update(self._suspects[-1].spec.id, [], finish_reason="error", error=message))
                self._journal.note_update(updates[0])
            if self._suspects or not self._journal.open:
                self._num_fruitless = 0
            else:
                self._strike(1 if death.cause in ("killed", "frozen") else _STRIKES_FOR_TRIAL, info.capacity.num_rows)
            counts = zip(self._stats.num_restarts, get_args(Cause), strict=True)
            self._stats = replace(
                self._stats, num_running=0, num_waiting=0, cache_usage=0.0,
                num_restarts=tuple(count + (cause == death.cause) for count, cause in counts),
            )  # fmt: skip
            self._suspects, self._is_trial_fair = [], True
            self._report(updates)
        return bool(updates)

    def _strike(self, num_strikes: int, num_rows: int) -> None:
        def place(entry: Entry) -> tuple[bool, int, int]:
            return not entry.output_ids, entry.spec.priority, entry.spec.queues_as or entry.spec.id

        started = sum(bool(entry.output_ids) for entry in self._journal.open.values())
        for entry in sorted(self._journal.open.values(), key=place)[: started + num_rows]:
            entry.num_strikes += num_strikes

    def _restart(self, death: Died, first: EngineInfo, checks_steps: bool) -> Died | None:
        """Start a new engine, or return why that is given up."""
        while self._num_fruitless < _MAX_FRUITLESS_STARTS:
            self._client.close()
            if self._closed.wait(self._num_fruitless):  # the pause lets a card or a port come free
                return STOPPED
            self._num_fruitless += 1
            self._client = ProcessClient(self._origin, limits_start=True)
            if self._closed.is_set():
                return STOPPED
            self._client.send([Start(self._config, self._stats)])
            event = self._client.receive()
            if isinstance(event, Ready) and checks_steps:
                event = self._run_harmless_sequence(event.info) or event
            if isinstance(event, Ready) and _can_replace(event.info, first):
                self._resume()
                return None
            death = event if isinstance(event, Died) else Died("The model has changed, or its context no longer fits.")
            if not self._closed.is_set():
                logger.error("The engine could not be restarted. %s", death.message)
        return Died(f"The engine is given up, after {_MAX_FRUITLESS_STARTS} restarts that did no work. {death.message}")

    def _run_harmless_sequence(self, info: EngineInfo) -> Died | None:
        """If even this loses the engine, it is broken, and would have every request take the blame in turn."""
        harmless = NewRequest(id=-1, token_ids=[0], max_tokens=1, sampling=Sampling())
        self._client.send([harmless if info.can_generate else replace(harmless, pooling="first")])
        while isinstance(event := self._client.receive(), Report) and not event.updates:
            pass
        return event if isinstance(event, Died) else None

    def _resume(self) -> None:
        with self._lock:
            self._is_up, entries = True, self._journal.open.values()
            self._client.send(list(self._journal.standing.values()))
            # The newest first: the others have run before, without harm.
            self._suspects = [entry for entry in entries if entry.num_strikes >= _STRIKES_FOR_TRIAL]
            logger.info("The engine is back, and goes on with %d sequences.", len(entries))
            self._next_trial()

    def _next_trial(self) -> None:
        """Try the last suspect that is still open or, if there is none, let everyone go on."""
        while self._suspects and self._suspects[-1].spec.id not in self._journal.open:
            self._suspects.pop()
        self._client.send(self._suspects[-1].commands(is_trial=True) if self._suspects else self._journal.replay())
        self._report([])

    def _report(self, updates: list[Update]) -> None:
        stats = replace(self._stats, num_restarting=int(not self._is_up or bool(self._suspects)))
        if stats.num_restarting:  # the engine does not know of those that are held back
            stats.num_waiting = max(len(self._journal.open) - stats.num_running, 0)
        self.events.put(Report(updates, stats))


def _can_replace(new: EngineInfo, old: EngineInfo) -> bool:
    return (
        new.max_model_len >= old.max_model_len
        and new.block_layout == old.block_layout
        and new.vocab_size == old.vocab_size
    )
