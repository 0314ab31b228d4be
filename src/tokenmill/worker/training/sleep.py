"""Gives a worker's memory back, and takes it again."""

import torch
from torch import Tensor

from tokenmill.core.calls import Memory, Sleep
from tokenmill.core.config import Capacity
from tokenmill.kernels.twins.linear import pack_weight
from tokenmill.models.loading.weights import Weights
from tokenmill.worker import warm_up
from tokenmill.worker.runner import Runner

_PIECE_BYTES = 64 << 20  # torch rounds pinned memory up to a power of two


class Sleeper:
    """Tensors stay the same objects, and only their storages shrink. Graphs hold addresses, so they are made anew."""

    def __init__(self, runner: Runner, capacity: Capacity, trained: list[Weights], of_drafter: list[Weights]) -> None:
        self._runner = runner
        self._capacity = capacity
        self._trained = trained
        self._uses_graphs = runner.graphs.are_captured
        self.asleep: set[Memory] = set()
        # Vectors stay: they are small, and some are buffers that trainers never send.
        self._matrices = _matrices_of(trained)
        self._of_drafter = _matrices_of(of_drafter)  # a trainer may not send these either, so they are always parked

    def sleep(self, action: Sleep) -> list[str]:
        """Return the tensors that are dropped."""
        self._runner.drain()
        self._runner.graphs.drop()
        self.asleep.update(action.memory)
        if "kv_cache" in action.memory:
            self._runner.storage.allocate(num_blocks=1, num_rows=2)
        dropped = []
        if "weights" in action.memory:
            for matrix in self._matrices:
                matrix.put_away(parks=not action.drops_weights)
            for matrix in self._of_drafter:
                matrix.put_away(parks=True)
        if action.drops_weights:
            dropped = [name for each in self._trained for name in each.writers if len(each.forms[name].shape) > 1]
        if self._runner.has_gpu:
            self._runner.drain()
            torch.cuda.empty_cache()
        return dropped

    def wake(self, memory: tuple[Memory, ...]) -> None:
        """After a failure, such as too little memory, another call goes on from where this one stopped."""
        if "weights" in memory:
            for matrix in (*self._matrices, *self._of_drafter):
                matrix.bring_back()
        if "kv_cache" in self.asleep.intersection(memory):
            self._runner.storage.allocate(self._capacity.num_blocks, self._capacity.num_rows)
        self.asleep.difference_update(memory)
        if self._uses_graphs and not self.asleep and not self._runner.graphs.are_captured:
            warm_up.capture_graphs(self._runner)


class _Matrix:
    """One storage of weights."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = tensor.untyped_storage()
        self._num_bytes = self._storage.nbytes()
        self._parked: list[Tensor] = []

    def put_away(self, parks: bool) -> None:
        if parks and self._storage.device.type == "cpu":
            return
        if not parks:
            self._parked = []
        elif self._storage.nbytes():
            self._parked = [piece.to("cpu", non_blocking=True) for piece in self._pieces()]
        if self._storage.resizable():  # that of a mapped file is not, but the system can take its pages
            self._storage.resize_(0)

    def bring_back(self) -> None:
        if not self._storage.nbytes():
            self._storage.resize_(self._num_bytes)
            for piece, parked in zip(self._pieces(), self._parked, strict=False):
                piece.copy_(parked, non_blocking=True)
            self._parked = []

    def _pieces(self) -> tuple[Tensor, ...]:
        as_bytes = torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)
        return as_bytes.split(_PIECE_BYTES)


class _PackedMatrix:
    """A weight in oneDNN's layout, on a CPU. It has no storage that could shrink."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._shape = tensor.shape

    def put_away(self, parks: bool) -> None:
        if not parks:
            torch.utils.swap_tensors(self._tensor, torch.empty(0, dtype=self._tensor.dtype))

    def bring_back(self) -> None:
        if not self._tensor.numel():
            torch.utils.swap_tensors(self._tensor, pack_weight(self._tensor.new_zeros(self._shape)))


def _matrices_of(all_weights: list[Weights]) -> list[_Matrix | _PackedMatrix]:
    tensors = [tensor for weights in all_weights for tensor in weights.tensors.values() if tensor.ndim > 1]
    by_storage = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors if not tensor.is_mkldnn}
    return [*map(_Matrix, by_storage.values()), *(_PackedMatrix(tensor) for tensor in tensors if tensor.is_mkldnn)]
