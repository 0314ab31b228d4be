"""Products of dozens of rows with a weight, or with each expert's, on Hopper, with both sides in FP8.

The weights are the tensor cores' wide operand, and no thread touches them: one warp starts bulk copies into a ring of
stages, where the tensor cores read them. Two warps copy the rows, and the rest multiply and scale, one group of inputs
at a time. With a gate, a tile has two halves of outputs: the gates, and what they multiply. This is Gluon, which
Triton's interpreter cannot run.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of, constants
from tokenmill.kernels.gpu.layers import gated
from tokenmill.kernels.gpu.rings import (
    await_filled,
    await_freed,
    describe_blocks,
    new_barriers,
    release,
    stage_index,
    stage_of,
)
from tokenmill.kernels.gpu.rounding import GROUP, Rounded, scale_for
from tokenmill.kernels.gpu.sorting import find_pairs
from tokenmill.kernels.gpu.unpacking import Matrix, describe, find_scales
from tokenmill.kernels.gpu.versions import async_load, bulk_load
from tokenmill.kernels.routing import Assignment
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import Weight

_ROW_WARPS = gl.constexpr(2)  # that copy rows


class _Tiles(NamedTuple):
    rows: int
    outputs: int  # in each half
    groups: int  # of inputs, in a stage
    num_stages: int
    num_warps: int  # that multiply
    programs_each: int = 1  # that a multiprocessor gets


class _Work(NamedTuple):
    """What all warps need to find their program's tasks. A task is a tile of rows by a slice of outputs."""

    num_rows: gl.tensor  # of the result
    order: gl.tensor  # these three are None without experts
    tiles: gl.tensor
    num_tiles: gl.tensor
    WIDTH: gl.constexpr  # of the result
    NUM_HALVES: gl.constexpr
    NUM_SLICES: gl.constexpr
    NUM_STEPS: gl.constexpr
    TILE_ROWS: gl.constexpr
    TILE_OUTPUTS: gl.constexpr
    GROUPS: gl.constexpr


class _Task(NamedTuple):
    first_row: gl.tensor
    num_rows: gl.tensor
    first_output: gl.tensor
    first_weight: gl.tensor  # the weight's row for that output


class _Ring(NamedTuple):
    codes: gl.shared_memory_descriptor  # a stage has one of these two for each group and half
    block_scales: gl.shared_memory_descriptor
    rows: gl.shared_memory_descriptor  # and one of these two for each group
    row_scales: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


def multiply(
    x: Rounded,
    weight: Weight,
    out: Tensor | Rounded,
    gate: Activation | None = None,
    assignment: Assignment | None = None,
    bias: Tensor | None = None,
) -> None:
    """Write the product or, rounded, its gated activation. An assignment must be sorted, at least two kernels ago."""
    card = card_of(x.codes.device)
    matrix = describe(weight, assignment.num_experts if assignment else 1)
    outputs, output_scales = out if isinstance(out, Rounded) else (out, None)
    num_rows, width = outputs.shape
    if assignment:
        assert assignment.tiles is not None
        tiles = _expert_tiles(assignment.tile_pairs, gate is not None)
        max_row_tiles = len(assignment.tiles)
    else:
        tiles = _dense_tiles(card, num_rows, width, gate is not None)
        max_row_tiles = triton.cdiv(num_rows, tiles.rows)
    num_slices = triton.cdiv(width, tiles.outputs)
    num_steps = triton.cdiv(weight.shape[1], GROUP.value * tiles.groups)
    sorting = (assignment.order, assignment.tiles, assignment.num_tiles) if assignment else (None, None, None)
    sizes = constants(width, 2 if gate else 1, num_slices, num_steps, tiles.rows, tiles.outputs, tiles.groups)
    _slim[(min(max_row_tiles * num_slices, tiles.programs_each * card.num_multiprocessors),)](
        *x, len(x.codes), describe_blocks(matrix.codes, tiles.outputs, GROUP.value), matrix, bias, outputs,
        output_scales, num_rows, *sorting, sizes, num_rows // len(x.codes) if assignment else 1, gate, tiles.num_stages,
        num_warps=tiles.num_warps, maxnreg=_mean_registers(tiles, gate is not None), **card.chaining,
    )  # fmt: skip


def tile_pairs(assignment: Assignment) -> int:
    """Most experts' pairs should fit one tile, even if routing is uneven."""
    mean = assignment.mean_pairs
    return 16 if mean <= 10 else 32 if mean <= 24 else 64


def suits_gate(x: Tensor, gate_and_up: Weight) -> bool:
    """A gated tile has a whole group of outputs to round, so only a wide weight gives the card enough of them."""
    num_tiles = gate_and_up.shape[0] / (2 * GROUP.value)
    return num_tiles >= 0.7 * card_of(x.device).num_multiprocessors


# Both rules were measured on an H200, as benchmarks/tiles.py does.
def _dense_tiles(card: Card, num_rows: int, width: int, is_gated: bool) -> _Tiles:
    """A multiprocessor loads only about 80 GB/s, so take the smallest tile of which each gets at most one."""

    def share_of_card(tile_rows: int, tile_outputs: int) -> float:
        return triton.cdiv(num_rows, tile_rows) * triton.cdiv(width, tile_outputs) / card.num_multiprocessors

    if not is_gated:
        if share_of_card(16, 64) <= 0.75:
            return _Tiles(16, 64, 4, 5, 4)
        if share_of_card(32, 64) <= 1:
            return _Tiles(32, 64, 4, 4, 4)
        if share_of_card(64, 64) <= 1:
            return _Tiles(64, 64, 2, 6, 4)
    return _tall_tiles(32 if num_rows <= 32 else 64, is_gated)


def _expert_tiles(rows: int, is_gated: bool) -> _Tiles:
    """The second product's tasks are short. Two programs on a multiprocessor hide each other's ends."""
    return _tall_tiles(rows, is_gated) if is_gated or rows == 64 else _Tiles(rows, 128, 2, 2, 4, programs_each=2)


def _tall_tiles(rows: int, is_gated: bool) -> _Tiles:
    if not is_gated:
        return _Tiles(rows, 128, 2, 4, 8)
    return _Tiles(rows, 128, 1, 5, 8) if rows == 64 else _Tiles(rows, 128, 2, 2, 8)


def _mean_registers(tiles: _Tiles, is_gated: bool) -> int:
    """If some are left over, the next kernel can start beside this one."""
    if tiles.programs_each == 2:
        return 96
    return 168 if tiles.num_warps == 4 or (is_gated and tiles.rows == 64) else 128


@gluon.jit(do_not_specialize=["num_input_rows", "num_rows"])
def _slim(
    x: gl.tensor, input_scales: gl.tensor, num_input_rows: int, codes: tma.tensor_descriptor, weight: Matrix,
    bias: gl.tensor, out: gl.tensor, output_scales: gl.tensor, num_rows: int, order: gl.tensor, tiles: gl.tensor,
    num_tiles: gl.tensor, sizes: gl.tuple, PAIRS_PER_ROW: gl.constexpr, GATE: gl.constexpr, NUM_STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    _assign_warps(
        _Work(num_rows, order, tiles, num_tiles, *sizes),  # a variable would not keep its constants constant
        x, input_scales, num_input_rows, codes, weight, bias, out, output_scales, PAIRS_PER_ROW, GATE, NUM_STAGES,
        CHAINED,
    )  # fmt: skip


@gluon.jit
def _assign_warps(
    work: _Work, x: gl.tensor, input_scales: gl.tensor, num_input_rows: int, codes: tma.tensor_descriptor,
    weight: Matrix, bias: gl.tensor, out: gl.tensor, output_scales: gl.tensor, PAIRS_PER_ROW: gl.constexpr,
    GATE: gl.constexpr, NUM_STAGES: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Only the rows wait for the kernel before this one, so the first weights travel while it runs."""
    SLOTS: gl.constexpr = NUM_STAGES * work.GROUPS
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = _Ring(
        gl.allocate_shared_memory(codes.dtype, [SLOTS * work.NUM_HALVES, work.TILE_OUTPUTS, GROUP], codes.layout),
        gl.allocate_shared_memory(gl.float32, [SLOTS * work.NUM_HALVES, 1], PLAIN),
        gl.allocate_shared_memory(codes.dtype, [SLOTS, work.TILE_ROWS, GROUP], codes.layout),
        gl.allocate_shared_memory(gl.float32, [SLOTS, work.TILE_ROWS], PLAIN),
        new_barriers(NUM_STAGES, 1 + 32 + 32 * _ROW_WARPS),
        new_barriers(NUM_STAGES, 1),
    )
    hopper.fence_async_shared()
    COPY_REGISTERS: gl.constexpr = 48 if work.TILE_ROWS <= 32 else 72
    gl.warp_specialize(
        [
            (_multiply_tiles, (work, ring, weight, bias, out, output_scales, GATE)),
            (_copy_rows, (work, ring, x, input_scales, num_input_rows, weight.NUM_INPUTS, PAIRS_PER_ROW, CHAINED)),
            (_copy_weights, (work, ring, codes, weight)),
        ],
        worker_num_warps=[_ROW_WARPS, 1],
        worker_num_regs=[COPY_REGISTERS, COPY_REGISTERS],
    )


@gluon.jit
def _num_tasks(work: _Work) -> gl.tensor:
    num_row_tiles = gl.cdiv(work.num_rows, work.TILE_ROWS) if work.tiles is None else gl.load(work.num_tiles)
    return num_row_tiles * work.NUM_SLICES


@gluon.jit
def _read_task(work: _Work, index: int) -> _Task:
    if work.tiles is None:  # neighbouring programs read the same weights
        num_row_tiles = gl.cdiv(work.num_rows, work.TILE_ROWS)
        first_row = index % num_row_tiles * work.TILE_ROWS
        first_output = index // num_row_tiles * work.TILE_OUTPUTS
        task = _Task(first_row, work.num_rows - first_row, first_output, first_output)
    else:
        tile = work.tiles + index // work.NUM_SLICES * 3
        first_output = index % work.NUM_SLICES * work.TILE_OUTPUTS
        first_weight = gl.load(tile) * work.NUM_HALVES * work.WIDTH + first_output
        task = _Task(gl.load(tile + 1), gl.load(tile + 2), first_output, first_weight)
    return task


@gluon.jit
def _copy_weights(work: _Work, ring: _Ring, codes: tma.tensor_descriptor, weight: Matrix) -> None:
    BLOCKS: gl.constexpr = work.GROUPS * work.NUM_HALVES
    lane = gl.arange(0, 1, gl.BlockedLayout([1], [32], [1], [0]))
    turn = 0
    for index in range(gl.program_id(0), _num_tasks(work), gl.num_programs(0)):
        task = _read_task(work, index)
        for step in range(work.NUM_STEPS):
            await_freed(ring.freed, turn)
            arrival = stage_of(ring.filled, turn)
            mbarrier.expect(arrival, BLOCKS * codes.block_type.nbytes)
            for block in gl.static_range(BLOCKS):
                slot = stage_index(ring.filled, turn) * BLOCKS + block
                row = task.first_weight + block % work.NUM_HALVES * work.WIDTH
                column = (step * work.GROUPS + block // work.NUM_HALVES) * GROUP
                bulk_load(codes, [row, column], arrival, ring.codes.index(slot))
                if weight.BLOCK_HEIGHT > 1:
                    scale = find_scales(weight, row, column + lane)
                    async_load(ring.block_scales.index(slot), scale, column + lane < weight.NUM_INPUTS)
            async_copy.mbarrier_arrive(arrival, increment_count=False)
            turn += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _copy_rows(
    work: _Work, ring: _Ring, x: gl.tensor, scales: gl.tensor, num_input_rows: int, NUM_INPUTS: gl.constexpr,
    PAIRS_PER_ROW: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    COPIES: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [_ROW_WARPS, 1], [1, 0])
    lane = gl.arange(0, work.TILE_ROWS, gl.SliceLayout(1, COPIES))[:, None]
    column = gl.arange(0, GROUP, gl.SliceLayout(0, COPIES))[None, :]
    scale_lane = gl.arange(0, work.TILE_ROWS, gl.BlockedLayout([1], [32], [_ROW_WARPS], [0]))
    num_tasks = _num_tasks(work)
    await_inputs(CHAINED)
    turn = 0
    for index in range(gl.program_id(0), num_tasks, gl.num_programs(0)):
        task = _read_task(work, index)
        source = x + find_pairs(work.order, task.first_row, lane, task.num_rows) // PAIRS_PER_ROW * NUM_INPUTS + column
        scale_source = scales + find_pairs(work.order, task.first_row, scale_lane, task.num_rows) // PAIRS_PER_ROW
        for step in range(work.NUM_STEPS):
            await_freed(ring.freed, turn)
            for offset in gl.static_range(work.GROUPS):
                slot = stage_index(ring.filled, turn) * work.GROUPS + offset
                group = step * work.GROUPS + offset
                inside = (lane < task.num_rows) & (group * GROUP + column < NUM_INPUTS)
                async_load(ring.rows.index(slot), source + group * GROUP, inside)
                has_scale = (scale_lane < task.num_rows) & (group * GROUP < NUM_INPUTS)
                async_load(ring.row_scales.index(slot), scale_source + group * num_input_rows, has_scale)
            async_copy.mbarrier_arrive(stage_of(ring.filled, turn), increment_count=False)
            turn += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _multiply_tiles(
    work: _Work, ring: _Ring, weight: Matrix, bias: gl.tensor, out: gl.tensor, output_scales: gl.tensor,
    GATE: gl.constexpr,
) -> None:  # fmt: skip
    HEIGHT: gl.constexpr = work.TILE_OUTPUTS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, work.TILE_ROWS, 32])
    STORES: gl.constexpr = gl.BlockedLayout([8, 1], [HEIGHT // 8, 256 // HEIGHT], [1, gl.num_warps()], [0, 1])
    own = gl.arange(0, HEIGHT, gl.SliceLayout(1, SUMS))[:, None]
    lane = gl.arange(0, work.TILE_ROWS, gl.SliceLayout(0, STORES))[None, :]
    turn = 0
    for index in range(gl.program_id(0), _num_tasks(work), gl.num_programs(0)):
        task = _read_task(work, index)
        # What the end needs is loaded now, so that it is there by then.
        row = find_pairs(work.order, task.first_row, lane, task.num_rows)
        exists = task.first_output + own < work.WIDTH
        low_scale = _load_output_scales(weight, task.first_weight + own, exists)
        high_scale = _load_output_scales(weight, task.first_weight + work.WIDTH + own, exists & (GATE is not None))
        offset = 0.0 if bias is None else gl.load(bias + task.first_weight + own, exists, other=0).to(gl.float32)

        lows = gl.zeros((HEIGHT, work.TILE_ROWS), gl.float32, SUMS)
        highs = lows
        for _ in range(work.NUM_STEPS):
            await_filled(ring.filled, turn)
            lows, highs = _add_stage(work, ring, stage_index(ring.filled, turn), weight.BLOCK_HEIGHT > 1, lows, highs)
            release(ring.freed, turn)
            turn += 1

        result = lows * low_scale + offset
        if GATE is not None:
            result = gated(result, highs * high_scale, GATE)
            scale = scale_for(gl.max(gl.abs(result), 0, keep_dims=True))
            scale_place = output_scales + task.first_output // GROUP * work.num_rows + row
            gl.store(scale_place, gl.convert_layout(scale, STORES), lane < task.num_rows)
            result *= 1 / scale
        output = task.first_output + gl.arange(0, HEIGHT, gl.SliceLayout(1, STORES))[:, None]
        narrowed = gl.convert_layout(result.to(out.dtype.element_ty), STORES)
        gl.store(out + row * work.WIDTH + output, narrowed, (lane < task.num_rows) & (output < work.WIDTH))


@gluon.jit
def _add_stage(
    work: _Work, ring: _Ring, stage: int, HAS_BLOCK_SCALES: gl.constexpr, lows: gl.tensor, highs: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """All of a stage's products are queued at once, and each is scaled while the later ones run."""
    BLOCKS: gl.constexpr = work.GROUPS * work.NUM_HALVES
    BY_ROW: gl.constexpr = gl.SliceLayout(0, lows.type.layout)
    products: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        codes = ring.codes.index(stage * BLOCKS + block)
        rows = ring.rows.index(stage * work.GROUPS + block // work.NUM_HALVES).permute((1, 0))
        products += (hopper.warpgroup_mma(codes, rows, gl.zeros_like(lows), use_acc=False, is_async=True),)
    for block in gl.static_range(BLOCKS):
        scale = ring.row_scales.index(stage * work.GROUPS + block // work.NUM_HALVES).load(BY_ROW)
        if HAS_BLOCK_SCALES:
            scale *= ring.block_scales.index(stage * BLOCKS + block).load(BY_ROW)
        product = hopper.warpgroup_mma_wait(BLOCKS - 1 - block, deps=[products[block]])
        if block % work.NUM_HALVES == 0:
            lows += product * scale[None, :]
        else:
            highs += product * scale[None, :]
    return lows, highs


@gluon.jit
def _load_output_scales(weight: Matrix, row: gl.tensor, exists: gl.tensor) -> gl.tensor:
    """Where each output has a scale of its own, that is applied at the end."""
    scale = gl.to_tensor(1.0)
    if weight.BLOCK_HEIGHT == 1:
        scale = gl.load(find_scales(weight, row, row * 0), exists, other=0)
    return scale
