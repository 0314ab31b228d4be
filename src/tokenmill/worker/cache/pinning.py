"""Pins host memory where it is. torch's own pinned memory is rounded up to a power of two, and cannot be shared."""

import weakref

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError


def pin(memory: Tensor, device: torch.device, setting: str) -> None:
    """Clear the memory, and let the device copy to and from it on its own. `setting` is what decides its size."""
    if device.type != "cuda" or not memory.numel():
        return
    memory.zero_()  # torch's threads fault it in faster than the driver does
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        raise ConfigError(f"The memory for {setting} cannot be pinned. Lower {setting}.")
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
