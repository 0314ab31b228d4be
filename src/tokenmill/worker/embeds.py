"""Brings callers' prompt embeddings to the device, one chunk at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.core.messages import EMBEDDED
from tokenmill.core.step import RowStart, Step
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.transfer import upload


class _RowEmbeds(NamedTuple):
    positions: NDArray[np.intp]
    data: NDArray[np.uint8]  # [len(positions), bytes of an embedding]


class PromptEmbeds:
    def __init__(
        self,
        like: Tensor,  # [max_step_tokens, hidden_size]
        shift: int = 0,
        find_tokens: Callable[[Tensor], Tensor] | None = None,  # for a model that needs an id with every embedding
    ) -> None:
        self._shift = shift
        self._find_tokens = find_tokens
        self._found_ids = like.new_zeros(len(like), dtype=torch.int32)
        # Row i holds the embedding of the token `shift` after the step's token i, if that token is EMBEDDED.
        self.supplied = torch.zeros_like(like)
        self._by_row: dict[int, _RowEmbeds] = {}

    def fill_in(self, token_ids: Tensor, embed: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the step's input rows: the caller's where it gave them, and otherwise `embed`'s."""
        looked_up = embed(token_ids.clamp(min=0))
        fits = looked_up.shape[1] == self.supplied.shape[1]  # a drafter of another width makes do without
        return torch.where(token_ids[:, None] < 0, self.supplied[: len(token_ids)] if fits else 0, looked_up)

    def with_found_tokens(self, batch: Batch) -> Batch:
        if self._find_tokens is None:
            return batch
        token_ids = batch.token_ids
        return replace(batch, token_ids=torch.where(token_ids < 0, self._found_ids[: len(token_ids)], token_ids))

    def update(self, step: Step) -> None:
        for start in step.new_rows:
            self._start(start)
        if not self._by_row:
            return

        tokens = []  # in the batch
        chunks = []
        first_token = 0
        for row, position, count in zip(step.rows, step.starts, step.counts, strict=True):
            if row in self._by_row:
                positions, data = self._by_row[row]
                begin, end = np.searchsorted(positions, [position, position + count])
                tokens.append(positions[begin:end] - position + first_token)
                chunks.append(data[begin:end])
                if position > positions[-1]:
                    del self._by_row[row]
            first_token += count
        if any(map(len, tokens)):
            self._upload(np.concatenate(tokens), chunks)

    def _start(self, start: RowStart) -> None:
        self._by_row.pop(start.row, None)
        if start.embeds is None:
            return
        positions = np.flatnonzero(np.array(start.token_ids) == EMBEDDED) - self._shift
        if positions[-1] >= start.num_computed:
            data = np.frombuffer(start.embeds, np.uint8).reshape(len(positions), -1)
            self._by_row[start.row] = _RowEmbeds(positions, data)

    def _upload(self, tokens: NDArray[np.intp], chunks: list[NDArray[np.uint8]]) -> None:
        device = self.supplied.device
        host = torch.empty(len(tokens), chunks[0].shape[1], dtype=torch.uint8, pin_memory=device.type == "cuda")
        np.concatenate(chunks, out=host.numpy())
        on_device = host.to(device, non_blocking=True).view(self.supplied.dtype)
        places = upload(tokens, device)
        self.supplied.index_copy_(0, places, on_device)
        if self._find_tokens:
            self._found_ids.index_copy_(0, places, self._find_tokens(on_device).int())
