"""The attention of prompts on Hopper, over the paged cache or over expanded keys.

A program stays on its multiprocessor and takes piece after piece. One group of four warps copies queries, keys and
values into shared memory. Two more take half of the queries each, and work out a tile's softmax while the tensor cores
multiply the tile before. This is Gluon, which Triton's interpreter cannot run.

The softmax is what limits the speed, and finding each tile's highest scores would be a third of it. So a tile is
weighed against the peak so far. Only if its weights turn out too large is the peak raised, and the tile weighed anew.
"""

import math
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.attention_work import PREFILL_QUERIES
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu import pieces as fields
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.heads import Heads, Operands, add_sink, find_heads, last_seen
from tokenmill.kernels.gpu.layers import sigmoid
from tokenmill.kernels.gpu.rings import await_filled, await_freed, new_barriers, release, stage_of
from tokenmill.kernels.gpu.versions import async_load

TILE_QUERIES = gl.constexpr(PREFILL_QUERIES)
_OWN_QUERIES = gl.constexpr(64)  # of a group of warps
_NUM_COPIERS = gl.constexpr(128)  # threads
_SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_MAX_SUM = gl.constexpr(1024.0)  # of a thread's weights in a tile; float16 could hold no weight over 65504
_EVERYWHERE = gl.constexpr(gl.DistributedLinearLayout([[1], [2]], [[0]] * 5, [[0]] * 2, [], [4]))
_COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class _Work(NamedTuple):
    pieces: gl.tensor
    num_pieces: gl.tensor
    lengths: gl.tensor  # these three are None for expanded keys
    row_blocks: gl.tensor
    block_stride: gl.tensor
    sinks: gl.tensor
    num_ahead: gl.tensor
    BLOCK_SIZE: gl.constexpr
    NUM_KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    WINDOW: gl.constexpr
    IS_CAUSAL: gl.constexpr
    TILE_KEYS: gl.constexpr


def attend(
    operands: Operands, pieces: Tensor, batch: Batch, settings: AttentionSettings, log_weights: Tensor | None = None
) -> None:
    """Only pieces over expanded keys have `log_weights`, [num_tokens, num_heads], by which later rounds go on."""
    card = card_of(pieces.device)
    num_kv_heads = operands.key.data.shape[1]
    tables = batch.tables
    paging = (tables.length, tables.blocks, tables.blocks.stride(0)) if log_weights is None else (None, None, None)
    group = operands.query.data.shape[1] // num_kv_heads
    tile_keys = 64 if operands.value.SIZE.value > 128 else 128  # the result takes the registers that scores would
    sizes = batch.block_size, num_kv_heads, group, settings.window or 0, settings.is_causal, tile_keys
    scale = settings.scale * settings.key_scale
    num_ahead = batch.num_ahead if settings.sees_ahead else None
    _prefill[(min(len(pieces) * num_kv_heads, card.num_multiprocessors),)](
        operands, log_weights, pieces, len(pieces), *paging, settings.sinks, num_ahead, scale * math.log2(math.e),
        settings.value_scale, settings.cap / scale if settings.cap else None, *sizes, num_warps=4, **card.chaining,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["num_pieces", "block_stride"])
def _prefill(
    operands: Operands, log_weights: gl.tensor, pieces: gl.tensor, num_pieces: int, lengths: gl.tensor,
    row_blocks: gl.tensor, block_stride: int | None, sinks: gl.tensor, num_ahead: gl.tensor, scale: float,
    value_scale: float, cap: float | None, BLOCK_SIZE: gl.constexpr, NUM_KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
    WINDOW: gl.constexpr, IS_CAUSAL: gl.constexpr, TILE_KEYS: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    _assign_warps(
        _Work(  # a variable would not keep its constants constant
            pieces, num_pieces, lengths, row_blocks, block_stride, sinks, num_ahead, BLOCK_SIZE, NUM_KV_HEADS, GROUP,
            WINDOW, IS_CAUSAL, TILE_KEYS,
        ),
        operands, log_weights, scale, value_scale, cap, CHAINED,
    )  # fmt: skip


@gluon.jit
def _assign_warps(
    work: _Work, operands: Operands, log_weights: gl.tensor, scale: float, value_scale: float, cap: float,
    CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    queries = _new_ring(operands.query, operands.query_tail, _OWN_QUERIES, NUM_READERS=1)  # a stage for each group
    keys = _new_ring(operands.key, operands.key_tail, work.TILE_KEYS, NUM_READERS=2)
    values = _new_ring(operands.value, None, work.TILE_KEYS, NUM_READERS=2)
    # The three groups share 504 registers a thread. Copying takes the more, the more slots it has to keep.
    COPY_REGISTERS: gl.constexpr = 40 if work.lengths is None else 56 if work.TILE_KEYS == 64 else 72
    await_inputs(CHAINED)
    gl.warp_specialize(
        [
            (_attend_pieces, (0, work, queries, keys, values, operands.out, log_weights, scale, value_scale, cap)),
            (_attend_pieces, (1, work, queries, keys, values, operands.out, log_weights, scale, value_scale, cap)),
            (_copy_pieces, (work, queries, keys, values, operands)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[(504 - COPY_REGISTERS) // 2, COPY_REGISTERS],
    )


class _Ring(NamedTuple):
    tiles: gl.shared_memory_descriptor
    tails: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


@gluon.jit
def _new_ring(heads: Heads, tails: Heads, HEIGHT: gl.constexpr, NUM_READERS: gl.constexpr) -> _Ring:
    NUM_STAGES: gl.constexpr = 2
    dtype: gl.constexpr = heads.data.dtype.element_ty
    tiles = gl.allocate_shared_memory(dtype, [NUM_STAGES, HEIGHT, max(heads.TILE, 64)], _SHARED)
    tail_tiles = tiles  # and never used
    if tails is not None:
        tail_tiles = gl.allocate_shared_memory(dtype, [NUM_STAGES, HEIGHT, max(tails.TILE, 64)], _SHARED)
    return _Ring(tiles, tail_tiles, new_barriers(NUM_STAGES, _NUM_COPIERS), new_barriers(NUM_STAGES, NUM_READERS))


class _Piece(NamedTuple):
    place: gl.tensor  # of its fields
    kv_head: gl.tensor
    first_token: gl.tensor
    first_query: gl.tensor
    num_queries: gl.tensor  # of its item
    past: gl.tensor  # the position of its item's first token
    begin: gl.tensor  # of the keys that any of its queries sees
    end: gl.tensor


@gluon.jit
def _num_laps(work: _Work) -> gl.tensor:
    return gl.cdiv(work.num_pieces * work.NUM_KV_HEADS, gl.num_programs(0))


@gluon.jit
def _read_piece(work: _Work, lap: int) -> _Piece:
    """Pieces come longest first, so the programs take them back and forth. One without queries is none."""
    seat = gl.where(lap % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    task = lap * gl.num_programs(0) + seat
    index = task // work.NUM_KV_HEADS
    place = work.pieces + gl.minimum(index, work.num_pieces - 1) * fields.PIECE_WIDTH
    count = gl.where(index < work.num_pieces, gl.load(place + fields.NUM_TOKENS), 0)
    first_query = gl.load(place + fields.FIRST_QUERY)
    if work.lengths is None:
        past = gl.load(place + fields.FIRST_POSITION)
        end = gl.load(place + fields.NUM_KEYS)
    else:
        past = gl.load(work.lengths + gl.load(place + fields.ROW))
        end = past + count
    first_token = gl.load(place + fields.FIRST_TOKEN)
    last = gl.minimum(count - 1, (first_query + TILE_QUERIES - 1) // work.GROUP)
    end = gl.minimum(end, past + last_seen(last, count, work.num_ahead, first_token, work.IS_CAUSAL, work.WINDOW) + 1)
    begin = gl.maximum(past + first_query // work.GROUP - work.WINDOW + 1, 0) if work.WINDOW else past * 0
    return _Piece(place, task % work.NUM_KV_HEADS, first_token, first_query, count * work.GROUP, past, begin, end)


@gluon.jit
def _copy_pieces(work: _Work, queries: _Ring, keys: _Ring, values: _Ring, operands: Operands) -> None:
    """Tiles go in the order of their use: each tile of keys comes before the values of the tile before it."""
    query_turn = 0
    turn = 0
    for lap in range(_num_laps(work)):
        piece = _read_piece(work, lap)
        if piece.num_queries > 0:
            key = piece.begin + gl.arange(0, work.TILE_KEYS, gl.SliceLayout(1, _COPIES))[:, None]
            slot = _find_slots(work, piece, key)
            _copy(keys, turn, operands.key, operands.key_tail, slot, piece.kv_head, key < piece.end)
            for own in gl.static_range(2):
                lane = gl.arange(0, _OWN_QUERIES, gl.SliceLayout(1, _COPIES))[:, None]
                query = piece.first_query + own * _OWN_QUERIES + lane
                token = piece.first_token + query // work.GROUP
                head = piece.kv_head * work.GROUP + query % work.GROUP
                is_real = query < piece.num_queries
                _copy(queries, query_turn + own, operands.query, operands.query_tail, token, head, is_real)
            query_turn += 2
            for _ in range(1, gl.cdiv(piece.end - piece.begin, work.TILE_KEYS)):
                key += work.TILE_KEYS
                next_slot = _find_slots(work, piece, key)
                _copy(keys, turn + 1, operands.key, operands.key_tail, next_slot, piece.kv_head, key < piece.end)
                _copy(values, turn, operands.value, None, slot, piece.kv_head, None)
                slot = next_slot
                turn += 1
            _copy(values, turn, operands.value, None, slot, piece.kv_head, key < piece.end)
            turn += 1
    hopper.async_copy.commit_group()
    hopper.async_copy.wait_group(0)


@gluon.jit
def _find_slots(work: _Work, piece: _Piece, key: gl.tensor) -> gl.tensor:
    key = gl.minimum(key, piece.end - 1).to(gl.uint32)
    if work.lengths is None:
        slot = gl.load(piece.place + fields.FIRST_KEY).to(gl.uint32) + key
    else:
        blocks = work.row_blocks + gl.load(piece.place + fields.ROW).to(gl.int64) * work.block_stride
        slot = gl.load(blocks + key // work.BLOCK_SIZE).to(gl.uint32) * work.BLOCK_SIZE + key % work.BLOCK_SIZE
    return slot


@gluon.jit
def _copy(
    ring: _Ring, turn: int, heads: Heads, tails: Heads, token: gl.tensor, head: gl.tensor, is_real: gl.tensor
) -> None:
    """What is not real becomes 0."""
    await_freed(ring.freed, turn)
    _copy_heads(stage_of(ring.tiles, turn), heads, token, head, is_real)
    if tails is not None:
        _copy_heads(stage_of(ring.tails, turn), tails, token, head, is_real)
    hopper.async_copy.mbarrier_arrive(stage_of(ring.filled, turn), increment_count=False)


@gluon.jit
def _copy_heads(
    tile: gl.shared_memory_descriptor, heads: Heads, token: gl.tensor, head: gl.tensor, is_real: gl.tensor
) -> None:
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, _COPIES))[None, :]
    if tile.shape[1] > heads.SIZE:
        is_real = column < heads.SIZE if is_real is None else is_real & (column < heads.SIZE)
    async_load(tile, find_heads(heads, token, head) + column, is_real)


@gluon.jit
def _attend_pieces(
    OWN: gl.constexpr, work: _Work, queries: _Ring, keys: _Ring, values: _Ring, out: Heads, log_weights: gl.tensor,
    scale: float, value_scale: float, cap: float,
) -> None:  # fmt: skip
    dtype: gl.constexpr = values.tiles.dtype
    VALUE_DIM: gl.constexpr = values.tiles.shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, work.TILE_KEYS, 16])
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, VALUE_DIM, 16])
    HAS_TAILS: gl.constexpr = log_weights is not None
    excesses = gl.allocate_shared_memory(gl.int32, [4], gl.SwizzledSharedLayout(1, 1, 1, [0]))  # by warp
    query_turn = gl.to_tensor(OWN)
    turn = 0
    if OWN == 1:
        _pass_turn(OWN)
    for lap in range(_num_laps(work)):
        piece = _read_piece(work, lap)
        if piece.num_queries > 0:
            first_query = piece.first_query + OWN * _OWN_QUERIES
            total = gl.zeros((_OWN_QUERIES, VALUE_DIM), gl.float32, TOTAL)
            peak = gl.full((_OWN_QUERIES,), -1e30, gl.float32, gl.SliceLayout(1, SCORES))  # finite: it makes no NaN
            await_filled(queries.filled, query_turn)
            masses = _sum_by_thread(gl.zeros((_OWN_QUERIES, work.TILE_KEYS), gl.float32, SCORES))
            scores = hopper.warpgroup_mma_wait(0, deps=[_start_scores(OWN, queries, keys, turn, SCORES, HAS_TAILS)])
            _release_keys(queries, keys, query_turn, turn, piece.begin + work.TILE_KEYS >= piece.end)
            scores = _cap_and_mask(scores, work, piece, first_query, piece.begin, cap)
            total, masses, peak = _raise_peak(total, masses, peak, scores, scale)
            pairs, masses = _weigh(scores, peak, scale, dtype)
            for start in range(piece.begin + work.TILE_KEYS, piece.end, work.TILE_KEYS):
                _await_turn(OWN)
                pending = _start_scores(OWN, queries, keys, turn + 1, SCORES, HAS_TAILS)
                await_filled(values.filled, turn)
                weights = _as_operand(pairs, dtype, TOTAL)
                product = hopper.warpgroup_mma(weights, stage_of(values.tiles, turn), total, is_async=True)
                _pass_turn(OWN)
                scores = hopper.warpgroup_mma_wait(1, deps=[pending])
                _release_keys(queries, keys, query_turn, turn + 1, start + work.TILE_KEYS >= piece.end)
                scores = _cap_and_mask(scores, work, piece, first_query, start, cap)
                pairs, sums = _weigh(scores, peak, scale, dtype)
                excesses.store(gl.max((sums > _MAX_SUM).to(gl.int32).reshape(4, 64), 1))
                # The compilers move nothing past a loop, such as this wait for what has long arrived. Without it,
                # they would wait for the tensor cores first.
                await_filled(values.filled, turn)
                total, weights = hopper.warpgroup_mma_wait(0, deps=[product, weights])
                release(values.freed, turn)
                if gl.max(excesses.load(_EVERYWHERE), 0) > 0:
                    total, masses, peak = _raise_peak(total, masses, peak, scores, scale)
                    pairs, sums = _weigh(scores, peak, scale, dtype)
                masses += sums
                turn += 1
            await_filled(values.filled, turn)
            total = hopper.warpgroup_mma(_as_operand(pairs, dtype, TOTAL), stage_of(values.tiles, turn), total)
            release(values.freed, turn)
            _store_result(total, peak, gl.sum(masses, 1), work, piece, first_query, out, log_weights, value_scale)
            query_turn += 2
            turn += 1
    if OWN == 0:
        _await_turn(OWN)


@gluon.jit
def _release_keys(queries: _Ring, keys: _Ring, query_turn: int, turn: int, are_last: gl.tensor) -> None:
    release(keys.freed, turn)
    if are_last:
        release(queries.freed, query_turn)


@gluon.jit
def _await_turn(OWN: gl.constexpr) -> None:
    """The two groups queue their products by turns, so that one's softmax falls beside the other's products.

    They use the card's last two named barriers. Triton takes its own from the first.
    """
    gl.inline_asm_elementwise(f"bar.sync {14 + OWN}, 256;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _pass_turn(OWN: gl.constexpr) -> None:
    gl.inline_asm_elementwise(f"bar.arrive {15 - OWN}, 256;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _start_scores(
    OWN: gl.constexpr, queries: _Ring, keys: _Ring, turn: int, SCORES: gl.constexpr, HAS_TAILS: gl.constexpr
) -> hopper.warpgroup_mma_accumulator:
    TILE_KEYS: gl.constexpr = keys.tiles.shape[1]
    blank = gl.zeros((_OWN_QUERIES, TILE_KEYS), gl.float32, SCORES)
    await_filled(keys.filled, turn)
    tile = stage_of(keys.tiles, turn).permute((1, 0))
    pending = hopper.warpgroup_mma(queries.tiles.index(OWN), tile, blank, use_acc=False, is_async=True)
    if HAS_TAILS:
        tail = stage_of(keys.tails, turn).permute((1, 0))
        pending = hopper.warpgroup_mma(queries.tails.index(OWN), tail, pending, is_async=True)
    return pending


@gluon.jit
def _cap_and_mask(scores: gl.tensor, work: _Work, piece: _Piece, first_query: int, start: int, cap: float) -> gl.tensor:
    SCORES: gl.constexpr = scores.type.layout
    if cap is not None:  # in units of unscaled scores; tanh(z) is 2 * sigmoid(2z) - 1
        scores = sigmoid(scores * (2 / cap)) * (2 * cap) - cap
    count = piece.num_queries // work.GROUP
    seen_by_all = last_seen(first_query // work.GROUP, count, None, 0, work.IS_CAUSAL, work.WINDOW) + 1
    hides_keys = start + work.TILE_KEYS > gl.minimum(piece.past + seen_by_all, piece.end)
    if work.WINDOW:
        hides_keys |= start + work.WINDOW <= piece.past + (first_query + _OWN_QUERIES - 1) // work.GROUP
    if hides_keys:
        token = (first_query + gl.arange(0, _OWN_QUERIES, gl.SliceLayout(1, SCORES))) // work.GROUP
        positions = piece.past + token
        reach = piece.past + last_seen(token, count, work.num_ahead, piece.first_token, work.IS_CAUSAL, work.WINDOW)
        key = gl.arange(0, work.TILE_KEYS, gl.SliceLayout(0, SCORES))[None, :]
        # Bits 1 and 2 of a key are its thread's. Without them it is a constant, which needs no register.
        first = start + (key & 6)
        is_visible = key & ~6 <= gl.minimum(reach, piece.end - 1)[:, None] - first
        if work.WINDOW:
            is_visible &= key & ~6 > positions[:, None] - work.WINDOW - first
        scores = gl.where(is_visible, scores, float("-inf"))
    return scores


@gluon.jit
def _raise_peak(total: gl.tensor, masses: gl.tensor, peak: gl.tensor, scores: gl.tensor, scale: float) -> gl.tuple:
    """Make the peak cover these scores, and shrink what was weighed against the old one."""
    peaks = gl.max(gl.max(gl.max(_by_thread(scores), 1), 2), 1)
    new_peak = gl.maximum(peak, gl.convert_layout(peaks, peak.type.layout, assert_trivial=True) * scale)
    decay = gl.exp2(peak - new_peak)
    total *= gl.convert_layout(decay, gl.SliceLayout(1, total.type.layout), assert_trivial=True)[:, None]
    masses *= gl.convert_layout(decay, gl.SliceLayout(1, masses.type.layout), assert_trivial=True)[:, None]
    return total, masses, new_peak


@gluon.jit
def _weigh(scores: gl.tensor, peak: gl.tensor, scale: float, dtype: gl.constexpr) -> gl.tuple:
    """Return the weights, two to a word, and each thread's sums of them. They are worked out here and not later."""
    weights = gl.exp2(scores * scale - peak[:, None])
    evens, odds = weights.reshape(_OWN_QUERIES, scores.shape[1] // 2, 2).split()
    PACK: gl.constexpr = f"cvt.rn.{'bf16x2' if dtype == gl.bfloat16 else 'f16x2'}.f32 $0, $2, $1;"
    pairs = gl.inline_asm_elementwise(PACK, "=r,r,r", [evens, odds], gl.int32, is_pure=False, pack=1)
    return pairs, _sum_by_thread(weights)


@gluon.jit
def _as_operand(pairs: gl.tensor, dtype: gl.constexpr, TOTAL: gl.constexpr) -> gl.tensor:
    HALVES: gl.constexpr = "mov.b32 {$0, $1}, $2;"
    evens, odds = gl.inline_asm_elementwise(HALVES, "=h,=h,r", [pairs], (gl.int16, gl.int16), is_pure=True, pack=1)
    weights = gl.join(evens, odds).reshape(_OWN_QUERIES, 2 * pairs.shape[1]).to(dtype, bitcast=True)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, TOTAL, 2), assert_trivial=True)


@gluon.jit
def _by_thread(scores: gl.tensor) -> gl.tensor:
    """Return [query, step, thread, chain]. A thread's four chains of additions or comparisons overlap."""
    NUM_STEPS: gl.constexpr = scores.shape[1] // 16
    return (
        scores.reshape(_OWN_QUERIES, NUM_STEPS, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(_OWN_QUERIES, NUM_STEPS, 4, 4)
    )


@gluon.jit
def _sum_by_thread(weights: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(_by_thread(weights), 1), 2)


@gluon.jit
def _store_result(
    total: gl.tensor, peak: gl.tensor, mass: gl.tensor, work: _Work, piece: _Piece, first_query: int, out: Heads,
    log_weights: gl.tensor, value_scale: float,
) -> None:  # fmt: skip
    BY_QUERY: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    peak = gl.convert_layout(peak, BY_QUERY)
    mass = gl.convert_layout(mass, BY_QUERY)
    query = first_query + gl.arange(0, _OWN_QUERIES, BY_QUERY)
    token = piece.first_token + query // work.GROUP
    head = piece.kv_head * work.GROUP + query % work.GROUP
    is_real = query < piece.num_queries
    column = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :]
    place = find_heads(out, token, head)[:, None] + column
    inside = is_real[:, None] & (column < out.SIZE)
    if work.sinks is not None:
        peak, mass, decay = add_sink(peak, mass, gl.load(work.sinks + head))
        total *= (value_scale * decay / mass)[:, None]
    elif log_weights is None:
        total *= (value_scale / mass)[:, None]
    else:
        log_place = log_weights + token * work.NUM_KV_HEADS + head
        resumes = gl.load(piece.place + fields.RESUMES) > 0
        earlier = gl.load(log_place, is_real & resumes, other=float("-inf"))
        new_peak = gl.maximum(peak, earlier)
        decay = gl.exp2(peak - new_peak)
        earlier_mass = gl.exp2(earlier - new_peak)
        mass = mass * decay + earlier_mass
        total *= (value_scale * decay / mass)[:, None]
        if resumes:
            total += gl.load(place, inside, other=0).to(gl.float32) * (earlier_mass / mass)[:, None]
        gl.store(log_place, new_peak + gl.log2(mass), is_real)
    gl.store(place, total.to(out.data.dtype.element_ty), inside)
