"""The orders whose caller waits until the engine has carried them out, and what it answers."""

from typing import Any, Final, Literal, NamedTuple

from msgspec import Struct

from tokenmill.core.config import ModelSource

Memory = Literal["weights", "kv_cache"]
ALL_MEMORY: Final[tuple[Memory, ...]] = ("weights", "kv_cache")
FIRST_VERSION: Final = "default"  # of the weights


class TensorForm(NamedTuple):
    name: str  # as in a checkpoint
    dtype: str  # as torch calls it
    shape: tuple[int, ...]


class GpuPlace(Struct, frozen=True):
    """Where another process on this machine has a tensor, in the terms of CUDA's IPC."""

    gpu: str  # its UUID
    handle: bytes  # of an allocation
    storage_offset: int  # in that, in bytes like the rest
    storage_size: int
    offset: int  # of the tensor, in the storage


class InFolder(Struct, frozen=True, tag=True):
    source: ModelSource
    file_stamps: dict[str, str]  # files that differ are refused


class InBytes(Struct, frozen=True, tag=True):
    forms: list[TensorForm]
    data: list[memoryview]


class OnGpu(Struct, frozen=True, tag=True):
    forms: list[TensorForm]
    places: list[list[GpuPlace]]  # for each tensor, its copies; a rank prefers the one on its own GPU


class FromTrainer(Struct, frozen=True, tag=True):
    """The trainer broadcasts them one by one, in the group of `JoinTrainer`."""

    forms: list[TensorForm]
    sender: int = 0


class InProcess(Struct, frozen=True, tag=True):
    """For an engine in the caller's process only."""

    forms: list[TensorForm]
    tensors: list[Any]


NewWeights = InFolder | InBytes | OnGpu | FromTrainer | InProcess


class ResetPrefixCache(Struct, frozen=True, tag=True):
    restarts_requests: bool = False  # the running ones are computed again too


class StartProfile(Struct, frozen=True, tag=True):
    prefix: str  # of the files' names
    num_skipped_steps: int
    max_steps: int  # 0 is no limit


class StopProfile(Struct, frozen=True, tag=True):
    pass


class Pause(Struct, frozen=True, tag=True):
    """Run no step until `Resume`. Requests keep their places."""


class Resume(Struct, frozen=True, tag=True):
    pass


class Sleep(Struct, frozen=True, tag=True):
    """Pause, and give memory back."""

    memory: tuple[Memory, ...]
    drops_weights: bool = False  # instead of parking them in host memory


class Wake(Struct, frozen=True, tag=True):
    """Take memory again. With all of it, resume."""

    memory: tuple[Memory, ...]


class StartUpdate(Struct, frozen=True, tag=True):
    """Run no step until `FinishUpdate`."""

    needs_trainer: bool = False


class CheckWeights(Struct, frozen=True, tag=True):
    """Refuse names and shapes that do not fit, before anything is written."""

    weights: list[TensorForm] | InFolder


class LoadWeights(Struct, frozen=True, tag=True):
    weights: NewWeights
    discards: bool = False  # they were refused, but their sender would wait for ever


class FailUpdate(Struct, frozen=True, tag=True):
    """A part of the open update never reached the engine."""


class FinishUpdate(Struct, frozen=True, tag=True):
    version: str | None = None


class NameVersion(Struct, frozen=True, tag=True):
    version: str


class JoinTrainer(Struct, frozen=True, tag=True):
    host: str
    port: int
    first_rank: int  # of the workers, in the group
    group_size: int


class LeaveTrainer(Struct, frozen=True, tag=True):
    pass


class RunOnWorkers(Struct, frozen=True, tag=True):
    method: str
    arguments: bytes  # MessagePack: a list, and a map of keywords


class Status(Struct, frozen=True, kw_only=True):
    """What calls have made of an engine."""

    is_paused: bool = False
    asleep: tuple[Memory, ...] = ()
    has_dropped_weights: bool = False  # in its present sleep
    update: Literal["open", "failed"] | None = None  # between its start and its finish
    has_trainer: bool = False  # the workers have joined one's group, though a restart may have lost it
    lacking: str = ""  # describes the tensors that must be sent before it serves
    version: str = FIRST_VERSION
    cache_salt: bytes = b""  # tells these weights from others, to peers too

    @property
    def why_held(self) -> str | None:
        """Say why no request can advance, and what to do."""
        if self.asleep:
            return f"The engine is asleep ({' and '.join(self.asleep)}). Call wake_up."
        if self.update:
            return "The engine is in the middle of a weight update. Finish it, or send a new one."
        if self.lacking:
            return f"The engine lacks {self.lacking}. Send them, or load a folder."
        return "The engine is paused. Resume it, or call wake_up." if self.is_paused else None


class Restore(Struct, frozen=True, tag=True):
    """Brings a new engine to where a lost one was, as far as that can be done."""

    status: Status
    folders: list[InFolder]  # to load, in this order
    lost_tensors: list[str] | None  # that came from memory; None is all
    patches: list[RunOnWorkers]


Action = (
    ResetPrefixCache | StartProfile | StopProfile | Pause | Resume | Sleep | Wake | StartUpdate | CheckWeights
    | LoadWeights | FailUpdate | FinishUpdate | NameVersion | JoinTrainer | LeaveTrainer | RunOnWorkers | Restore
)  # fmt: skip
Repeatable = Pause | Resume | Sleep | Wake | StartUpdate | CheckWeights | NameVersion  # twice is the same as once


class Call(Struct, frozen=True, tag=True):
    id: int
    action: Action


class Outcome(Struct, kw_only=True):
    """What an action came to, on one worker or on all."""

    error: str | None = None
    is_callers_fault: bool = False
    is_lost: bool = False  # with the engine
    results: list[bytes] = []  # of RunOnWorkers: MessagePack, for each worker
    written: list[str] = []  # tensors that no longer hold what they did
    awaited: list[str] = []  # tensors that must come before some that have come can be written
    patches_model: bool = False  # so that a new engine needs the same call


class Reply(Struct, frozen=True, tag=True):
    id: int  # of the call
    outcome: Outcome
    status: Status


def join_outcomes(outcomes: list[Outcome]) -> Outcome:
    failed = next((each for each in outcomes if each.error), Outcome())
    return Outcome(
        error=failed.error,
        is_callers_fault=failed.is_callers_fault,
        is_lost=failed.is_lost,
        results=[result for each in outcomes for result in each.results],
        written=list({name for each in outcomes for name in each.written}),
        awaited=list({name for each in outcomes for name in each.awaited}),
        patches_model=any(each.patches_model for each in outcomes),
    )
