"""Keeps an engine running in a child process. When it is lost, a new one takes over its open sequences.

A sequence may have caused the loss. So those that could have been running are suspects, and each first has a trial:
it takes a few tokens, alone. One that loses another engine in its trial fails. A process that was killed or frozen was
likelier hit from outside: then nobody is tried, unless it happens again before their next token.
"""

import queue
import threading
from typing import get_args

from msgspec.structs import replace

from tokenmill.core.calls import (
    FIRST_VERSION,
    Action,
    Call,
    Outcome,
    Reply,
    ResetPrefixCache,
    StartProfile,
    Status,
    StopProfile,
)
from tokenmill.core.children import Origin
from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import Cause
from tokenmill.core.log import logger
from tokenmill.core.messages import (
    Command,
    Died,
    Event,
    NewRequest,
    Pool,
    Ready,
    Report,
    Sampling,
    Start,
    Stats,
    Update,
)
from tokenmill.core.notes import Notes
from tokenmill.engine.step_size import MIN_STEP_TOKENS
from tokenmill.link.calls import Calls
from tokenmill.link.client import STOPPED, ProcessClient
from tokenmill.link.journal import Entry, Journal
from tokenmill.link.publisher import Publisher, start_publisher

_MAX_FRUITLESS_STARTS = 3
_STRIKES_FOR_TRIAL = 2
_MAX_TRIAL_TOKENS = 16  # everyone else waits for them
_CLOSE_S = 5


class Supervisor:
    """An EngineClient. Its own thread does the work, so that Ctrl+C cannot leave a restart half done."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._origin = Origin.now()
        self._client = ProcessClient(self._origin)
        self._journal = Journal()
        self._calls = Calls()
        self._deferred: list[Call] = []  # they wait for a restart
        self._is_wanted = threading.Event()  # by such a call
        self._publisher: Publisher | None = None
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._stats = Stats()
        self._weight_version = FIRST_VERSION
        self._num_fruitless_starts = 0  # since an engine last did any work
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
                    self._first_config = command.config
                    self._config = command.config
                    self._publisher = start_publisher(command.config)
            if self._is_up:
                if self._suspects:  # new sequences wait in the journal
                    commands = [command for command in commands if not isinstance(command, NewRequest)]
                self._client.send(commands)
                if self._is_suspect_closed():
                    self._is_trial_fair = False
                    self._next_trial()
            if not self._is_up or self._suspects:
                self._report([])  # the queue has changed

    def call(self, action: Action) -> Outcome:
        with self._lock:
            call, done = self._calls.open(action)
            if self._is_up:
                self._client.send([call])
            elif isinstance(action, ResetPrefixCache | StartProfile | StopProfile):
                self._calls.answer_for_lost_engine(except_ids=[each.id for each in self._deferred])
            else:
                self._deferred.append(call)
                self._is_wanted.set()
        return done.result()

    @property
    def status(self) -> Status:
        return self._calls.status

    def close(self) -> None:
        self._closed.set()
        self._is_wanted.set()
        self._client.close()
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_S)  # it may just have started another child

    def _supervise(self) -> None:
        try:
            event = self._receive()
            if isinstance(event, Ready):
                self._stats = Stats.at_start(event.info.capacity)
                self.events.put(event)
                event = self._serve(event.info)
        except Exception as error:
            event = Died.of(error)
        assert isinstance(event, Died)
        death = STOPPED if self._closed.is_set() else event
        self._client.close()
        self._calls.close(death)
        if self._publisher:
            self._publisher.see(death)
            self._publisher.close()
        self.events.put(death)

    def _receive(self) -> Event | Reply:
        event = self._client.receive()
        if self._publisher:
            self._publisher.see(event)
        return event

    def _serve(self, info: EngineInfo) -> Died:
        while not self._closed.is_set():
            event = self._receive()
            if isinstance(event, Report):
                self._pass_on(event)
            elif isinstance(event, Reply):
                self._journal.note_call(self._calls.action_of(event), event.outcome)
                self._calls.answer(event)
            elif isinstance(event, Died) and not self._closed.is_set():
                has_culprit = self._note_loss(event, info)
                last_death = self._restart(event, info, checks_steps=has_culprit)
                if last_death:
                    return last_death
        return STOPPED

    def _pass_on(self, report: Report) -> None:
        with self._lock:
            self._stats = report.stats
            is_acquitted = False
            for update in report.updates:
                if self._suspects and update.finish_reason and update.id == self._suspects[-1].spec.id:
                    self._end_trial(self._suspects[-1], update)
                    is_acquitted = True
                self._journal.note_update(update)
            if report.updates:
                self._num_fruitless_starts = 0
            self._weight_version = report.weight_version
            self._report(report.updates, report.notes)
            if is_acquitted:
                self._suspects.pop()
                self._next_trial()

    def _end_trial(self, suspect: Entry, update: Update) -> None:
        if update.error is None:  # steps run in order, so those of earlier suspects are over too
            self._is_trial_fair = True
        suspect.num_trial_tokens = min(2 * suspect.num_trial_tokens, _MAX_TRIAL_TOKENS)
        num_tokens = len(suspect.output_ids) + len(update.token_ids)
        if update.finish_reason == "length" and num_tokens < suspect.spec.max_tokens:
            update.finish_reason = None  # it has reached only the trial's limit

    def _note_loss(self, death: Died, info: EngineInfo) -> bool:
        """Return whether a sequence has failed for it."""
        with self._lock:
            self._is_up = False
            self._calls.answer_for_lost_engine(except_ids=())
            logger.error("The engine was lost (%s), and restarts. %s", death.cause, death.message)
            updates = []
            max_step_tokens = self._config.max_num_batched_tokens or info.capacity.max_step_tokens
            if death.cause == "out_of_memory" and max_step_tokens > MIN_STEP_TOKENS:
                # A single rank retries with smaller steps by itself. Several can do so only by a restart.
                halved = max(max_step_tokens // 2, MIN_STEP_TOKENS)
                self._config = replace(self._config, max_num_batched_tokens=halved)
            elif self._suspects and self._is_trial_fair:
                updates.append(self._fail_suspect(death))

            if self._suspects or not self._journal.open:
                self._num_fruitless_starts = 0
            else:
                self._strike(death.cause, info.capacity.num_rows)
            self._stats = _after_loss(self._stats, death.cause)
            self._suspects = []
            self._is_trial_fair = True
            self._report(updates)
        return bool(updates)

    def _fail_suspect(self, death: Died) -> Update:
        if death.cause == "out_of_memory":  # it was the request, not the size of the steps
            self._config = self._first_config
        last_line = death.message.strip().rpartition("\n")[2]
        message = f"The request brought the engine down again when it ran alone. {last_line}"
        update = Update(self._suspects[-1].spec.id, [], finish_reason="error", error=message)
        self._journal.note_update(update)
        return update

    def _strike(self, cause: Cause, num_rows: int) -> None:
        """Mark the sequences that could have been running: those with output, and the head of the queue."""

        def queue_order(entry: Entry) -> tuple[bool, int, int]:
            return not entry.output_ids, entry.spec.priority, entry.spec.queues_as or entry.spec.id

        num_strikes = 1 if cause in ("killed", "frozen") else _STRIKES_FOR_TRIAL
        entries = sorted(self._journal.open.values(), key=queue_order)
        num_started = sum(1 for entry in entries if entry.output_ids)
        for entry in entries[: num_started + num_rows]:
            entry.num_strikes += num_strikes

    def _restart(self, death: Died, first_info: EngineInfo, checks_steps: bool) -> Died | None:
        """Start a new engine, or return why that is given up."""
        while self._num_fruitless_starts < _MAX_FRUITLESS_STARTS:
            self._client.close()
            if self.status.asleep:  # the memory that a start needs is the trainer's until it wakes the engine
                self._is_wanted.wait()
            pause_s = self._num_fruitless_starts  # it lets a card or a port come free
            if self._closed.wait(pause_s):
                return STOPPED
            self._num_fruitless_starts += 1
            self._client = ProcessClient(self._origin, limits_start=True)
            if self._closed.is_set():
                return STOPPED
            self._client.send([Start(self._config, self._stats)])
            event = self._receive()
            if isinstance(event, Ready) and event.info.file_stamps != first_info.file_stamps:
                return _refuse_changed_files(event.info.file_stamps, first_info.file_stamps)
            if isinstance(event, Ready) and checks_steps:
                failure = self._run_harmless_sequence(event.info)
                if failure:
                    event = failure
            if isinstance(event, Ready) and _can_replace(event.info, first_info):
                failure = self._restore()
                if failure is None:
                    self._resume()
                    return None
                event = failure
            death = event if isinstance(event, Died) else Died("The model has changed, or its context no longer fits.")
            if not self._closed.is_set():
                logger.error("The engine could not be restarted. %s", death.message)
        return Died(f"The engine is given up, after {_MAX_FRUITLESS_STARTS} restarts that did no work. {death.message}")

    def _run_harmless_sequence(self, info: EngineInfo) -> Died | None:
        """If even this loses the engine, it is broken, and would have every request take the blame in turn."""
        harmless = NewRequest(id=-1, token_ids=[0], max_tokens=1, sampling=Sampling())
        if not info.can_generate:
            harmless = replace(harmless, pool=Pool("first"))
        self._client.send([harmless])
        event = self._receive()
        while isinstance(event, Report) and not event.updates:
            event = self._receive()
        return event if isinstance(event, Died) else None

    def _restore(self) -> Died | None:
        """Give the new engine the weights and the state of the lost one."""
        action = self._journal.restoration(self.status)
        if action is None:
            return None
        self._client.send([Call(-1, action)])
        event = self._receive()
        while isinstance(event, Report):
            event = self._receive()
        if isinstance(event, Reply):
            self._journal.note_call(action, event.outcome)
            self._calls.status = event.status
        return event if isinstance(event, Died) else None

    def _resume(self) -> None:
        with self._lock:
            self._is_up = True
            self._client.send([*self._journal.setup.values(), *self._deferred])
            self._deferred = []
            self._is_wanted.clear()
            entries = self._journal.open.values()
            # The newest is tried first: the others have run before, without harm.
            self._suspects = [entry for entry in entries if entry.num_strikes >= _STRIKES_FOR_TRIAL]
            logger.info("The engine is back, and goes on with %d sequences.", len(entries))
            self._next_trial()

    def _next_trial(self) -> None:
        """Try the last suspect that is still open or, if there is none, let everyone go on."""
        while self._is_suspect_closed():
            self._suspects.pop()
        if self._suspects:
            self._client.send(self._suspects[-1].trial_commands())
        else:
            self._client.send(self._journal.replay())
        self._report([])

    def _is_suspect_closed(self) -> bool:
        """Whether the sequence whose turn it is has ended or been aborted."""
        return bool(self._suspects) and self._suspects[-1].spec.id not in self._journal.open

    def _report(self, updates: list[Update], notes: Notes | None = None) -> None:
        is_restarting = not self._is_up or bool(self._suspects)
        stats = replace(self._stats, num_restarting=int(is_restarting))
        if is_restarting:  # the engine does not know of those that are held back
            stats.num_waiting = max(len(self._journal.open) - stats.num_running, 0)
        self.events.put(Report(updates, stats, notes, self._weight_version))


def _after_loss(stats: Stats, cause: Cause) -> Stats:
    num_restarts = list(stats.num_restarts)
    num_restarts[get_args(Cause).index(cause)] += 1
    idle = replace(stats, num_running=0, num_waiting=0, num_deferred=0, num_fetching=(0, 0, 0), cache_usage=0.0)
    return replace(idle, num_restarts=tuple(num_restarts))


def _refuse_changed_files(new: dict[str, str], old: dict[str, str]) -> Died:
    name, _ = min(new.items() ^ old.items())
    return Died(
        f"The engine was lost, and is not restarted: the model's {name} has changed since the first start, so open "
        "requests would go on with other weights. Start again to serve the new files."
    )


def _can_replace(new: EngineInfo, old: EngineInfo) -> bool:
    return (
        new.max_model_len >= old.max_model_len
        and new.block_layouts == old.block_layouts
        and new.vocab_size == old.vocab_size
    )
