"""Decides how much memory the KV cache gets."""

from pathlib import Path

import psutil
import torch

from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger

GIB = 1 << 30
CPU_SHARE = 0.25
_GRAPH_BYTES = 256 << 20  # they are captured once the cache is there
_GPU_MARGIN_BYTES = 1 << 30  # stays free whatever the share: for graphs, and for kernels that are loaded on first use


class MemoryBudget:
    """Made before the model loads, and asked after a rehearsal of the largest step."""

    def __init__(self, device: torch.device, gpu_memory_utilization: float, num_workers: int) -> None:
        self._device, self._utilization, self._num_workers = device, gpu_memory_utilization, num_workers
        self._allocated_before = self._allocated_after_tidying()

    def check_weights(self, num_bytes: int) -> None:
        """Refuse weights that cannot fit, before they load."""
        fixes = "a quantized checkpoint, quantization='fp8' or a smaller model"
        if self._device.type == "cpu":
            room, where, fixes = _available_host_bytes(), "the free memory", f"dtype='bfloat16', {fixes}"
        else:
            free, total = torch.cuda.mem_get_info(self._device)
            room = min(free, int(total * self._utilization))
            where = f"gpu_memory_utilization={self._utilization}" if room < free else "the GPU's free memory"
            fixes = f"more GPUs through tensor_parallel_size, {fixes}"
            fixes = f"a higher gpu_memory_utilization, {fixes}" if room < num_bytes < free else fixes
        if num_bytes > room:
            raise ConfigError(
                f"The weights need {num_bytes / GIB:.1f} GiB, and the KV cache more, but {where} allows "
                f"{room / GIB:.1f} GiB. Use {fixes}."
            )

    def settle_weights(self) -> int:
        """Give back what repacking the weights left over on a GPU, and return what they take there."""
        return max(self._allocated_after_tidying() - self._allocated_before, 0)

    def cache_bytes(self) -> int:
        if self._device.type == "cpu":
            return int(_available_host_bytes() * CPU_SHARE / self._num_workers)
        # Only our own allocations count against the share, so that engines can start side by side on one card.
        free, total = torch.cuda.mem_get_info(self._device)
        used = torch.cuda.max_memory_allocated(self._device) - self._allocated_before
        allowed = int(total * self._utilization) - used - _GRAPH_BYTES
        if allowed > free:
            logger.warning(
                "gpu_memory_utilization=%s leaves %.1f GiB for the KV cache, but only %.1f GiB of the GPU is free. "
                "The cache takes what is free.", self._utilization, allowed / GIB, free / GIB,
            )  # fmt: skip
        return min(allowed, free - _GPU_MARGIN_BYTES)

    def _allocated_after_tidying(self) -> int:
        if self._device.type == "cpu":
            return 0
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        return torch.cuda.memory_allocated(self._device)


def _available_host_bytes() -> int:
    available = psutil.virtual_memory().available
    try:  # a container's limit is not in the machine's figures
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return available
    return min(available, limit - psutil.Process().memory_info().rss)
