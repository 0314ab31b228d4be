"""Plain causal prefill on Hopper, in Gluon: each tile's softmax runs while the tensor cores multiply the last tile.

It takes the same pieces as the portable kernel. Triton's interpreter cannot run it.
"""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu import attention
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.pieces import FIRST_QUERY, FIRST_TOKEN, NUM_TOKENS, PIECE_WIDTH, ROW
from tokenmill.kernels.gpu.versions import async_load, barrier

_TILE_QUERIES = gl.constexpr(128)
_TILE_KEYS = gl.constexpr(128)
_NUM_WARPS = gl.constexpr(8)


def attend(queries: Tensor, cache: Tensor, batch: Batch, settings: AttentionSettings) -> Tensor:
    chosen = prefill if _can_prefill(queries, cache, settings) else attention.prefill
    return attention.attend_with(chosen, queries, cache, batch, settings)


def prefill(queries: Tensor, cache: Tensor, out: Tensor, batch: Batch, settings: AttentionSettings) -> None:
    num_kv_heads, head_dim = cache.shape[2:]
    tables = batch.tables
    _prefill[(len(batch.prefill_work) * num_kv_heads,)](
        queries, cache, out, batch.prefill_work, tables.length, tables.blocks, tables.blocks.stride(0),
        settings.scale * math.log2(math.e), queries.stride(0), num_kv_heads, queries.shape[1] // num_kv_heads,
        head_dim, batch.block_size, num_warps=_NUM_WARPS.value, **card_of(cache.device).chaining,
    )  # fmt: skip


def _can_prefill(queries: Tensor, cache: Tensor, settings: AttentionSettings) -> bool:
    is_plain = settings.is_causal and not (settings.window or settings.cap or settings.latent_rank)
    has_tiles = cache.dtype == queries.dtype and cache.itemsize == 2 and cache.shape[3] in (64, 128)
    return is_plain and has_tiles and card_of(cache.device).capability == 90


@gluon.jit(do_not_specialize=["block_stride"])
def _prefill(
    queries: gl.tensor, cache: gl.tensor, out: gl.tensor, pieces: gl.tensor, lengths: gl.tensor, row_blocks: gl.tensor,
    block_stride: int, scale: float, QUERY_STRIDE: gl.constexpr, NUM_KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr, BLOCK_SIZE: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    KV_WIDTH: gl.constexpr = NUM_KV_HEADS * HEAD_DIM
    COPIES: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HEAD_DIM, HEAD_DIM // 8], [_NUM_WARPS, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [_NUM_WARPS, 1], [16, _TILE_KEYS, 16])
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [_NUM_WARPS, 1], [16, HEAD_DIM, 16])
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    dtype: gl.constexpr = queries.dtype.element_ty
    piece = pieces + gl.program_id(0) // NUM_KV_HEADS * PIECE_WIDTH
    kv_head = gl.program_id(0) % NUM_KV_HEADS
    row = gl.load(piece + ROW)
    first_token = gl.load(piece + FIRST_TOKEN)
    count = gl.load(piece + NUM_TOKENS)
    first_query = gl.load(piece + FIRST_QUERY)
    past = gl.load(lengths + row)
    await_inputs(CHAINED)
    if count == 0:
        return

    end = past + gl.minimum(count, (first_query + _TILE_QUERIES - 1) // GROUP + 1)
    first_position = past + first_query // GROUP
    positions = past + (first_query + gl.arange(0, _TILE_QUERIES, gl.SliceLayout(1, SCORES))) // GROUP
    query = (first_query + gl.arange(0, _TILE_QUERIES, gl.SliceLayout(1, COPIES)))[:, None]
    column = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, COPIES))[None, :]
    token = (first_token + query // GROUP).to(gl.int64)
    place = (kv_head * GROUP + query % GROUP) * HEAD_DIM + column
    q = gl.allocate_shared_memory(dtype, [_TILE_QUERIES, HEAD_DIM], SHARED)
    keys = gl.allocate_shared_memory(dtype, [2, _TILE_KEYS, HEAD_DIM], SHARED)
    values = gl.allocate_shared_memory(dtype, [2, _TILE_KEYS, HEAD_DIM], SHARED)

    # A round multiplies one tile's keys and the values of the tile before, so those two are copied as a group.
    key_source = cache + kv_head * HEAD_DIM + column
    value_source = key_source + KV_WIDTH
    blocks = row_blocks + row.to(gl.int64) * block_stride
    key = gl.arange(0, _TILE_KEYS, gl.SliceLayout(1, COPIES))[:, None]
    async_load(q, queries + token * QUERY_STRIDE + place, query < count * GROUP)
    block = _find_blocks(blocks, key, end, BLOCK_SIZE)
    next_block = _find_blocks(blocks, key + _TILE_KEYS, end, BLOCK_SIZE)
    _copy(keys.index(0), key_source, block, key, end, BLOCK_SIZE, KV_WIDTH)
    hopper.async_copy.commit_group()
    _copy(values.index(0), value_source, block, key, end, BLOCK_SIZE, KV_WIDTH)
    _copy(keys.index(1), key_source, next_block, key + _TILE_KEYS, end, BLOCK_SIZE, KV_WIDTH)
    hopper.async_copy.commit_group()
    block = next_block
    next_block = _find_blocks(blocks, key + 2 * _TILE_KEYS, end, BLOCK_SIZE)

    total = gl.zeros((_TILE_QUERIES, HEAD_DIM), gl.float32, TOTAL)
    blank = gl.zeros((_TILE_QUERIES, _TILE_KEYS), gl.float32, SCORES)
    peak = gl.full((_TILE_QUERIES,), -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    _await_copies(1)
    scores = hopper.warpgroup_mma(q, keys.index(0).permute((1, 0)), blank, use_acc=False)
    scores, peak, _ = _soften(scores, peak, positions, 0, first_position, scale)
    mass = gl.sum(scores, 1)
    weights = gl.convert_layout(scores.to(dtype), gl.DotOperandLayout(0, TOTAL, 2))
    num_tiles = gl.cdiv(end, _TILE_KEYS)
    for tile in range(1, num_tiles):
        _await_copies(0)
        pending = hopper.warpgroup_mma(q, keys.index(tile % 2).permute((1, 0)), blank, use_acc=False, is_async=True)
        start = tile * _TILE_KEYS
        _copy(values.index(tile % 2), value_source, block, key + start, end, BLOCK_SIZE, KV_WIDTH)
        _copy(keys.index((tile + 1) % 2), key_source, next_block, key + start + _TILE_KEYS, end, BLOCK_SIZE, KV_WIDTH)
        hopper.async_copy.commit_group()
        block = next_block
        next_block = _find_blocks(blocks, key + start + 2 * _TILE_KEYS, end, BLOCK_SIZE)
        product = hopper.warpgroup_mma(weights, values.index((tile - 1) % 2), total, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, deps=[pending])
        scores, peak, decay = _soften(scores, peak, positions, start, first_position, scale)
        mass = mass * decay + gl.sum(scores, 1)
        total, weights = hopper.warpgroup_mma_wait(0, deps=[product, weights])
        total *= gl.convert_layout(decay, gl.SliceLayout(1, TOTAL))[:, None]
        weights = gl.convert_layout(scores.to(dtype), gl.DotOperandLayout(0, TOTAL, 2))
    _await_copies(0)
    total = hopper.warpgroup_mma(weights, values.index((num_tiles - 1) % 2), total)
    result = (total * gl.convert_layout(1 / mass, gl.SliceLayout(1, TOTAL))[:, None]).to(dtype)
    gl.store(out + token * KV_WIDTH * GROUP + place, gl.convert_layout(result, COPIES), query < count * GROUP)


@gluon.jit
def _find_blocks(blocks: gl.tensor, key: gl.tensor, end: int, BLOCK_SIZE: gl.constexpr) -> gl.tensor:
    return gl.load(blocks + gl.minimum(key, end - 1).to(gl.uint32) // BLOCK_SIZE)


@gluon.jit
def _copy(
    tile: gl.shared_memory_descriptor, source: gl.tensor, block: gl.tensor, key: gl.tensor, end: int,
    BLOCK_SIZE: gl.constexpr, KV_WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """Keys past the end become 0, since their slots may hold NaN."""
    slot = block.to(gl.uint32) * BLOCK_SIZE + key.to(gl.uint32) % BLOCK_SIZE
    async_load(tile, source + slot.to(gl.int64) * (2 * KV_WIDTH), key < end)


@gluon.jit
def _await_copies(NUM_LEFT: gl.constexpr) -> None:
    hopper.async_copy.wait_group(NUM_LEFT)
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def _soften(
    scores: gl.tensor, peak: gl.tensor, positions: gl.tensor, start: int, first_position: int, scale: float
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Return a tile's weights in base 2, the new peak, and what that does to the earlier weights."""
    if start + scores.shape[1] - 1 > first_position:
        key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] <= (positions - start)[:, None], scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - new_peak[:, None]), new_peak, gl.exp2(peak - new_peak)
