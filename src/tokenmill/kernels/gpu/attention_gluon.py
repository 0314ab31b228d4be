"""Attention by the kernels in Gluon, wherever they apply: for decoding on any card, and for prompts on Hopper."""

from torch import Tensor

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu import attention, decode, latent, prefill_hopper
from tokenmill.kernels.gpu.card import IS_INTERPRETED, card_of
from tokenmill.kernels.gpu.heads import describe_heads

_LATENT_SIZES = (512, 576)  # DeepSeek's, without and with the tail


def attend(queries: Tensor, cache: Tensor, batch: Batch, settings: AttentionSettings) -> Tensor:
    head_dim = cache.shape[3]
    is_16_bits = cache.dtype == queries.dtype and cache.itemsize == 2 and not IS_INTERPRETED
    prefills = is_16_bits and _is_on_hopper(queries) and head_dim % 16 == 0 and head_dim <= 256
    if settings.latent_rank:
        prefills = False
        has_tiles = (settings.latent_rank, head_dim) == _LATENT_SIZES
    else:
        has_tiles = head_dim in (64, 128, 256) and not (settings.sees_ahead and len(batch.prefill_work))
    num_queries = attention.group_of(queries.shape[1], cache) * batch.piece_tokens
    decodes = is_16_bits and has_tiles and settings.is_causal and num_queries <= decode.TILE_QUERIES.value
    return attention.attend_with(
        _prefill if prefills else attention.prefill,
        decode.attend if decodes else attention.decode,
        queries,
        cache,
        batch,
        settings,
    )


def attend_latent(
    plain: Tensor, queries: Tensor, cache: Tensor, expansion: Tensor, batch: Batch, settings: AttentionSettings
) -> Tensor:
    plain_dim = plain.shape[2]
    value_dim = expansion.shape[1] - plain_dim
    rank = expansion.shape[2]
    tail_dim = queries.shape[2] - rank
    is_aligned = not any(size % 16 for size in (plain_dim, value_dim, rank, tail_dim))
    fits = queries.itemsize == 2 and max(plain_dim, value_dim, 2 * tail_dim) <= 128
    attend_round = prefill_hopper.attend if _is_on_hopper(queries) and is_aligned and fits else latent.attend_expanded
    return latent.attend_with(attend, attend_round, plain, queries, cache, expansion, batch, settings)


def _prefill(queries: Tensor, cache: Tensor, out: Tensor, batch: Batch, settings: AttentionSettings) -> None:
    prefill_hopper.attend(describe_heads(queries, cache[:, 0], cache[:, 1], out), batch.prefill_work, batch, settings)


def _is_on_hopper(queries: Tensor) -> bool:
    return card_of(queries.device).capability == 90
