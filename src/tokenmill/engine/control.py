"""Carries out calls: pauses, sleep and weight updates. Nothing is served from weights that are not whole."""

import hashlib
import secrets
from collections.abc import Callable

from msgspec.structs import replace

from tokenmill.core.calls import (
    ALL_MEMORY,
    FIRST_VERSION,
    Action,
    Call,
    CheckWeights,
    FailUpdate,
    FinishUpdate,
    FromTrainer,
    InFolder,
    JoinTrainer,
    LeaveTrainer,
    LoadWeights,
    Memory,
    NameVersion,
    Outcome,
    Pause,
    Reply,
    ResetPrefixCache,
    Restore,
    Resume,
    RunOnWorkers,
    Sleep,
    StartUpdate,
    Status,
    Wake,
)
from tokenmill.core.log import logger
from tokenmill.core.messages import Report
from tokenmill.engine.engine import Engine
from tokenmill.executor.base import Executor


class Control:
    def __init__(self, engine: Engine, executor: Executor, send: Callable[[Report], None]) -> None:
        self._engine = engine
        self._executor = executor
        self._send = send
        self._status = Status()
        self._missing: set[str] = set()  # tensors that hold nothing, or a part of an update that failed
        self._awaited: list[str] = []
        self._written: set[str] = set()  # by the open update
        self._has_trainer = False

    def carry_out(self, call: Call) -> Reply:
        outcome = self._carry_out(call.action)
        self._change(lacking=_describe(self._missing.union(self._awaited)))
        self._engine.is_held = self._status.why_held is not None
        return Reply(call.id, outcome, self._status)

    def _carry_out(self, action: Action) -> Outcome:
        match action:
            case ResetPrefixCache():
                self._forget_cache(action.restarts_requests)
            case Pause():
                self._settle()
                self._change(is_paused=True)
            case Resume():
                self._change(is_paused=False)
            case Sleep():
                return self._sleep(action)
            case Wake():
                return self._wake(action)
            case StartUpdate():
                return self._start_update(action)
            case LoadWeights():
                return self._load(action)
            case FailUpdate():
                self._fail_update()
            case FinishUpdate():
                return self._finish_update(action)
            case NameVersion():
                self._name_weights(action.version, are_new=False)
            case RunOnWorkers():
                return self._run_on_workers(action)
            case Restore():
                return self._restore(action)
            case JoinTrainer() | LeaveTrainer():
                self._settle()
                outcome = self._executor.call(action)
                self._has_trainer = isinstance(action, JoinTrainer) and not outcome.error
                self._change(has_trainer=self._has_trainer)
                return outcome
            case _:
                return self._executor.call(action)
        return Outcome()

    def _change(self, **fields: object) -> None:
        self._status = replace(self._status, **fields)

    def _settle(self) -> None:
        """Plan no more steps, and wait for those in flight."""
        self._engine.is_held = True
        while not self._engine.is_idle:
            self._send(self._engine.step())

    def _forget_cache(self, restarts_requests: bool) -> None:
        if restarts_requests:
            self._settle()
            self._engine.restart_requests(self._status.cache_salt)
        self._engine.lanes.forget_prefixes()

    def _sleep(self, action: Sleep) -> Outcome:
        self._forget_cache(restarts_requests=True)
        outcome = self._executor.call(action)
        self._missing.update(outcome.written)
        self._change(
            is_paused=True,
            asleep=_in_order({*self._status.asleep, *action.memory}),
            has_dropped_weights=self._status.has_dropped_weights or action.drops_weights,
        )
        return outcome

    def _wake(self, action: Wake) -> Outcome:
        self._settle()
        outcome = self._executor.call(action)
        if not outcome.error:
            asleep = _in_order(set(self._status.asleep).difference(action.memory))
            has_dropped_weights = self._status.has_dropped_weights and "weights" in asleep
            self._change(asleep=asleep, is_paused=bool(asleep), has_dropped_weights=has_dropped_weights)
        return outcome

    def _start_update(self, action: StartUpdate) -> Outcome:
        if "weights" in self._status.asleep:
            return _refuse("The weights are asleep. Call wake_up with the tag weights first.")
        if action.needs_trainer and not self._has_trainer:
            return _refuse("A restart has lost the trainer's group. Call init_weight_transfer_engine again.")
        self._settle()
        self._end_update(has_failed=True)  # if one is open, its sender has gone
        self._change(update="open")
        return self._executor.call(action)

    def _load(self, action: LoadWeights) -> Outcome:
        """Ranks hold different tensors, so all must agree before any writes."""
        weights = action.weights
        if not self._status.update or "weights" in self._status.asleep:
            outcome = _refuse("No weight update is open. Wake the weights, and call start_weight_update first.")
        else:
            outcome = self._executor.call(CheckWeights(weights if isinstance(weights, InFolder) else weights.forms))
        if not outcome.error:
            outcome = self._executor.call(action)
            self._note_writes(outcome)
        elif isinstance(weights, FromTrainer) and self._has_trainer:
            self._settle()
            self._executor.call(replace(action, discards=True))
        if outcome.error:
            self._fail_update()
        return outcome

    def _fail_update(self) -> None:
        if self._status.update:
            self._change(update="failed")

    def _note_writes(self, outcome: Outcome) -> None:
        self._written.update(outcome.written)
        self._missing.difference_update(outcome.written)
        self._awaited = outcome.awaited

    def _finish_update(self, action: FinishUpdate) -> Outcome:
        if not self._status.update:
            return _refuse("No weight update is open. Call start_weight_update first.")
        problem = self._executor.call(action).error
        if self._status.update == "failed":
            problem = "A part of it was refused, or lost with the engine."
        elif self._awaited:
            problem = f"It lacks {_describe(set(self._awaited))}, without which some that it brought mean nothing."
        if problem is None:
            self._name_weights(action.version, are_new=bool(self._written))
            self._end_update(has_failed=False)
            return Outcome()
        self._end_update(has_failed=True)
        result = "Requests wait until a new one has replaced what it wrote." if self._missing else "Nothing changed."
        return _refuse(f"The weight update has failed. {problem} {result}")

    def _end_update(self, has_failed: bool) -> None:
        if has_failed:
            self._missing |= self._written
        self._written = set()
        self._awaited = []
        self._change(update=None)

    def _name_weights(self, version: str | None, are_new: bool) -> None:
        """Peers share blocks if their versions agree. New weights without a new name are like nobody else's."""
        if version is not None and version != self._status.version and version != FIRST_VERSION:
            self._change(cache_salt=hashlib.sha256(version.encode()).digest())
        elif are_new:
            self._change(cache_salt=secrets.token_bytes())
        self._forget_cache(restarts_requests=True)
        if version is not None:
            self._change(version=version)
            self._engine.weight_version = version

    def _run_on_workers(self, action: RunOnWorkers) -> Outcome:
        """If the method loads weights while no update is open, it is an update of its own."""
        self._settle()
        outcome = self._executor.call(action)
        self._note_writes(outcome)
        if self._status.update:
            if outcome.error and outcome.written:
                self._fail_update()
        elif outcome.written:
            self._name_weights(None, are_new=True)
            self._end_update(has_failed=outcome.error is not None)
            self._awaited = outcome.awaited  # the next call may bring them
        return outcome

    def _restore(self, action: Restore) -> Outcome:
        status = action.status
        lost = action.lost_tensors
        for patch in action.patches:
            if error := self._executor.call(patch).error:
                raise RuntimeError(f"The call of {patch.method} cannot be repeated. {error}")
        for folder in action.folders:
            if (
                error := self._executor.call(CheckWeights(folder)).error
                or self._executor.call(LoadWeights(folder)).error
            ):
                logger.error("The weights of the last update cannot be loaded again. %s", error)
                lost = None
        if lost is None:
            lost = self._executor.call(Sleep(("weights",), drops_weights=True)).written
            self._executor.call(Wake(("weights",)))
        if status.asleep:
            self._executor.call(Sleep(status.asleep, status.has_dropped_weights))
        self._missing = set(lost)
        self._status = replace(status, update="failed" if status.update else None)
        self._engine.weight_version = status.version
        self._forget_cache(restarts_requests=True)
        if lost:
            logger.error("Requests wait, since the engine lacks %s. Send the weights again.", _describe(self._missing))
        return Outcome(written=lost)


def _in_order(memory: set[Memory]) -> tuple[Memory, ...]:
    return tuple(each for each in ALL_MEMORY if each in memory)


def _describe(names: set[str]) -> str:
    if len(names) > 1:
        return f"{len(names)} tensors, such as {min(names)}"
    return f"the tensor {min(names)}" if names else ""


def _refuse(message: str) -> Outcome:
    return Outcome(error=message, is_callers_fault=True)
