"""Records a worker's steps with torch's profiler, or marks them for NVIDIA's tools, between two orders."""

import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from tokenmill.core.calls import StartProfile, StopProfile
from tokenmill.core.config import EngineConfig
from tokenmill.core.log import logger


class Profiler:
    """A profile that fails must not take the engine with it, so errors are returned as text."""

    def __init__(self, config: EngineConfig, rank: int, has_gpu: bool) -> None:
        self._settings = config.profiling
        layout = config.parallelism
        self._worker_name = "dp{}_rank{}".format(*divmod(layout.worker_index(rank), layout.lane_size))
        self._has_gpu = has_gpu
        self.order: StartProfile | None = None  # the one in force
        self._num_steps = 0  # since that order
        self._is_recording = False
        self._torch_profile: torch.profiler.profile | None = None

    def obey(self, order: StartProfile | StopProfile) -> str | None:
        """Return what went wrong, if anything. An order that asks for how things are does nothing."""
        try:
            if isinstance(order, StopProfile):
                self._stop()
            elif self.order is None:
                self._arm(order)
        except Exception as error:
            return self._give_up(error)
        return None

    def count_step(self) -> None:
        """Call this before each step."""
        if self.order is None:
            return
        num_recorded = self._num_steps - self.order.num_skipped_steps
        self._num_steps += 1
        try:
            if num_recorded == 0 and not self._is_recording:
                self._record()
            elif 0 < self.order.max_steps == num_recorded:
                self._stop()
        except Exception as error:
            self._give_up(error)

    def _arm(self, order: StartProfile) -> None:
        assert self._settings
        if self._settings.profiler == "torch":
            Path(self._settings.torch_profiler_dir).mkdir(parents=True, exist_ok=True)
        elif not self._has_gpu:
            raise ValueError("the profiler cuda needs a GPU. Choose torch in profiler_config.")
        self.order = order
        self._num_steps = 0
        if not order.num_skipped_steps:
            self._record()

    def _record(self) -> None:
        settings = self._settings
        assert settings
        if settings.profiler == "cuda":
            torch.cuda.profiler.start()
        else:
            names = settings.torch_profiler_activities or (["CPU", "CUDA"] if self._has_gpu else ["CPU"])
            self._torch_profile = torch.profiler.profile(
                activities=[getattr(ProfilerActivity, name) for name in names],
                record_shapes=settings.torch_profiler_record_shapes,
                profile_memory=settings.torch_profiler_with_memory,
                with_stack=settings.torch_profiler_with_stack,
                with_flops=settings.torch_profiler_with_flops,
            )
            self._torch_profile.start()
        self._is_recording = True

    def _stop(self) -> None:
        if self._torch_profile:
            self._torch_profile.stop()
            self._write(self._torch_profile)
        elif self._is_recording:
            torch.cuda.profiler.stop()
        self._forget()

    def _write(self, profile: torch.profiler.profile) -> None:
        assert self._settings and self.order
        name = "_".join(filter(None, [self.order.prefix, self._worker_name]))
        suffix = ".gz" if self._settings.torch_profiler_use_gzip else ""
        path = Path(self._settings.torch_profiler_dir) / f"{name}.{time.time_ns()}.pt.trace.json{suffix}"
        path.touch()  # torch would only log that it cannot write there
        profile.export_chrome_trace(str(path))
        logger.info("The profile is in %s.", path)

    def _give_up(self, error: Exception) -> str:
        self._forget()
        message = f"The profile failed: {error}"
        logger.error("%s", message)
        return message

    def _forget(self) -> None:
        self.order = None
        self._is_recording = False
        self._torch_profile = None
