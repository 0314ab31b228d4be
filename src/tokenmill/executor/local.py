"""One worker, in the engine's own process."""

import mmap
from collections import deque
from collections.abc import Callable

from tokenmill.core.calls import Action, Outcome, StopProfile
from tokenmill.core.config import EngineConfig
from tokenmill.core.model_files import expand_home, fetch_weights
from tokenmill.core.parcels import Share
from tokenmill.core.step import Step, StepResult
from tokenmill.models.load import read_blueprint
from tokenmill.models.sharding import Shard
from tokenmill.worker.start import start_worker


def download_weights(config: EngineConfig) -> None:
    """Download ahead of the start, unless config.json already rules the model out."""
    if config.load_format != "dummy" and not expand_home(config.source.name).is_dir():
        read_blueprint(config, Shard())
        fetch_weights(config.source, config.load_format)


class LocalExecutor:
    patience_s: float | None = None

    def __init__(self, config: EngineConfig) -> None:
        self._worker = start_worker(config)
        self._runner = self._worker.runner
        self.info = self._worker.info
        self._launched: deque[Callable[[], StepResult]] = deque()

    def submit(self, step: Step) -> None:
        self._worker.profiler.count_step()
        self._runner.launch_forward(step)
        if not step.awaits_masks:
            self.submit_masks({}, step.lane)

    def read_drafts(self, lane: int) -> list[list[int]]:
        return self._runner.read_drafts()

    def submit_masks(self, masks: dict[int, bytes], lane: int) -> None:
        self._launched.append(self._runner.launch_sampling(masks))

    def collect(self) -> StepResult:
        return self._launched.popleft()()

    def stage(self, lane: int, num_bytes: int) -> memoryview:
        memory = memoryview(mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE))  # whole pages, since those are what is pinned
        self._runner.mover.exchange.stage_in(memory, Share.alone(self.info.block_layouts))
        return memory

    def stage_on_device(self, register: Callable[[int], bool]) -> int | None:
        return self._runner.mover.exchange.stage_on_device(register)

    def reset(self) -> None:
        self._launched.clear()
        self._runner.mover.drop_waiting()
        self._runner.drain()

    def check(self) -> None:
        pass

    def call(self, action: Action) -> Outcome:
        return self._worker.carry_out(action)

    def close(self) -> None:
        self.call(StopProfile())  # torch's profiler must not outlive its thread
