"""Paged attention. One kernel runs the pieces of attention_work, with small tiles to decode and large to prefill."""

import math
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.attention_work import MAX_SPLITS, PIECE_WIDTH, AttentionWork
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.fp8 import for_kernel, widen

_PIECE_WIDTH = tl.constexpr(PIECE_WIDTH)
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_DECODE_PROGRAMS_PER_MULTIPROCESSOR = 4


@dataclass(frozen=True)
class _Tiles:
    queries: int
    keys: int
    num_warps: int
    num_stages: int


def _tile_dim(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def _group(num_heads: int, cache: Tensor) -> int:
    """Return how many heads a program takes. Those of latent attention all share a key, but are too wide for one."""
    return math.gcd(num_heads, 16) if cache.shape[1] == 1 else num_heads // cache.shape[2]


def _decode_tiles(card: Card, cache: Tensor, dtype: torch.dtype, num_queries: int) -> _Tiles:
    head_bytes = _tile_dim(cache.shape[3]) * dtype.itemsize
    if head_bytes > 1024:
        return _Tiles(16, 32, 4, 3) if _has_room(card, dtype) else _Tiles(16, 16, 4, 1)
    return _Tiles(max(16, triton.next_power_of_2(num_queries)), min(64, max(16, 16384 // head_bytes)), 4, 2)


def _prefill_tiles(card: Card, cache: Tensor, dtype: torch.dtype) -> _Tiles:
    head_bytes = _tile_dim(cache.shape[3]) * dtype.itemsize
    if head_bytes > 1024:
        return _Tiles(64, 32, 8, 2) if _has_room(card, dtype) else _Tiles(16, 16, 4, 1)
    if dtype.itemsize > 2 or head_bytes > 256:
        return _Tiles(32, 16 if head_bytes > 512 else 32, 4, 2)
    return _Tiles(128, 32, 4, 4) if _has_room(card, dtype) else _Tiles(64, 64, 4, 2)


def _has_room(card: Card, dtype: torch.dtype) -> bool:
    return card.shared_bytes >= 160 << 10 and dtype.itemsize == 2


def attention_work(num_heads: int, cache: Tensor, dtype: torch.dtype, max_short: int = 1) -> AttentionWork:
    card, group = card_of(cache.device), _group(num_heads, cache)
    programs_each = _DECODE_PROGRAMS_PER_MULTIPROCESSOR // (2 if cache.shape[1] == 1 else 1)
    num_shares = triton.cdiv(card.num_multiprocessors * programs_each, num_heads // group)
    piece_tokens = min(max_short, max(1, (16 if cache.shape[3] > 256 else 32) // group))
    return AttentionWork(group, _prefill_tiles(card, cache, dtype).queries, num_shares, max_short, piece_tokens)


def attend(queries: Tensor, cache: Tensor, batch: Batch, settings: AttentionSettings) -> Tensor:
    card, (num_tokens, num_heads, key_dim) = card_of(cache.device), queries.shape
    group, head_dim = _group(num_heads, cache), settings.latent_rank or key_dim
    scale, out = settings.scale * settings.key_scale, queries.new_empty(num_tokens, num_heads, head_dim)
    cap = (settings.cap or 0) / scale

    def run(pieces: Tensor, tiles: _Tiles, parts: Tensor | None, part_weights: Tensor | None) -> None:
        _attend[(len(pieces) * num_heads // group,)](
            queries, for_kernel(cache), out, parts, part_weights, pieces, batch.tables.length, batch.tables.blocks,
            batch.tables.blocks.stride(0), scale * math.log2(math.e), settings.value_scale, cap or None,
            queries.stride(0), num_heads // group, group, head_dim, key_dim - head_dim, batch.block_size,
            settings.window or 0, settings.is_causal, None if parts is None else batch.piece_tokens,
            tiles.queries, tiles.keys, _tile_dim(head_dim),
            _tile_dim(key_dim - head_dim), num_warps=tiles.num_warps, num_stages=tiles.num_stages, **card.chaining,
        )  # fmt: skip

    if len(batch.prefill_work):
        run(batch.prefill_work, _prefill_tiles(card, cache, queries.dtype), None, None)
    parts = queries.new_empty(len(batch.decode_work) * batch.piece_tokens, num_heads, head_dim, dtype=torch.float32)
    part_weights = parts.new_empty(parts.shape[:2])
    run(batch.decode_work, _decode_tiles(card, cache, queries.dtype, group * batch.piece_tokens), parts, part_weights)
    tile_dim = min(_tile_dim(head_dim), 128)
    _merge_splits[len(batch.merge_work) * batch.piece_tokens, num_heads, triton.cdiv(head_dim, tile_dim)](
        parts, part_weights, out, batch.merge_work, batch.decode_work, num_heads, group, head_dim, batch.piece_tokens,
        tile_dim, **card.chaining,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["block_stride"])
def _attend(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, parts: tl.tensor, part_weights: tl.tensor,
    pieces: tl.tensor, lengths: tl.tensor, row_blocks: tl.tensor, block_stride: int,
    scale: float, value_scale: float, cap: float | None,
    QUERY_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    TAIL_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, IS_CAUSAL: tl.constexpr,
    PIECE_TOKENS: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
    TILE_TAIL: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """With a tail, attention is latent: every KV head is the same one, and a key is its value followed by a tail."""
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    # Neighbouring programs take the KV heads of one piece, which lie side by side in the cache.
    index, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    piece = pieces + index * _PIECE_WIDTH
    row, first_token, count = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    first_query, split, num_splits = tl.load(piece + 3), tl.load(piece + 4), tl.load(piece + 5)
    past = tl.load(lengths + row)
    await_inputs(CHAINED)
    if count == 0:
        return

    if parts is not None:
        count = tl.minimum(count, first_query // GROUP + PIECE_TOKENS)
    query = first_query + tl.arange(0, TILE_QUERIES)
    column = tl.arange(0, TILE_DIM)[None, :]
    token, head = (first_token + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    is_real = query < count * GROUP
    inside = is_real[:, None] & (column < HEAD_DIM)
    source = queries + (token * QUERY_STRIDE + head * (HEAD_DIM + TAIL_DIM))[:, None]
    q, q_tail = tl.load(source + column, inside, other=0), None
    if TAIL_DIM:
        tail = tl.arange(0, TILE_TAIL)[None, :]
        q_tail = tl.load(source + HEAD_DIM + tail, is_real[:, None] & (tail < TAIL_DIM), other=0)
    positions = past + query // GROUP

    first_position = past + first_query // GROUP
    begin = 0
    if WINDOW:
        begin = tl.maximum(first_position - WINDOW + 1, 0) // TILE_KEYS * TILE_KEYS
    end = past + tl.minimum(count, (first_query + TILE_QUERIES - 1) // GROUP + 1)
    if not IS_CAUSAL:  # every query sees what the last one does
        end = past + count
        first_position, positions = end - 1, positions * 0 + end - 1
    if parts is not None:
        share = tl.cdiv(tl.cdiv(end - begin, num_splits), TILE_KEYS) * TILE_KEYS
        begin += split * share
        end = tl.minimum(end, begin + share)

    blocks, keys = row_blocks + row.to(tl.int64) * block_stride, cache + kv_head * (0 if TAIL_DIM else HEAD_DIM)
    total = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    peak = tl.full((TILE_QUERIES,), -1e30, tl.float32)  # finite, so that a fully masked tile makes no NaN
    mass = tl.zeros((TILE_QUERIES,), tl.float32)
    if parts is None and not WINDOW:
        # Every query of the tile sees the keys before the first one's position: those need no mask.
        unmasked_end = (first_position + 1) // TILE_KEYS * TILE_KEYS
        total, peak, mass = _accumulate(
            total, peak, mass, q, q_tail, positions, keys, blocks, 0, unmasked_end, scale, cap,
            NUM_KV_HEADS, HEAD_DIM, TAIL_DIM, BLOCK_SIZE, WINDOW, TILE_KEYS, TILE_DIM, False,
        )  # fmt: skip
        begin = unmasked_end
    total, peak, mass = _accumulate(
        total, peak, mass, q, q_tail, positions, keys, blocks, begin, end, scale, cap,
        NUM_KV_HEADS, HEAD_DIM, TAIL_DIM, BLOCK_SIZE, WINDOW, TILE_KEYS, TILE_DIM, True,
    )  # fmt: skip

    mass = tl.where(mass == 0, 1, mass)  # a split may be empty
    result = total * (value_scale / mass)[:, None]
    tl.store(out + ((token * NUM_HEADS + head) * HEAD_DIM)[:, None] + column, result, inside & (num_splits == 1))
    if parts is not None:
        part = (index * PIECE_TOKENS + (query - first_query) // GROUP) * NUM_HEADS + head
        tl.store(parts + (part * HEAD_DIM)[:, None] + column, result, inside & (num_splits > 1))
        tl.store(part_weights + part, peak + tl.log2(mass), is_real & (num_splits > 1))


@triton.jit
def _accumulate(
    total: tl.tensor, peak: tl.tensor, mass: tl.tensor, q: tl.tensor, q_tail: tl.tensor, positions: tl.tensor,
    keys: tl.tensor, blocks: tl.tensor, begin: int, end: int, scale: float, cap: float | None,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TAIL_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold the keys from `begin` to `end` into a running softmax, in base 2."""
    KV_WIDTH: tl.constexpr = NUM_KV_HEADS * HEAD_DIM
    SLOT_WIDTH: tl.constexpr = HEAD_DIM + TAIL_DIM if TAIL_DIM else 2 * KV_WIDTH
    # Keys past the end repeat the last one: a mask would not hide NaN in a slot that belongs to someone else.
    last = tl.maximum(end - 1, 0)
    # Blocks are looked up one tile ahead. Otherwise Triton spends its pipeline on the lookup, and waits for the keys.
    block = tl.load(blocks + tl.minimum(begin + tl.arange(0, TILE_KEYS), last).to(tl.uint32) // BLOCK_SIZE)
    for start in range(begin, end, TILE_KEYS):
        key = start + tl.arange(0, TILE_KEYS)
        # Without the minimum, Triton 3.6 takes every slot for a multiple of 16, and misaligns loads of odd widths.
        offset = (tl.minimum(key, last) if MASKED or SLOT_WIDTH % 16 else key).to(tl.uint32) % BLOCK_SIZE
        slot = block.to(tl.uint32) * BLOCK_SIZE + offset
        block = tl.load(blocks + tl.minimum(key + TILE_KEYS, last).to(tl.uint32) // BLOCK_SIZE)
        place = keys + slot.to(tl.int64)[:, None] * SLOT_WIDTH
        k = _load_heads(place, HEAD_DIM, TILE_DIM, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TAIL_DIM:
            k_tail = _load_heads(place + HEAD_DIM, TAIL_DIM, q_tail.shape[1], q.dtype)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        if cap is not None:  # in units of unscaled scores; tanh(z) is 2 * sigmoid(2z) - 1
            scores = tl.sigmoid(scores * (2 / cap)) * (2 * cap) - cap
        if MASKED:
            distance = positions[:, None] - key[None, :]
            is_visible = (distance >= 0) & (key < end)[None, :]
            if WINDOW:
                is_visible &= distance < WINDOW
            scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        v = k if TAIL_DIM else _load_heads(place + KV_WIDTH, HEAD_DIM, TILE_DIM, q.dtype)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
    return total, peak, mass


@triton.jit
def _load_heads(starts: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, TILE)[None, :]
    return widen(
        tl.load(starts + column) if SIZE == TILE else tl.load(starts + column, column < SIZE, other=0.0), dtype
    )


@triton.jit
def _merge_splits(
    parts: tl.tensor, part_weights: tl.tensor, out: tl.tensor, merges: tl.tensor, pieces: tl.tensor,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PIECE_TOKENS: tl.constexpr,
    TILE_DIM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    first, head = tl.load(merges + tl.program_id(0) // PIECE_TOKENS), tl.program_id(1)
    piece, in_piece = pieces + tl.maximum(first, 0) * _PIECE_WIDTH, tl.program_id(0) % PIECE_TOKENS
    in_item = tl.load(piece + 3) // GROUP + in_piece
    token, count, num_splits = (tl.load(piece + 1) + in_item).to(tl.int64), tl.load(piece + 2), tl.load(piece + 5)
    await_inputs(CHAINED)
    if (first < 0) | (in_item >= count):
        return
    split, column = tl.arange(0, _MAX_SPLITS)[:, None], tl.program_id(2) * TILE_DIM + tl.arange(0, TILE_DIM)[None, :]
    part = ((first + split) * PIECE_TOKENS + in_piece) * NUM_HEADS + head
    results = tl.load(parts + part * HEAD_DIM + column, (split < num_splits) & (column < HEAD_DIM), other=0)
    log_weights = tl.load(part_weights + part, split < num_splits, other=float("-inf"))
    weights = tl.exp2(log_weights - tl.max(log_weights))
    merged = tl.sum(results * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + (token * NUM_HEADS + head) * HEAD_DIM + column, merged, column < HEAD_DIM)
