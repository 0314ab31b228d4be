"""Latent attention, in the latent space: the keys' map is applied to the queries, and the values' map to the result."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.twins.attention import attend

Attend = Callable[[Tensor, Tensor, Batch, AttentionSettings], Tensor]


def multiply_by_head(x: Tensor, weights: Tensor, out: Tensor) -> None:  # [tokens, heads, k] by [heads, k, n]
    torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))


def attend_latent(
    plain: Tensor,  # [num_tokens, num_heads, plain_dim]: the part of the queries that RoPE does not turn
    queries: Tensor,  # as cache_latent returns them; they may be overwritten
    cache: Tensor,
    expansion: Tensor,  # [num_heads, plain_dim + value_dim, rank]: from a latent to each head's key and value
    batch: Batch,
    settings: AttentionSettings,
) -> Tensor:  # [num_tokens, num_heads, value_dim]
    """A kernel may expand keys and values if the batch has a plan for that; this twin never does."""
    out = plain.new_empty(*plain.shape[:2], expansion.shape[1] - plain.shape[2])
    attend_in_latent_space(attend, plain, queries, cache, expansion, batch, settings, out)
    return out


def attend_in_latent_space(
    attend: Attend,
    plain: Tensor,
    queries: Tensor,
    cache: Tensor,
    expansion: Tensor,
    batch: Batch,
    settings: AttentionSettings,
    out: Tensor,
    multiply: Callable[[Tensor, Tensor, Tensor], None] = multiply_by_head,
) -> None:
    plain_dim = plain.shape[2]
    rank = expansion.shape[2]
    multiply(plain, expansion[:, :plain_dim], queries[..., :rank])
    attended = attend(queries, cache, batch, settings)  # [num_tokens, num_heads, rank]
    multiply(attended, expansion[:, plain_dim:].mT, out)
