"""Reduces a prompt's hidden states to one vector, chunk by chunk."""

import itertools

import torch
from torch import Tensor

from tokenmill.core.step import POOL, Step
from tokenmill.worker.transfer import download


class Pooler:
    def __init__(self, hidden: Tensor) -> None:  # [max_step_tokens, hidden_size]
        self._hidden = hidden
        self._so_far: dict[int, Tensor] = {}  # by row

    def launch(self, step: Step) -> dict[int, Tensor]:
        """Return the vectors of the items that end here, on their way to the host."""
        vectors, firsts = {}, [0, *itertools.accumulate(step.counts)]
        for item, kind in step.poolings.items():
            row, start, states = step.rows[item], step.starts[item], self._hidden[firsts[item] : firsts[item + 1]]
            before = self._so_far.pop(row, None)
            if start == 0:
                before = None  # left by an earlier request, or by this one before it was preempted
            if kind == "last":
                vector = states[-1].float()
            elif kind == "first":
                vector = states[0].to(torch.float32, copy=True) if before is None else before
            elif kind == "max":
                vector = states.amax(0).float() if before is None else torch.maximum(before, states.amax(0))
            else:
                vector = states.sum(0, dtype=torch.float32) + (0 if before is None else before)
            if step.actions[item] == POOL:
                vectors[item] = download(vector / (start + len(states)) if kind == "mean" else vector)
            else:
                self._so_far[row] = vector
        return vectors
