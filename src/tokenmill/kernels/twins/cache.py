"""Rotates queries and keys, and writes keys and values to the cache."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import NO_SLOT, Batch


def rotate_and_cache(
    qkv: Tensor,  # [num_tokens, num_heads + kv_parts * num_kv_heads, head_dim]; tokens may lie apart
    cache: Tensor,  # [num_slots, 2, num_kv_heads, head_dim]; so may slots
    cos_sin: Tensor | None,  # [max_model_len, rotary_dim], float32: half cosines, half sines
    batch: Batch,
    settings: AttentionSettings,
    head_norms: Tensor | None = None,  # [2, head_dim]: RMS norm weights of queries and keys
    eps: float = 0.0,
) -> Tensor:  # [num_tokens, num_heads, head_dim], a view of qkv
    """Apply RoPE to the queries in place, and write the rotated keys and the values to their slots.

    The keys in `qkv` may be overwritten.
    """
    num_kv_heads, head_dim = cache.shape[2:]
    num_heads = qkv.shape[1] - settings.kv_parts * num_kv_heads
    keys_are_values = settings.kv_parts == 1
    heads = qkv[:, : num_heads + num_kv_heads].to(torch.float32, copy=keys_are_values)  # the queries, and any keys
    if head_norms is not None:
        heads = functional.rms_norm(heads, (head_dim,), eps=eps)
        heads[:, :num_heads] *= head_norms[0]
        heads[:, num_heads:] *= head_norms[-1]
    if cos_sin is not None:
        num_pairs = cos_sin.shape[1] // 2
        span = heads if settings.pairs_span_head else heads[..., : 2 * num_pairs]
        _rotate(span.unflatten(2, (2, -1))[..., :num_pairs], cos_sin, batch, settings.rope_axes)
    if settings.kv_parts:
        values = qkv[:, -num_kv_heads:]
        if settings.normalises_values:
            values = functional.rms_norm(values.float(), (head_dim,), eps=eps).to(qkv.dtype)
        _write(cache, torch.stack([heads[:, num_heads:].to(qkv.dtype), values], dim=1), batch, settings)
    return qkv[:, :num_heads].copy_(heads[:, :num_heads])


def cache_latent(
    query_tails: Tensor,  # [num_tokens, num_heads, tail_dim]: the part that RoPE turns, in neighbouring pairs
    latents: Tensor,  # [num_tokens, rank + tail_dim]
    cache: Tensor,  # [num_slots, 1, 1, rank + tail_dim]
    cos_sin: Tensor,  # [max_model_len, tail_dim]
    batch: Batch,
    settings: AttentionSettings,
    gain: Tensor,  # [rank]
    eps: float,
) -> Tensor:  # [num_tokens, num_heads, rank + tail_dim]
    """Cache the normalised latents with their rotated tails. Return queries of which only the tails are filled."""
    rank = len(gain)
    tails = torch.cat([query_tails, latents[:, None, rank:]], dim=1).float()
    tails = _rotate(tails.unflatten(2, (-1, 2)).mT, cos_sin, batch).flatten(2).to(latents.dtype)
    keys = torch.cat([functional.rms_norm(latents[:, :rank], (rank,), gain, eps), tails[:, -1]], dim=1)
    _write(cache, keys[:, None, None], batch, settings)
    return functional.pad(tails[:, :-1], (rank, 0))


def _rotate(pairs: Tensor, cos_sin: Tensor, batch: Batch, axes: Tensor | None = None) -> Tensor:
    """Turn `pairs`, which is [num_tokens, num_heads, 2, num_pairs], in place."""
    # Sliding layers may have a table of their own.
    cos, sin = batch.once(_look_up_turns, cos_sin, batch, axes, variant=id(cos_sin))
    return torch.addcmul(pairs.flip(2).mul_(sin), pairs, cos, out=pairs)


def _look_up_turns(cos_sin: Tensor, batch: Batch, axes: Tensor | None) -> tuple[Tensor, Tensor]:
    if axes is None or batch.rope_shifts is None:
        angles = cos_sin[batch.positions]
    else:
        angles = cos_sin.gather(0, (batch.positions + batch.rope_shifts[axes.repeat(2)]).T.long())
    cos, sin = angles[:, None].chunk(2, dim=-1)
    return torch.stack([cos, cos], dim=2), torch.stack([-sin, sin], dim=2)


def _real_slots(batch: Batch) -> Tensor:
    return batch.slots[batch.slots != NO_SLOT].long()


def _write(cache: Tensor, entries: Tensor, batch: Batch, settings: AttentionSettings) -> None:
    slots = batch.once(_real_slots, batch)
    if cache.itemsize == 1:
        entries = entries.to(torch.float32, copy=True)
        largest = torch.finfo(cache.dtype).max
        entries[:, :1] /= settings.key_scale
        entries[:, 1:] /= settings.value_scale
        entries = entries.clamp_(-largest, largest).to(cache.dtype)
    is_aligned = not any(
        size * cache.itemsize % 8 for size in (cache.shape[3], cache.stride(0), cache.storage_offset())
    )
    word = torch.int64 if is_aligned else torch.uint8  # a CPU scatters element by element
    cache.view(word).index_copy_(0, slots, entries[: len(slots)].view(word))
