"""Reduces a prompt's hidden states to one vector, chunk by chunk, and applies any head to it."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.config import Pooling
from tokenmill.core.messages import Pool
from tokenmill.core.step import POOL, Step
from tokenmill.kernels.transfer import download, upload
from tokenmill.models.layers.classifier import ClassifierHead


class Pooler:
    def __init__(self, hidden: Tensor, classifier: ClassifierHead | None, logits: Tensor) -> None:
        self._hidden = hidden  # [max_step_tokens, hidden_size]
        self._classifier = classifier
        self._logits = logits  # the sampler's
        # By row, from a prompt's earlier chunks.
        self._folded: dict[int, Tensor] = {}
        self._chunks: dict[int, list[Tensor]] = {}

    def launch(self, step: Step) -> Callable[[], dict[int, bytes]]:
        """Call the result, once the device has caught up, for the numbers of the items that end here."""
        firsts = [0, *itertools.accumulate(step.counts)]
        by_pool: dict[Pool, list[int]] = {}
        for item, pool in step.pools.items():
            by_pool.setdefault(pool, []).append(item)
        vectors: list[tuple[list[int], Tensor]] = []
        by_token: dict[int, list[Tensor]] = {}
        for pool, items in by_pool.items():
            ending = [item for item in items if step.actions[item] == POOL]
            if pool.pooling == "all":
                chunks = {item: self._keep_chunk(pool, step, item, firsts) for item in items}
                by_token |= {item: chunks[item] for item in ending}
            elif (pooled := self._pool(pool, step, items, ending, firsts)) is not None:
                vectors.append((ending, download(self._apply_head(pool, pooled))))

        def read() -> dict[int, bytes]:
            results = {item: torch.cat(chunks).numpy().tobytes() for item, chunks in by_token.items()}
            for items, rows in vectors:
                results.update(zip(items, (row.tobytes() for row in rows.numpy()), strict=True))
            return results

        return read

    def _pool(self, pool: Pool, step: Step, items: list[int], ending: list[int], firsts: list[int]) -> Tensor | None:
        """Return a row for each item that ends. Where that is one token's, all are taken at once."""
        are_whole = len(ending) == len(items) and not any(step.starts[item] for item in items)
        if pool.pooling != "last" and not (pool.pooling == "first" and are_whole):
            folded = {item: self._fold_in(pool.pooling, step, item, firsts) for item in items}
            return torch.stack([folded[item] for item in ending]) if ending else None
        if not ending:
            return None
        if pool.label_tokens:
            first_draws = step.first_draws()
            return self._logits[self._upload([[first_draws[item]] for item in ending]), self._upload(pool.label_tokens)]
        tokens = [firsts[item] if pool.pooling == "first" else firsts[item + 1] - 1 for item in ending]
        return self._hidden[self._upload(tokens)]

    def _fold_in(self, pooling: Pooling, step: Step, item: int, firsts: list[int]) -> Tensor:
        row = step.rows[item]
        start = step.starts[item]
        states = self._hidden[firsts[item] : firsts[item + 1]]
        before = self._folded.pop(row, None)
        vector = _fold(pooling, states, before if start else None)  # or an earlier request left it
        if step.actions[item] != POOL:
            self._folded[row] = vector
        elif pooling == "mean":
            vector /= start + len(states)
        return vector

    def _keep_chunk(self, pool: Pool, step: Step, item: int, firsts: list[int]) -> list[Tensor]:
        row = step.rows[item]
        before = self._chunks.pop(row, [])
        chunks = before if step.starts[item] else []
        chunks.append(download(self._apply_head(pool, self._hidden[firsts[item] : firsts[item + 1]])))
        if step.actions[item] != POOL:
            self._chunks[row] = chunks
        return chunks

    def _apply_head(self, pool: Pool, states: Tensor) -> Tensor:
        return self._classifier(states) if pool.classifies and self._classifier else states.float()

    def _upload(self, indices: object) -> Tensor:
        return upload(np.array(indices, np.int64), self._hidden.device)


def _fold(pooling: Pooling, states: Tensor, before: Tensor | None) -> Tensor:
    """Combine a chunk's states with the result of the chunks before. A mean is left as a sum."""
    if pooling == "first":
        return states[0].to(torch.float32, copy=True) if before is None else before
    if pooling == "max":
        return states.amax(0).float() if before is None else torch.maximum(before, states.amax(0))
    total = states.sum(0, dtype=torch.float32)
    return total if before is None else total + before
