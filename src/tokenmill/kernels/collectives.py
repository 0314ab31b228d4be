"""Sums and exchanges between ranks. The calls are the same over NCCL, where graphs can hold them, and over gloo."""

from typing import Any

import torch
from torch import Tensor, distributed


class Group:
    """Ranks that work together. Without a process group, it is one rank alone."""

    def __init__(self, process_group: Any = None) -> None:
        self._group = process_group
        self.is_alone = process_group is None
        self.rank: int = 0 if self.is_alone else process_group.rank()
        self.size: int = 1 if self.is_alone else process_group.size()
        self.can_be_captured = self.is_alone or distributed.get_backend(process_group) == "nccl"

    def sum(self, x: Tensor) -> Tensor:
        if not self.is_alone:
            distributed.all_reduce(x, group=self._group)
        return x

    def widen(self, x: Tensor, columns: range, width: int) -> Tensor:
        """Return all `width` columns of a matrix of which each rank has some, maybe not equally many."""
        whole = x.new_zeros(len(x), width)
        whole[:, columns.start : columns.stop] = x
        return self.sum(whole)

    def gather(self, x: Tensor) -> Tensor:  # -> [size, *x.shape]
        if not self.can_be_captured:
            parts = [torch.empty_like(x) for _ in range(self.size)]
            distributed.all_gather(parts, x, group=self._group)
            return torch.stack(parts)
        out = x.new_empty(self.size, *x.shape)
        distributed.all_gather_into_tensor(out, x, group=self._group)
        return out

    def send(self, x: Tensor, rank: int) -> None:
        distributed.send(x if self.can_be_captured else x.cpu(), group=self._group, group_dst=rank)

    def receive(self, out: Tensor, rank: int) -> Tensor:
        landing = out if self.can_be_captured or out.is_cpu else torch.empty_like(out, device="cpu")
        distributed.recv(landing, group=self._group, group_src=rank)
        return out.copy_(landing)

    def exchange(self, numbers: list[int], device: torch.device) -> list[list[int]]:
        """Return every rank's numbers, which must be equally many. The host waits for them."""
        return [numbers] if self.is_alone else self.gather(torch.tensor(numbers, device=device)).tolist()
