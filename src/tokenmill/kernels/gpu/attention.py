"""Paged attention. One kernel runs the pieces of attention_work, with small tiles to decode and large to prefill."""

import math
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.attention_work import MAX_SPLITS, PIECE_WIDTH, AttentionWork
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu.card import Card, await_inputs, card_of

_PIECE_WIDTH = tl.constexpr(PIECE_WIDTH)
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_DECODE_PROGRAMS_PER_MULTIPROCESSOR = 4


@dataclass(frozen=True)
class _Tiles:
    queries: int
    keys: int
    num_warps: int
    num_stages: int


def _tile_dim(cache: Tensor) -> int:
    return max(16, triton.next_power_of_2(cache.shape[3]))


def _decode_tiles(card: Card, cache: Tensor, group: int) -> _Tiles:
    head_bytes = _tile_dim(cache) * cache.itemsize
    return _Tiles(max(16, triton.next_power_of_2(group)), min(64, max(16, 16384 // head_bytes)), 4, 2)


def _prefill_tiles(card: Card, cache: Tensor) -> _Tiles:
    head_bytes = _tile_dim(cache) * cache.itemsize
    if cache.itemsize > 2 or head_bytes > 256:
        return _Tiles(32, 16 if head_bytes > 512 else 32, 4, 2)
    if card.shared_bytes >= 160 << 10:
        return _Tiles(128, 32, 4, 4)
    return _Tiles(64, 64, 4, 2)


def attention_work(num_heads: int, cache: Tensor) -> AttentionWork:
    card, num_kv_heads = card_of(cache.device), cache.shape[2]
    num_shares = triton.cdiv(card.num_multiprocessors * _DECODE_PROGRAMS_PER_MULTIPROCESSOR, num_kv_heads)
    return AttentionWork(num_heads // num_kv_heads, _prefill_tiles(card, cache).queries, num_shares)


def attend(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, window: int | None, cap: float | None = None
) -> Tensor:
    card, (_, num_heads, head_dim), num_kv_heads = card_of(cache.device), queries.shape, cache.shape[2]
    group, tile_dim = num_heads // num_kv_heads, _tile_dim(cache)
    out = queries.new_empty(queries.shape)

    def run(pieces: Tensor, tiles: _Tiles, parts: Tensor | None, part_weights: Tensor | None) -> None:
        _attend[(len(pieces) * num_kv_heads,)](
            queries, cache, out, parts, part_weights, pieces, batch.tables.length, batch.tables.blocks,
            batch.tables.blocks.stride(0), scale * math.log2(math.e),
            queries.stride(0), num_kv_heads, group, head_dim, batch.block_size, window or 0,
            (cap or 0) / scale, tiles.queries, tiles.keys, tile_dim,
            num_warps=tiles.num_warps, num_stages=tiles.num_stages, **card.chaining,
        )  # fmt: skip

    if len(batch.prefill_work):
        run(batch.prefill_work, _prefill_tiles(card, cache), None, None)
    parts = queries.new_empty(len(batch.decode_work), num_heads, head_dim, dtype=torch.float32)
    part_weights = parts.new_empty(parts.shape[:2])
    run(batch.decode_work, _decode_tiles(card, cache, group), parts, part_weights)
    _merge_splits[(len(batch.merge_work), num_heads)](
        parts, part_weights, out, batch.merge_work, batch.decode_work, num_heads, head_dim, tile_dim, **card.chaining
    )
    return out


@triton.jit(do_not_specialize=["block_stride"])
def _attend(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, parts: tl.tensor, part_weights: tl.tensor,
    pieces: tl.tensor, lengths: tl.tensor, row_blocks: tl.tensor, block_stride: int, scale: float,
    QUERY_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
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

    query = first_query + tl.arange(0, TILE_QUERIES)
    column = tl.arange(0, TILE_DIM)[None, :]
    token, head = (first_token + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    is_real = query < count * GROUP
    inside = is_real[:, None] & (column < HEAD_DIM)
    q = tl.load(queries + (token * QUERY_STRIDE + head * HEAD_DIM)[:, None] + column, inside, other=0)
    positions = past + query // GROUP

    first_position = past + first_query // GROUP
    begin = 0
    if WINDOW:
        begin = tl.maximum(first_position - WINDOW + 1, 0) // TILE_KEYS * TILE_KEYS
    end = past + tl.minimum(count, (first_query + TILE_QUERIES - 1) // GROUP + 1)
    if parts is not None:
        share = tl.cdiv(tl.cdiv(end - begin, num_splits), TILE_KEYS) * TILE_KEYS
        begin += split * share
        end = tl.minimum(end, begin + share)

    blocks, keys = row_blocks + row.to(tl.int64) * block_stride, cache + kv_head * HEAD_DIM
    total = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    peak = tl.full((TILE_QUERIES,), -1e30, tl.float32)  # finite, so that a fully masked tile makes no NaN
    mass = tl.zeros((TILE_QUERIES,), tl.float32)
    if parts is None and not WINDOW:
        # Every query of the tile sees the keys before the first one's position: those need no mask.
        unmasked_end = (first_position + 1) // TILE_KEYS * TILE_KEYS
        total, peak, mass = _accumulate(
            total, peak, mass, q, positions, keys, blocks, 0, unmasked_end, scale,
            NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE, WINDOW, CAP, TILE_KEYS, TILE_DIM, False,
        )  # fmt: skip
        begin = unmasked_end
    total, peak, mass = _accumulate(
        total, peak, mass, q, positions, keys, blocks, begin, end, scale,
        NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE, WINDOW, CAP, TILE_KEYS, TILE_DIM, True,
    )  # fmt: skip

    mass = tl.where(mass == 0, 1, mass)  # a split may be empty
    result = total / mass[:, None]
    tl.store(out + ((token * NUM_HEADS + head) * HEAD_DIM)[:, None] + column, result, inside & (num_splits == 1))
    if parts is not None:
        part = index * NUM_HEADS + head
        tl.store(parts + (part * HEAD_DIM)[:, None] + column, result, inside & (num_splits > 1))
        tl.store(part_weights + part, peak + tl.log2(mass), is_real & (num_splits > 1))


@triton.jit
def _accumulate(
    total: tl.tensor, peak: tl.tensor, mass: tl.tensor, q: tl.tensor, positions: tl.tensor,
    keys: tl.tensor, blocks: tl.tensor, begin: int, end: int, scale: float,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr,
    CAP: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold the keys from `begin` to `end` into a running softmax, in base 2."""
    KV_WIDTH: tl.constexpr = NUM_KV_HEADS * HEAD_DIM
    column = tl.arange(0, TILE_DIM)[None, :]
    # Keys past the end repeat the last one: a mask would not hide NaN in a slot that belongs to someone else.
    last = tl.maximum(end - 1, 0)
    # Blocks are looked up one tile ahead. Otherwise Triton spends its pipeline on the lookup, and waits for the keys.
    block = tl.load(blocks + tl.minimum(begin + tl.arange(0, TILE_KEYS), last).to(tl.uint32) // BLOCK_SIZE)
    for start in range(begin, end, TILE_KEYS):
        key = start + tl.arange(0, TILE_KEYS)
        offset = (tl.minimum(key, last) if MASKED else key).to(tl.uint32) % BLOCK_SIZE
        slot = block.to(tl.uint32) * BLOCK_SIZE + offset
        block = tl.load(blocks + tl.minimum(key + TILE_KEYS, last).to(tl.uint32) // BLOCK_SIZE)
        place = keys + slot.to(tl.int64)[:, None] * (2 * KV_WIDTH) + column
        k = tl.load(place) if HEAD_DIM == TILE_DIM else tl.load(place, column < HEAD_DIM, other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAP > 0:  # in units of unscaled scores; tanh(z) is 2 * sigmoid(2z) - 1
            scores = tl.sigmoid(scores * (2 / CAP)) * (2 * CAP) - CAP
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
        place += KV_WIDTH
        v = tl.load(place) if HEAD_DIM == TILE_DIM else tl.load(place, column < HEAD_DIM, other=0)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
    return total, peak, mass


@triton.jit
def _merge_splits(
    parts: tl.tensor, part_weights: tl.tensor, out: tl.tensor, merges: tl.tensor, pieces: tl.tensor,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE_DIM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    first, head = tl.load(merges + tl.program_id(0)), tl.program_id(1)
    token = tl.load(pieces + first * _PIECE_WIDTH + 1, first >= 0, other=0).to(tl.int64)
    num_splits = tl.load(pieces + first * _PIECE_WIDTH + 5, first >= 0, other=0)
    await_inputs(CHAINED)
    if first < 0:
        return
    split, column = tl.arange(0, _MAX_SPLITS)[:, None], tl.arange(0, TILE_DIM)[None, :]
    part = (first + split) * NUM_HEADS + head
    results = tl.load(parts + part * HEAD_DIM + column, (split < num_splits) & (column < HEAD_DIM), other=0)
    log_weights = tl.load(part_weights + part, split < num_splits, other=float("-inf"))
    weights = tl.exp2(log_weights - tl.max(log_weights))
    merged = tl.sum(results * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + (token * NUM_HEADS + head) * HEAD_DIM + column, merged, column < HEAD_DIM)
