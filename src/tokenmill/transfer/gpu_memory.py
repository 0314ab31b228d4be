"""Lets another process on this machine read a tensor on a GPU, through CUDA's IPC."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from tokenmill.core.calls import GpuPlace
from tokenmill.core.errors import ConfigError, InvalidRequestError

# torch counts the readers of a storage in shared memory. Here the owner waits for them all, so nothing is counted.
_NO_COUNTER = b"/tokenmill-no-counter"


def uuid_of(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def share(tensor: Tensor) -> GpuPlace:
    """The tensor must be contiguous. The caller synchronizes before others read it, and keeps it meanwhile."""
    _, handle, size, offset, counter, counter_offset, *_ = tensor.untyped_storage()._share_cuda_()
    release(counter, counter_offset)
    return GpuPlace(uuid_of(tensor.device), handle, offset, size, int(tensor.storage_offset()) * tensor.itemsize)


def release(counter: bytes, counter_offset: int) -> None:
    """Tell torch that it need not keep a shared storage for a reader."""
    torch.UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)


def as_plain_handles(update_info: Any) -> Any:
    """Replace vLLM's handles, which hold the arguments of torch's `rebuild_cuda_tensor` by GPU, with plain data."""
    handles = update_info.get("ipc_handles") if isinstance(update_info, dict) else None
    if not isinstance(handles, list) or not all(isinstance(each, dict) for each in handles):
        return update_info
    try:
        places = [[_read_arguments(gpu, arguments) for gpu, arguments in each.items()] for each in handles]
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidRequestError(
            f"ipc_handles must hold what torch's reduce_tensor gives. {error}", "ipc_handles"
        ) from None
    return update_info | {"ipc_handles": msgspec.to_builtins(places)}


def _read_arguments(gpu: str, arguments: tuple[Any, ...]) -> GpuPlace:
    _, shape, strides, offset, _, dtype, _, handle, size, storage_offset, _, counter, counter_offset, *_ = arguments
    if not torch.empty_strided(shape, strides, dtype=dtype, device="meta").is_contiguous():
        raise ValueError("A tensor is not contiguous.")
    place = GpuPlace(gpu, handle, storage_offset, size, offset * dtype.itemsize)
    release(counter, counter_offset)
    return place


def open_storage(place: GpuPlace) -> Tensor:  # -> [storage_size], uint8
    uuids = [uuid_of(index) for index in range(torch.cuda.device_count())]
    if place.gpu not in uuids:
        raise ConfigError(f"The tensors are on the GPU {place.gpu}, which a worker cannot see. Use NCCL, or a folder.")
    storage = torch.UntypedStorage._new_shared_cuda(
        uuids.index(place.gpu), place.handle, place.storage_size, place.storage_offset, _NO_COUNTER, 0, b"", False
    )
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
