"""Draws tokens, without sorting the vocabulary.

A draw is the argmax of logit / temperature + Gumbel noise, over the tokens that min-p, top-k and top-p keep.
The noise is a hash of (seed, position, token), so nothing else in the batch can change it.
"""

import torch
from torch import Tensor

from tokenmill.core.step import NO_TOKEN
from tokenmill.kernels.batch import NO_ROW, RowTables

# The multipliers of Chris Wellons' "lowbias32" integer hash.
HASH_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
_CHUNK_ELEMENTS = 1 << 18  # the intermediate tensors then stay in a processor's cache


def sample(
    logits: Tensor,  # [num_items, vocab_size], float32
    rows: Tensor,  # [num_items]
    positions: Tensor,  # [num_items]; of the token to draw
    tables: RowTables,
    out: Tensor,  # [num_items], int32
) -> None:
    """Draw a token for each item, or NO_TOKEN where the logits hold NaN or have no finite maximum."""
    best, tokens = logits.max(-1)
    is_valid = best.isfinite() & (rows != NO_ROW)
    random_items = (is_valid & (tables.temperature[rows] > 0)).nonzero()[:, 0]
    if len(random_items):
        for items in random_items.split(max(1, _CHUNK_ELEMENTS // logits.shape[1]) if logits.is_cpu else 64):
            tokens[items] = _draw(logits[items] - best[items, None], rows[items], positions[items], tables)
    out.copy_(torch.where(is_valid, tokens, NO_TOKEN))


def filtered_logits(logits: Tensor, rows: Tensor, tables: RowTables) -> Tensor:
    """Return the logits that `sample` draws from: over the temperature, and -inf for the tokens it rules out."""
    temperature = tables.temperature[rows, None]
    scaled = logits / torch.where(temperature > 0, temperature, 1)
    kept = _keep_likely(scaled - scaled.amax(-1, keepdim=True), rows, tables).exp()
    # Bisect on the bits of the smallest weight in the nucleus: floats above 0 order like their bits.
    top_p = tables.top_p[rows, None]
    limit = torch.where(top_p < 1, top_p * kept.sum(-1, keepdim=True), torch.inf)
    cut = torch.zeros_like(limit, dtype=torch.int32)
    for bit in reversed(range(30)):
        trial = cut | 1 << bit
        cut = torch.where((kept * (kept >= trial.view(torch.float32))).sum(-1, keepdim=True) >= limit, trial, cut)
    is_dropped = (temperature > 0) & ((kept == 0) | (kept < cut.view(torch.float32)))
    return scaled.masked_fill_(is_dropped, -torch.inf)


def rank_and_normalise(logits: Tensor, own_logits: Tensor) -> tuple[Tensor, Tensor]:  # each [num_positions]
    """Return the rank of one logit in each row, from 1, and what to subtract from the row for log-probabilities."""
    return (logits > own_logits[:, None]).sum(1, dtype=torch.int32) + 1, logits.logsumexp(1)


def _draw(below_best: Tensor, rows: Tensor, positions: Tensor, tables: RowTables) -> Tensor:
    scaled = _keep_likely(below_best.div_(tables.temperature[rows, None]), rows, tables)
    scores = scaled + _gumbel_noise(tables.seed[rows], positions, scaled.shape[1])
    tokens = scores.argmax(-1, keepdim=True)
    top_p = tables.top_p[rows, None]
    if (top_p < 1).any():
        # A winner outside the nucleus rules out all that are no likelier. The rest compete again, on the same noise.
        weights = scaled.exp()
        limit = torch.where(top_p < 1, top_p * weights.sum(-1, keepdim=True), torch.inf)
        while True:
            is_likelier = scaled > scaled.gather(1, tokens)
            is_outside = (weights * is_likelier).sum(-1, keepdim=True) >= limit
            if not is_outside.any():
                break
            tokens = scores.masked_fill_(is_outside & ~is_likelier, -torch.inf).argmax(-1, keepdim=True)
    return tokens[:, 0]


def _keep_likely(scaled: Tensor, rows: Tensor, tables: RowTables) -> Tensor:
    """Apply min-p and top-k to logits whose maximum is 0."""
    floor = tables.min_p[rows, None].log()
    top_k = tables.top_k[rows, None].long()
    if top_k.any():
        kth = scaled.topk(int(top_k.max()), sorted=True).values.gather(1, (top_k - 1).clamp(min=0))
        floor = torch.where(top_k > 0, torch.maximum(floor, kth), floor)
    return scaled.masked_fill_(scaled < floor, -torch.inf)


def _gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    low = _mix(seeds[:, 0] ^ _mix(seeds[:, 1] + positions))[:, None]
    high = _mix(~seeds[:, 1] + _mix(~seeds[:, 0] + positions))[:, None]
    bits = _mix(_mix(torch.arange(vocab_size, dtype=torch.int32, device=seeds.device) + low) ^ high)
    # Winners come from the small uniforms, where floats are dense.
    uniform = (bits & 0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(bits: Tensor) -> Tensor:
    """Hash 32-bit integers. The masks turn torch's signed shifts into unsigned ones."""
    bits = (bits ^ (bits >> 16) & 0xFFFF) * HASH_MULTIPLIERS[0]
    bits = (bits ^ (bits >> 15) & 0x1FFFF) * (HASH_MULTIPLIERS[1] - 2**32)
    return bits ^ (bits >> 16) & 0xFFFF
