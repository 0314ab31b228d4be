"""Products of quantized weights with up to eight rows. Codes go from memory to registers to the tensor cores.

This is Gluon, since the speed depends on which thread holds what. A thread holds whole runs: sixteen bytes of one
output's codes. Each warp takes its own inputs. Triton's interpreter cannot run it.

The tensor cores always take eight rows, so a single row is folded: its stretches lie side by side as if they were rows,
and each output's likewise. Only the products of like stretches count. A warp then reads long pieces of few outputs,
which memory serves sooner, and a small weight still gives many programs.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.layers import gated
from tokenmill.kernels.gpu.layouts import along
from tokenmill.kernels.gpu.unpacking import Matrix, describe, find_scales, growth, scale_and_zero, unpack_fp4
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import QuantizedWeight

_TILE_ROWS = gl.constexpr(8)


class _Tiles(NamedTuple):
    outputs: int
    folds: int
    runs: int  # in a stretch
    num_warps: int


def multiply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, gate: Activation | None = None) -> Tensor:
    """With a `gate`, return the product's gated activation."""
    card = card_of(x.device)
    matrix = describe(weight)
    out = x.new_empty(len(x), weight.shape[0] // (2 if gate else 1))
    tiles = _folded_tiles(card, matrix) if len(x) == 1 else _plain_tiles(card, matrix)
    _stream[(triton.cdiv(weight.shape[0], tiles.outputs),)](
        x, matrix, bias, out, len(x), gate, *tiles, num_warps=tiles.num_warps, **card.chaining
    )
    return out


# Both rules come from benchmarks/tiles.py on an H200.
def _plain_tiles(card: Card, matrix: Matrix) -> _Tiles:
    """The fewer programs share a multiprocessor, the more loads each must have in flight."""
    is_4_bits = matrix.BITS.value == 4
    programs_each = matrix.NUM_OUTPUTS.value / 16 / card.num_multiprocessors
    if programs_each > 4:
        return _Tiles(16, 1, 4, 4) if is_4_bits else _Tiles(16, 1, 8, 2)
    if programs_each > 2:
        return _Tiles(16, 1, 16, 4)
    return _Tiles(16, 1, 8 if is_4_bits and matrix.NUM_INPUTS.value > 4096 else 16, 8)


def _folded_tiles(card: Card, matrix: Matrix) -> _Tiles:
    """It is quickest with as many warps as the card holds at once, unless some would then have no inputs."""
    outputs_each = matrix.NUM_OUTPUTS.value / card.num_multiprocessors
    num_runs = matrix.NUM_INPUTS.value * matrix.BITS.value // 128
    is_long_4_bits = matrix.BITS.value == 4 and num_runs > 256
    folds = 8 if outputs_each <= 40 and num_runs >= 64 and not is_long_4_bits else 4
    num_warps = 8 if outputs_each <= 20 else 4 if outputs_each <= 48 else 2 if outputs_each <= 96 else 1
    return _Tiles(32 // folds, folds, 4, min(num_warps, triton.next_power_of_2(triton.cdiv(num_runs, 4 * folds))))


@gluon.jit(do_not_specialize=["num_rows"])
def _stream(
    x: gl.tensor, weight: Matrix, bias: gl.tensor, out: gl.tensor, num_rows: int, GATE: gl.constexpr,
    TILE_OUTPUTS: gl.constexpr, FOLDS: gl.constexpr, TILE_RUNS: gl.constexpr, NUM_WARPS: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    NUM_OUTPUTS: gl.constexpr = weight.NUM_OUTPUTS
    NUM_INPUTS: gl.constexpr = weight.NUM_INPUTS
    RUN: gl.constexpr = 128 // weight.BITS
    NUM_RUNS: gl.constexpr = NUM_INPUTS // RUN
    STRIDE: gl.constexpr = NUM_WARPS * FOLDS * TILE_RUNS
    HEIGHT: gl.constexpr = TILE_OUTPUTS * FOLDS
    WIDTH: gl.constexpr = NUM_OUTPUTS if GATE is None else NUM_OUTPUTS // 2
    IS_INTEGER: gl.constexpr = weight.codes.dtype.element_ty == gl.int32 and weight.output_scales is None
    SCALES_LAST: gl.constexpr = weight.codes.dtype.element_ty != gl.int32 and weight.GROUP_SIZE == NUM_INPUTS
    SCALES_SUMS: gl.constexpr = IS_INTEGER and weight.GROUP_SIZE % (TILE_RUNS * RUN) == 0  # a stretch has one scale
    GROWTH: gl.constexpr = growth(x.dtype.element_ty)
    # Tensors are [warp, output or row, run, place in the run].
    HELD: gl.constexpr = gl.BlockedLayout([1, 1, 1, 8], [1, 8, 4, 1], [NUM_WARPS, 1, 1, 1], [3, 2, 1, 0])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [NUM_WARPS, 1, 1], [1, 16, 8])
    run = _own_runs(HEIGHT, FOLDS, TILE_RUNS, HELD)
    output = _own_outputs(_along(1, HEIGHT, HELD) // FOLDS, TILE_OUTPUTS, NUM_OUTPUTS, GATE)
    words = weight.codes.to(gl.pointer_type(gl.int32)) + output.to(gl.int64) * NUM_RUNS * 4 + _along(3, 4, HELD)
    input_run = _own_runs(_TILE_ROWS, FOLDS, TILE_RUNS, HELD)
    inputs = x + gl.minimum(_along(1, _TILE_ROWS, HELD) // FOLDS, num_rows - 1) * NUM_INPUTS + _along(3, RUN, HELD)

    # Codes are loaded one step ahead, and the first while the kernel before this one still runs.
    scale_run = _own_runs(HEIGHT, FOLDS, 1, HELD) * TILE_RUNS if SCALES_SUMS else run
    ahead = _load_runs(weight, words, output, run, scale_run)
    lane = along(1, HEIGHT, SUMS)
    own = _own_outputs(lane // FOLDS, TILE_OUTPUTS, NUM_OUTPUTS, GATE)
    last_scale = gl.load(find_scales(weight, own, own * 0)) if SCALES_LAST else 1.0
    if weight.output_scales is not None:
        last_scale = gl.load(weight.output_scales + own)
    offset = 0.0 if bias is None else gl.load(bias + own).to(gl.float32)
    await_inputs(CHAINED)
    total = gl.zeros((NUM_WARPS, HEIGHT, _TILE_ROWS), gl.float32, SUMS)
    for first in range(0, NUM_RUNS, STRIDE):
        packed, groups = ahead
        ahead = _load_runs(weight, words, output, first + STRIDE + run, first + STRIDE + scale_run)
        values = gl.load(inputs + gl.minimum(first + input_run, NUM_RUNS - 1) * RUN)
        if weight.output_scales is not None:
            weights = _small_floats(packed, groups, run, weight.GROUP_SIZE)
        elif IS_INTEGER:
            scale, zero = scale_and_zero(groups, values.dtype)
            weights = _integers(packed, zero, weight.BITS).to(values.dtype)
            if not SCALES_SUMS:
                weights *= scale
        elif SCALES_LAST:
            weights = _shrunk_floats(packed, values.dtype) * GROWTH
        else:
            weights = _shrunk_floats(packed, values.dtype) * (groups * GROWTH).to(values.dtype)
        left = _in_product_order(weights.to(values.dtype))
        right = gl.permute(_in_product_order(values), (0, 2, 1))
        left = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
        right = gl.convert_layout(right, gl.DotOperandLayout(1, SUMS, 2), assert_trivial=True)
        if SCALES_SUMS:
            sum_scale = gl.convert_layout(gl.reshape(scale, (NUM_WARPS, HEIGHT, 1)), SUMS, assert_trivial=True)
            total += mma_v2(left, right, gl.zeros_like(total)) * sum_scale.to(gl.float32)
        else:
            total = mma_v2(left, right, total)

    terms = total * last_scale + offset * (1 / (NUM_WARPS * FOLDS))  # each term of an output brings a share of its bias
    terms = gl.where(lane % FOLDS == along(2, _TILE_ROWS, SUMS) % FOLDS, terms, 0)
    terms = gl.reshape(terms, (NUM_WARPS, TILE_OUTPUTS, FOLDS, _TILE_ROWS // FOLDS, FOLDS))
    result = gl.sum(gl.sum(gl.sum(terms, 4), 2), 0)
    if GATE is not None:
        gates, ups = gl.split(gl.permute(gl.reshape(result, (2, TILE_OUTPUTS // 2, result.shape[1])), (1, 2, 0)))
        result = gated(gates, ups, GATE)
    RESULT: gl.constexpr = result.type.layout
    column = gl.program_id(0) * result.shape[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, RESULT))[:, None]
    row = gl.arange(0, result.shape[1], gl.SliceLayout(0, RESULT))[None, :]
    gl.store(out + row * WIDTH + column, result, (row < num_rows) & (column < WIDTH))


@gluon.jit
def _own_runs(HEIGHT: gl.constexpr, FOLDS: gl.constexpr, TILE_RUNS: gl.constexpr, HELD: gl.constexpr) -> gl.tensor:
    stretch = _along(0, gl.num_warps(), HELD) * FOLDS
    if FOLDS > 1:
        stretch += _along(1, HEIGHT, HELD) % FOLDS
    return stretch * TILE_RUNS + _along(2, TILE_RUNS, HELD)


@gluon.jit
def _own_outputs(
    lane: gl.tensor, TILE_OUTPUTS: gl.constexpr, NUM_OUTPUTS: gl.constexpr, GATE: gl.constexpr
) -> gl.tensor:
    """With a gate, half of a tile are gates, and half are what they multiply."""
    HALVES: gl.constexpr = 1 if GATE is None else 2
    TILE: gl.constexpr = TILE_OUTPUTS // HALVES
    WIDTH: gl.constexpr = NUM_OUTPUTS // HALVES
    return gl.minimum(gl.program_id(0) * TILE + lane % TILE, WIDTH - 1) + lane // TILE * WIDTH


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return 0, 1, 2... along one of four axes."""
    LAST: gl.constexpr = 2 if AXIS == 3 else 3
    SECOND: gl.constexpr = 1 if AXIS >= 2 else 2
    FIRST: gl.constexpr = 0 if AXIS >= 1 else 1
    steps = gl.arange(0, SIZE, gl.SliceLayout(FIRST, gl.SliceLayout(SECOND, gl.SliceLayout(LAST, LAYOUT))))
    return gl.expand_dims(gl.expand_dims(gl.expand_dims(steps, FIRST), SECOND), LAST)


@gluon.jit
def _load_runs(
    weight: Matrix, words: gl.tensor, output: gl.tensor, run: gl.tensor, scale_run: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    RUN: gl.constexpr = 128 // weight.BITS
    NUM_RUNS: gl.constexpr = weight.NUM_INPUTS // RUN
    packed = gl.load(words + run * 4, run < NUM_RUNS, other=0, eviction_policy="evict_first")
    return packed, gl.load(find_scales(weight, output, scale_run * RUN), scale_run < NUM_RUNS, other=0)


@gluon.jit
def _integers(words: gl.tensor, zero: gl.tensor, BITS: gl.constexpr) -> gl.tensor:
    half: gl.constexpr = gl.bfloat16 if zero.dtype == gl.bfloat16 and BITS == 4 else gl.float16
    POWER: gl.constexpr = 0x43004300 if half == gl.bfloat16 else 0x64006400  # as in unpacking.py
    FIELD: gl.constexpr = f"shr.b32 r, $2, r; lop3.b32 r, r, {((1 << BITS) - 1) * 0x10001}, {POWER}, 0xEA;"
    fields = gl.join(_pair(words, FIELD, 0), _pair(words, FIELD, 8))
    if BITS == 4:
        fields = gl.join(fields, gl.join(_pair(words, FIELD, 4), _pair(words, FIELD, 12)))
    fields = gl.reshape(fields, (words.shape[0], words.shape[1], words.shape[2], 8, 16 // BITS))
    return _as_runs(gl.permute(fields, (0, 1, 2, 4, 3)), words, half) - (zero.to(half) + 2**half.fp_mantissa_width)


@gluon.jit
def _small_floats(words: gl.tensor, groups: gl.tensor, run: gl.tensor, WORD_INPUTS: gl.constexpr) -> gl.tensor:
    halves = gl.reshape(_pair(words, "mov.b32 r, $2;", 0), (words.shape[0], words.shape[1], words.shape[2], 8))
    halves = gl.convert_layout(halves, words.type.layout, assert_trivial=True)
    fields = unpack_fp4(halves, groups, run, WORD_INPUTS, gl.bfloat16)
    fields = gl.reshape(fields, (words.shape[0], words.shape[1], words.shape[2], 8, 4))
    return _as_runs(gl.permute(fields, (0, 1, 2, 4, 3)), words, gl.bfloat16)


@gluon.jit
def _shrunk_floats(words: gl.tensor, half: gl.constexpr) -> gl.tensor:
    """Widen two bytes with their signs, and move their fields into a 16-bit float's. Only the bias is then wrong."""
    SHIFT: gl.constexpr = half.fp_mantissa_width - 3
    MASK: gl.constexpr = (0x8000 | 0x7F << SHIFT) * 0x10001
    BYTES: gl.constexpr = f"prmt.b32 r, $2, 0, r; shl.b32 r, r, {SHIFT}; and.b32 r, r, {MASK};"
    pairs = gl.permute(gl.join(_pair(words, BYTES, 0x9180), _pair(words, BYTES, 0xB3A2)), (0, 1, 2, 3, 5, 4))
    return _as_runs(pairs, words, half)


@gluon.jit
def _pair(words: gl.tensor, CODE: gl.constexpr, START: gl.constexpr) -> gl.tensor:
    """Return both halves of r after the PTX in `CODE`, which finds `START` in r and a word in $2."""
    WHOLE: gl.constexpr = f"{{ .reg .b32 r; mov.b32 r, {START}; {CODE} mov.b32 {{$0, $1}}, r; }}"
    low, high = gl.inline_asm_elementwise(WHOLE, "=h,=h,r", [words], (gl.int16, gl.int16), is_pure=True, pack=1)
    return gl.join(low, high)


@gluon.jit
def _as_runs(bits: gl.tensor, words: gl.tensor, half: gl.constexpr) -> gl.tensor:
    runs = gl.reshape(bits, (words.shape[0], words.shape[1], words.shape[2], 4 * bits.numel // words.numel))
    return gl.convert_layout(runs.to(half, bitcast=True), words.type.layout, assert_trivial=True)


@gluon.jit
def _in_product_order(runs: gl.tensor) -> gl.tensor:
    """A sum can take its terms in any order. Take the one in which each thread already holds what it must."""
    WARPS: gl.constexpr = runs.shape[0]
    pairs = gl.reshape(runs, (WARPS, runs.shape[1], runs.shape[2] // 4, 4, runs.shape[3] // 2, 2))
    return gl.reshape(gl.permute(pairs, (0, 1, 2, 4, 3, 5)), (WARPS, runs.shape[1], runs.shape[2] * runs.shape[3]))
