"""Sparse attention's indexer: caches a key for each token, and selects the earlier tokens with the best scores."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.batch import NO_SLOT, Batch
from tokenmill.kernels.selection import KeyNorm, Selection, rows_by_token


def cache_index_keys(
    queries: Tensor,  # [num_tokens, num_heads, head_dim]
    keys: Tensor,  # [num_tokens, head_dim]
    cache: Tensor,  # [num_slots, head_dim]; slots lie apart
    cos_sin: Tensor,  # [max_model_len, rotary_dim]; RoPE turns the start of a head
    batch: Batch,
    norm: KeyNorm,
    rotates_neighbours: bool,  # otherwise, a pair lies half of rotary_dim apart
) -> Tensor:
    """Cache the normalised and rotated keys, and return the rotated queries. An FP8 cache has no scale for them."""
    keys = functional.layer_norm(keys.float(), norm.gain.shape, norm.gain.float(), norm.bias.float(), norm.eps)
    heads = torch.cat([queries.float(), keys[:, None]], dim=1)
    cos, sin = cos_sin[batch.positions, None].chunk(2, dim=-1)
    turned = heads[..., : cos_sin.shape[1]]
    low, high = (turned[..., ::2], turned[..., 1::2]) if rotates_neighbours else turned.chunk(2, dim=-1)
    new_low = low * cos - high * sin
    high.copy_(high * cos + low * sin)
    low.copy_(new_low)

    is_real = batch.slots != NO_SLOT
    largest = torch.finfo(cache.dtype).max
    entries = heads[is_real, -1].clamp_(-largest, largest).to(cache.dtype)
    cache.view(torch.uint8)[batch.slots[is_real]] = entries.view(torch.uint8)
    return heads[:, :-1].to(queries.dtype)


def select_keys(
    queries: Tensor,  # [num_tokens, num_heads, head_dim]
    weights: Tensor,  # [num_tokens, num_heads]
    cache: Tensor,
    batch: Batch,
    top_k: int,
) -> Selection:
    """A key's score is the weighted sum of its heads' products, where those are positive. The earlier wins a tie."""
    selection = Selection(batch.slots.new_zeros(len(queries), top_k), batch.positions.clamp(max=top_k - 1))
    tokens = zip(rows_by_token(batch).tolist(), batch.positions.tolist(), batch.slots.tolist(), strict=True)
    for token, (row, position, own_slot) in enumerate(tokens):
        if own_slot == NO_SLOT:
            break
        positions = torch.arange(position + 1, device=cache.device)
        slots = batch.tables.blocks[row, positions // batch.block_size] * batch.block_size
        slots += positions % batch.block_size
        if len(slots) > top_k:
            keys = cache.view(torch.uint8)[slots].view(cache.dtype).float()
            scores = (keys @ queries[token].float().T).relu_() @ weights[token].float()
            slots = slots[scores.argsort(descending=True, stable=True)[:top_k].sort().values]
        selection.slots[token, : len(slots)] = slots
    return selection
