"""Brings callers' prompt embeddings to the device, one chunk at a time."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.core.messages import EMBEDDED
from tokenmill.core.step import Step
from tokenmill.worker.transfer import upload


class PromptEmbeds:
    def __init__(
        self, max_step_tokens: int, hidden_size: int, dtype: torch.dtype, device: torch.device, shift: int = 0
    ) -> None:
        self._shift = shift
        # Row i holds the embedding of the token `shift` after the step's token i, if that token is EMBEDDED.
        self.supplied: Tensor = torch.zeros(max_step_tokens, hidden_size, dtype=dtype, device=device)
        self._by_row: dict[int, tuple[NDArray[np.intp], NDArray[np.uint8]]] = {}  # positions, and their bytes

    def fill_in(self, token_ids: Tensor, embed: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the step's input rows: the caller's where it gave them, and otherwise `embed`'s."""
        looked_up = embed(token_ids.clamp(min=0))
        fits = looked_up.shape[1] == self.supplied.shape[1]  # a drafter of another width makes do without
        return torch.where(token_ids[:, None] < 0, self.supplied[: len(token_ids)] if fits else 0, looked_up)

    def update(self, step: Step) -> None:
        for start in step.new_rows:
            self._by_row.pop(start.row, None)
            if start.embeds is not None:
                positions = np.flatnonzero(np.array(start.token_ids) == EMBEDDED) - self._shift
                if positions[-1] >= start.num_computed:
                    self._by_row[start.row] = (
                        positions,
                        np.frombuffer(start.embeds, np.uint8).reshape(len(positions), -1),
                    )
        if not self._by_row:
            return

        tokens, chunks, first = [], [], 0
        for row, position, count in zip(step.rows, step.starts, step.counts, strict=True):
            if row in self._by_row:
                positions, embeds = self._by_row[row]
                begin, end = np.searchsorted(positions, [position, position + count])
                tokens.append(positions[begin:end] - position + first)
                chunks.append(embeds[begin:end])
                if position > positions[-1]:
                    del self._by_row[row]
            first += count
        if num_embeds := sum(map(len, tokens)):
            device = self.supplied.device
            host = torch.empty(num_embeds, chunks[0].shape[1], dtype=torch.uint8, pin_memory=device.type == "cuda")
            np.concatenate(chunks, out=host.numpy())
            on_device = host.to(device, non_blocking=True).view(self.supplied.dtype)
            self.supplied.index_copy_(0, upload(np.concatenate(tokens), device), on_device)
