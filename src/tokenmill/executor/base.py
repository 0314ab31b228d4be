"""What the engine needs from its workers, wherever they live."""

from collections.abc import Callable
from typing import Protocol

from tokenmill.core.calls import Action, Outcome
from tokenmill.core.config import EngineInfo
from tokenmill.core.step import Step, StepResult


class Executor(Protocol):
    """A queue of steps, which run and end in the order in which they were submitted."""

    info: EngineInfo
    patience_s: float | None  # how often `check` should be called while nothing is in flight

    def submit(self, step: Step) -> None:
        """Start a step, if possible without waiting for it or for earlier ones."""

    def read_drafts(self, lane: int) -> list[list[int]]:
        """Wait for the drafts of a lane's last step, which awaits masks, but not for its forward pass."""

    def submit_masks(self, masks: dict[int, bytes], lane: int) -> None:
        """Let a lane's last step, which awaits masks, go on to draw its tokens. Masks are by draw."""

    def collect(self) -> StepResult:
        """Wait for the oldest step."""

    def stage(self, lane: int, num_bytes: int) -> memoryview:
        """Return the staging memory, in which the parcels of a lane's moves lie. Call it once, before any step."""

    def stage_on_device(self, register: Callable[[int], bool]) -> int | None:
        """Return the address of as much again on the GPU, if this process can have that, and `register` accepts it."""

    def reset(self) -> None:
        """Drop every step in flight after a failure. Raise if the device is beyond use."""

    def check(self) -> None:
        """Raise WorkerLostError if a worker is lost, as every other method does."""

    def call(self, action: Action) -> Outcome:
        """Wait until every worker has done its part of an action."""

    def close(self) -> None: ...
