"""Log-probabilities, for the requests that ask for them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.messages import EMBEDDED, Sampling, Scores
from tokenmill.worker.transfer import download, upload

CHUNK_ROWS = 128  # bounds the memory for [rows, vocab_size] intermediates


@dataclass(frozen=True)
class PendingScores:
    """Scores on their way to the host. Columns: the position's own token, the named tokens, the likeliest ones."""

    token_ids: Tensor
    logprobs: Tensor
    ranks: Tensor  # of the columns before the likeliest

    def read(self) -> list[Scores]:
        top_ranks = list(range(1, self.token_ids.shape[1] - self.ranks.shape[1] + 1))
        scores = []
        for ids, logprobs, ranks in zip(
            self.token_ids.tolist(), self.logprobs.tolist(), self.ranks.tolist(), strict=True
        ):
            first = int(ids[0] == EMBEDDED)  # an embedding has no probability
            scores.append(Scores(ids[first:], logprobs[first:], (ranks + top_ranks)[first:]))
        return scores


def score(
    logits: Tensor,  # [num_positions, vocab_size]
    token_ids: Tensor,  # [num_positions]
    num_top: int,
    named_ids: tuple[int, ...] = (),
    normalise: bool = True,
) -> PendingScores:
    ids = token_ids.long()[:, None]
    if named_ids:
        ids = torch.cat([ids, upload(np.array(named_ids), logits.device).expand(len(ids), -1)], dim=1)
    values = logits.gather(1, ids.clamp(min=0))
    ranks = torch.stack([(logits > column[:, None]).sum(1, dtype=torch.int32) + 1 for column in values.T], dim=1)
    if num_top:
        top = logits.topk(num_top)
        ids, values = torch.cat([ids, top.indices], dim=1), torch.cat([values, top.values], dim=1)
    if normalise:
        values = values - logits.logsumexp(1, keepdim=True)
    return PendingScores(download(ids), download(values), download(ranks))


def group_by_request(wanted: dict[int, Sampling]) -> list[tuple[list[int], int, tuple[int, ...]]]:
    """Return chunks of items that ask for the same columns: (items, num_top, named_ids)."""
    groups: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for item, sampling in wanted.items():
        groups.setdefault((sampling.num_logprobs or 0, tuple(sampling.logprob_token_ids)), []).append(item)
    return [
        (items[first : first + CHUNK_ROWS], *columns)
        for columns, items in groups.items()
        for first in range(0, len(items), CHUNK_ROWS)
    ]
