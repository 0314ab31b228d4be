"""Brings LoRA adapters to the device, and switches them on around the model's calls."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.messages import Lora
from tokenmill.core.step import Step
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.routing import NO_EXPERT
from tokenmill.kernels.transfer import staged, upload
from tokenmill.models.base import Model
from tokenmill.worker.inputs import Shape


class Loras:
    def __init__(self, kernels: Kernels, model: Model, num_slots: int, max_rank: int, max_step_tokens: int) -> None:
        self.num_slots = num_slots
        self._kernels = kernels
        self._layers = model.lora_layers if num_slots else []
        self._device = model.embeddings.device
        self._dtype = model.embeddings.dtype
        padded_rank = max(16, 1 << (max_rank - 1).bit_length())  # tiles need a power of two
        self.targets: dict[str, tuple[int, int]] = {}
        for layer in self._layers:
            layer.allocate(num_slots, padded_rank, model.embeddings)
            self.targets |= {name: (part.num_outputs, part.num_inputs) for name, part in layer.slices.items()}
        self.embedding_lengths = _row_lengths(model.embeddings) if num_slots else b""
        self.token_slots = torch.full((max_step_tokens,), NO_EXPERT, dtype=torch.int32, device=self._device)

    def update(self, step: Step, shape: Shape) -> None:
        for slot, lora in step.new_loras.items():
            self._fill(slot, lora)
        if shape.has_loras:
            slots = np.full(len(step.rows) + 1, NO_EXPERT, np.int32)
            slots[list(step.lora_slots)] = list(step.lora_slots.values())
            by_token = np.repeat(slots, [*step.counts, shape.num_tokens - sum(step.counts)])
            self.token_slots[: shape.num_tokens].copy_(staged(by_token, self._device), non_blocking=True)

    @contextlib.contextmanager
    def applied(self, slots: Tensor | None) -> Iterator[None]:
        """Adapt each row of the model's inputs by the adapter in its slot. None adapts nothing."""
        if slots is None:
            yield
            return
        assignment = self._kernels.assign_adapters(slots, self.num_slots)
        try:
            for layer in self._layers:
                layer.assignment = assignment
            yield
        finally:
            for layer in self._layers:
                layer.assignment = None

    def _fill(self, slot: int, lora: Lora) -> None:
        data = upload(np.frombuffer(lora.weights, np.uint8).copy(), self._device).view(self._dtype)
        weights = {}
        for name, (num_outputs, rank, num_inputs) in lora.shapes.items():
            down, up, data = data.tensor_split([rank * num_inputs, rank * (num_inputs + num_outputs)])
            weights[name] = (down.view(rank, num_inputs), up.view(num_outputs, rank))
        for layer in self._layers:
            layer.fill(slot, weights)


def _row_lengths(embeddings: Tensor) -> bytes:
    lengths = [rows.float().norm(dim=1) for rows in embeddings.split(4096)]  # in pieces, to bound the float32 copy
    return torch.cat(lengths).cpu().numpy().tobytes()
