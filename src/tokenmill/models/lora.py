"""The places in a model where LoRA adapters add to a product."""

import torch
from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.routing import Assignment
from tokenmill.models.sharding import WeightSlice


class LoraLayer:
    """Projections of one input, with a slot for each adapter on the device. It is idle while `assignment` is None."""

    def __init__(self, kernels: Kernels, cuts: dict[str, WeightSlice], order: Tensor | None = None) -> None:
        self.slices, self._kernels, self._order = cuts, kernels, order  # as in Linear.load
        self._widths, self.num_inputs = [own.shape[0] for own in cuts.values()], next(iter(cuts.values())).shape[1]
        self._downs = self._ups = torch.empty(0)
        self.assignment: Assignment | None = None

    def allocate(self, num_slots: int, rank: int, like: Tensor) -> None:
        self._downs = like.new_zeros(num_slots, len(self._widths) * rank, self.num_inputs)
        self._ups = like.new_zeros(num_slots, sum(self._widths), rank)

    def fill(self, slot: int, weights: dict[str, tuple[Tensor, Tensor]]) -> None:
        """Put an adapter in a slot. Smaller ranks, and projections that it leaves alone, are padded with zeros."""
        downs, ups = self._downs[slot].zero_().chunk(len(self._widths)), self._ups[slot].zero_().split(self._widths)
        for (name, own), own_down, own_up in zip(self.slices.items(), downs, ups, strict=True):
            if name in weights:
                down, up = weights[name][0][:, own.columns.start : own.columns.stop], own.of_rows(weights[name][1])
                own_down[: len(down)], own_up[:, : len(down)] = down, up if self._order is None else up[self._order]

    def add(self, x: Tensor, out: Tensor) -> Tensor:
        if self.assignment:
            terms = self._kernels.lora_down(x, self._downs, self.assignment)
            self._kernels.lora_up(terms, self._ups, self._widths, out, self.assignment)
        return out

    def add_to_embeddings(self, token_ids: Tensor, out: Tensor) -> Tensor:
        if self.assignment:
            terms = self._downs[self.assignment.experts[:, 0], :, token_ids].float().contiguous()[None]
            self._kernels.lora_up(terms, self._ups, self._widths, out, self.assignment)
        return out
