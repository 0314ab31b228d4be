"""Sums and exchanges between ranks. The calls are the same over NCCL, where graphs can hold them, and over gloo."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

Sum = Callable[[Tensor], Tensor]  # it may overwrite its input

_ALIGNED_BYTES = 128  # for each of eight ranks, a whole vector


class Group:
    """Ranks that work together. Without a process group, it is one rank alone."""

    def __init__(self, process_group: Any = None, adds_in_order: bool = False) -> None:
        self._adds_in_order = adds_in_order  # of the ranks. Otherwise, the order depends on a number's place
        self._group = process_group
        self._small_sums: dict[torch.dtype, dict[int, Sum]] = {}
        self.is_alone = process_group is None
        self.rank: int = 0 if self.is_alone else process_group.rank()
        self.size: int = 1 if self.is_alone else process_group.size()
        self.can_be_captured = self.is_alone or distributed.get_backend(process_group) == "nccl"

    @property
    def name(self) -> Any:  # as torch's operators take it
        return self._group.group_name

    def use_for_small_sums(self, dtype: torch.dtype, by_max_bytes: dict[int, Sum]) -> None:
        self._small_sums = {dtype: by_max_bytes}

    def sum(self, x: Tensor) -> Tensor:
        """`x` may be overwritten."""
        for max_bytes, small_sum in self._small_sums.get(x.dtype, {}).items():
            if x.nbytes <= max_bytes and x.nbytes % _ALIGNED_BYTES == 0:
                return small_sum(x.contiguous())
        if self._adds_in_order and self.size > 2:
            first, *others = self.gather(x.contiguous())
            return x.copy_(sum(others, start=first.float()))
        if not self.is_alone:
            distributed.all_reduce(x, group=self._group)
        return x

    def sum_own_rows(self, x: Tensor) -> Tensor:  # [size * num_rows, width] -> [num_rows, width]
        """Return this rank's share of the rows of the sum."""
        if self._adds_in_order:
            return self.sum(x).chunk(self.size)[self.rank]
        out = x.new_empty(len(x) // self.size, x.shape[1])
        distributed.reduce_scatter_tensor(out, x, group=self._group)
        return out

    def widen(self, x: Tensor, columns: range, width: int) -> Tensor:
        """Return all `width` columns of a matrix of which each rank has some, maybe not equally many."""
        whole = x.new_zeros(len(x), width)
        whole[:, columns.start : columns.stop] = x
        return self.sum(whole)

    def gather(self, x: Tensor) -> Tensor:  # -> [size, *x.shape]
        out = x.new_empty(self.size, *x.shape)
        distributed.all_gather_into_tensor(out.flatten(0, 1), x, group=self._group)
        return out

    def gather_rows(self, *matrices: Tensor) -> list[Tensor]:  # each [num_rows, width] -> [size * num_rows, width]
        """Gather several matrices in one exchange, whose latency costs more than the copies."""
        parts = [matrix.view(torch.uint8) for matrix in matrices]
        gathered = self.gather(torch.cat(parts, dim=1)).flatten(0, 1)
        parts = [part.contiguous() for part in gathered.split([part.shape[1] for part in parts], dim=1)]
        return [part.view(matrix.dtype) for part, matrix in zip(parts, matrices, strict=True)]

    def send(self, x: Tensor, rank: int) -> None:
        distributed.send(x, group=self._group, group_dst=rank)

    def receive(self, out: Tensor, rank: int) -> Tensor:
        distributed.recv(out, group=self._group, group_src=rank)
        return out

    def exchange(self, numbers: list[int], device: torch.device) -> list[list[int]]:
        """Return every rank's numbers, which must be equally many. The host waits for them."""
        if self.is_alone or not numbers:
            return [numbers] * self.size
        return self.gather(torch.tensor(numbers, device=device)).tolist()
