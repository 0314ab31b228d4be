"""Copies between host and device that never make the host wait."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

PIECE_BYTES = 32 << 20  # of a long copy. One takes under a millisecond, and passes through this much device memory
ALIGNED_WORDS = 4  # kernels are faster on tensors that start at a multiple of 16 bytes


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` in memory that `device` reads on its own. torch reuses it only once the copy is over."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory()


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It may be read once the device has got this far."""
    return tensor.clone() if tensor.is_cpu else tensor.to("cpu", non_blocking=True)


def in_words(*tensors: Tensor) -> list[Tensor]:
    """View bytes as 64-bit words, if all of them allow it. torch copies by index one element at a time."""
    sizes = [size for each in tensors for size in (each.storage_offset(), each.shape[-1], *each.stride()[:-1])]
    return list(tensors) if any(size % 8 for size in sizes) else [each.view(torch.int64) for each in tensors]


def mark(device: torch.device) -> Callable[[], None]:
    """Return a function that waits until the device has got this far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.current_stream().record_event()

    def wait() -> None:
        torch.cuda.set_device(device)  # a new thread is on the first GPU, and would take memory there
        event.synchronize()

    return wait
