"""The places in a model where LoRA adapters add to a product."""

import torch
from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.routing import Assignment
from tokenmill.models.sharding import WeightSlice


class LoraLayer:
    """Projections of one input, with a slot for each adapter on the device. It is idle while `assignment` is None."""

    def __init__(
        self,
        kernels: Kernels,
        slices: dict[str, WeightSlice],  # by projection
        output_order: Tensor | None = None,  # as in Linear.load
    ) -> None:
        self._kernels = kernels
        self._output_order = output_order
        self.slices = slices
        self.assignment: Assignment | None = None
        first_slice = next(iter(slices.values()))
        self.num_inputs = len(first_slice.columns)
        self._widths = [weight_slice.num_rows for weight_slice in slices.values()]
        self._downs = torch.empty(0)  # [num_slots, num_projections * rank, num_inputs]
        self._ups = torch.empty(0)  # [num_slots, sum(widths), rank]

    def allocate(self, num_slots: int, rank: int, like: Tensor) -> None:
        self._downs = like.new_zeros(num_slots, len(self._widths) * rank, self.num_inputs)
        self._ups = like.new_zeros(num_slots, sum(self._widths), rank)

    def fill(self, slot: int, weights: dict[str, tuple[Tensor, Tensor]]) -> None:
        """Put an adapter in a slot. Smaller ranks, and projections that it leaves alone, are padded with zeros."""
        self._downs[slot].zero_()
        self._ups[slot].zero_()
        slot_downs = self._downs[slot].chunk(len(self._widths))
        slot_ups = self._ups[slot].split(self._widths)
        for (name, weight_slice), slot_down, slot_up in zip(self.slices.items(), slot_downs, slot_ups, strict=True):
            if name not in weights:
                continue
            down, up = weights[name]
            up = weight_slice.take_rows(up)
            if self._output_order is not None:
                up = up[self._output_order]
            rank = len(down)
            slot_down[:rank] = down[:, weight_slice.columns.start : weight_slice.columns.stop]
            slot_up[:, :rank] = up

    def add(self, x: Tensor, out: Tensor) -> Tensor:
        if self.assignment:
            terms = self._kernels.lora_down(x, self._downs, self.assignment)
            self._kernels.lora_up(terms, self._ups, self._widths, out, self.assignment)
        return out

    def add_to_embeddings(self, token_ids: Tensor, out: Tensor) -> Tensor:
        """Like `add` for one-hot inputs, whose product with the down matrix is a lookup."""
        if self.assignment:
            slots = self.assignment.experts[:, 0]
            terms = self._downs[slots, :, token_ids].float().contiguous()  # [num_tokens, rank]
            self._kernels.lora_up(terms[None], self._ups, self._widths, out, self.assignment)
        return out
