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
from tokenmill.models.base import Model
from tokenmill.worker.inputs import Shape
from tokenmill.worker.transfer import staged, upload


class Loras:
    def __init__(self, kernels: Kernels, model: Model, num_slots: int, max_rank: int, max_step_tokens: int) -> None:
        self._kernels, self._sites, self.num_slots = kernels, model.lora_layers if num_slots else [], num_slots
        self._device, self._dtype = model.embeddings.device, model.embeddings.dtype
        for site in self._sites:
            site.allocate(num_slots, max(16, 1 << (max_rank - 1).bit_length()), model.embeddings)  # what tiles need
        self.targets = {
            name: (own.num_outputs, own.num_inputs) for site in self._sites for name, own in site.slices.items()
        }
        lengths = [rows.float().norm(dim=1) for rows in model.embeddings.split(4096) if num_slots]
        self.embedding_lengths = torch.cat(lengths).cpu().numpy().tobytes() if lengths else b""
        self.token_slots = torch.full((max_step_tokens,), NO_EXPERT, dtype=torch.int32, device=self._device)

    def update(self, step: Step, shape: Shape) -> None:
        for slot, lora in step.new_loras.items():
            self._fill(slot, lora)
        if step.lora_slots:
            slots = np.full(len(step.rows) + 1, NO_EXPERT, np.int32)
            slots[list(step.lora_slots)] = list(step.lora_slots.values())
            by_token = np.repeat(slots, [*step.counts, shape.num_tokens - sum(step.counts)])
            self.token_slots[: shape.num_tokens].copy_(staged(by_token, self._device), non_blocking=True)

    @contextlib.contextmanager
    def applied(self, slots: Tensor | None) -> Iterator[None]:
        """Adapt each row of the model's inputs by the adapter in its slot. None adapts nothing."""
        sites = () if slots is None else self._sites
        assignment = None if slots is None else self._kernels.assign_adapters(slots, self.num_slots)
        try:
            for site in sites:
                site.assignment = assignment
            yield
        finally:
            for site in sites:
                site.assignment = None

    def _fill(self, slot: int, lora: Lora) -> None:
        data = upload(np.frombuffer(lora.weights, np.uint8).copy(), self._device).view(self._dtype)
        parts = iter(data.split([rank * size for n, rank, k in lora.shapes.values() for size in (k, n)]))
        weights = {name: (next(parts).view(-1, k), next(parts).view(n, -1)) for name, (n, _, k) in lora.shapes.items()}
        for site in self._sites:
            site.fill(slot, weights)
