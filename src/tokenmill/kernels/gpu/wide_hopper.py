"""Products of many rows with a weight, or with each expert's, on Hopper: in 16 bits, or with both sides in FP8.

A program stays on its multiprocessor and takes tile after tile. One warp starts bulk copies into a ring of stages. Two
groups of four warps multiply, each half of the tile's rows. A tile has two halves of outputs too: with a gate, the
gates and what they multiply. This is Gluon, which Triton's interpreter cannot run.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.layers import gated
from tokenmill.kernels.gpu.rings import (
    await_filled,
    await_freed,
    describe_blocks,
    in_bands,
    new_barriers,
    release,
    stage_of,
)
from tokenmill.kernels.gpu.rounding import Rounded, scale_for
from tokenmill.kernels.gpu.sorting import Placement
from tokenmill.kernels.gpu.unpacking import Matrix, describe
from tokenmill.kernels.gpu.versions import barrier, bulk_load, bulk_store
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import Weight

TILE_ROWS = gl.constexpr(128)
_OWN_ROWS = gl.constexpr(64)  # of a group of warps
_HALF = gl.constexpr(128)  # of a tile's outputs
_STEP_BYTES = 128  # of each row
_NUM_STAGES = gl.constexpr(4)


def multiply(
    x: Tensor | Rounded,
    weight: Weight,
    out: Tensor | Rounded,
    gate: Activation | None = None,
    placement: Placement | None = None,
    num_experts: int = 1,
) -> None:
    """Write the product or its gated activation. Only the latter can be rounded."""
    inputs, input_scales = x if isinstance(x, Rounded) else (x, None)
    outputs, output_scales = out if isinstance(out, Rounded) else (out, None)
    card = card_of(inputs.device)
    matrix = describe(weight, num_experts)
    step = _STEP_BYTES // inputs.itemsize
    num_tiles = triton.cdiv(len(inputs), TILE_ROWS.value) * triton.cdiv(matrix.NUM_OUTPUTS.value, 2 * _HALF.value)
    scale_blocks = None if input_scales is None else describe_blocks(input_scales.view(-1), _OWN_ROWS.value)
    _wide[(min(num_tiles, card.num_multiprocessors),)](
        describe_blocks(inputs, TILE_ROWS.value, step), describe_blocks(matrix.codes, _HALF.value, step),
        describe_blocks(outputs, _OWN_ROWS.value, _HALF.value), scale_blocks, matrix, output_scales,
        placement and placement.tile_experts, placement and placement.num_tiles, len(inputs), gate,
        num_warps=4, **card.chaining,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["num_rows"])
def _wide(
    inputs: tma.tensor_descriptor, codes: tma.tensor_descriptor, outputs: tma.tensor_descriptor,
    input_scales: tma.tensor_descriptor, weight: Matrix, output_scales: gl.tensor, tile_experts: gl.tensor,
    num_placed: gl.tensor, num_rows: int, GATE: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    STEP: gl.constexpr = inputs.block_type.shape[1]
    rows = gl.allocate_shared_memory(inputs.dtype, [_NUM_STAGES, TILE_ROWS, STEP], inputs.layout)
    lows = gl.allocate_shared_memory(codes.dtype, [_NUM_STAGES, _HALF, STEP], codes.layout)
    highs = gl.allocate_shared_memory(codes.dtype, [_NUM_STAGES, _HALF, STEP], codes.layout)
    results = gl.allocate_shared_memory(outputs.dtype, [2, _OWN_ROWS, _HALF], outputs.layout)
    if input_scales is None:
        scales: gl.constexpr = None
    else:
        scales = gl.allocate_shared_memory(gl.float32, [2 * _NUM_STAGES, _OWN_ROWS], input_scales.layout)
    ring = rows, lows, highs, new_barriers(_NUM_STAGES, 1), new_barriers(_NUM_STAGES, 2)
    hopper.fence_async_shared()
    await_inputs(CHAINED)
    num_row_tiles = gl.cdiv(num_rows, TILE_ROWS) if num_placed is None else gl.load(num_placed)
    work = tile_experts, num_row_tiles
    gl.warp_specialize(
        [
            (_multiply_tiles, (0, ring, scales, work, weight, GATE, num_rows, results, outputs, output_scales)),
            (_multiply_tiles, (1, ring, scales, work, weight, GATE, num_rows, results, outputs, output_scales)),
            (_copy_tiles, (ring, scales, work, weight, GATE, num_rows, inputs, input_scales, codes)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _find_tile(index: int, work: gl.tuple, weight: Matrix, GATE: gl.constexpr) -> gl.tuple:
    """Return a tile's first row, its first output, and the rows of the weight where its two halves start."""
    tile_experts, num_row_tiles = work
    row_tile, own_slice = in_bands(index, num_row_tiles, _num_slices(weight.NUM_OUTPUTS))
    output = own_slice * (2 * _HALF if GATE is None else _HALF)
    low = output if tile_experts is None else gl.load(tile_experts + row_tile) * weight.NUM_OUTPUTS + output
    return row_tile * TILE_ROWS, output, low, low + (_HALF if GATE is None else weight.NUM_OUTPUTS // 2)


@gluon.constexpr_function
def _num_slices(num_outputs: int) -> int:
    return triton.cdiv(num_outputs, 2 * _HALF.value)


@gluon.jit
def _copy_tiles(
    ring: gl.tuple, scales: gl.shared_memory_descriptor, work: gl.tuple, weight: Matrix, GATE: gl.constexpr,
    num_rows: int, inputs: tma.tensor_descriptor, input_scales: tma.tensor_descriptor, codes: tma.tensor_descriptor,
) -> None:  # fmt: skip
    rows, lows, highs, filled, freed = ring
    turn = 0
    for index in range(gl.program_id(0), work[1] * _num_slices(weight.NUM_OUTPUTS), gl.num_programs(0)):
        first_row, _, low, high = _find_tile(index, work, weight, GATE)
        for start in range(0, weight.NUM_INPUTS, rows.shape[2]):
            await_freed(freed, turn)
            arrival = stage_of(filled, turn)
            SCALE_BYTES: gl.constexpr = 0 if scales is None else 4 * TILE_ROWS
            mbarrier.expect(arrival, inputs.block_type.nbytes + 2 * codes.block_type.nbytes + SCALE_BYTES)
            if scales is not None:
                first_scale = start // rows.shape[2] * num_rows + first_row
                bulk_load(input_scales, [first_scale], arrival, stage_of(scales, 2 * turn))
                bulk_load(input_scales, [first_scale + _OWN_ROWS], arrival, stage_of(scales, 2 * turn + 1))
            bulk_load(inputs, [first_row, start], arrival, stage_of(rows, turn))
            bulk_load(codes, [low, start], arrival, stage_of(lows, turn))
            bulk_load(codes, [high, start], arrival, stage_of(highs, turn))
            turn += 1


@gluon.jit
def _multiply_tiles(
    OWN: gl.constexpr, ring: gl.tuple, scales: gl.shared_memory_descriptor, work: gl.tuple, weight: Matrix,
    GATE: gl.constexpr, num_rows: int, results: gl.shared_memory_descriptor, outputs: tma.tensor_descriptor,
    output_scales: gl.tensor,
) -> None:  # fmt: skip
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _HALF, 256 // weight.BITS])
    NUM_STEPS: gl.constexpr = triton.cdiv(weight.NUM_INPUTS, ring[0].shape[2])
    turn = 0
    for index in range(gl.program_id(0), work[1] * _num_slices(weight.NUM_OUTPUTS), gl.num_programs(0)):
        first_row, output, low, high = _find_tile(index, work, weight, GATE)
        first_row += OWN * _OWN_ROWS
        row = first_row + gl.arange(0, _OWN_ROWS, gl.SliceLayout(1, SUMS))
        zeros = gl.zeros((_OWN_ROWS, _HALF), gl.float32, SUMS)
        if scales is None:
            lows, highs = _sum_plainly(OWN, ring, turn, NUM_STEPS, zeros)
        else:
            # A half that lies past the weight's end is never stored. It borrows the other's scales.
            is_past = GATE is None and output + _HALF >= weight.NUM_OUTPUTS
            halves = low, gl.where(is_past, low, high)
            lows, highs = _sum_scaled(OWN, ring, scales, turn, NUM_STEPS, zeros, weight, halves, never=num_rows < 0)
            if weight.BLOCK_HEIGHT == 1:
                lows *= _load_output_scales(weight, halves[0], output, GATE, SUMS)
                highs *= _load_output_scales(weight, halves[1], output + (_HALF if GATE is None else 0), GATE, SUMS)
        turn += NUM_STEPS

        if GATE is None:
            _store(lows, results.index(OWN), outputs, first_row, output)
            _store(highs, results.index(OWN), outputs, first_row, output + _HALF)
        else:
            result = gated(lows, highs, GATE)
            if output_scales is not None:
                if weight.NUM_OUTPUTS // 2 % _HALF:
                    column = output + gl.arange(0, _HALF, gl.SliceLayout(0, SUMS))
                    result = gl.where(column[None, :] < weight.NUM_OUTPUTS // 2, result, 0)
                scale = scale_for(gl.max(gl.abs(result), 1))
                gl.store(output_scales + output // _HALF * num_rows + row, scale, row < num_rows)
                result *= (1 / scale)[:, None]
            _store(result, results.index(OWN), outputs, first_row, output)
    tma.store_wait(0)


@gluon.jit
def _sum_plainly(
    OWN: gl.constexpr, ring: gl.tuple, first_turn: int, NUM_STEPS: gl.constexpr, zeros: gl.tensor
) -> gl.tuple:
    """A step is queued before the last one is done, so that the tensor cores never wait."""
    rows, lows, highs, filled, freed = ring
    low_sums = zeros
    high_sums = zeros
    for turn in range(first_turn, first_turn + NUM_STEPS):
        await_filled(filled, turn)
        own_rows = stage_of(rows, turn).slice(OWN * _OWN_ROWS, _OWN_ROWS)
        low = hopper.warpgroup_mma(own_rows, stage_of(lows, turn).permute((1, 0)), low_sums, is_async=True)
        high = hopper.warpgroup_mma(own_rows, stage_of(highs, turn).permute((1, 0)), high_sums, is_async=True)
        low_sums, high_sums = hopper.warpgroup_mma_wait(2, deps=[low, high])
        if turn > first_turn:
            release(freed, turn - 1)
    sums = hopper.warpgroup_mma_wait(0, deps=[low_sums, high_sums])
    release(freed, first_turn + NUM_STEPS - 1)
    return sums


@gluon.jit
def _sum_scaled(
    OWN: gl.constexpr, ring: gl.tuple, scales: gl.shared_memory_descriptor, first_turn: int, NUM_STEPS: gl.constexpr,
    zeros: gl.tensor, weight: Matrix, halves: gl.tuple, never: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """A step is one group of inputs. While this group of warps scales its product, the other has the tensor cores."""
    rows, lows, highs, filled, freed = ring
    low_sums = zeros
    high_sums = zeros
    product = zeros
    for step in range(NUM_STEPS):
        turn = first_turn + step
        low_scale = _load_block_scale(weight, halves[0], step)
        high_scale = _load_block_scale(weight, halves[1], step)
        await_filled(filled, turn)
        own_rows = stage_of(rows, turn).slice(OWN * _OWN_ROWS, _OWN_ROWS)
        row_scale = stage_of(scales, 2 * turn + OWN).load(gl.SliceLayout(1, zeros.type.layout))
        product = _overwrite(product, own_rows, stage_of(lows, turn), never)
        low_sums += product * (row_scale * low_scale)[:, None]
        low_sums = hopper.warpgroup_mma_wait(0, deps=[low_sums])  # keeps the compiler from putting that sum off
        product = _overwrite(product, own_rows, stage_of(highs, turn), never)
        release(freed, turn)
        high_sums += product * (row_scale * high_scale)[:, None]
    return low_sums, high_sums


@gluon.jit
def _overwrite(
    product: gl.tensor, rows: gl.shared_memory_descriptor, codes: gl.shared_memory_descriptor, never: gl.tensor
) -> gl.tensor:
    """If the compiler knew that the old product is unused, it would take new registers, and run out of them."""
    return hopper.warpgroup_mma(rows, codes.permute((1, 0)), product, use_acc=never)


@gluon.jit
def _load_block_scale(weight: Matrix, first: int, step: int) -> gl.tensor:
    """Where each output has a scale of its own, that is applied at the end."""
    scale = gl.to_tensor(1.0)
    if weight.BLOCK_HEIGHT > 1:
        scale = gl.load(weight.scales + first // _HALF * weight.BLOCK_STRIDE + step * weight.GROUP_STRIDE)
    return scale


@gluon.jit
def _load_output_scales(weight: Matrix, first: int, output: int, GATE: gl.constexpr, SUMS: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = weight.NUM_OUTPUTS if GATE is None else weight.NUM_OUTPUTS // 2
    lane = gl.arange(0, _HALF, gl.SliceLayout(0, SUMS))
    return gl.load(weight.scales + (first + lane) * weight.BLOCK_STRIDE, output + lane < WIDTH, other=0)[None, :]


@gluon.jit
def _store(
    values: gl.tensor, staged: gl.shared_memory_descriptor, outputs: tma.tensor_descriptor, row: int, column: int
) -> None:
    narrowed = values.to(outputs.dtype)
    tma.store_wait(0)
    barrier()
    staged.store(narrowed)
    hopper.fence_async_shared()
    barrier()
    bulk_store(outputs, [row, column], staged)
