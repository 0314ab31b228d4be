"""Reduces a prompt's hidden states to one vector, chunk by chunk."""

import itertools

import torch
from torch import Tensor

from tokenmill.core.messages import Pooling
from tokenmill.core.step import POOL, Step
from tokenmill.worker.transfer import download


class Pooler:
    def __init__(self, hidden: Tensor) -> None:  # [max_step_tokens, hidden_size]
        self._hidden = hidden
        self._so_far: dict[int, Tensor] = {}  # by row

    def launch(self, step: Step) -> dict[int, Tensor]:
        """Return the vectors of the items that end here, on their way to the host."""
        vectors = {}
        firsts = [0, *itertools.accumulate(step.counts)]
        for item, pooling in step.poolings.items():
            row = step.rows[item]
            start = step.starts[item]
            states = self._hidden[firsts[item] : firsts[item + 1]]
            before = self._so_far.pop(row, None)
            if start == 0:
                before = None  # left by an earlier request, or by this one before it was preempted
            vector = _fold(pooling, states, before)
            if step.actions[item] != POOL:
                self._so_far[row] = vector
            elif pooling == "mean":
                vectors[item] = download(vector / (start + len(states)))
            else:
                vectors[item] = download(vector)
        return vectors


def _fold(pooling: Pooling, states: Tensor, before: Tensor | None) -> Tensor:
    """Combine a chunk's states with the result of the chunks before. A mean is left as a sum."""
    if pooling == "last":
        return states[-1].float()
    if pooling == "first":
        return states[0].to(torch.float32, copy=True) if before is None else before
    if pooling == "max":
        return states.amax(0).float() if before is None else torch.maximum(before, states.amax(0))
    total = states.sum(0, dtype=torch.float32)
    return total if before is None else total + before
