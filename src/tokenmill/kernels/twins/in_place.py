"""Attention for decoding on a CPU, which reads keys and values where they lie.

The cache is seen as a table with a row for each slot, part and KV head. The scores are then a product that is sampled
at each query's keys, and the result is a weighted bag of values.
"""

import warnings

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.attention_settings import AttentionSettings

_MAX_HEADS_PER_KV_HEAD = 4  # each head reads its keys anew, so with more, a dense product pays for the gathering

warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)", module=__name__)


def can_attend(queries: Tensor, cache: Tensor, settings: AttentionSettings) -> bool:
    is_table = cache.is_cpu and cache.is_contiguous() and cache.dtype == queries.dtype == torch.float32
    is_plain = not settings.cap and settings.sinks is None and not settings.latent_rank
    return is_table and is_plain and queries.shape[1] <= _MAX_HEADS_PER_KV_HEAD * cache.shape[2]


def locate_keys(
    slots: Tensor,  # [num_tokens, num_keys]
    mask: Tensor | None,  # [num_tokens, 1, 1, num_keys]
    num_heads: int,
    cache: Tensor,
) -> Tensor:  # [num_tokens * num_heads, rows of the table], sparse
    """Return the mask of each query, with each of its entries in the column of its key."""
    num_slots, num_parts, num_kv_heads, _ = cache.shape
    kv_heads = torch.arange(num_heads)[:, None] // (num_heads // num_kv_heads)
    columns = slots[:, None] * (num_parts * num_kv_heads) + kv_heads
    entries = torch.zeros(columns.shape) if mask is None else mask[:, 0].expand(columns.shape).contiguous()
    starts = torch.arange(0, columns.numel() + 1, slots.shape[1])
    shape = len(slots) * num_heads, num_slots * num_parts * num_kv_heads
    # A query's columns are out of order and may repeat, which a sampled product does not mind.
    return torch.sparse_csr_tensor(starts, columns.flatten(), entries.flatten(), shape, check_invariants=False)


def attend(queries: Tensor, cache: Tensor, keys: Tensor, scale: float) -> Tensor:  # [num_tokens * num_heads, head_dim]
    num_kv_heads, head_dim = cache.shape[2:]
    table = cache.view(-1, head_dim)
    scores = torch.sparse.sampled_addmm(keys, queries.view(-1, head_dim), table.T, alpha=scale)
    weights = scores.values().view(len(keys), -1).softmax(-1)
    values = table[num_kv_heads:]  # each is now in the row of its key
    return functional.embedding_bag(keys.col_indices().view_as(weights), values, mode="sum", per_sample_weights=weights)
