"""Products of a weight, or of each expert's, with a few dozen rows at most. Their speed is that of reading the weight.

The weights are the tensor cores' wide operand. Codes wait in shared memory, several steps ahead, and are unpacked in
the registers that the product reads. Warps share a tile by its outputs and by its inputs, so that even a small tile
keeps a multiprocessor busy. This is Gluon, which Triton's interpreter cannot run.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.gating import activate_tile, own_outputs
from tokenmill.kernels.gpu.layouts import along
from tokenmill.kernels.gpu.parts import add_parts
from tokenmill.kernels.gpu.sorting import find_pairs
from tokenmill.kernels.gpu.unpacking import (
    Matrix,
    describe,
    find_scales,
    growth,
    scale_and_zero,
    shrunk_floats,
    unpack_fields,
    unpack_fp4,
)
from tokenmill.kernels.gpu.versions import async_load, barrier
from tokenmill.kernels.routing import Assignment
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import Weight


class _Tiles(NamedTuple):
    outputs: int
    warp_inputs: int  # that a warp takes in a step
    output_warps: int
    input_warps: int
    num_stages: int
    num_parts: int = 1  # programs that share a tile by its inputs


def multiply(
    x: Tensor, weight: Weight, bias: Tensor | None, gate: Activation | None = None, out: Tensor | None = None
) -> Tensor:
    """With a `gate`, return the product's gated activation."""
    card = card_of(x.device)
    matrix = describe(weight)
    tile_rows = min(max(triton.next_power_of_2(len(x)), 8), 32)
    tiles = _dense_tiles(card, matrix, tile_rows, gate is not None)
    if out is None:
        out = x.new_empty(len(x), weight.shape[0] // (2 if gate else 1))
    grid = triton.cdiv(len(x), tile_rows) * triton.cdiv(weight.shape[0], tiles.outputs), tiles.num_parts
    parts = x.new_empty(tiles.num_parts, *out.shape, dtype=torch.float32) if tiles.num_parts > 1 else None
    _narrow[grid](
        x, matrix, bias if parts is None else None, out if parts is None else parts, len(x), None, None, None,
        1, gate, True, tile_rows, *tiles, num_warps=tiles.output_warps * tiles.input_warps, **card.chaining,
    )  # fmt: skip
    if parts is not None:
        add_parts(parts, bias, out)
    return out


def multiply_experts(
    x: Tensor, weight: Weight, bias: Tensor | None, assignment: Assignment, gate: Activation | None
) -> Tensor:
    """The product without a gate must be the second since the pairs were sorted: it reads them before it waits."""
    card = card_of(x.device)
    matrix = describe(weight, assignment.num_experts)
    num_outputs = matrix.NUM_OUTPUTS.value
    num_pairs = assignment.experts.numel()
    num_tiles = num_pairs if assignment.tiles is None else len(assignment.tiles)
    tile_rows = max(assignment.tile_pairs, 8)
    tiles = _expert_tiles(card, matrix, tile_rows, *assignment.experts.shape)
    out = x.new_empty(num_pairs, num_outputs // (2 if gate else 1))
    _narrow[(num_tiles * triton.cdiv(num_outputs, tiles.outputs),)](
        x, matrix, bias, out, 0, assignment.experts, assignment.order, assignment.tiles,
        num_pairs // len(x), gate, gate is None, tile_rows, *tiles,
        num_warps=tiles.output_warps * tiles.input_warps, **card.chaining,
    )  # fmt: skip
    return out


def tile_pairs(assignment: Assignment) -> int:
    """Most experts' pairs should fit one tile, even if routing is uneven."""
    mean = assignment.mean_pairs
    return 8 if mean <= 3 else 16 if mean <= 13 else 32


# Both rules were measured on Hopper, as benchmarks/tiles.py does.
def _dense_tiles(card: Card, matrix: Matrix, tile_rows: int, is_gated: bool) -> _Tiles:
    """Each program reads all of its inputs' rows, so a small tile costs traffic. Parts cost a kernel to add them."""
    num_outputs = matrix.NUM_OUTPUTS.value
    outputs_each = num_outputs / card.num_multiprocessors
    is_8_bits = matrix.BITS.value == 8
    if matrix.BITS.value == 16:  # a router
        return _Tiles(16, 256, 1, 4, 3) if tile_rows <= 16 else _Tiles(16, 128, 1, 4, 4)
    if outputs_each >= 128 and tile_rows == 8 and not is_8_bits:
        return _Tiles(32, 128, 2, 2, 4)
    if outputs_each >= 128 and tile_rows <= 16:
        return _Tiles(128, 256, 4, 1, 2) if is_8_bits else _Tiles(64, 128, 2, 2, 3)
    if is_8_bits and tile_rows == 8 and outputs_each <= 32:
        return _Tiles(16, 128, 1, 4, 4)
    if is_gated or outputs_each >= 128:
        return _Tiles(64, 128, 4, 1, 4) if outputs_each >= 64 or tile_rows > 16 else _Tiles(32, 128, 1, 2, 3)
    if tile_rows <= 16 and card.shared_bytes >= 160 << 10:
        if 16 < outputs_each <= 32 and (is_8_bits or matrix.NUM_INPUTS.value <= 8192):
            return _Tiles(32, 128, 2, 4, 4)
        if is_8_bits:
            return _Tiles(16, 128, 1, 4 if outputs_each <= 32 else 2, 4)
    num_parts = min(2 * card.num_multiprocessors // triton.cdiv(num_outputs, 128), matrix.NUM_INPUTS.value // 256, 16)
    return _Tiles(128, 128, 4, 1, 4 if tile_rows <= 16 else 3, max(num_parts, 1))


def _expert_tiles(card: Card, matrix: Matrix, tile_rows: int, num_tokens: int, top_k: int) -> _Tiles:
    warp_inputs = 64 if matrix.BITS.value == 16 else 128
    has_long_4_bit_rows = matrix.BITS.value == 4 and matrix.NUM_INPUTS.value > 2048
    if matrix.BITS.value < 16 and (tiles := _sliced_expert_tiles(matrix, tile_rows, num_tokens)):
        return tiles
    if num_tokens == 1 and top_k * matrix.NUM_OUTPUTS.value < 256 * card.num_multiprocessors:
        return _Tiles(16, 256, 1, 2, 3) if has_long_4_bit_rows else _Tiles(32, warp_inputs, 1, 2, 4)
    if tile_rows == 8 and has_long_4_bit_rows:
        return _Tiles(64, 256, 2, 1, 2)
    if tile_rows == 16 and matrix.NUM_INPUTS.value > 1024 and matrix.BITS.value < 16:
        return _Tiles(512 // matrix.BITS.value, 256, 4, 1, 2)  # memory is quicker with longer pieces of a row
    if tile_rows > 8:
        return _Tiles(128, warp_inputs, 4, 1, 3)
    if matrix.NUM_INPUTS.value > 1024:
        return _Tiles(64, 2 * warp_inputs, 4, 1, 3)
    return _Tiles(64, warp_inputs, 2, 1, 4)


def _sliced_expert_tiles(matrix: Matrix, tile_rows: int, num_tokens: int) -> _Tiles | None:
    """One rank's slice of a large model's expert has few, long rows in its first product, and the reverse after."""
    is_4_bits = matrix.BITS.value == 4
    if matrix.NUM_INPUTS.value > 4096 and matrix.NUM_OUTPUTS.value <= 512 and tile_rows == 8:
        if num_tokens == 1:
            return _Tiles(16, 256, 1, 4, 3) if is_4_bits else _Tiles(16, 128, 1, 4, 4)
        return _Tiles(64, 256, 2, 2, 2) if is_4_bits else _Tiles(64, 256, 4, 1, 2)
    if matrix.NUM_INPUTS.value <= 256 and matrix.NUM_OUTPUTS.value > 4096 and tile_rows <= 16 and num_tokens > 1:
        return _Tiles(256, 128, 4, 1, 2)
    return None


@gluon.jit(do_not_specialize=["num_rows"])
def _narrow(
    x: gl.tensor, weight: Matrix, bias: gl.tensor, out: gl.tensor, num_rows: int,
    experts: gl.tensor, order: gl.tensor, tiles: gl.tensor,
    PAIRS_PER_ROW: gl.constexpr, GATE: gl.constexpr, STARTS_EARLY: gl.constexpr, TILE_ROWS: gl.constexpr,
    TILE_OUTPUTS: gl.constexpr, WARP_INPUTS: gl.constexpr, OUTPUT_WARPS: gl.constexpr, INPUT_WARPS: gl.constexpr,
    NUM_STAGES: gl.constexpr, NUM_PARTS: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [warp, output or row, input], where the warps are those that share the inputs."""
    dtype: gl.constexpr = x.dtype.element_ty
    NUM_INPUTS: gl.constexpr = weight.NUM_INPUTS
    NUM_SLICES: gl.constexpr = (weight.NUM_OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    STEP: gl.constexpr = INPUT_WARPS * WARP_INPUTS
    NUM_STEPS: gl.constexpr = max(triton.cdiv(NUM_INPUTS, STEP * NUM_PARTS), 2)  # Triton 3.6 fails to compile one
    IS_EVEN: gl.constexpr = NUM_STEPS * STEP * NUM_PARTS == NUM_INPUTS
    STAGES: gl.constexpr = min(NUM_STAGES, NUM_STEPS)
    IS_INTEGER: gl.constexpr = weight.codes.dtype.element_ty == gl.int32
    IS_FP8: gl.constexpr = weight.scales is not None and not IS_INTEGER
    SCALES_LAST: gl.constexpr = IS_FP8 and weight.GROUP_SIZE == NUM_INPUTS
    unit: gl.constexpr = gl.int16 if IS_INTEGER else gl.uint8 if IS_FP8 else dtype  # in which codes are copied
    UNIT_INPUTS: gl.constexpr = unit.primitive_bitwidth // weight.BITS
    # A thread holds four bytes of codes at a time, and the inputs that they multiply.
    K_WIDTH: gl.constexpr = 32 // unit.primitive_bitwidth
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [INPUT_WARPS, OUTPUT_WARPS, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, K_WIDTH)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, K_WIDTH)

    if experts is None:  # neighbouring programs read the same weights
        tile = gl.program_id(0) % gl.cdiv(num_rows, TILE_ROWS)
        piece = gl.program_id(0) // gl.cdiv(num_rows, TILE_ROWS)
    else:
        tile = gl.program_id(0) // NUM_SLICES
        piece = gl.program_id(0) % NUM_SLICES
    if not STARTS_EARLY:
        await_inputs(CHAINED)
    expert, first, count = _read_tile(experts, tiles, tile, num_rows, TILE_ROWS)
    if count <= 0:
        await_inputs(CHAINED and STARTS_EARLY)
        return
    first_row = expert.to(gl.int64) * weight.NUM_OUTPUTS
    begin = gl.program_id(1) * (NUM_STEPS * STEP)

    lane, column, code_ring = _ring(unit, STAGES, INPUT_WARPS, TILE_OUTPUTS, WARP_INPUTS // UNIT_INPUTS, 1)
    row = first_row + own_outputs(piece, lane, weight.NUM_OUTPUTS, GATE)
    code_column = begin // UNIT_INPUTS + column
    codes = weight.codes.to(gl.pointer_type(unit)) + row * (NUM_INPUTS // UNIT_INPUTS) + code_column
    group_ring: gl.shared_memory_descriptor = None
    group_row = None
    group_column = None
    if weight.scales is not None and not SCALES_LAST:
        SPAN: gl.constexpr = min(weight.GROUP_SIZE & -weight.GROUP_SIZE, WARP_INPUTS)
        GROUPS: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 32, 1], [INPUT_WARPS, OUTPUT_WARPS, 1], [1, 2, 0])
        group_ring = gl.allocate_shared_memory(
            gl.int32 if IS_INTEGER else gl.float32,
            [STAGES, INPUT_WARPS, TILE_OUTPUTS, WARP_INPUTS // SPAN],
            gl.SwizzledSharedLayout(1, 1, 1, [1, 2, 0]),
        )
        group_row = first_row + own_outputs(piece, along(1, TILE_OUTPUTS, GROUPS), weight.NUM_OUTPUTS, GATE)
        group_column = begin + along(0, INPUT_WARPS, GROUPS) * WARP_INPUTS
        group_column = group_column + along(2, WARP_INPUTS // SPAN, GROUPS) * SPAN
    lane, column, input_ring = _ring(dtype, STAGES, INPUT_WARPS, TILE_ROWS, WARP_INPUTS, K_WIDTH // 2)
    is_real = lane < count
    input_column = begin + column
    inputs = x + find_pairs(order, first, lane, count) // PAIRS_PER_ROW * NUM_INPUTS + input_column

    # The first weights travel while the kernel before this one still runs.
    for step in gl.static_range(STAGES):
        _copy_weights(code_ring, codes, code_column, group_ring, group_row, group_column, weight, step, STEP, IS_EVEN)
        if not STARTS_EARLY:
            _copy_inputs(input_ring, inputs, input_column, is_real, step, STEP, NUM_INPUTS, IS_EVEN)
    if STARTS_EARLY:
        await_inputs(CHAINED)
        for step in gl.static_range(STAGES):
            _copy_inputs(input_ring, inputs, input_column, is_real, step, STEP, NUM_INPUTS, IS_EVEN)

    # What the end needs is loaded now, so that it is there by then.
    RESULT: gl.constexpr = gl.SliceLayout(0, SUMS)
    own = own_outputs(piece, gl.arange(0, TILE_OUTPUTS, gl.SliceLayout(1, RESULT))[:, None], weight.NUM_OUTPUTS, GATE)
    last_scale = gl.load(find_scales(weight, first_row + own, own * 0)) if SCALES_LAST else 1.0
    if weight.output_scales is not None:
        last_scale = gl.load(weight.output_scales + first_row + own)
    offset = 0.0 if bias is None else gl.load(bias + first_row + own).to(gl.float32)
    STORES: gl.constexpr = gl.BlockedLayout([4, 1], [4, 8], [INPUT_WARPS * OUTPUT_WARPS, 1], [0, 1])
    result_lane = gl.arange(0, TILE_ROWS, gl.SliceLayout(0, STORES))[None, :]
    result_row = gl.program_id(1) * num_rows + find_pairs(order, first, result_lane, count)

    total = gl.zeros((INPUT_WARPS, TILE_OUTPUTS, TILE_ROWS), gl.float32, SUMS)
    for step in range(NUM_STEPS):
        async_copy.wait_group(STAGES - 1)
        barrier()
        stage = step % STAGES
        stored = code_ring.index(stage).load(LEFT)
        values = input_ring.index(stage).permute((0, 2, 1)).load(RIGHT)
        if weight.output_scales is not None:
            total = _add_small_floats(total, stored, group_ring.index(stage), values, weight.GROUP_SIZE)
        elif IS_INTEGER:
            total = _add_integers(total, stored, group_ring.index(stage), values, weight.BITS)
        elif IS_FP8:
            total = _add_floats(total, stored, None if SCALES_LAST else group_ring.index(stage), values)
        else:
            total = mma_v2(stored, values, total)
        ahead = step + STAGES
        if ahead < NUM_STEPS:
            barrier()
            _copy_weights(
                code_ring, codes, code_column, group_ring, group_row, group_column, weight, ahead, STEP, IS_EVEN
            )
            _copy_inputs(input_ring, inputs, input_column, is_real, ahead, STEP, NUM_INPUTS, IS_EVEN)
        else:
            async_copy.commit_group()

    result = gl.sum(total, 0) * last_scale + offset
    if GATE is not None:
        result = activate_tile(result, GATE)
    WIDTH: gl.constexpr = weight.NUM_OUTPUTS if GATE is None else weight.NUM_OUTPUTS // 2
    output = piece * result.shape[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, STORES))[:, None]
    result = gl.convert_layout(result.to(out.dtype.element_ty), STORES)
    gl.store(out + result_row * WIDTH + output, result, (result_lane < count) & (output < WIDTH))


@gluon.jit
def _read_tile(
    experts: gl.tensor, tiles: gl.tensor, tile: int, num_rows: int, TILE_ROWS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Return a tile's expert, its first row or pair, and how many it has. Unsorted, each pair is a tile."""
    if experts is None:
        expert = tile * 0
        first = tile * TILE_ROWS
        count = num_rows - first
    elif tiles is None:
        expert = gl.load(experts + tile)
        first = tile
        count = (expert >= 0).to(gl.int32)
    else:
        expert = gl.load(tiles + tile * 3)
        first = gl.load(tiles + tile * 3 + 1)
        count = gl.load(tiles + tile * 3 + 2)
    return expert, first, count


@gluon.jit
def _ring(
    dtype: gl.constexpr, STAGES: gl.constexpr, WARPS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
    READ: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.shared_memory_descriptor]:  # fmt: skip
    """Return the rows and columns that each thread copies, and shared memory for them.

    Its swizzling lets a warp read `READ` times 16 bytes of each row without a conflict between banks.
    """
    VECTOR: gl.constexpr = 128 // dtype.primitive_bitwidth
    ACROSS: gl.constexpr = min(WIDTH // VECTOR, 32)
    COPIES: gl.constexpr = gl.BlockedLayout(
        [1, 1, VECTOR], [1, 32 // ACROSS, ACROSS], [WARPS, gl.num_warps() // WARPS, 1], [2, 1, 0]
    )
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(
        VECTOR * READ, max(8 // ACROSS, 1), min(ACROSS, 8) // READ, [2, 1, 0]
    )
    ring = gl.allocate_shared_memory(dtype, [STAGES, WARPS, HEIGHT, WIDTH], SWIZZLED)
    return along(1, HEIGHT, COPIES), along(0, WARPS, COPIES) * WIDTH + along(2, WIDTH, COPIES), ring


@gluon.jit
def _copy_weights(
    code_ring: gl.shared_memory_descriptor, codes: gl.tensor, code_column: gl.tensor,
    group_ring: gl.shared_memory_descriptor, group_row: gl.tensor, group_column: gl.tensor, weight: Matrix,
    step: int, STEP: gl.constexpr, IS_EVEN: gl.constexpr,
) -> None:  # fmt: skip
    UNIT_INPUTS: gl.constexpr = code_ring.dtype.primitive_bitwidth // weight.BITS
    stage = step % code_ring.shape[0]
    start = step * (STEP // UNIT_INPUTS)
    # Counted in whole copies, so that Triton knows the mask to be the same across each.
    VECTOR: gl.constexpr = 128 // code_ring.dtype.primitive_bitwidth
    inside = None if IS_EVEN else (start + code_column) // VECTOR < weight.NUM_INPUTS // UNIT_INPUTS // VECTOR
    async_load(code_ring.index(stage), codes + start, inside)
    if group_ring is not None:
        column = step * STEP + group_column
        has_group = None if IS_EVEN else column < weight.NUM_INPUTS
        async_load(group_ring.index(stage), find_scales(weight, group_row, column), has_group)


@gluon.jit
def _copy_inputs(
    ring: gl.shared_memory_descriptor, inputs: gl.tensor, column: gl.tensor, is_real: gl.tensor, step: int,
    STEP: gl.constexpr, NUM_INPUTS: gl.constexpr, IS_EVEN: gl.constexpr,
) -> None:  # fmt: skip
    """These complete a step's group of copies."""
    inside = is_real if IS_EVEN else is_real & (step * STEP + column < NUM_INPUTS)
    async_load(ring.index(step % ring.shape[0]), inputs + step * STEP, inside)
    async_copy.commit_group()


@gluon.jit
def _add_floats(
    total: gl.tensor, codes: gl.tensor, groups: gl.shared_memory_descriptor, values: gl.tensor
) -> gl.tensor:
    dtype: gl.constexpr = values.dtype
    weights = shrunk_floats(codes, dtype)
    if groups is None:
        weights *= growth(dtype)  # not after the sum, which would lose small inputs below float32's range
    else:
        grouped = _by_group(weights, groups)
        weights = _as_operand(grouped * (_load_groups(groups, grouped) * growth(dtype)).to(dtype), codes)
    left = _in_product_order(weights)
    right = gl.permute(_in_product_order(gl.permute(values, (0, 2, 1))), (0, 2, 1))
    left = gl.convert_layout(left, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    right = gl.convert_layout(right, gl.DotOperandLayout(1, total.type.layout, 2), assert_trivial=True)
    return mma_v2(left, right, total)


@gluon.jit
def _in_product_order(terms: gl.tensor) -> gl.tensor:
    """A sum can take its terms in any order. Take the one in which a thread's four neighbours are what it must hold."""
    pairs = gl.reshape(terms, (terms.shape[0], terms.shape[1], terms.shape[2] // 16, 4, 2, 2))
    return gl.reshape(gl.permute(pairs, (0, 1, 2, 4, 3, 5)), terms.shape)


@gluon.jit
def _add_integers(
    total: gl.tensor, halves: gl.tensor, groups: gl.shared_memory_descriptor, values: gl.tensor, BITS: gl.constexpr
) -> gl.tensor:
    dtype: gl.constexpr = values.dtype
    grouped = _by_group(halves, groups)
    scale, zero = scale_and_zero(_load_groups(groups, grouped), dtype)
    SCALES_SUMS: gl.constexpr = groups.shape[2] == 1  # there are fewer of those than weights
    fields = unpack_fields(grouped, zero, None if SCALES_SUMS else scale, BITS, dtype)
    weights = _fields_as_operand(fields, halves, groups)
    if SCALES_SUMS:
        sum_scale = scale_and_zero(groups.load(total.type.layout), dtype)[0]
        total += mma_v2(weights, values, gl.zeros_like(total)) * sum_scale.to(gl.float32)
    else:
        total = mma_v2(weights, values, total)
    return total


@gluon.jit
def _add_small_floats(
    total: gl.tensor, halves: gl.tensor, groups: gl.shared_memory_descriptor, values: gl.tensor,
    WORD_INPUTS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    grouped = _by_group(halves, groups)
    HELD: gl.constexpr = halves.type.layout
    run = _by_group(gl.zeros(halves.shape, gl.int32, HELD) + (along(2, halves.shape[2], HELD) >> 3), groups)
    fields = unpack_fp4(grouped, _load_groups(groups, grouped), run, WORD_INPUTS, values.dtype)
    return mma_v2(_fields_as_operand(fields, halves, groups), values, total)


@gluon.jit
def _fields_as_operand(fields: gl.tensor, halves: gl.tensor, groups: gl.shared_memory_descriptor) -> gl.tensor:
    runs = gl.reshape(fields, (halves.shape[0], halves.shape[1], halves.shape[2] // 8, 8, fields.numel // halves.numel))
    return _as_operand(_by_group(gl.permute(runs, (0, 1, 2, 4, 3)), groups), halves)


@gluon.jit
def _by_group(weights: gl.tensor, groups: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.reshape(weights, (groups.shape[0], groups.shape[1], groups.shape[2], weights.numel // groups.numel))


@gluon.jit
def _load_groups(groups: gl.shared_memory_descriptor, grouped: gl.tensor) -> gl.tensor:
    """Give each thread the scales of what it holds."""
    return gl.expand_dims(groups.load(gl.SliceLayout(3, grouped.type.layout)), 3)


@gluon.jit
def _as_operand(grouped: gl.tensor, codes: gl.tensor) -> gl.tensor:
    weights = gl.reshape(grouped, (grouped.shape[0], grouped.shape[1], grouped.shape[2] * grouped.shape[3]))
    return gl.convert_layout(weights, codes.type.layout, assert_trivial=True)
