"""Sparse attention's indexer.

One kernel scores all of a token's keys, and notes the best score in each group of neighbours. The top k keys lie within
the top k groups, so a second kernel finds them in two rounds, each of which fits in its registers.
"""

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu.attention import padded_dim
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.fp8 import for_kernel, store_scaled, widen
from tokenmill.kernels.selection import MAX_SCORES, KeyNorm, Selection, rows_by_token

_TILE_KEYS = 128
_MIN_SPLITS = 16  # of a token's keys, so that one long context among short ones still has many programs
_ABSENT = tl.constexpr(float("-inf"))
_LARGEST = tl.constexpr(3e38)  # of a score


def cache_index_keys(
    queries: Tensor, keys: Tensor, cache: Tensor, cos_sin: Tensor, batch: Batch, norm: KeyNorm, rotates_neighbours: bool
) -> Tensor:
    num_tokens, num_heads, head_dim = queries.shape
    out = torch.empty_like(queries)
    _cache_index_keys[(num_tokens,)](
        queries, keys, out, for_kernel(cache), cos_sin, batch.positions, batch.slots, *norm, keys.stride(0),
        cache.stride(0), num_heads, head_dim, cos_sin.shape[1], rotates_neighbours,
        *map(triton.next_power_of_2, (num_heads, head_dim)), **card_of(cache.device).chaining,
    )  # fmt: skip
    return out


def select_keys(queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, top_k: int) -> Selection:
    card = card_of(cache.device)
    num_tokens, num_heads, head_dim = queries.shape
    blocks = batch.tables.blocks
    max_keys = triton.cdiv(blocks.shape[1] * batch.block_size, _TILE_KEYS) * _TILE_KEYS
    group_size = _group_size(max_keys, top_k)
    size = min(num_tokens, max(MAX_SCORES // max_keys // 16, 1) * 16)  # every part is aligned alike
    scores = queries.new_empty(size, max_keys, dtype=torch.float32)
    peaks = scores.new_empty(size, max_keys // group_size)
    selection = Selection(batch.slots.new_empty(num_tokens, top_k), torch.empty_like(batch.slots))
    rows = rows_by_token(batch)
    tile_peaks = triton.next_power_of_2(peaks.shape[1])
    tile_top = triton.next_power_of_2(top_k)
    words = batch.slots.new_empty(size, 2 * triton.cdiv(max(tile_peaks, tile_top * group_size), 32))
    for first in range(0, num_tokens, size):
        part = slice(first, first + size)
        count = len(rows[part])
        where = rows[part], batch.positions[part], blocks, blocks.stride(0)
        num_splits = min(max(2 * card.num_multiprocessors // count, _MIN_SPLITS), max_keys // _TILE_KEYS)
        _score_keys[count, num_splits](
            queries[part], weights[part], for_kernel(cache), scores, peaks, *where, weights.stride(0), cache.stride(0),
            batch.block_size, max_keys, group_size, top_k, num_heads, head_dim, _TILE_KEYS, padded_dim(num_heads),
            padded_dim(head_dim), num_warps=4, num_stages=3 if queries.itemsize == 2 else 1, **card.chaining,
        )  # fmt: skip
        _select_keys[(count,)](
            scores, peaks, words, selection.slots[part], selection.last[part], batch.slots[part], *where,
            batch.block_size, max_keys, group_size, words.shape[1], top_k, tile_peaks, tile_top,
            num_warps=16 if tile_top > 256 else 4, **card.chaining,
        )  # fmt: skip
    return selection


def _group_size(max_keys: int, top_k: int) -> int:
    """Make the two rounds about equally large."""
    size = 1
    while max_keys > 2 * top_k * size * size and size < _TILE_KEYS:
        size *= 2
    return size


@triton.jit
def _cache_index_keys(
    queries: tl.tensor, keys: tl.tensor, out: tl.tensor, cache: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, gains: tl.tensor, biases: tl.tensor, eps: float, KEY_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr,
    NEIGHBOURS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_DIM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Each column is turned with its partner's help. One that RoPE leaves alone is its own partner."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, TILE_DIM)[None, :]
    inside = column < HEAD_DIM
    turns = column < ROTARY_DIM
    pair = column // 2 if NEIGHBOURS else column % HALF
    partner = tl.where(turns, column ^ 1 if NEIGHBOURS else (column + HALF) % ROTARY_DIM, column)
    slot = tl.load(slots + token).to(tl.int64)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTARY_DIM + pair
    cos = tl.load(angles, turns, other=1)
    sin = tl.load(angles + HALF, turns, other=0) * tl.where(column < partner, -1, 1)
    await_inputs(CHAINED)

    key = keys + token * KEY_STRIDE
    x = tl.load(key + column, inside, other=0).to(tl.float32)
    mean = tl.sum(x) / HEAD_DIM
    factor = tl.rsqrt(tl.sum(tl.where(inside, (x - mean) * (x - mean), 0)) / HEAD_DIM + eps)
    own = _normalised(key, gains, biases, column, inside, mean, factor)
    other = _normalised(key, gains, biases, partner, inside, mean, factor)
    store_scaled(cache + slot * SLOT_STRIDE + column, own * cos + other * sin, 1.0, inside & (slot >= 0))

    head = tl.arange(0, TILE_HEADS)[:, None]
    is_real = inside & (head < NUM_HEADS)
    first = (token * NUM_HEADS + head) * HEAD_DIM
    turned = tl.load(queries + first + column, is_real).to(tl.float32) * cos
    turned += tl.load(queries + first + partner, is_real).to(tl.float32) * sin
    tl.store(out + first + column, turned, is_real)


@triton.jit
def _normalised(
    key: tl.tensor, gains: tl.tensor, biases: tl.tensor, column: tl.tensor, mask: tl.tensor, mean: float, factor: float
) -> tl.tensor:
    x = (tl.load(key + column, mask, other=0).to(tl.float32) - mean) * factor
    return x * tl.load(gains + column, mask, other=0) + tl.load(biases + column, mask, other=0)


@triton.jit(do_not_specialize=["block_stride"])
def _score_keys(
    queries: tl.tensor, weights: tl.tensor, cache: tl.tensor, scores: tl.tensor, peaks: tl.tensor, rows: tl.tensor,
    positions: tl.tensor, row_blocks: tl.tensor, block_stride: int, WEIGHT_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, MAX_KEYS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    TOP_K: tl.constexpr, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_DIM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    num_keys = tl.load(positions + token) + 1
    share = tl.cdiv(num_keys, tl.num_programs(1) * TILE_KEYS) * TILE_KEYS
    begin = tl.program_id(1) * share
    await_inputs(CHAINED)
    if num_keys <= TOP_K or begin >= num_keys:
        return

    blocks = row_blocks + tl.load(rows + token).to(tl.int64) * block_stride
    head = tl.arange(0, TILE_HEADS)
    column = tl.arange(0, TILE_DIM)
    source = queries + (token * NUM_HEADS + head[None, :]) * HEAD_DIM + column[:, None]
    q = tl.load(source, (head[None, :] < NUM_HEADS) & (column[:, None] < HEAD_DIM), other=0)
    weight = tl.load(weights + token * WEIGHT_STRIDE + head, head < NUM_HEADS, other=0).to(tl.float32)
    for start in range(begin, tl.minimum(begin + share, num_keys), TILE_KEYS):
        key = start + tl.arange(0, TILE_KEYS)
        present = tl.minimum(key, num_keys - 1)
        slot = tl.load(blocks + present // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + present % BLOCK_SIZE
        k = tl.load(cache + slot[:, None] * SLOT_STRIDE + column[None, :], column[None, :] < HEAD_DIM, other=0.0)
        products = tl.dot(widen(k, q.dtype), q, input_precision="ieee")
        total = tl.sum(tl.maximum(products, 0) * weight[None, :], 1)
        total = tl.where(key < num_keys, tl.where(tl.abs(total) < _LARGEST, total, 0), _ABSENT)  # NaN has no rank
        tl.store(scores + token * MAX_KEYS + key, total)
        group = (token * MAX_KEYS + start) // GROUP_SIZE + tl.arange(0, TILE_KEYS // GROUP_SIZE)
        tl.store(peaks + group, tl.max(tl.reshape(total, (TILE_KEYS // GROUP_SIZE, GROUP_SIZE)), 1))


@triton.jit(do_not_specialize=["block_stride"])
def _select_keys(
    scores: tl.tensor, peaks: tl.tensor, words: tl.tensor, selected: tl.tensor, lasts: tl.tensor, own_slots: tl.tensor,
    rows: tl.tensor, positions: tl.tensor, row_blocks: tl.tensor, block_stride: int, BLOCK_SIZE: tl.constexpr,
    MAX_KEYS: tl.constexpr, GROUP_SIZE: tl.constexpr, NUM_WORDS: tl.constexpr, TOP_K: tl.constexpr,
    TILE_PEAKS: tl.constexpr, TILE_TOP: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The token's row of `selected` serves as scratch first, and its peaks make way for the list of its best groups."""
    token = tl.program_id(0).to(tl.int64)
    num_keys = tl.load(positions + token) + 1
    is_real = tl.load(own_slots + token) >= 0
    blocks = row_blocks + tl.load(rows + token).to(tl.int64) * block_stride
    own_peaks = peaks + token * (MAX_KEYS // GROUP_SIZE)
    own_words = words + token * NUM_WORDS
    out = selected + token * TOP_K
    place = tl.arange(0, TILE_TOP)
    await_inputs(CHAINED)

    best = place
    if num_keys > TOP_K:
        num_groups = tl.cdiv(num_keys, GROUP_SIZE)
        if num_groups > TILE_PEAKS // 2 and num_groups > TOP_K:
            best = _best_groups(own_peaks, num_groups, out, own_words, TOP_K, TILE_TOP, TILE_PEAKS)
        elif num_groups > TOP_K:
            best = _best_groups(own_peaks, num_groups, out, own_words, TOP_K, TILE_TOP, max(TILE_PEAKS // 2, 1))
        members = best[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
        is_member = (place < tl.minimum(num_groups, TOP_K))[:, None]
        candidates = tl.load(scores + token * MAX_KEYS + members, is_member, _ABSENT)
        groups = own_peaks.to(tl.pointer_type(tl.int32))
        tl.store(groups + place, best, place < tl.minimum(num_groups, TOP_K))
        chosen = _list_best(tl.reshape(candidates, (TILE_TOP * GROUP_SIZE,)), out, own_words, TOP_K, TILE_TOP)
        best = tl.load(groups + chosen // GROUP_SIZE) * GROUP_SIZE + chosen % GROUP_SIZE
    count = tl.minimum(num_keys, TOP_K)
    slots = tl.load(blocks + best // BLOCK_SIZE, is_real & (place < count), other=0) * BLOCK_SIZE + best % BLOCK_SIZE
    tl.store(out + place, slots, place < count)
    tl.store(lasts + token, count - 1)


@triton.jit
def _best_groups(
    peaks: tl.tensor, num_groups: int, scratch: tl.tensor, words: tl.tensor, TOP_K: tl.constexpr,
    TILE_TOP: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    group = tl.arange(0, TILE)
    return _list_best(tl.load(peaks + group, group < num_groups, _ABSENT), scratch, words, TOP_K, TILE_TOP)


@triton.jit
def _list_best(
    values: tl.tensor, scratch: tl.tensor, words: tl.tensor, TOP_K: tl.constexpr, TILE_TOP: tl.constexpr
) -> tl.tensor:
    """Return the indices of the TOP_K greatest values, in order. At least that many must be present."""
    cut = _find_cut(values, TOP_K)
    # A scan over so many values would be slow, so runs of them become words with a bit for each.
    RUN: tl.constexpr = min(values.shape[0], 32)
    runs = tl.reshape(values, (values.shape[0] // RUN, RUN))
    bit = 1 << tl.arange(0, RUN)[None, :]
    run = tl.arange(0, runs.shape[0])
    tl.store(words + 2 * run, tl.sum(tl.where(runs > cut, bit, 0), 1))
    tl.store(words + 2 * run + 1, tl.sum(tl.where(runs == cut, bit, 0), 1))
    tl.debug_barrier()  # through memory, they are dealt evenly to the threads
    above = tl.load(words + 2 * run)
    tied = tl.load(words + 2 * run + 1)
    own_above = _count_bits(above)
    own_tied = _count_bits(tied)
    max_tied = TOP_K - tl.sum(own_above)
    num_tied = tl.cumsum(own_tied, 0) - own_tied
    num_listed = tl.cumsum(own_above, 0) - own_above + tl.minimum(num_tied, max_tied)
    for offset in tl.range(RUN):
        is_tied = (tied >> offset) & 1
        is_kept = (((above >> offset) & 1) > 0) | ((is_tied > 0) & (num_tied < max_tied))
        tl.store(scratch + num_listed, run * RUN + offset, is_kept)
        num_listed += is_kept.to(tl.int32)
        num_tied += is_tied
    tl.debug_barrier()
    place = tl.arange(0, TILE_TOP)
    indices = tl.load(scratch + place, place < TOP_K, other=0)
    tl.debug_barrier()
    return indices


@triton.jit
def _find_cut(values: tl.tensor, TOP_K: tl.constexpr) -> float:
    """Bisect the floats' ranks, until at most TOP_K values are above and at least TOP_K are not below."""
    low = _rank_of(tl.min(tl.where(values == _ABSENT, _LARGEST, values)))
    high = _rank_of(tl.max(values))
    while low < high:
        middle = (low + high + 1) >> 1
        count = tl.sum((values >= _float_of(middle)).to(tl.float32))  # integers would take three times as long
        low = tl.where(count >= TOP_K, middle, low)
        high = tl.where(count > TOP_K, high, tl.where(count == TOP_K, middle, middle - 1))
    return _float_of(low)


@triton.jit
def _rank_of(value: tl.tensor) -> tl.tensor:
    size = tl.abs(value).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(value < 0, -size, size)


@triton.jit
def _float_of(rank: tl.tensor) -> tl.tensor:
    size = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    pairs = words - ((words >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
