"""The attention of short items, whose speed is that of reading the cache.

Keys and values wait in shared memory, some steps ahead. Each warp takes its own keys, and the warps meet only at the
end. A latent is too wide for that: there, each warp takes a quarter of every key, and they add up their scores.
This is Gluon, which Triton's interpreter cannot run.
"""

import math

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu import pieces as fields
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.heads import add_sink
from tokenmill.kernels.gpu.layers import sigmoid
from tokenmill.kernels.gpu.layouts import along
from tokenmill.kernels.gpu.versions import async_load, barrier

TILE_QUERIES = gl.constexpr(16)


def attend(
    queries: Tensor, cache: Tensor, out: Tensor, parts: Tensor, group: int, batch: Batch, settings: AttentionSettings
) -> None:
    _, num_heads, head_dim = out.shape
    scale = settings.scale * settings.key_scale
    tables = batch.tables
    num_warps, warp_keys, num_stages = _tiles(head_dim, bool(settings.latent_rank))
    _decode[(len(batch.decode_work) * num_heads // group,)](
        queries, cache, out, parts, batch.decode_work, tables.length, tables.blocks, tables.blocks.stride(0),
        scale * math.log2(math.e), settings.cap / scale if settings.cap else None, settings.sinks,
        queries.stride(0), cache.stride(0), parts.shape[2],
        num_heads // group, group, head_dim, queries.shape[2] - head_dim, batch.block_size, settings.window or 0,
        batch.piece_tokens, num_warps, warp_keys, num_stages, num_warps=num_warps, **card_of(cache.device).chaining,
    )  # fmt: skip


def _tiles(head_dim: int, is_latent: bool) -> tuple[int, int, int]:
    """Return the warps, the keys that one takes in a step, and the steps in shared memory."""
    if is_latent:
        return 4, 32, 2
    return 512 // max(head_dim, 128), 2048 // min(head_dim, 128), 3


@gluon.jit(do_not_specialize=["block_stride"])
def _decode(
    queries: gl.tensor, cache: gl.tensor, out: gl.tensor, parts: gl.tensor, pieces: gl.tensor, lengths: gl.tensor,
    row_blocks: gl.tensor, block_stride: int, scale: float, cap: float | None, sinks: gl.tensor,
    QUERY_STRIDE: gl.constexpr, SLOT_STRIDE: gl.constexpr, PART_WIDTH: gl.constexpr, NUM_KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr, HEAD_DIM: gl.constexpr, TAIL_DIM: gl.constexpr, BLOCK_SIZE: gl.constexpr, WINDOW: gl.constexpr,
    PIECE_TOKENS: gl.constexpr, WARPS: gl.constexpr, WARP_KEYS: gl.constexpr, STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [warp, query or key, column]. With a tail, attention is latent, as in attention.py."""
    dtype: gl.constexpr = queries.dtype.element_ty
    WARP_DIM: gl.constexpr = HEAD_DIM // WARPS if TAIL_DIM else HEAD_DIM
    # From one warp to the next, these move on.
    KEY_STEP: gl.constexpr = 0 if TAIL_DIM else WARP_KEYS
    DIM_STEP: gl.constexpr = WARP_DIM if TAIL_DIM else 0
    STEP: gl.constexpr = WARP_KEYS if TAIL_DIM else WARPS * WARP_KEYS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 2)
    COPIES: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 4, 8], [WARPS, 1, 1], [2, 1, 0])
    TAIL_COPIES: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 16, 2], [WARPS, 1, 1], [2, 1, 0])

    # Neighbouring programs take the KV heads of one piece, which lie side by side in the cache.
    index = gl.program_id(0) // NUM_KV_HEADS
    kv_head = gl.program_id(0) % NUM_KV_HEADS
    piece = pieces + index * fields.PIECE_WIDTH
    row = gl.load(piece + fields.ROW)
    first_token = gl.load(piece + fields.FIRST_TOKEN)
    first_query = gl.load(piece + fields.FIRST_QUERY)
    count = gl.minimum(gl.load(piece + fields.NUM_TOKENS), first_query // GROUP + PIECE_TOKENS)
    split = gl.load(piece + fields.SPLIT)
    num_splits = gl.load(piece + fields.NUM_SPLITS)
    shared_length = gl.load(piece + fields.PREFIX_LENGTH)
    if count == 0:
        await_inputs(CHAINED)
        return
    past = gl.load(lengths + row)
    # No key before a window is loaded: its slot may hold NaN, which a weight of 0 would not hide.
    begin = gl.maximum(past + first_query // GROUP - WINDOW + 1, 0) if WINDOW else shared_length
    share = gl.cdiv(gl.cdiv(past + count - begin, num_splits), 16) * 16
    begin += split * share
    end = gl.minimum(past + count, begin + share)

    blocks = row_blocks + row.to(gl.int64) * block_stride
    key = begin + along(0, WARPS, COPIES) * KEY_STEP + along(1, WARP_KEYS, COPIES)
    column = along(0, WARPS, COPIES) * DIM_STEP + along(2, WARP_DIM, COPIES)
    keys = gl.allocate_shared_memory(
        dtype, [STAGES, WARPS, WARP_KEYS, WARP_DIM], gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0])
    )
    # The second part of a slot is the value or, in latent attention, the tail.
    if TAIL_DIM:
        WARP_TAIL: gl.constexpr = TAIL_DIM // WARPS
        other_key = begin + along(0, WARPS, TAIL_COPIES) * 0 + along(1, WARP_KEYS, TAIL_COPIES)
        other_column = HEAD_DIM + along(0, WARPS, TAIL_COPIES) * WARP_TAIL + along(2, WARP_TAIL, TAIL_COPIES)
        others = gl.allocate_shared_memory(
            dtype, [STAGES, WARPS, WARP_KEYS, WARP_TAIL], gl.SwizzledSharedLayout(8, 4, 2, [2, 1, 0])
        )
    else:
        column += kv_head * HEAD_DIM
        other_key = key
        other_column = column + NUM_KV_HEADS * HEAD_DIM
        others = gl.allocate_shared_memory(dtype, keys.shape, keys.layout)

    block = _find_blocks(blocks, key, end, BLOCK_SIZE)
    other_block = _find_blocks(blocks, other_key, end, BLOCK_SIZE)
    await_inputs(CHAINED)
    query = first_query + along(1, TILE_QUERIES, LEFT)
    source = queries + (first_token + query // GROUP).to(gl.int64) * QUERY_STRIDE
    source += (kv_head * GROUP + query % GROUP) * (HEAD_DIM + TAIL_DIM)
    q = gl.load(source + along(0, WARPS, LEFT) * DIM_STEP + along(2, WARP_DIM, LEFT), query < count * GROUP, other=0)
    if TAIL_DIM:
        tail = HEAD_DIM + along(0, WARPS, LEFT) * WARP_TAIL + along(2, WARP_TAIL, LEFT)
        q_tail = gl.load(source + tail, query < count * GROUP, other=0)
    for stage in gl.static_range(STAGES):
        _copy(keys.index(stage), cache + column, block, key, end, BLOCK_SIZE, SLOT_STRIDE)
        _copy(others.index(stage), cache + other_column, other_block, other_key, end, BLOCK_SIZE, SLOT_STRIDE)
        async_copy.commit_group()
        key += STEP
        other_key += STEP
        block = _find_blocks(blocks, key, end, BLOCK_SIZE)
        other_block = _find_blocks(blocks, other_key, end, BLOCK_SIZE)

    query = first_query + along(1, TILE_QUERIES, SUMS)
    positions = past + query // GROUP
    lane = along(0, WARPS, SUMS) * KEY_STEP + along(2, WARP_KEYS, SUMS)
    total = gl.zeros((WARPS, TILE_QUERIES, WARP_DIM), gl.float32, SUMS)
    peak = gl.full((WARPS, TILE_QUERIES, 1), -1e30, gl.float32, SUMS)  # finite, so that hidden keys make no NaN
    masses = gl.zeros((WARPS, TILE_QUERIES, WARP_KEYS), gl.float32, SUMS)
    for step in range(gl.cdiv(end - begin, STEP)):
        async_copy.wait_group(STAGES - 1)
        barrier()
        own_keys = keys.index(step % STAGES)
        own_others = others.index(step % STAGES)
        scores = mma_v2(q, own_keys.permute((0, 2, 1)).load(RIGHT), gl.zeros_like(masses))
        if TAIL_DIM:
            scores = mma_v2(q_tail, own_others.permute((0, 2, 1)).load(RIGHT), scores)
            scores = _add_across_warps(scores)
        if cap is not None:  # in units of unscaled scores; tanh(z) is 2 * sigmoid(2z) - 1
            scores = sigmoid(scores * (2 / cap)) * (2 * cap) - cap
        start = begin + step * STEP
        is_visible = lane <= gl.minimum(positions, end - 1) - start
        if WINDOW:
            is_visible &= lane > positions - WINDOW - start
        scores = gl.where(is_visible, scores, float("-inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 2, keep_dims=True) * scale)
        weights = gl.exp2(scores * scale - new_peak)
        decay = gl.exp2(peak - new_peak)
        peak = new_peak
        masses = masses * decay + weights
        values = own_keys.load(RIGHT) if TAIL_DIM else own_others.load(RIGHT)
        total = mma_v2(gl.convert_layout(weights.to(dtype), LEFT), values, total * decay)
        if start + STAGES * STEP < end:
            barrier()
            _copy(own_keys, cache + column, block, key, end, BLOCK_SIZE, SLOT_STRIDE)
            _copy(own_others, cache + other_column, other_block, other_key, end, BLOCK_SIZE, SLOT_STRIDE)
        async_copy.commit_group()
        key += STEP
        other_key += STEP
        block = _find_blocks(blocks, key, end, BLOCK_SIZE)
        other_block = _find_blocks(blocks, other_key, end, BLOCK_SIZE)
    async_copy.wait_group(0)

    # Only the queries that exist go on, in a layout in which a thread has all warps' results for its columns.
    NUM_QUERIES: gl.constexpr = max(triton.next_power_of_2(GROUP * PIECE_TOKENS), 4)
    ACROSS: gl.constexpr = min(WARP_DIM // 4, 32)
    RESULTS: gl.constexpr = gl.BlockedLayout([WARPS, 1, 4], [1, 32 // ACROSS, ACROSS], [1, WARPS, 1], [2, 1, 0])
    mass = _regroup(gl.sum(masses, 2, keep_dims=True), NUM_QUERIES, RESULTS)
    peak = _regroup(peak, NUM_QUERIES, RESULTS)
    total = _regroup(total, NUM_QUERIES, RESULTS)
    if not TAIL_DIM:
        joint_peak = gl.max(peak, 0, keep_dims=True)
        decay = gl.exp2(peak - joint_peak)
        peak = joint_peak
        mass = gl.sum(mass * decay, 0, keep_dims=True)
        total = gl.sum(total * decay, 0, keep_dims=True)
    result_query = first_query + along(1, NUM_QUERIES, RESULTS)
    head = kv_head * GROUP + result_query % GROUP
    if sinks is not None:  # they count in the first split alone
        peak, mass, decay = add_sink(peak, mass, gl.where(split == 0, gl.load(sinks + head), float("-inf")))
        total *= decay
    mass = gl.where(mass == 0, 1, mass)  # a split may be empty
    result = total * (1 / mass)
    result_column = along(0, total.shape[0], RESULTS) * DIM_STEP + along(2, WARP_DIM, RESULTS)
    is_real = result_query < count * GROUP
    NUM_HEADS: gl.constexpr = NUM_KV_HEADS * GROUP
    if (num_splits == 1) & (shared_length == 0):
        token = (first_token + result_query // GROUP).to(gl.int64)
        gl.store(out + (token * NUM_HEADS + head) * HEAD_DIM + result_column, result, is_real)
    else:
        part = index * PIECE_TOKENS + (result_query - first_query) // GROUP
        place = parts + (part * NUM_HEADS + head) * PART_WIDTH
        gl.store(place + result_column, result, is_real)
        gl.store(place + HEAD_DIM, gl.max(peak + gl.log2(mass), 0, keep_dims=True), is_real)


@gluon.jit
def _regroup(results: gl.tensor, NUM_QUERIES: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the first queries' results in another layout."""
    IS_WIDE: gl.constexpr = results.shape[2] > 1
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8 if IS_WIDE else 1, 1, 4 if IS_WIDE else 1, [2, 1, 0])
    shared = gl.allocate_shared_memory(gl.float32, results.shape, SWIZZLED, results)
    return shared.slice(0, NUM_QUERIES, dim=1).load(LAYOUT)


@gluon.jit
def _add_across_warps(terms: gl.tensor) -> gl.tensor:
    """Every warp gets the sum. `gl.sum` takes four times the instructions."""
    shared = gl.allocate_shared_memory(gl.float32, terms.shape, gl.SwizzledSharedLayout(8, 1, 4, [2, 1, 0]), terms)
    total = shared.slice(0, 1).load(terms.type.layout)
    for warp in gl.static_range(1, terms.shape[0]):
        total += shared.slice(warp, 1).load(terms.type.layout)
    return total.broadcast_to(terms.shape)


@gluon.jit
def _find_blocks(blocks: gl.tensor, key: gl.tensor, end: int, BLOCK_SIZE: gl.constexpr) -> gl.tensor:
    return gl.load(blocks + key.to(gl.uint32) // BLOCK_SIZE, key < end, other=0)


@gluon.jit
def _copy(
    tile: gl.shared_memory_descriptor, source: gl.tensor, block: gl.tensor, key: gl.tensor, end: int,
    BLOCK_SIZE: gl.constexpr, SLOT_STRIDE: gl.constexpr,
) -> None:  # fmt: skip
    """Keys past the end become 0, since their slots may hold NaN."""
    slot = block.to(gl.uint32) * BLOCK_SIZE + key.to(gl.uint32) % BLOCK_SIZE
    async_load(tile, source + slot.to(gl.int64) * SLOT_STRIDE, key < end)
