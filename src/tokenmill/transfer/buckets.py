"""Puts a trainer's tensors into messages that workers can take them from."""

import math
from collections.abc import Iterable, Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from tokenmill.core.calls import GpuPlace, InBytes, InProcess, NewWeights, OnGpu, TensorForm
from tokenmill.core.errors import InvalidRequestError
from tokenmill.transfer.gpu_memory import share

_HOST_BUCKET_BYTES = 64 << 20
_GPU_BUCKET_BYTES = 512 << 20
_ALIGNMENT = 256


def form_of(name: object, tensor: object) -> TensorForm:
    if not isinstance(name, str) or not isinstance(tensor, Tensor):
        kinds = f"{type(name).__name__} and {type(tensor).__name__}"
        raise InvalidRequestError(f"Weights must be pairs of a name and a tensor, not of {kinds}.", "weights")
    if type(tensor.detach()) is not Tensor or tensor.is_meta or tensor.layout != torch.strided:
        raise InvalidRequestError(f"{name} must be a plain, whole tensor. Of a DTensor, send full_tensor().", "weights")
    return TensorForm(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def in_process(weights: Iterable[tuple[str, Tensor]]) -> Iterator[NewWeights]:
    for name, tensor in weights:
        form = form_of(name, tensor)
        if tensor.is_cuda:
            torch.cuda.synchronize(tensor.device)
        yield InProcess([form], [tensor.detach()])


def in_buckets(weights: Iterable[tuple[str, Tensor]], shares_gpus: bool) -> Iterator[NewWeights]:
    """Each tensor is copied at once, since it may live only until the next. A bucket is valid until the next too."""
    on_host = _HostBucket()
    on_gpu = _GpuBucket()
    for name, tensor in weights:
        form = form_of(name, tensor)
        bucket = on_gpu if tensor.is_cuda and shares_gpus else on_host
        if bucket.forms and not bucket.has_room(tensor):
            yield bucket.take()
        bucket.add(form, tensor.detach())
    for bucket in (on_host, on_gpu):
        if bucket.forms:
            yield bucket.take()


class _HostBucket:
    def __init__(self) -> None:
        self.forms: list[TensorForm] = []
        self._data: list[memoryview] = []
        self._num_bytes = 0

    def has_room(self, tensor: Tensor) -> bool:
        return self._num_bytes + tensor.nbytes <= _HOST_BUCKET_BYTES

    def add(self, form: TensorForm, tensor: Tensor) -> None:
        copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.forms.append(form)
        self._data.append(copy.view(-1).view(torch.uint8).numpy().data)
        self._num_bytes += tensor.nbytes

    def take(self) -> InBytes:
        taken = InBytes(self.forms, self._data)
        self.forms = []
        self._data = []
        self._num_bytes = 0
        return taken


class _GpuBucket:
    """One buffer serves for all, since opening another process's allocation takes far longer than a copy."""

    def __init__(self) -> None:
        self.forms: list[TensorForm] = []
        self._offsets: list[int] = []
        self._end = 0
        self._buffer = torch.empty(0)

    def has_room(self, tensor: Tensor) -> bool:
        return self._end + tensor.nbytes <= len(self._buffer)

    def add(self, form: TensorForm, tensor: Tensor) -> None:
        if not self.has_room(tensor) or not len(self._buffer):
            self._buffer = torch.empty(0)
            self._buffer = tensor.new_empty(max(tensor.nbytes, _GPU_BUCKET_BYTES), dtype=torch.uint8)
        self._buffer[self._end : self._end + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self.forms.append(form)
        self._offsets.append(self._end)
        self._end += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT

    def take(self) -> OnGpu:
        torch.cuda.synchronize(self._buffer.device)
        place: GpuPlace = share(self._buffer)
        taken = OnGpu(self.forms, [[replace(place, offset=offset)] for offset in self._offsets])
        self.forms = []
        self._offsets = []
        self._end = 0
        return taken
