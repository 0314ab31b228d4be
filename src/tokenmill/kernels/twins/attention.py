"""Paged attention by gathering keys and values, and handing them to torch's fused attention.

On a CPU, many decoding rows are quicker without the gathering, and go to in_place.py.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import NO_ROW, Batch
from tokenmill.kernels.twins import in_place

_BUNDLE_BYTES = 2 << 20  # of gathered keys and values: they are still in the processor's cache when read
_IN_PLACE_BUNDLE_BYTES = 6 << 20  # larger bundles take fewer calls, but have more padding
_MIN_IN_PLACE_TOKENS = 8  # fewer do not pay for locating their keys
_MAX_SHORT_TOKENS = 16  # such as a token with its drafts, for which a call costs more than the arithmetic
_MAX_QUERY_TOKENS = 256  # bounds the mask, and skips most of the keys that it would hide


class _Run(NamedTuple):
    """Neighbouring query tokens of one row."""

    position: int
    row: int
    first_token: int  # in the batch
    length: int
    end: int  # of the keys that its last token sees


@dataclass(frozen=True)
class _Bundle:
    """Runs of query tokens, equally long, that attend in one call."""

    num_runs: int
    tokens: Tensor  # [num_runs * run_length]
    slots: Tensor  # [num_runs * num_keys]
    mask: Tensor | None  # [num_runs, 1, run_length, num_keys]
    keys_in_place: Tensor | None = None  # if they are not to be gathered


def attend(
    queries: Tensor,  # [num_tokens, num_heads, head_dim]
    cache: Tensor,  # [num_slots, 2 (or 1, if latent), num_kv_heads, head_dim]; already holds this step's entries
    batch: Batch,
    settings: AttentionSettings,
) -> Tensor:  # [num_tokens, num_heads, head_dim or latent_rank]; undefined for tokens that pad the batch
    """Let each token attend to its row's tokens up to itself."""
    return _attend(queries, cache, batch, settings, is_bundled=True)


def attend_token_by_token(queries: Tensor, cache: Tensor, batch: Batch, settings: AttentionSettings) -> Tensor:
    return _attend(queries, cache, batch, settings, is_bundled=False)


def _attend(queries: Tensor, cache: Tensor, batch: Batch, settings: AttentionSettings, is_bundled: bool) -> Tensor:
    can_be_in_place = is_bundled and in_place.can_attend(queries, cache, settings)
    variant = settings.window, settings.sees_ahead, can_be_in_place and (queries.shape, cache.shape)
    bundles, places = batch.once(_bundle, batch, queries, cache, settings, is_bundled, can_be_in_place, variant=variant)
    if not bundles:
        return torch.zeros_like(queries[..., : settings.latent_rank])
    results = [_attend_bundle(queries, cache, bundle, settings) for bundle in bundles]
    out = torch.cat(results).index_select(0, places).view(queries.shape)[..., : settings.latent_rank]
    return out if settings.value_scale == 1 else out * settings.value_scale


def _attend_bundle(queries: Tensor, cache: Tensor, bundle: _Bundle, settings: AttentionSettings) -> Tensor:
    head_dim = queries.shape[2]
    scale = settings.scale * settings.key_scale
    selected = queries.flatten(1).index_select(0, bundle.tokens).unflatten(1, (-1, head_dim))
    if bundle.keys_in_place is not None:
        return in_place.attend(selected, cache, bundle.keys_in_place, scale).view(len(selected), -1)
    gathered = cache.flatten(1).index_select(0, bundle.slots).view(bundle.num_runs, -1, *cache.shape[1:])
    entries = gathered.to(queries.dtype).permute(2, 0, 3, 1, 4)
    keys = entries[0]  # [num_runs, num_kv_heads, num_keys, head_dim]
    values = entries[-1]
    if settings.cap or settings.sinks is not None:
        result = _unfused_attention(selected, keys, values, bundle.mask, scale, settings)
    elif len(selected) == bundle.num_runs:
        # The heads that share a KV head pose as a run of queries, so that they read it once.
        grouped = selected.view(bundle.num_runs, keys.shape[1], -1, head_dim)
        result = functional.scaled_dot_product_attention(grouped, keys, values, bundle.mask, scale=scale)
    else:
        by_head = selected.unflatten(0, (bundle.num_runs, -1)).transpose(1, 2)
        result = functional.scaled_dot_product_attention(
            by_head, keys, values, bundle.mask, scale=scale, enable_gqa=True
        ).transpose(1, 2)
    return result.reshape(len(selected), -1)


def _unfused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, settings: AttentionSettings
) -> Tensor:
    num_runs, num_kv_heads, num_keys, head_dim = keys.shape
    grouped = queries.view(num_runs, len(queries) // num_runs, num_kv_heads, -1, head_dim)
    scores = torch.einsum("rqhgd,rhkd->rhgqk", grouped.float(), keys.float()).mul_(scale)
    if cap := settings.cap:
        scores.div_(cap).tanh_().mul_(cap)
    if mask is not None:
        scores += mask[:, None]
    if settings.sinks is not None:
        sinks = settings.sinks.view(num_kv_heads, -1, 1, 1).expand_as(scores[..., :1])
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., :num_keys]
    return torch.einsum("rhgqk,rhkd->rqhgd", weights.to(values.dtype), values)


def _bundle(
    batch: Batch, queries: Tensor, cache: Tensor, settings: AttentionSettings, is_bundled: bool, can_be_in_place: bool
) -> tuple[list[_Bundle], Tensor]:
    """Give each long run its own bundle, and put equally short ones with similar contexts together.

    Also return each token's place among the bundles' results.
    """
    is_whole = not settings.is_causal and not settings.window
    max_length = len(batch.slots) if is_whole else _MAX_QUERY_TOKENS
    runs = _cut_into_runs(batch, _num_ahead(batch, settings), max_length if is_bundled else 1)
    bundles = []
    for length in sorted({run.length for run in runs}):
        alike = sorted((run for run in runs if run.length == length), reverse=True)
        is_in_place = can_be_in_place and length == 1 and len(alike) >= _MIN_IN_PLACE_TOKENS
        bundle_bytes = _IN_PLACE_BUNDLE_BYTES if is_in_place else _BUNDLE_BYTES
        while alike:
            longest_bytes = cache[0].nbytes * alike[0].end
            size = max(1, bundle_bytes // longest_bytes) if is_bundled and length <= _MAX_SHORT_TOKENS else 1
            bundle = _plan_bundle(alike[:size], batch, queries.dtype, settings)
            if is_in_place:
                slots = bundle.slots.view(bundle.num_runs, -1)
                keys = in_place.locate_keys(slots, bundle.mask, queries.shape[1], cache)
                bundle = replace(bundle, keys_in_place=keys)
            bundles.append(bundle)
            del alike[:size]
    places = torch.zeros_like(batch.slots)
    if bundles:
        tokens = torch.cat([bundle.tokens for bundle in bundles])
        places[: len(tokens)] = tokens.argsort()
    return bundles, places


def _num_ahead(batch: Batch, settings: AttentionSettings) -> Tensor | None:  # [num_tokens]
    """Return how many later tokens each one would see, if its item had them."""
    if not settings.is_causal:
        return torch.full_like(batch.slots, settings.window - 1 if settings.window else len(batch.slots))
    return batch.num_ahead if settings.sees_ahead else None


def _cut_into_runs(batch: Batch, num_ahead: Tensor | None, max_length: int) -> list[_Run]:
    runs = []
    first = 0
    pasts = batch.tables.length[batch.rows].tolist()
    for row, end, past in zip(batch.rows.tolist(), batch.ends.tolist(), pasts, strict=True):
        if row != NO_ROW:
            for token in range(first, end, max_length):
                stop = min(token + max_length, end)
                seen_stop = stop if num_ahead is None else min(stop + int(num_ahead[stop - 1]), end)
                runs.append(_Run(past + token - first, row, token, stop - token, past + seen_stop - first))
        first = end
    return runs


def _plan_bundle(runs: list[_Run], batch: Batch, dtype: torch.dtype, settings: AttentionSettings) -> _Bundle:
    """The runs are equally long, and sorted from the latest position to the earliest."""
    device = batch.rows.device
    window = settings.window
    starts, rows, firsts, _, ends = torch.tensor(runs, device=device).T[..., None]
    offsets = torch.arange(runs[0].length, device=device)
    query_positions = starts + offsets  # [num_runs, run_length]
    last_positions = ends - 1
    first_key = 0 if window is None else max(0, runs[-1].position - window + 1)
    key_positions = torch.arange(first_key, max(run.end for run in runs), device=device)

    # A run repeats its own slots where it sees no key: a mask would not hide NaN in a slot that is someone else's.
    positions = torch.minimum(key_positions, last_positions)
    if window is not None:
        positions = torch.maximum(positions, starts - window + 1)
    slots = batch.tables.blocks[rows, positions // batch.block_size] * batch.block_size + positions % batch.block_size

    last_seen = query_positions
    if (num_ahead := _num_ahead(batch, settings)) is not None:
        last_seen = torch.minimum(query_positions + num_ahead[firsts + offsets], last_positions)
    is_hidden = key_positions > last_seen[:, None, :, None]
    if window is not None:
        is_hidden |= key_positions <= query_positions[:, None, :, None] - window
    mask = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf) if is_hidden.any() else None
    return _Bundle(num_runs=len(runs), tokens=(firsts + offsets).flatten(), slots=slots.flatten(), mask=mask)
