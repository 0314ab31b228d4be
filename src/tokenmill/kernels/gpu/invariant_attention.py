"""Attention in which a token's softmax takes its keys in order, in tiles that start at fixed positions.

One compiled kernel runs every kind of piece. No piece is split by keys. A shared prefix is still read once for many
tokens: its piece leaves each one's running softmax unrounded, and the token's own piece goes on from there.
"""

import math
from dataclasses import replace

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.attention_work import PREFILL_QUERIES, AttentionWork
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu import attention
from tokenmill.kernels.gpu import pieces as fields
from tokenmill.kernels.gpu.attention import Tiles, accumulate, group_of, padded_dim
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.fp8 import for_kernel
from tokenmill.kernels.gpu.heads import add_sink, last_seen
from tokenmill.kernels.gpu.invariant_products import multiply_by_head
from tokenmill.kernels.twins.latent import attend_in_latent_space

_STATE_WIDTH = tl.constexpr(16)  # after a running softmax's sums: its peak and its mass, padded for alignment


def attention_work(num_heads: int, cache: Tensor, dtype: torch.dtype, max_short: int = 1) -> AttentionWork:
    work = attention.attention_work(num_heads, cache, dtype, max_short)
    return replace(work, tile_queries=_tiles(cache, dtype).queries, latent_heads=0, max_splits=1)


def attend(queries: Tensor, cache: Tensor, batch: Batch, settings: AttentionSettings) -> Tensor:
    num_tokens, num_heads, key_dim = queries.shape
    head_dim = settings.latent_rank or key_dim
    group = group_of(num_heads, cache)
    tiles = _tiles(cache, queries.dtype)
    scale = settings.scale * settings.key_scale
    out = queries.new_empty(num_tokens, num_heads, head_dim)
    states = out.new_empty(max(len(batch.sharers), 1), num_heads, head_dim + _STATE_WIDTH.value, dtype=torch.float32)

    def run(pieces: Tensor, piece_queries: int, are_shared: bool = False) -> None:
        if not len(pieces):
            return
        tiles_per_piece = triton.cdiv(piece_queries, tiles.queries)
        _attend_in_order[(len(pieces) * tiles_per_piece * num_heads // group,)](
            queries, for_kernel(cache), out, states, pieces, batch.sharers if are_shared else pieces, int(are_shared),
            piece_queries, tiles_per_piece, batch.tables.length, batch.tables.blocks, batch.tables.blocks.stride(0),
            scale * math.log2(math.e), settings.value_scale, settings.cap / scale if settings.cap else None,
            settings.sinks, batch.num_ahead if settings.sees_ahead else None,
            queries.stride(0), cache.stride(0), num_heads // group, group, head_dim, key_dim - head_dim,
            batch.block_size, settings.window or 0, settings.is_causal, tiles.queries, tiles.keys,
            padded_dim(head_dim), padded_dim(key_dim - head_dim),
            num_warps=tiles.num_warps, num_stages=tiles.num_stages, **card_of(cache.device).chaining,
        )  # fmt: skip

    run(batch.prefill_work, PREFILL_QUERIES)
    if not settings.window:
        run(batch.shared_work, tiles.queries, are_shared=True)
    run(batch.decode_work, batch.piece_tokens * group)
    return out


def attend_latent(
    plain: Tensor, queries: Tensor, cache: Tensor, expansion: Tensor, batch: Batch, settings: AttentionSettings
) -> Tensor:
    out = plain.new_empty(*plain.shape[:2], expansion.shape[1] - plain.shape[2])
    attend_in_latent_space(attend, plain, queries, cache, expansion, batch, settings, out, multiply_by_head)
    return out


def _tiles(cache: Tensor, dtype: torch.dtype) -> Tiles:
    """Rollouts mostly decode, so the tile suits that: it halves their time in attention, and doubles a prompt's."""
    tiles = attention.prefill_tiles(card_of(cache.device), cache, dtype)
    return Tiles(16, 32, 1, 3) if tiles.queries > 64 else tiles


@triton.jit(do_not_specialize=["are_shared", "piece_queries", "tiles_per_piece", "block_stride"])
def _attend_in_order(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, states: tl.tensor, pieces: tl.tensor, sharers: tl.tensor,
    are_shared: int, piece_queries: int, tiles_per_piece: int, lengths: tl.tensor, row_blocks: tl.tensor,
    block_stride: int, scale: float, value_scale: float, cap: float | None, sinks: tl.tensor, num_ahead: tl.tensor,
    QUERY_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr, TAIL_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr,
    IS_CAUSAL: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
    TILE_TAIL: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of keys that a query does not see leaves its softmax exactly as it is."""
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    tile = tl.program_id(0) // NUM_KV_HEADS
    piece = pieces + tile // tiles_per_piece * fields.PIECE_WIDTH
    row = tl.load(piece + fields.ROW)
    first_token = tl.load(piece + fields.FIRST_TOKEN)
    count = tl.load(piece + fields.NUM_TOKENS)
    end_query = tl.minimum(tl.load(piece + fields.FIRST_QUERY) + piece_queries, count * GROUP)
    first_query = tl.load(piece + fields.FIRST_QUERY) + tile % tiles_per_piece * TILE_QUERIES
    shared_length = tl.load(piece + fields.PREFIX_LENGTH) // TILE_KEYS * TILE_KEYS * (WINDOW == 0)
    own_state = tl.load(piece + fields.FIRST_PREFIX_PART)
    past = tl.load(lengths + row)
    await_inputs(CHAINED)
    if first_query >= end_query:
        return

    is_shared = are_shared != 0
    query = first_query + tl.arange(0, TILE_QUERIES)
    is_real = query < end_query
    head = kv_head * GROUP + query % GROUP
    listed = first_token + query // GROUP  # in the batch or, for a shared prefix, among the sharers
    token = tl.where(is_shared, tl.load(sharers + listed, is_real & is_shared, other=0), listed).to(tl.int64)
    column = tl.arange(0, TILE_DIM)[None, :]
    inside = is_real[:, None] & (column < HEAD_DIM)
    source = queries + (token * QUERY_STRIDE + head * (HEAD_DIM + TAIL_DIM))[:, None]
    q = tl.load(source + column, inside, other=0)
    q_tail = None
    if TAIL_DIM:
        tail = tl.arange(0, TILE_TAIL)[None, :]
        q_tail = tl.load(source + HEAD_DIM + tail, is_real[:, None] & (tail < TAIL_DIM), other=0)

    reach = past + last_seen(query // GROUP, count * (1 - are_shared), num_ahead, first_token, IS_CAUSAL, WINDOW)
    last = (tl.minimum(first_query + TILE_QUERIES, end_query) - 1) // GROUP
    last = last_seen(last, count * (1 - are_shared), num_ahead, first_token, IS_CAUSAL, WINDOW)
    reach = tl.where(is_shared, shared_length, reach)
    begin = tl.where(is_shared, 0, shared_length)
    end = tl.where(is_shared, shared_length, past + tl.minimum(count, last + 1))
    first_key = None
    if WINDOW:
        first_key = tl.maximum(past + first_query // GROUP - WINDOW + 1, 0)
        begin = first_key // TILE_KEYS * TILE_KEYS

    state = states + (tl.where(is_shared, listed, own_state) * NUM_HEADS + head) * (HEAD_DIM + _STATE_WIDTH)
    resumes = is_real & (shared_length > 0) & (are_shared == 0)
    total = tl.load(state[:, None] + column, resumes[:, None] & (column < HEAD_DIM), other=0)
    peak = tl.load(state + HEAD_DIM, resumes, other=-1e30)
    mass = tl.load(state + HEAD_DIM + 1, resumes, other=0)
    blocks = row_blocks + row.to(tl.int64) * block_stride
    keys = cache + kv_head * (0 if TAIL_DIM else HEAD_DIM)
    total, peak, mass = accumulate(
        total, peak, mass, q, q_tail, past + query // GROUP, reach, keys, blocks, begin, end, scale, cap,
        SLOT_STRIDE, NUM_KV_HEADS, HEAD_DIM, TAIL_DIM, BLOCK_SIZE, WINDOW, TILE_KEYS, TILE_DIM, True, first_key,
    )  # fmt: skip

    if is_shared:
        tl.store(state[:, None] + column, total, inside)
        tl.store(state + HEAD_DIM, peak, is_real)
        tl.store(state + HEAD_DIM + 1, mass, is_real)
    else:
        if sinks is not None:
            peak, mass, decay = add_sink(peak, mass, tl.load(sinks + head))
            total *= decay[:, None]
        result = total * (value_scale / tl.where(is_real, mass, 1))[:, None]
        tl.store(out + ((token * NUM_HEADS + head) * HEAD_DIM)[:, None] + column, result, inside)
