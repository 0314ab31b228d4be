"""Products of 16-bit rows with a weight of any layout, or with each expert's, on Hopper.

The weights are the tensor cores' left operand, which they take from registers, where the codes are unpacked. A program
stays on its multiprocessor and takes tile after tile. One warp starts bulk copies of codes into a ring of stages, and
others copy the rows. Two or three groups of four warps multiply, each two strips of outputs: with a gate, the gates and
what they multiply. This is Gluon, which Triton's interpreter cannot run.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.layers import gated
from tokenmill.kernels.gpu.parts import add_parts
from tokenmill.kernels.gpu.rings import (
    await_filled,
    await_freed,
    describe_blocks,
    in_bands,
    new_barriers,
    release,
    stage_index,
    stage_of,
)
from tokenmill.kernels.gpu.unpacking import (
    Matrix,
    describe,
    find_scales,
    growth,
    scale_and_zero,
    unpack_fields,
    unpack_fp4,
)
from tokenmill.kernels.gpu.versions import async_load, bulk_load
from tokenmill.kernels.routing import Assignment
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import Weight

_STRIP = gl.constexpr(32)  # outputs
_CHUNK = gl.constexpr(64)  # inputs, which are unpacked while the last ones are multiplied
_ROW_WARPS = gl.constexpr(2)  # that copy rows
_WIDE_TILE_TIME = 1.4  # of six strips, in that of four


class _Tiles(NamedTuple):
    rows: int
    step: int  # inputs in a stage
    num_stages: int
    num_parts: int = 1  # programs that share a tile by its inputs
    programs_each: int = 1  # that a multiprocessor gets
    num_strips: int = 4  # of outputs. With six, a third less of the rows passes through the L2 cache.


def multiply(x: Tensor, weight: Weight, bias: Tensor | None, gate: Activation | None = None) -> Tensor:
    """With a `gate`, return the product's gated activation."""
    matrix = describe(weight)
    tiles = _dense_tiles(card_of(x.device), matrix, len(x))
    num_row_tiles = triton.cdiv(len(x), tiles.rows)
    out = x.new_empty(len(x), weight.shape[0] // (2 if gate else 1))
    if tiles.num_parts == 1:
        _launch(x, weight, matrix, bias, out, None, gate, tiles, num_row_tiles)
    else:
        parts = x.new_empty(tiles.num_parts, len(x), weight.shape[0], dtype=torch.float32)
        _launch(x, weight, matrix, None, parts, None, None, tiles, num_row_tiles)
        add_parts(parts, bias, out, gate)
    return out


def multiply_experts(
    x: Tensor, weight: Weight, bias: Tensor | None, assignment: Assignment, gate: Activation | None
) -> Tensor:
    """The product without a gate must be the second since the pairs were sorted: it reads them before it waits."""
    assert assignment.tiles is not None
    matrix = describe(weight, assignment.num_experts)
    out = x.new_empty(assignment.experts.numel(), matrix.NUM_OUTPUTS.value // (2 if gate else 1))
    tiles = _expert_tiles(matrix, assignment.tile_pairs)
    _launch(x, weight, matrix, bias, out, assignment, gate, tiles, len(assignment.tiles))
    return out


def tile_pairs(assignment: Assignment) -> int:
    """Most experts' pairs should fit one tile, even if routing is uneven."""
    mean = assignment.mean_pairs
    return 32 if mean <= 20 else 64 if mean <= 52 else 128


# Both rules were measured on Hopper, as benchmarks/tiles.py does.
def _dense_tiles(card: Card, matrix: Matrix, num_rows: int) -> _Tiles:
    num_inputs = matrix.NUM_INPUTS.value
    num_slices = triton.cdiv(matrix.NUM_OUTPUTS.value, 4 * _STRIP.value)
    is_small = num_inputs <= 4096 and triton.cdiv(num_rows, 64) * num_slices <= card.num_multiprocessors
    rows = 64 if num_rows <= 64 or is_small else 128
    num_tiles = triton.cdiv(num_rows, rows) * num_slices
    num_parts = max(min(card.num_multiprocessors // num_tiles, num_inputs // 512), 1)
    num_stages = 3 if matrix.BITS.value == 8 else 4
    if rows == 128:
        num_wide_tiles = triton.cdiv(num_rows, rows) * triton.cdiv(matrix.NUM_OUTPUTS.value, 6 * _STRIP.value)
        wide_time = _WIDE_TILE_TIME * triton.cdiv(num_wide_tiles, card.num_multiprocessors)
        is_wide = matrix.BITS.value == 4 and wide_time < triton.cdiv(num_tiles, card.num_multiprocessors)
        return _Tiles(rows, 128, num_stages, num_parts, num_strips=6 if is_wide else 4)
    # A second program on a multiprocessor pays only if each program then has a single tile.
    if card.num_multiprocessors < num_tiles <= 2 * card.num_multiprocessors:
        return _Tiles(rows, 128, num_stages, programs_each=2)
    # With fewer stages two programs would fit, and could share a multiprocessor while another stays idle.
    return _Tiles(rows, 128, 5, num_parts)


def _expert_tiles(matrix: Matrix, rows: int) -> _Tiles:
    bits = matrix.BITS.value
    if bits == 16:
        return _Tiles(rows, 128, 4) if rows <= 32 else _Tiles(rows, 64, 4, programs_each=2 if rows == 64 else 1)
    if bits == 4 and rows == 128:
        return _Tiles(rows, 128, 4, num_strips=6)
    return _Tiles(rows, 128, 3 if bits == 8 else 4, programs_each=2 if rows <= 64 else 1)


def _launch(
    x: Tensor,
    weight: Weight,
    matrix: Matrix,
    bias: Tensor | None,
    out: Tensor,
    assignment: Assignment | None,
    gate: Activation | None,
    tiles: _Tiles,
    max_row_tiles: int,
) -> None:
    card = card_of(x.device)
    codes = weight if isinstance(weight, Tensor) else weight.codes.view(torch.int16)
    max_tasks = max_row_tiles * triton.cdiv(matrix.NUM_OUTPUTS.value, tiles.num_strips * _STRIP.value) * tiles.num_parts
    mean_registers = 128 if tiles.num_strips == 6 else 80 if tiles.rows <= 64 else 168
    sorting = (assignment.order, assignment.tiles, assignment.num_tiles) if assignment else (None, None, None)
    _unpacking[(min(max_tasks, tiles.programs_each * card.num_multiprocessors),)](
        x, describe_blocks(codes, _STRIP.value, tiles.step * matrix.BITS.value // 16), matrix, bias, out, len(x),
        tiles.num_parts, *sorting, len(out) // len(x) if assignment else 1, gate, tiles.rows, tiles.step,
        tiles.num_strips, tiles.num_stages, num_warps=4, maxnreg=mean_registers, **card.chaining,
    )  # fmt: skip


class _Work(NamedTuple):
    num_rows: gl.tensor
    num_parts: gl.tensor
    order: gl.tensor  # these three are None without experts
    tiles: gl.tensor
    num_tiles: gl.tensor
    GATE: gl.constexpr
    TILE_ROWS: gl.constexpr
    STEP: gl.constexpr
    NUM_STEPS: gl.constexpr
    NUM_SLICES: gl.constexpr
    NUM_STRIPS: gl.constexpr  # in a slice


class _Ring(NamedTuple):
    codes: gl.shared_memory_descriptor  # a stage has one of these two for each strip
    groups: gl.shared_memory_descriptor
    rows: gl.shared_memory_descriptor  # and one of these for each chunk
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


class _Task(NamedTuple):
    first_output: gl.tensor  # of its expert, in the weight
    slice: gl.tensor
    part: gl.tensor
    first_step: gl.tensor
    end_step: gl.tensor
    first_row: gl.tensor
    num_rows: gl.tensor


@gluon.jit(do_not_specialize=["num_rows", "num_parts"])
def _unpacking(
    x: gl.tensor, codes: tma.tensor_descriptor, weight: Matrix, bias: gl.tensor, out: gl.tensor, num_rows: int,
    num_parts: int, order: gl.tensor, tiles: gl.tensor, num_tiles: gl.tensor, PAIRS_PER_ROW: gl.constexpr,
    GATE: gl.constexpr, TILE_ROWS: gl.constexpr, STEP: gl.constexpr, NUM_STRIPS: gl.constexpr,
    NUM_STAGES: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    NUM_STEPS: gl.constexpr = triton.cdiv(weight.NUM_INPUTS, STEP)
    NUM_SLICES: gl.constexpr = triton.cdiv(weight.NUM_OUTPUTS, _STRIP * NUM_STRIPS)
    _assign_warps(
        # A variable would not keep its constants constant.
        _Work(num_rows, num_parts, order, tiles, num_tiles, GATE, TILE_ROWS, STEP, NUM_STEPS, NUM_SLICES, NUM_STRIPS),
        x, codes, weight, bias, out, PAIRS_PER_ROW, NUM_STAGES, CHAINED,
    )  # fmt: skip


@gluon.jit
def _assign_warps(
    work: _Work, x: gl.tensor, codes: tma.tensor_descriptor, weight: Matrix, bias: gl.tensor, out: gl.tensor,
    PAIRS_PER_ROW: gl.constexpr, NUM_STAGES: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    IS_SMALL: gl.constexpr = work.TILE_ROWS <= 64  # then two programs fit a multiprocessor
    SPAN: gl.constexpr = min(weight.GROUP_SIZE & -weight.GROUP_SIZE, work.STEP)
    group_type: gl.constexpr = gl.int32 if weight.codes.dtype.element_ty == gl.int32 else gl.float32
    STRIPS: gl.constexpr = NUM_STAGES * work.NUM_STRIPS
    CHUNKS: gl.constexpr = NUM_STAGES * work.STEP // _CHUNK
    ring = _Ring(
        gl.allocate_shared_memory(codes.dtype, [STRIPS, _STRIP, codes.block_type.shape[1]], codes.layout),
        gl.allocate_shared_memory(
            group_type, [STRIPS, _STRIP, work.STEP // SPAN], gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
        ),
        gl.allocate_shared_memory(x.dtype.element_ty, [CHUNKS, work.TILE_ROWS, _CHUNK], gl.NVMMASharedLayout(128, 16)),
        new_barriers(NUM_STAGES, 1 + 32 + 32 * _ROW_WARPS),
        new_barriers(NUM_STAGES, work.NUM_STRIPS // 2),
    )
    hopper.fence_async_shared()
    # Otherwise only the rows wait for the kernel before this one, and the first weights travel while it runs.
    IS_NEWLY_SORTED: gl.constexpr = work.order is not None and work.GATE is not None
    await_inputs(CHAINED and IS_NEWLY_SORTED)
    ROWS_WAIT: gl.constexpr = CHAINED and not IS_NEWLY_SORTED
    if work.NUM_STRIPS == 4:
        gl.warp_specialize(
            [
                (_multiply_tiles, (0, work, ring, weight, bias, out)),
                (_multiply_tiles, (1, work, ring, weight, bias, out)),
                (_copy_rows, (work, ring, x, weight.NUM_INPUTS, PAIRS_PER_ROW, ROWS_WAIT)),
                (_copy_weights, (work, ring, codes, weight)),
            ],
            worker_num_warps=[4, _ROW_WARPS, 1],
            worker_num_regs=[96, 48, 48] if IS_SMALL else [200, 96, 96],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply_tiles, (0, work, ring, weight, bias, out)),
                (_multiply_tiles, (1, work, ring, weight, bias, out)),
                (_multiply_tiles, (2, work, ring, weight, bias, out)),
                (_copy_rows, (work, ring, x, weight.NUM_INPUTS, PAIRS_PER_ROW, ROWS_WAIT)),
                (_copy_weights, (work, ring, codes, weight)),
            ],
            worker_num_warps=[4, 4, _ROW_WARPS, 1],
            worker_num_regs=[144, 144, 80, 80],
        )


@gluon.jit
def _num_row_tiles(work: _Work) -> gl.tensor:
    return gl.cdiv(work.num_rows, work.TILE_ROWS) if work.tiles is None else gl.load(work.num_tiles)


@gluon.jit
def _read_task(work: _Work, index: int, num_row_tiles: int, NUM_OUTPUTS: gl.constexpr) -> _Task:
    tile, own_slice = in_bands(index // work.num_parts, num_row_tiles, work.NUM_SLICES)
    if work.tiles is None:
        expert = tile * 0
        first_row = tile * work.TILE_ROWS
        num_rows = work.num_rows - first_row
    else:
        expert = gl.load(work.tiles + tile * 3)
        first_row = gl.load(work.tiles + tile * 3 + 1)
        num_rows = gl.load(work.tiles + tile * 3 + 2)
    part = index % work.num_parts
    first_step = part * work.NUM_STEPS // work.num_parts
    end_step = (part + 1) * work.NUM_STEPS // work.num_parts
    return _Task(expert * NUM_OUTPUTS, own_slice, part, first_step, end_step, first_row, num_rows)


@gluon.jit
def _strip_start(work: _Work, task: _Task, STRIP: gl.constexpr, NUM_OUTPUTS: gl.constexpr) -> gl.tensor:
    if work.GATE is None:
        start = (task.slice * work.NUM_STRIPS + STRIP) * _STRIP
    else:
        start = (task.slice * (work.NUM_STRIPS // 2) + STRIP // 2) * _STRIP + STRIP % 2 * (NUM_OUTPUTS // 2)
    return start


@gluon.jit
def _find_pairs(work: _Work, task: _Task, lane: gl.tensor) -> gl.tensor:
    row = task.first_row + lane
    return row if work.order is None else gl.load(work.order + row, lane < task.num_rows, other=0)


@gluon.jit
def _copy_weights(work: _Work, ring: _Ring, codes: tma.tensor_descriptor, weight: Matrix) -> None:
    NUM_GROUPS: gl.constexpr = ring.groups.shape[2]
    LANES: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 1], [0, 1])
    lane = gl.arange(0, _STRIP, gl.SliceLayout(1, LANES))[:, None]
    group_start = gl.arange(0, NUM_GROUPS, gl.SliceLayout(0, LANES))[None, :] * (work.STEP // NUM_GROUPS)
    num_row_tiles = _num_row_tiles(work)
    turn = 0
    for index in range(gl.program_id(0), num_row_tiles * work.NUM_SLICES * work.num_parts, gl.num_programs(0)):
        task = _read_task(work, index, num_row_tiles, weight.NUM_OUTPUTS)
        for step in range(task.first_step, task.end_step):
            await_freed(ring.freed, turn)
            arrival = stage_of(ring.filled, turn)
            mbarrier.expect(arrival, work.NUM_STRIPS * codes.block_type.nbytes)
            first_strip = stage_index(ring.filled, turn) * work.NUM_STRIPS
            for strip in gl.static_range(work.NUM_STRIPS):
                start = task.first_output + _strip_start(work, task, strip, weight.NUM_OUTPUTS)
                place = [start, step * codes.block_type.shape[1]]
                bulk_load(codes, place, arrival, ring.codes.index(first_strip + strip))
            if weight.SCALES_EARLY:
                column = gl.minimum(step * work.STEP + group_start, weight.NUM_INPUTS - 1)
                for strip in gl.static_range(work.NUM_STRIPS):
                    output = gl.minimum(
                        _strip_start(work, task, strip, weight.NUM_OUTPUTS) + lane, weight.NUM_OUTPUTS - 1
                    )
                    scales = find_scales(weight, task.first_output + output, column)
                    async_load(ring.groups.index(first_strip + strip), scales)
            hopper.async_copy.mbarrier_arrive(arrival, increment_count=False)
            turn += 1
    hopper.async_copy.commit_group()
    hopper.async_copy.wait_group(0)


@gluon.jit
def _copy_rows(
    work: _Work, ring: _Ring, x: gl.tensor, NUM_INPUTS: gl.constexpr, PAIRS_PER_ROW: gl.constexpr, WAITS: gl.constexpr
) -> None:
    COPIES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    NUM_CHUNKS: gl.constexpr = work.STEP // _CHUNK
    lane = gl.arange(0, work.TILE_ROWS, gl.SliceLayout(1, COPIES))[:, None]
    column = gl.arange(0, _CHUNK, gl.SliceLayout(0, COPIES))[None, :]
    num_row_tiles = _num_row_tiles(work)
    await_inputs(WAITS)
    turn = 0
    for index in range(gl.program_id(0), num_row_tiles * work.NUM_SLICES * work.num_parts, gl.num_programs(0)):
        task = _read_task(work, index, num_row_tiles, 0)
        row = (_find_pairs(work, task, lane) // PAIRS_PER_ROW).to(gl.uint32)
        for step in range(task.first_step, task.end_step):
            await_freed(ring.freed, turn)
            for chunk in gl.static_range(NUM_CHUNKS):
                start = step * work.STEP + chunk * _CHUNK
                inside = lane < task.num_rows
                if NUM_INPUTS % work.STEP:
                    inside &= start + column < NUM_INPUTS
                source = x + start + column + row.to(gl.int64) * NUM_INPUTS
                async_load(ring.rows.index(stage_index(ring.filled, turn) * NUM_CHUNKS + chunk), source, inside)
            hopper.async_copy.mbarrier_arrive(stage_of(ring.filled, turn), increment_count=False)
            turn += 1
    hopper.async_copy.commit_group()
    hopper.async_copy.wait_group(0)


@gluon.jit
def _multiply_tiles(
    OWN: gl.constexpr, work: _Work, ring: _Ring, weight: Matrix, bias: gl.tensor, out: gl.tensor
) -> None:
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, work.TILE_ROWS, 16])
    NUM_CHUNKS: gl.constexpr = work.STEP // _CHUNK
    num_row_tiles = _num_row_tiles(work)
    turn = 0
    for index in range(gl.program_id(0), num_row_tiles * work.NUM_SLICES * work.num_parts, gl.num_programs(0)):
        task = _read_task(work, index, num_row_tiles, weight.NUM_OUTPUTS)
        total = gl.zeros((2 * _STRIP, work.TILE_ROWS), gl.float32, SUMS)
        # What the end needs is loaded now, so that it is there by then.
        STORES: gl.constexpr = gl.BlockedLayout([8, 1], [4, 8], [1, 4], [0, 1])
        lane = gl.arange(0, work.TILE_ROWS, gl.SliceLayout(0, STORES))[None, :]
        row = task.part * work.num_rows + _find_pairs(work, task, lane)
        own = gl.arange(0, 2 * _STRIP, gl.SliceLayout(1, SUMS))[:, None]
        first_strip = _strip_start(work, task, 2 * OWN, weight.NUM_OUTPUTS)
        second_strip = _strip_start(work, task, 2 * OWN + 1, weight.NUM_OUTPUTS)
        own = gl.where(own // 8 % 2 == 0, first_strip, second_strip) + own // 16 * 8 + own % 8
        own = gl.minimum(own, weight.NUM_OUTPUTS - 1)
        offset = 0.0 if bias is None else gl.load(bias + task.first_output + own).to(gl.float32)
        last_scale = 1.0
        if weight.output_scales is not None:
            last_scale = gl.load(weight.output_scales + task.first_output + own)
        elif weight.BITS != 16 and not weight.SCALES_EARLY:
            last_scale = gl.load(find_scales(weight, task.first_output + own, own * 0))

        for _ in range(task.first_step, task.end_step):
            await_filled(ring.filled, turn)
            stage = stage_index(ring.filled, turn)
            in_use: gl.tuple = ()  # registers that the tensor cores read until the wait
            for chunk in gl.static_range(NUM_CHUNKS):
                weights = _unpack_chunk(ring, stage * work.NUM_STRIPS + 2 * OWN, chunk, weight, SUMS)
                rows = ring.rows.index(stage * NUM_CHUNKS + chunk).permute((1, 0))
                total = hopper.warpgroup_mma(weights, rows, total, is_async=True)
                in_use += (weights,)
            in_use += (total,)
            total = hopper.warpgroup_mma_wait(0, deps=in_use)[NUM_CHUNKS]
            release(ring.freed, turn)
            turn += 1

        total = total * last_scale + offset
        firsts, seconds = total.reshape(4, 2, 8, work.TILE_ROWS).permute(0, 2, 3, 1).split()
        if work.GATE is None:
            _store(firsts, out, row, lane < task.num_rows, first_strip, weight.NUM_OUTPUTS)
            _store(seconds, out, row, lane < task.num_rows, second_strip, weight.NUM_OUTPUTS)
        else:
            result = gated(firsts, seconds, work.GATE)
            _store(result, out, row, lane < task.num_rows, first_strip, weight.NUM_OUTPUTS // 2)


@gluon.jit
def _store(
    strip: gl.tensor, out: gl.tensor, row: gl.tensor, is_real: gl.tensor, start: int, WIDTH: gl.constexpr
) -> None:
    STORES: gl.constexpr = row.type.layout
    result = gl.convert_layout(strip.to(out.dtype.element_ty).reshape(_STRIP, row.shape[1]), STORES)
    output = gl.multiple_of(start, _STRIP) + gl.arange(0, _STRIP, gl.SliceLayout(1, STORES))[:, None]
    gl.store(out + row.to(gl.int64) * WIDTH + output, result, is_real & (output < WIDTH))


@gluon.jit
def _unpack_chunk(ring: _Ring, strip: int, CHUNK: gl.constexpr, weight: Matrix, SUMS: gl.constexpr) -> gl.tensor:
    """Eight outputs of one strip alternate with eight of the other, so that a thread has the same place in both."""
    both = gl.join(_unpack_strip(ring, strip, CHUNK, weight), _unpack_strip(ring, strip + 1, CHUNK, weight))
    weights = both.reshape(4, 8, _CHUNK, 2).permute(0, 3, 1, 2).reshape(2 * _STRIP, _CHUNK)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def _unpack_strip(ring: _Ring, strip: int, CHUNK: gl.constexpr, weight: Matrix) -> gl.tensor:
    dtype: gl.constexpr = ring.rows.dtype
    IS_INTEGER: gl.constexpr = weight.codes.dtype.element_ty == gl.int32
    HALVES: gl.constexpr = _CHUNK * weight.BITS // 16
    # A thread needs pairs of neighbouring inputs. FP8 has a pair in one half; the rest have pairs of halves.
    HELD: gl.constexpr = gl.BlockedLayout([1, 1 if weight.BITS == 8 and not IS_INTEGER else 2], [8, 4], [4, 1], [1, 0])
    halves = ring.codes.index(strip).slice(CHUNK * HALVES, HALVES, dim=1).load(HELD)
    if weight.BITS == 16:
        weights = halves
    else:
        SPAN: gl.constexpr = ring.codes.shape[2] * 16 // weight.BITS // ring.groups.shape[2]
        NUM_GROUPS: gl.constexpr = max(_CHUNK // SPAN, 1)
        groups = ring.groups.index(strip).slice(CHUNK * _CHUNK // SPAN, NUM_GROUPS, dim=1)
        halves = halves.reshape(_STRIP, NUM_GROUPS, HALVES // NUM_GROUPS)
        if weight.output_scales is not None:
            run = (CHUNK * HALVES + gl.arange(0, HALVES, gl.SliceLayout(0, HELD))[None, :]) >> 3
            run = (gl.zeros((_STRIP, HALVES), gl.int32, HELD) + run).reshape(halves.shape)
            fields = unpack_fp4(halves, _load_groups(groups, halves), run, weight.GROUP_SIZE, dtype)
            weights = fields.reshape(_STRIP, HALVES // 8, 8, 4).permute(0, 1, 3, 2)
        elif IS_INTEGER:
            scale, zero = scale_and_zero(_load_groups(groups, halves), dtype)
            fields = unpack_fields(halves, zero, scale, weight.BITS, dtype)
            weights = fields.reshape(_STRIP, HALVES // 8, 8, 16 // weight.BITS).permute(0, 1, 3, 2)
        else:
            scale = _load_groups(groups, halves) if weight.SCALES_EARLY else gl.to_tensor(1.0)
            weights = _unpack_floats(halves, scale, dtype)
        weights = weights.reshape(_STRIP, _CHUNK)
    return weights


@gluon.jit
def _load_groups(groups: gl.shared_memory_descriptor, grouped: gl.tensor) -> gl.tensor:
    """Give each thread the scales of what it holds."""
    return groups.load(gl.SliceLayout(2, grouped.type.layout))[:, :, None]


@gluon.jit
def _unpack_floats(halves: gl.tensor, scale: gl.tensor, half: gl.constexpr) -> gl.tensor:
    """Move the bits of each half's two FP8 codes, as `shrunk_floats` does, and scale them."""
    SHIFT: gl.constexpr = half.fp_mantissa_width - 3
    MASK: gl.constexpr = (0x8000 | 0x7F << SHIFT) * 0x10001
    MOVE: gl.constexpr = f"prmt.b32 r, $2, 0, 0x9180; shl.b32 r, r, {SHIFT}; and.b32 r, r, {MASK};"
    TYPE: gl.constexpr = "bf16x2" if half == gl.bfloat16 else "f16x2"
    PAIR: gl.constexpr = f"{{ .reg .b32 r; {MOVE} mul.{TYPE} r, r, $3; mov.b32 {{$0, $1}}, r; }}"
    words = halves.to(gl.uint16, bitcast=True).to(gl.uint32)
    factors = (scale * growth(half)).to(half).to(gl.uint16, bitcast=True).to(gl.uint32) * 0x10001
    low, high = gl.inline_asm_elementwise(
        PAIR, "=h,=h,r,r", [words, factors], (gl.int16, gl.int16), is_pure=True, pack=1
    )
    return gl.join(low, high).to(half, bitcast=True)
