"""Paged attention by gathering keys and values, and handing them to torch's fused attention."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import NO_ROW, Batch

_BUNDLE_BYTES = 2 << 20  # of gathered keys and values: they are still in the processor's cache when read
_MAX_QUERY_TOKENS = 256  # bounds the mask, and skips most of the keys that it would hide


@dataclass(frozen=True)
class _Bundle:
    """Runs of query tokens, equally long, that attend in one call."""

    num_runs: int
    tokens: Tensor  # [num_runs * run_length]
    slots: Tensor  # [num_runs * num_keys]
    mask: Tensor | None  # [num_runs, 1, run_length, num_keys]


def attend(
    queries: Tensor,  # [num_tokens, num_heads, head_dim]
    cache: Tensor,  # [num_slots, 2 (or 1, if latent), num_kv_heads, head_dim]; already holds this step's entries
    batch: Batch,
    settings: AttentionSettings,
) -> Tensor:  # [num_tokens, num_heads, head_dim or latent_rank]; undefined for tokens that pad the batch
    """Let each token attend to its row's tokens up to itself."""
    if (key := ("attention", settings.window)) not in batch.memo:
        batch.memo[key] = _bundle(batch, cache, queries.dtype, settings)
    bundles, places = batch.memo[key]
    if not bundles:
        return torch.zeros_like(queries[..., : settings.latent_rank])
    head_dim, scale, cap, results = queries.shape[2], settings.scale * settings.key_scale, settings.cap, []
    for bundle in bundles:
        gathered = cache.flatten(1).index_select(0, bundle.slots).view(bundle.num_runs, -1, *cache.shape[1:])
        entries = gathered.to(queries.dtype).permute(2, 0, 3, 1, 4)
        keys, values = entries[0], entries[-1]  # [num_runs, num_kv_heads, num_keys, head_dim]
        selected = queries.flatten(1).index_select(0, bundle.tokens).unflatten(1, (-1, head_dim))
        if cap:
            result = _capped_attention(selected, keys, values, bundle.mask, scale, cap)
        elif len(selected) == bundle.num_runs:
            # The heads that share a KV head pose as a run of queries, so that they read it once.
            grouped = selected.view(bundle.num_runs, keys.shape[1], -1, head_dim)
            result = functional.scaled_dot_product_attention(grouped, keys, values, bundle.mask, scale=scale)
        else:
            result = functional.scaled_dot_product_attention(
                selected.transpose(0, 1)[None], keys, values, bundle.mask, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        results.append(result.reshape(len(selected), -1))
    out = torch.cat(results).index_select(0, places).view(queries.shape)[..., : settings.latent_rank]
    return out if settings.value_scale == 1 else out * settings.value_scale


def _capped_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, cap: float
) -> Tensor:
    num_runs, num_kv_heads, _, head_dim = keys.shape
    grouped = queries.view(num_runs, len(queries) // num_runs, num_kv_heads, -1, head_dim)
    scores = torch.einsum("rqhgd,rhkd->rhgqk", grouped.float(), keys.float()).mul_(scale / cap).tanh_().mul_(cap)
    weights = (scores if mask is None else scores.add_(mask[:, None])).softmax(-1)
    return torch.einsum("rhgqk,rhkd->rqhgd", weights.to(values.dtype), values)


def _bundle(
    batch: Batch, cache: Tensor, dtype: torch.dtype, settings: AttentionSettings
) -> tuple[list[_Bundle], Tensor]:
    """Give each long run its own bundle, and put single tokens with similar contexts together.

    Also return each token's place among the bundles' results.
    """
    groups: list[list[tuple[int, int, int, int]]] = []  # position, row, first token, run length
    singles, first = [], 0
    pasts = batch.tables.length[batch.rows].tolist()
    for row, end, past in zip(batch.rows.tolist(), batch.ends.tolist(), pasts, strict=True):
        if row != NO_ROW and end - first == 1:
            singles.append((past, row, first, 1))
        elif row != NO_ROW:
            most = _MAX_QUERY_TOKENS if settings.is_causal else end - first
            groups += [
                [(past + token - first, row, token, min(end - token, most))] for token in range(first, end, most)
            ]
        first = end
    singles.sort(reverse=True)
    while singles:
        size = max(1, _BUNDLE_BYTES // (cache[0].nbytes * (singles[0][0] + 1)))
        groups.append(singles[:size])
        del singles[:size]
    bundles, places = [_gather_plan(group, batch, dtype, settings) for group in groups], batch.slots * 0
    if bundles:
        places[:first] = torch.cat([bundle.tokens for bundle in bundles]).argsort()
    return bundles, places


def _gather_plan(
    runs: list[tuple[int, int, int, int]], batch: Batch, dtype: torch.dtype, settings: AttentionSettings
) -> _Bundle:
    device, run_length, window = batch.rows.device, runs[0][3], settings.window
    starts, rows, firsts, _ = torch.tensor(runs, device=device).T[..., None]
    offsets = torch.arange(run_length, device=device)
    query_positions = starts + offsets  # [num_runs, run_length]
    first_key = 0 if window is None else max(0, runs[-1][0] - window + 1)
    key_positions = torch.arange(first_key, runs[0][0] + run_length, device=device)

    # Short rows repeat their last slot: a mask would not hide NaN in a slot that belongs to someone else.
    positions = torch.minimum(key_positions, query_positions[:, -1:])
    slots = batch.tables.blocks[rows, positions // batch.block_size] * batch.block_size + positions % batch.block_size
    distances = (query_positions if settings.is_causal else query_positions[:, -1:])[:, None, :, None] - key_positions
    hidden = distances < 0 if window is None else (distances < 0) | (distances >= window)
    mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf) if hidden.any() else None
    return _Bundle(len(runs), (firsts + offsets).flatten(), slots.flatten(), mask)
