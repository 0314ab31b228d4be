"""Decides how much memory the KV cache gets."""

import ctypes
import mmap
from pathlib import Path

import psutil
import torch

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger

GIB = 1 << 30
CPU_SHARE = 0.25
_MIN_GRAPH_BYTES = 256 << 20  # the driver's copy of the graphs takes memory too
_GPU_MARGIN_BYTES = 768 << 20  # stays free whatever the share, for kernels that are loaded on first use


class MemoryBudget:
    """Made before the model loads, and asked after a rehearsal of the largest step."""

    def __init__(self, device: torch.device, config: EngineConfig) -> None:
        self._device = device
        self._num_workers = config.parallelism.num_workers
        # A cache whose size is given needs no share of the card.
        has_given_size = config.kv_cache_memory_bytes or config.num_blocks
        self._utilization = 1.0 if has_given_size else config.gpu_memory_utilization
        self._allocated_before = self._allocated_after_tidying()

    def check_weights(self, num_bytes: int) -> None:
        """Refuse weights that cannot fit, before they load."""
        fixes = "a quantized checkpoint, quantization='fp8' or a smaller model"
        if self._device.type == "cpu":
            room = _available_host_bytes()
            limit = "the free memory"
            fixes = f"dtype='bfloat16', {fixes}"
        else:
            free, total = torch.cuda.mem_get_info(self._device)
            room = min(free, int(total * self._utilization))
            limit = f"gpu_memory_utilization={self._utilization}" if room < free else "the GPU's free memory"
            fixes = f"more GPUs through tensor_parallel_size, {fixes}"
            if num_bytes < free:
                fixes = f"a higher gpu_memory_utilization, {fixes}"
        if num_bytes > room:
            raise ConfigError(
                f"The weights need {num_bytes / GIB:.1f} GiB, and the KV cache more, but {limit} allows "
                f"{room / GIB:.1f} GiB. Use {fixes}."
            )

    def settle_weights(self) -> int:
        """Give back what repacking the weights left over on a GPU, and return what they take there."""
        return max(self._allocated_after_tidying() - self._allocated_before, 0)

    def cache_bytes(self, graph_bytes: int = 0) -> int:
        """Graphs are captured once the cache is there, so `graph_bytes` must be kept for them."""
        if self._device.type == "cpu":
            return int(_available_host_bytes() * CPU_SHARE / self._num_workers)
        # Only our own allocations count against the share, so that engines can start side by side on one card.
        free, total = torch.cuda.mem_get_info(self._device)
        used = torch.cuda.max_memory_allocated(self._device) - self._allocated_before
        graph_bytes = max(graph_bytes, _MIN_GRAPH_BYTES)
        allowed = int(total * self._utilization) - used - graph_bytes
        if allowed > free and self._utilization < 1:
            logger.warning(
                "gpu_memory_utilization=%s leaves %.1f GiB for the KV cache, but only %.1f GiB of the GPU is free. "
                "The cache takes what is free.",
                self._utilization,
                allowed / GIB,
                free / GIB,
            )
        return min(allowed, free - graph_bytes - _GPU_MARGIN_BYTES)

    def _allocated_after_tidying(self) -> int:
        if self._device.type == "cpu":
            return 0
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        return torch.cuda.memory_allocated(self._device)


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Ask Linux for large pages, since a CPU's cache would otherwise take a page fault for every few tokens."""
    if tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        offset = tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() - offset)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(offset + tensor.nbytes), mmap.MADV_HUGEPAGE)


def _available_host_bytes() -> int:
    available = psutil.virtual_memory().available
    try:  # a container's limit is not in the machine's figures
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return available
    return min(available, limit - psutil.Process().memory_info().rss)
