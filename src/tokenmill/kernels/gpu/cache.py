"""Rotates queries and keys, and writes keys and values to the cache."""

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.fp8 import for_kernel, store_scaled

_NUMBERS_PER_PROGRAM = 1024


def rotate_and_cache(
    qkv: Tensor, cache: Tensor, cos_sin: Tensor | None, batch: Batch, settings: AttentionSettings,
    head_norms: Tensor | None = None, eps: float = 0.0,
) -> Tensor:  # fmt: skip
    num_tokens, num_projected, head_dim = qkv.shape
    num_kv_heads = cache.shape[2]
    num_heads = num_projected - settings.kv_parts * num_kv_heads
    num_all_heads = num_heads + 2 * num_kv_heads if settings.kv_parts else num_heads
    rotary_dim = head_dim if cos_sin is None else cos_sin.shape[1]
    shifts = None if settings.rope_axes is None else batch.rope_shifts
    axes = (None, 0, None) if shifts is None else (shifts, shifts.stride(0), settings.rope_axes)
    tile_half = triton.next_power_of_2(head_dim // 2)
    tile_heads = triton.cdiv(_NUMBERS_PER_PROGRAM, 2 * tile_half)
    _rotate_and_cache[(num_tokens * triton.cdiv(num_all_heads, tile_heads),)](
        qkv, for_kernel(cache), cos_sin, batch.positions, *axes, batch.slots, head_norms, eps,
        settings.key_scale, settings.value_scale, qkv.stride(0), cache.stride(0), num_heads, num_kv_heads, head_dim,
        rotary_dim, settings.pairs_span_head, settings.kv_parts, settings.normalises_values,
        tile_half, tile_heads, num_warps=2, **card_of(qkv.device).chaining,
    )  # fmt: skip
    return qkv[:, :num_heads]


def cache_latent(
    query_tails: Tensor, latents: Tensor, cache: Tensor, cos_sin: Tensor, batch: Batch, settings: AttentionSettings,
    gain: Tensor, eps: float,
) -> Tensor:  # fmt: skip
    num_tokens, num_heads, tail_dim = query_tails.shape
    rank = len(gain)
    queries = latents.new_empty(num_tokens, num_heads, rank + tail_dim)
    tile_heads = min(triton.next_power_of_2(num_heads), 16)
    _cache_latent[num_tokens, 1 + triton.cdiv(num_heads, tile_heads)](
        query_tails, latents, queries, for_kernel(cache), cos_sin, batch.positions, batch.slots, gain, eps,
        settings.key_scale, *query_tails.stride()[:2], latents.stride(0), cache.stride(0), num_heads, rank, tail_dim,
        tile_heads, *map(triton.next_power_of_2, (rank, tail_dim // 2)), **card_of(cache.device).chaining,
    )  # fmt: skip
    return queries


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor, cache: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor, shifts: tl.tensor, shift_stride: int,
    axes: tl.tensor, slots: tl.tensor, head_norms: tl.tensor, eps: float, key_scale: float, value_scale: float,
    TOKEN_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, PAIRS_SPAN_HEAD: tl.constexpr, KV_PARTS: tl.constexpr,
    NORMALISES_VALUES: tl.constexpr, TILE_HALF: tl.constexpr, TILE_HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    NUM_ALL: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS if KV_PARTS else NUM_HEADS
    NUM_TILES: tl.constexpr = (NUM_ALL + TILE_HEADS - 1) // TILE_HEADS
    HALF: tl.constexpr = HEAD_DIM // 2
    token = (tl.program_id(0) // NUM_TILES).to(tl.int64)
    head = (tl.program_id(0) % NUM_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    column = tl.arange(0, TILE_HALF)[None, :]
    inside = (head < NUM_ALL) & (column < HALF)
    NUM_PAIRS: tl.constexpr = ROTARY_DIM // 2
    low_column = column
    high_column = column + HALF
    if ROTARY_DIM < HEAD_DIM and not PAIRS_SPAN_HEAD:  # the other numbers are paired too, and turned by an angle of 0
        low_column = column + tl.where(column < NUM_PAIRS, 0, NUM_PAIRS)
        high_column = column + tl.where(column < NUM_PAIRS, NUM_PAIRS, HALF)
    is_query = head < NUM_HEADS
    is_value = head >= NUM_HEADS + NUM_KV_HEADS

    slot = tl.load(slots + token).to(tl.int64)
    if cos_sin is None:
        cos = 1.0
        sin = 0.0
    else:
        position = tl.load(positions + token)
        if shifts is not None:
            axis = tl.load(axes + column, column < NUM_PAIRS, other=0)
            position += tl.load(shifts + axis * shift_stride + token)
        angles = cos_sin + position.to(tl.int64) * ROTARY_DIM + column
        cos = tl.load(angles, column < NUM_PAIRS, other=1)
        sin = tl.load(angles + NUM_PAIRS, column < NUM_PAIRS, other=0)
    await_inputs(CHAINED)
    source = qkv + token * TOKEN_STRIDE + head * HEAD_DIM
    if KV_PARTS == 1:
        source -= tl.where(is_value, NUM_KV_HEADS * HEAD_DIM, 0)
    raw_low = tl.load(source + low_column, inside, other=0)
    raw_high = tl.load(source + high_column, inside, other=0)
    low = raw_low.to(tl.float32)
    high = raw_high.to(tl.float32)
    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + eps)
        if NORMALISES_VALUES:
            raw_low = (low * scale).to(raw_low.dtype)
            raw_high = (high * scale).to(raw_low.dtype)
        gains = head_norms + tl.where(is_query, 0, HEAD_DIM)
        low *= scale * tl.load(gains + low_column, inside, other=0).to(tl.float32)
        high *= scale * tl.load(gains + high_column, inside, other=0).to(tl.float32)
    new_low = tl.where(is_value, raw_low, (low * cos - high * sin).to(raw_low.dtype))
    new_high = tl.where(is_value, raw_high, (high * cos + low * sin).to(raw_low.dtype))

    tl.store(source + low_column, new_low, inside & is_query)
    tl.store(source + high_column, new_high, inside & is_query)
    target = cache + slot * SLOT_STRIDE + (head - NUM_HEADS) * HEAD_DIM
    is_cached = inside & (head >= NUM_HEADS) & (slot >= 0)
    cache_scale = tl.where(is_value, value_scale, key_scale)
    store_scaled(target + low_column, new_low, cache_scale, is_cached)
    store_scaled(target + high_column, new_high, cache_scale, is_cached)


@triton.jit
def _cache_latent(
    query_tails: tl.tensor, latents: tl.tensor, queries: tl.tensor, cache: tl.tensor, cos_sin: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, gains: tl.tensor, eps: float, scale: float,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, LATENT_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr, RANK: tl.constexpr, TAIL_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_RANK: tl.constexpr, TILE_HALF: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first program takes its latent, and each further one some heads of its query."""
    HALF: tl.constexpr = TAIL_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, TILE_RANK)
    pair = tl.arange(0, TILE_HALF)[None, :]
    slot = tl.load(slots + token).to(tl.int64)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * TAIL_DIM + pair
    cos = tl.load(angles, pair < HALF, other=0)
    sin = tl.load(angles + HALF, pair < HALF, other=0)
    gain = tl.load(gains + column, column < RANK, other=0).to(tl.float32)
    await_inputs(CHAINED)

    if tl.program_id(1) == 0:
        source = latents + token * LATENT_STRIDE
        target = cache + slot * SLOT_STRIDE
        x = tl.load(source + column, column < RANK, other=0).to(tl.float32)
        key_low, key_high = _rotate_pairs(source + RANK + 2 * pair, pair < HALF, cos, sin)
        normalised = x * tl.rsqrt(tl.sum(x * x) / RANK + eps) * gain
        store_scaled(target + column, normalised, scale, (column < RANK) & (slot >= 0))
        store_scaled(target + RANK + pair, key_low, scale, (pair < HALF) & (slot >= 0))
        store_scaled(target + RANK + HALF + pair, key_high, scale, (pair < HALF) & (slot >= 0))
    else:
        head = (tl.program_id(1) - 1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        inside = (head < NUM_HEADS) & (pair < HALF)
        tails = queries + (token * NUM_HEADS + head) * (RANK + TAIL_DIM) + RANK
        low, high = _rotate_pairs(query_tails + token * TOKEN_STRIDE + head * HEAD_STRIDE + 2 * pair, inside, cos, sin)
        tl.store(tails + pair, low, inside)
        tl.store(tails + HALF + pair, high, inside)


@triton.jit
def _rotate_pairs(place: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low = tl.load(place, mask, other=0).to(tl.float32)
    high = tl.load(place + 1, mask, other=0).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin
