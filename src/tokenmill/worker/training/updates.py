"""Takes new weights from wherever they are, and has them written in place."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tokenmill.core.calls import (
    FromTrainer,
    GpuPlace,
    InBytes,
    InFolder,
    InProcess,
    JoinTrainer,
    LoadWeights,
    OnGpu,
    TensorForm,
)
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch, stamp_files
from tokenmill.models.loading.checkpoint import StoredTensor, open_checkpoint
from tokenmill.models.loading.weights import Tensors, Weights
from tokenmill.transfer.gpu_memory import open_storage, uuid_of
from tokenmill.transfer.group import TransferGroup

_META = torch.device("meta")


class Updater:
    def __init__(self, all_weights: list[Weights], device: torch.device, worker_index: int) -> None:
        self._all_weights = all_weights
        self._device = device
        self._worker_index = worker_index
        self._written: list[str] = []
        self._group: TransferGroup | None = None

    def check(self, weights: list[TensorForm] | InFolder) -> None:
        self._check(_open_folder(weights) if isinstance(weights, InFolder) else _without_data(weights))

    def load(self, action: LoadWeights) -> None:
        """The weights have passed `check`."""
        match action.weights:
            case InFolder() as folder:
                self._write(_open_folder(folder))
            case FromTrainer() as broadcast:
                self._receive(broadcast, action.discards)
            case weights:
                tensors = zip(weights.forms, self._tensors_of(weights), strict=True)
                self._write({form.name: StoredTensor.of(form.name, tensor) for form, tensor in tensors})

    def check_and_write(self, tensors: Tensors) -> None:
        self._check(tensors)
        self._write(tensors)

    def take_written(self) -> list[str]:
        written = self._written
        self._written = []
        return written

    def awaited(self) -> list[str]:
        return [name for weights in self._all_weights for name in weights.awaited()]

    def check_ties(self) -> None:
        for weights in self._all_weights:
            weights.check_ties()

    def forget_pieces(self) -> None:
        for weights in self._all_weights:
            weights.forget_pieces()

    def join(self, action: JoinTrainer) -> None:
        self.leave()
        rank = action.first_rank + self._worker_index
        self._group = TransferGroup(action.host, action.port, rank, action.group_size, self._device)

    def leave(self) -> None:
        if self._group:
            self._group.destroy()
        self._group = None

    def _check(self, tensors: Tensors) -> None:
        for weights in self._all_weights:
            weights.check(tensors)

    def _write(self, tensors: Tensors) -> None:
        for weights in self._all_weights:
            weights.write(tensors, self._written)

    def _receive(self, broadcast: FromTrainer, discards: bool) -> None:
        """All tensors are taken even after a failure, or the trainer would wait for ever."""
        if self._group is None:
            raise ConfigError("The workers are in no trainer's group. Call init_weight_transfer_engine first.")
        failure = None
        for form in broadcast.forms:
            tensor = torch.empty(form.shape, dtype=getattr(torch, form.dtype), device=self._device)
            self._group.broadcast(tensor, broadcast.sender)
            if discards or failure:
                continue
            try:
                self._write({form.name: StoredTensor.of(form.name, tensor)})
            except Exception as error:
                failure = error
        if failure:
            raise failure

    def _tensors_of(self, weights: InBytes | OnGpu | InProcess) -> Iterator[Tensor]:
        if isinstance(weights, InProcess):
            yield from weights.tensors
        elif isinstance(weights, InBytes):
            for form, data in zip(weights.forms, weights.data, strict=True):
                yield _view(torch.frombuffer(bytearray(data), dtype=torch.uint8), form)
        else:
            yield from self._open_on_gpu(weights)

    def _open_on_gpu(self, weights: OnGpu) -> Iterator[Tensor]:
        if self._device.type != "cuda":
            raise ConfigError("An engine on the CPU cannot read a GPU's memory. Send tensors that are on the CPU.")
        own_gpu = uuid_of(self._device)
        opened: dict[tuple[bytes, int], Tensor] = {}
        for form, copies in zip(weights.forms, weights.places, strict=True):
            place: GpuPlace = next((each for each in copies if each.gpu == own_gpu), copies[0])
            key = place.handle, place.storage_offset
            if key not in opened:
                opened[key] = open_storage(place)
            yield _view(opened[key][place.offset :], form)


def _view(data: Tensor, form: TensorForm) -> Tensor:
    like = _like(form)
    return data[: like.nbytes].view(like.dtype).view(like.shape)


def _like(form: TensorForm) -> Tensor:
    return torch.empty(form.shape, dtype=getattr(torch, form.dtype), device=_META)


def _without_data(forms: list[TensorForm]) -> Tensors:
    return {form.name: StoredTensor.of(form.name, _like(form)) for form in forms}


def _open_folder(folder: InFolder) -> Tensors:
    if folder.file_stamps and stamp_files(fetch(folder.source), with_times=True) != folder.file_stamps:
        raise ConfigError(f"The files in {folder.source.name} have changed since the update named them.")
    return open_checkpoint(folder.source, "auto")
