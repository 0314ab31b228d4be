"""Log-probabilities, for the requests that ask for them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.core.messages import EMBEDDED, Sampling, Scores
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.transfer import download, upload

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
        positions = zip(self.token_ids.tolist(), self.logprobs.tolist(), self.ranks.tolist(), strict=True)
        for ids, logprobs, ranks in positions:
            first = int(ids[0] == EMBEDDED)  # an embedding has no probability
            scores.append(Scores(tuple(ids[first:]), tuple(logprobs[first:]), tuple(ranks + top_ranks)[first:]))
        return scores


def score(
    kernels: Kernels,
    logits: Tensor,  # [num_positions, vocab_size]
    token_ids: Tensor,  # [num_positions]
    num_top: int,
    named_ids: tuple[int, ...] = (),
    normalise: bool = True,
) -> PendingScores:
    ids = token_ids.long()[:, None]
    if named_ids:
        named = upload(np.array(named_ids), logits.device)
        ids = torch.cat([ids, named.expand(len(ids), -1)], dim=1)
    values = logits.gather(1, ids.clamp(min=0))
    own_ranks, normalisers = kernels.rank_and_normalise(logits, values[:, 0].contiguous())
    named_ranks = [(logits > column[:, None]).sum(1, dtype=torch.int32) + 1 for column in values.T[1:]]
    ranks = torch.stack([own_ranks, *named_ranks], dim=1)
    if num_top:
        top = logits.topk(num_top)
        ids = torch.cat([ids, top.indices], dim=1)
        values = torch.cat([values, top.values], dim=1)
    if normalise:
        values = values - normalisers[:, None]
    return PendingScores(download(ids), download(values), download(ranks))


def mark_candidates(
    filtered: Tensor, drawn: Tensor
) -> Tensor:  # [num_draws, vocab_size] -> a bit for each, on the host
    """The drawn token always counts: at the very edge of top-p, the sampler's sums may round the other way."""
    is_kept = filtered.isfinite().scatter_(1, drawn.long().clamp(min=0)[:, None], True)
    in_eights = functional.pad(is_kept, (0, -is_kept.shape[1] % 8)).unflatten(1, (-1, 8))
    places = torch.arange(8, dtype=torch.uint8, device=drawn.device)
    return download((in_eights.view(torch.uint8) << places).sum(2, dtype=torch.uint8))


def read_candidates(bits: Tensor) -> list[list[int]]:
    candidates = []
    for row in bits.numpy():
        used = np.flatnonzero(row)
        byte, bit = np.unpackbits(row[used, None], axis=1, bitorder="little").nonzero()
        candidates.append((used[byte] * 8 + bit).tolist())
    return candidates


class ScoreGroup(NamedTuple):
    """Draws that ask for the same columns."""

    draws: list[int]
    num_top: int
    named_ids: tuple[int, ...]


def group_draws(wanted: dict[int, Sampling]) -> list[ScoreGroup]:
    by_columns = defaultdict(list)
    for draw, sampling in wanted.items():
        by_columns[sampling.num_logprobs or 0, tuple(sampling.logprob_token_ids)].append(draw)
    return [
        ScoreGroup(draws[first : first + CHUNK_ROWS], num_top, named_ids)
        for (num_top, named_ids), draws in by_columns.items()
        for first in range(0, len(draws), CHUNK_ROWS)
    ]
