"""Paged attention. One kernel runs the pieces of attention_work, with small tiles to decode and large to prefill."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.attention_work import PREFILL_QUERIES, AttentionWork, max_shared_parts
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.branches import at_once
from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.fp8 import for_kernel, widen
from tokenmill.kernels.gpu.heads import add_sink, last_seen
from tokenmill.kernels.gpu.pieces import (
    FIRST_PREFIX_PART,
    FIRST_QUERY,
    FIRST_TOKEN,
    NUM_PREFIX_PARTS,
    NUM_SPLITS,
    NUM_TOKENS,
    PIECE_WIDTH,
    PREFIX_LENGTH,
    ROW,
    SPLIT,
)

_WEIGHT_WIDTH = tl.constexpr(16)  # one number, padded so that Triton knows the results to be aligned
_DECODE_PROGRAMS_PER_MULTIPROCESSOR = 2


Prefill = Callable[[Tensor, Tensor, Tensor, Batch, AttentionSettings], None]  # like `prefill`
Decode = Callable[[Tensor, Tensor, Tensor, Tensor, int, Batch, AttentionSettings], None]  # like `decode`


@dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    num_warps: int
    num_stages: int


def padded_dim(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def group_of(num_heads: int, cache: Tensor) -> int:
    """Return how many heads a program takes. Those of latent attention all share a key, but are too wide for one."""
    return math.gcd(num_heads, 16) if cache.shape[1] == 1 else num_heads // cache.shape[2]


def _decode_tiles(card: Card, cache: Tensor, dtype: torch.dtype, num_queries: int) -> Tiles:
    head_bytes = padded_dim(cache.shape[3]) * dtype.itemsize
    if head_bytes > 1024:
        return Tiles(16, 32, 4, 3) if _has_room(card, dtype) else Tiles(16, 16, 4, 1)
    tile_keys = min(64, max(16, 16384 // head_bytes))
    return Tiles(padded_dim(num_queries), tile_keys, num_warps=4, num_stages=2)


def prefill_tiles(card: Card, cache: Tensor, dtype: torch.dtype) -> Tiles:
    head_bytes = padded_dim(cache.shape[3]) * dtype.itemsize
    if head_bytes > 1024:
        return Tiles(64, 32, 8, 2) if _has_room(card, dtype) else Tiles(16, 16, 4, 1)
    if head_bytes > 512 and dtype.itemsize == 2 and card.shared_bytes >= 200 << 10:
        return Tiles(64, 32, 8, 2)
    if dtype.itemsize > 2 or head_bytes > 256:
        return Tiles(32, 16 if head_bytes > 512 else 32, 4, 2)
    return Tiles(128, 32, 4, 4) if _has_room(card, dtype) else Tiles(64, 64, 4, 2)


def _shared_tiles(card: Card, cache: Tensor, dtype: torch.dtype) -> Tiles:
    """A prefix often has too few sharers to fill a prompt's tile."""
    tiles = prefill_tiles(card, cache, dtype)
    return Tiles(64, 64, 4, 3) if tiles.queries > 64 else tiles


def _merge_tiles(card: Card, num_results: int, num_heads: int, head_dim: int) -> tuple[int, int, int, int]:
    """Return the parts, heads and columns of a tile, and its warps. Few results have many parts, and many have few."""
    if num_results <= card.num_multiprocessors:
        return 16, 1, min(padded_dim(head_dim), 32), 1
    if num_results <= 8 * card.num_multiprocessors:
        return 16, 1, min(padded_dim(head_dim), 128), 1
    tile_dim = min(padded_dim(head_dim), 512)
    return 4, math.gcd(num_heads, 512 // tile_dim), tile_dim, 1  # even an empty program takes a nanosecond


def _has_room(card: Card, dtype: torch.dtype) -> bool:
    return card.shared_bytes >= 160 << 10 and dtype.itemsize == 2


def attention_work(num_heads: int, cache: Tensor, dtype: torch.dtype, max_short: int = 1) -> AttentionWork:
    card = card_of(cache.device)
    group = group_of(num_heads, cache)
    num_shares = max(card.num_multiprocessors * _DECODE_PROGRAMS_PER_MULTIPROCESSOR // (num_heads // group), 1)
    max_piece_queries = 16 if cache.shape[3] > 256 else 32
    piece_tokens = min(max_short, max(1, max_piece_queries // group))
    tile_queries = _shared_tiles(card, cache, dtype).queries
    latent_heads = num_heads if cache.shape[1] == 1 else 0
    return AttentionWork(group, tile_queries, num_shares, max_short, piece_tokens, latent_heads)


def attend(queries: Tensor, cache: Tensor, batch: Batch, settings: AttentionSettings) -> Tensor:
    return attend_with(prefill, decode, queries, cache, batch, settings)


def attend_with(
    prefill: Prefill, decode: Decode, queries: Tensor, cache: Tensor, batch: Batch, settings: AttentionSettings
) -> Tensor:
    card = card_of(cache.device)
    num_tokens, num_heads, key_dim = queries.shape
    head_dim = settings.latent_rank or key_dim
    group = group_of(num_heads, cache)
    out = queries.new_empty(num_tokens, num_heads, head_dim)
    parts = _new_parts(out, len(batch.decode_work) * batch.piece_tokens if len(batch.merge_work) else 1)
    shared_parts = None
    if len(batch.shared_work) and not settings.window:
        shared_parts = _new_parts(out, max_shared_parts(len(batch.sharers)))

    def attend_many_queries() -> None:
        if len(batch.prefill_work):
            prefill(queries, cache, out, batch, settings)
        if shared_parts is not None:
            tiles = _shared_tiles(card, cache, queries.dtype)
            _run_pieces(queries, cache, out, batch, settings, batch.shared_work, tiles, shared_parts, batch.sharers)

    attend_few_queries = partial(decode, queries, cache, out, parts, group, batch, settings)
    if len(batch.prefill_work):  # one is bound by arithmetic and the other by memory
        at_once(queries.device, attend_many_queries, attend_few_queries)
    else:
        attend_many_queries()
        attend_few_queries()

    num_merged = len(batch.merge_work) * batch.piece_tokens * num_heads
    tile_parts, tile_heads, tile_dim, num_warps = _merge_tiles(card, num_merged, num_heads, head_dim)
    grid = len(batch.merge_work) * batch.piece_tokens, num_heads // tile_heads, triton.cdiv(head_dim, tile_dim)
    _merge_splits[grid](
        parts, shared_parts, out, batch.merge_work, batch.decode_work, num_heads, group, head_dim, batch.piece_tokens,
        tile_parts, tile_heads, tile_dim, num_warps=num_warps, **card.chaining,
    )  # fmt: skip
    return out


def prefill(queries: Tensor, cache: Tensor, out: Tensor, batch: Batch, settings: AttentionSettings) -> None:
    tiles = prefill_tiles(card_of(cache.device), cache, queries.dtype)
    _run_pieces(queries, cache, out, batch, settings, batch.prefill_work, tiles)


def decode(
    queries: Tensor, cache: Tensor, out: Tensor, parts: Tensor, group: int, batch: Batch, settings: AttentionSettings
) -> None:
    tiles = _decode_tiles(card_of(cache.device), cache, queries.dtype, group * batch.piece_tokens)
    _run_pieces(queries, cache, out, batch, settings, batch.decode_work, tiles, parts)


def _new_parts(out: Tensor, count: int) -> Tensor:
    """A part is a result over some of the keys, and after it the logarithm of its weight."""
    _, num_heads, head_dim = out.shape
    return out.new_empty(count, num_heads, head_dim + _WEIGHT_WIDTH.value, dtype=torch.float32)


def _run_pieces(
    queries: Tensor,
    cache: Tensor,
    out: Tensor,
    batch: Batch,
    settings: AttentionSettings,
    pieces: Tensor,
    tiles: Tiles,
    parts: Tensor | None = None,  # where pieces that see only some of their keys leave their results
    sharers: Tensor | None = None,  # if the pieces are those of shared prefixes
) -> None:
    _, num_heads, head_dim = out.shape
    tail_dim = queries.shape[2] - head_dim
    group = group_of(num_heads, cache)
    scale = settings.scale * settings.key_scale
    cap = settings.cap / scale if settings.cap else None
    sees_ahead = settings.sees_ahead and sharers is None
    is_decoding = parts is not None and sharers is None
    tiles_per_piece = PREFILL_QUERIES // tiles.queries if parts is None else 1
    _attend[(len(pieces) * tiles_per_piece * num_heads // group,)](
        queries, for_kernel(cache), out, parts, pieces, sharers, batch.tables.length, batch.tables.blocks,
        batch.tables.blocks.stride(0), scale * math.log2(math.e), settings.value_scale, cap,
        settings.sinks if sharers is None else None, batch.num_ahead if sees_ahead else None,
        queries.stride(0), cache.stride(0), num_heads // group, group, head_dim, tail_dim, batch.block_size,
        settings.window or 0, settings.is_causal, batch.piece_tokens if is_decoding else None,
        tiles_per_piece, tiles.queries, tiles.keys, padded_dim(head_dim), padded_dim(tail_dim),
        num_warps=tiles.num_warps, num_stages=tiles.num_stages, **card_of(cache.device).chaining,
    )  # fmt: skip


@triton.jit(do_not_specialize=["block_stride"])
def _attend(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, parts: tl.tensor, pieces: tl.tensor,
    sharers: tl.tensor, lengths: tl.tensor, row_blocks: tl.tensor, block_stride: int,
    scale: float, value_scale: float, cap: float | None, sinks: tl.tensor, num_ahead: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    TAIL_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, IS_CAUSAL: tl.constexpr,
    PIECE_TOKENS: tl.constexpr, TILES_PER_PIECE: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr, TILE_TAIL: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """With a tail, attention is latent: every KV head is the same one, and a key is its value followed by a tail."""
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    # Neighbouring programs take the KV heads of one piece, which lie side by side in the cache.
    index = tl.program_id(0) // NUM_KV_HEADS // TILES_PER_PIECE
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    piece = pieces + index * PIECE_WIDTH
    row = tl.load(piece + ROW)
    first_token = tl.load(piece + FIRST_TOKEN)
    count = tl.load(piece + NUM_TOKENS)
    first_query = tl.load(piece + FIRST_QUERY) + tl.program_id(0) // NUM_KV_HEADS % TILES_PER_PIECE * TILE_QUERIES
    split = tl.load(piece + SPLIT)
    num_splits = tl.load(piece + NUM_SPLITS)
    past = tl.load(lengths + row)
    shared_length = tl.load(piece + PREFIX_LENGTH)
    await_inputs(CHAINED)
    if first_query >= count * GROUP:
        return

    item_count = count
    if PIECE_TOKENS is not None:
        count = tl.minimum(count, first_query // GROUP + PIECE_TOKENS)
    query = first_query + tl.arange(0, TILE_QUERIES)
    column = tl.arange(0, TILE_DIM)[None, :]
    token = (first_token + query // GROUP).to(tl.int64)
    head = kv_head * GROUP + query % GROUP
    is_real = query < count * GROUP
    if sharers is not None:
        part = token * num_splits + split
        token = tl.load(sharers + token, is_real, other=0).to(tl.int64)
    elif parts is not None:
        part = index * PIECE_TOKENS + (query - first_query) // GROUP
    inside = is_real[:, None] & (column < HEAD_DIM)
    source = queries + (token * QUERY_STRIDE + head * (HEAD_DIM + TAIL_DIM))[:, None]
    q = tl.load(source + column, inside, other=0)
    q_tail = None
    if TAIL_DIM:
        tail = tl.arange(0, TILE_TAIL)[None, :]
        q_tail = tl.load(source + HEAD_DIM + tail, is_real[:, None] & (tail < TAIL_DIM), other=0)
    positions = past + query // GROUP
    reach = past + last_seen(query // GROUP, item_count, num_ahead, first_token, IS_CAUSAL, WINDOW)

    first_position = past + first_query // GROUP
    begin = 0
    if WINDOW:  # no earlier key is loaded: its slot may hold NaN, which a weight of 0 would not hide
        begin = tl.maximum(first_position - WINDOW + 1, 0)
    last = tl.minimum(count - 1, (first_query + TILE_QUERIES - 1) // GROUP)
    end = past + tl.minimum(item_count, last_seen(last, item_count, num_ahead, first_token, IS_CAUSAL, WINDOW) + 1)
    if sharers is not None:
        end = shared_length
    elif parts is not None and not WINDOW:
        begin = shared_length
    if parts is not None:
        share = tl.cdiv(tl.cdiv(end - begin, num_splits), TILE_KEYS) * TILE_KEYS
        begin += split * share
        end = tl.minimum(end, begin + share)

    blocks = row_blocks + row.to(tl.int64) * block_stride
    keys = cache + kv_head * (0 if TAIL_DIM else HEAD_DIM)
    total = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    peak = tl.full((TILE_QUERIES,), -1e30, tl.float32)  # finite, so that a fully masked tile makes no NaN
    mass = tl.zeros((TILE_QUERIES,), tl.float32)
    if PIECE_TOKENS is None and not WINDOW:
        # Every query of the tile sees the keys before the first one's position: those need no mask.
        unmasked_end = (first_position + 1 if IS_CAUSAL else end) // TILE_KEYS * TILE_KEYS
        if sharers is not None:
            unmasked_end = tl.maximum(end // TILE_KEYS * TILE_KEYS, begin)
            reach = reach * 0 + end
        total, peak, mass = accumulate(
            total, peak, mass, q, q_tail, positions, reach, keys, blocks, begin, unmasked_end, scale, cap,
            SLOT_STRIDE, NUM_KV_HEADS, HEAD_DIM, TAIL_DIM, BLOCK_SIZE, WINDOW, TILE_KEYS, TILE_DIM, False,
        )  # fmt: skip
        begin = unmasked_end
    total, peak, mass = accumulate(
        total, peak, mass, q, q_tail, positions, reach, keys, blocks, begin, end, scale, cap,
        SLOT_STRIDE, NUM_KV_HEADS, HEAD_DIM, TAIL_DIM, BLOCK_SIZE, WINDOW, TILE_KEYS, TILE_DIM, True,
    )  # fmt: skip

    if sinks is not None:  # they count in the first split alone
        peak, mass, decay = add_sink(peak, mass, tl.load(sinks + head, split == 0, other=float("-inf")))
        total *= decay[:, None]
    mass = tl.where(mass == 0, 1, mass)  # a split may be empty
    result = total * (value_scale / mass)[:, None]
    is_whole = (num_splits == 1) & (shared_length == 0)
    if sharers is None:
        tl.store(out + ((token * NUM_HEADS + head) * HEAD_DIM)[:, None] + column, result, inside & is_whole)
    if parts is not None:
        place = parts + (part * NUM_HEADS + head) * (HEAD_DIM + _WEIGHT_WIDTH)
        tl.store(place[:, None] + column, result, inside & ~is_whole)
        tl.store(place + HEAD_DIM, peak + tl.log2(mass), is_real & ~is_whole)


@triton.jit
def accumulate(
    total: tl.tensor, peak: tl.tensor, mass: tl.tensor, q: tl.tensor, q_tail: tl.tensor, positions: tl.tensor,
    reach: tl.tensor, keys: tl.tensor, blocks: tl.tensor, begin: int, end: int, scale: float, cap: float | None,
    SLOT_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TAIL_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
    MASKED: tl.constexpr, first_key: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold the keys from `begin` to `end` into a running softmax, in base 2. A query sees none past its `reach`."""
    KV_WIDTH: tl.constexpr = NUM_KV_HEADS * HEAD_DIM
    # Keys past the end repeat the last one: a mask would not hide NaN in a slot that belongs to someone else.
    last = tl.maximum(end - 1, 0)
    # Blocks are looked up one tile ahead. Otherwise Triton spends its pipeline on the lookup, and waits for the keys.
    block = tl.load(blocks + _within(begin + tl.arange(0, TILE_KEYS), first_key, last).to(tl.uint32) // BLOCK_SIZE)
    for start in range(begin, end, TILE_KEYS):
        key = start + tl.arange(0, TILE_KEYS)
        # Without the minimum, Triton 3.6 takes every slot for a multiple of 16, and misaligns loads of odd widths.
        offset = (_within(key, first_key, last) if MASKED or SLOT_STRIDE % 16 else key).to(tl.uint32) % BLOCK_SIZE
        slot = block.to(tl.uint32) * BLOCK_SIZE + offset
        block = tl.load(blocks + tl.minimum(key + TILE_KEYS, last).to(tl.uint32) // BLOCK_SIZE)
        place = keys + slot.to(tl.int64)[:, None] * SLOT_STRIDE
        k = _load_heads(place, HEAD_DIM, TILE_DIM, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TAIL_DIM:
            k_tail = _load_heads(place + HEAD_DIM, TAIL_DIM, q_tail.shape[1], q.dtype)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        if cap is not None:  # in units of unscaled scores; tanh(z) is 2 * sigmoid(2z) - 1
            scores = tl.sigmoid(scores * (2 / cap)) * (2 * cap) - cap
        if MASKED:
            is_visible = (key[None, :] <= reach[:, None]) & (key < end)[None, :]
            if WINDOW:
                is_visible &= positions[:, None] - key[None, :] < WINDOW
            scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * decay + tl.sum(weights, 1)
        v = k if TAIL_DIM else _load_heads(place + KV_WIDTH, HEAD_DIM, TILE_DIM, q.dtype)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
    return total, peak, mass


@triton.jit
def _within(key: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """`first` is given if the first tile starts before the keys that may be read."""
    if first is not None:
        key = tl.maximum(key, first)
    return tl.minimum(key, last)


@triton.jit
def _load_heads(starts: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, TILE)[None, :]
    stored = tl.load(starts + column) if SIZE == TILE else tl.load(starts + column, column < SIZE, other=0.0)
    return widen(stored, dtype)


@triton.jit
def _merge_splits(
    parts: tl.tensor, shared_parts: tl.tensor, out: tl.tensor, merges: tl.tensor, pieces: tl.tensor,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PIECE_TOKENS: tl.constexpr,
    TILE_PARTS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_DIM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [part, head, column]."""
    first = tl.load(merges + tl.program_id(0) // PIECE_TOKENS)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[None, :, None]
    piece = pieces + tl.maximum(first, 0) * PIECE_WIDTH
    in_piece = tl.program_id(0) % PIECE_TOKENS
    in_item = tl.load(piece + FIRST_QUERY) // GROUP + in_piece
    token = (tl.load(piece + FIRST_TOKEN) + in_item).to(tl.int64)
    count = tl.load(piece + NUM_TOKENS)
    num_own = tl.load(piece + NUM_SPLITS)
    first_shared = tl.load(piece + FIRST_PREFIX_PART)
    num_parts = num_own if shared_parts is None else num_own + tl.load(piece + NUM_PREFIX_PARTS)
    await_inputs(CHAINED)
    if (first < 0) | (in_item >= count):
        return
    PART_WIDTH: tl.constexpr = HEAD_DIM + _WEIGHT_WIDTH
    column = tl.program_id(2) * TILE_DIM + tl.arange(0, TILE_DIM)[None, None, :]
    total = tl.zeros((1, TILE_HEADS, TILE_DIM), tl.float32)
    peak = tl.full((1, TILE_HEADS, 1), -1e30, tl.float32)
    mass = tl.zeros((1, TILE_HEADS, 1), tl.float32)
    for start in range(0, num_parts, TILE_PARTS):
        split = start + tl.arange(0, TILE_PARTS)[:, None, None]
        place = parts + (((first + split) * PIECE_TOKENS + in_piece) * NUM_HEADS + head) * PART_WIDTH
        if shared_parts is not None:
            shared = shared_parts + ((first_shared + split - num_own) * NUM_HEADS + head) * PART_WIDTH
            place = tl.where(split < num_own, place, shared)
        log_weights = tl.load(place + HEAD_DIM, split < num_parts, other=float("-inf"))
        results = tl.load(place + column, (split < num_parts) & (column < HEAD_DIM), other=0)
        new_peak = tl.maximum(peak, tl.max(log_weights, 0, keep_dims=True))
        weights = tl.exp2(log_weights - new_peak)
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(results * weights, 0, keep_dims=True)
        peak = new_peak
        mass = mass * decay + tl.sum(weights, 0, keep_dims=True)
    tl.store(out + (token * NUM_HEADS + head) * HEAD_DIM + column, total / mass, column < HEAD_DIM)
