"""Products of quantized weights with up to eight rows. Codes go from memory to registers to the tensor cores.

This is Gluon, since the speed depends on which thread holds what. A thread holds whole runs: sixteen bytes of one
output's codes. Each warp takes its own inputs. Triton's interpreter cannot run it.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.layers import gated
from tokenmill.kernels.gpu.unpacking import Matrix, describe, find_scales, growth, scale_and_zero, unpack_fp4
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import QuantizedWeight

_TILE_ROWS = gl.constexpr(8)
_TILE_OUTPUTS = gl.constexpr(16)


def multiply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, gate: Activation | None = None) -> Tensor:
    """With a `gate`, return the product's gated activation."""
    card = card_of(x.device)
    out = x.new_empty(len(x), weight.shape[0] // (2 if gate else 1))
    tile_runs, num_warps = _stream_tiles(card, *weight.shape, weight.bits)
    _stream[(triton.cdiv(weight.shape[0], _TILE_OUTPUTS.value),)](
        x, describe(weight), bias, out, len(x), gate, tile_runs, num_warps, num_warps=num_warps, **card.chaining
    )
    return out


# From benchmarks/tiles.py on an H200.
def _stream_tiles(card: Card, num_outputs: int, num_inputs: int, bits: int) -> tuple[int, int]:
    """The fewer programs share a multiprocessor, the more loads each must have in flight."""
    programs_each = num_outputs / _TILE_OUTPUTS.value / card.num_multiprocessors
    if programs_each > 4:
        return (4, 4) if bits == 4 else (8, 2)
    if programs_each > 2:
        return 16, 4
    return 8 if bits == 4 and num_inputs > 4096 else 16, 8


@gluon.jit(do_not_specialize=["num_rows"])
def _stream(
    x: gl.tensor, weight: Matrix, bias: gl.tensor, out: gl.tensor, num_rows: int,
    GATE: gl.constexpr, TILE_RUNS: gl.constexpr, NUM_WARPS: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    NUM_OUTPUTS: gl.constexpr = weight.NUM_OUTPUTS
    NUM_INPUTS: gl.constexpr = weight.NUM_INPUTS
    RUN: gl.constexpr = 128 // weight.BITS
    NUM_RUNS: gl.constexpr = NUM_INPUTS // RUN
    STRIDE: gl.constexpr = NUM_WARPS * TILE_RUNS
    IS_INTEGER: gl.constexpr = weight.codes.dtype.element_ty == gl.int32
    SCALES_LAST: gl.constexpr = not IS_INTEGER and weight.GROUP_SIZE == NUM_INPUTS
    GROWTH: gl.constexpr = growth(x.dtype.element_ty)
    # Tensors are [warp, output or row, run, place in the run].
    HELD: gl.constexpr = gl.BlockedLayout([1, 1, 1, 8], [1, 8, 4, 1], [NUM_WARPS, 1, 1, 1], [3, 2, 1, 0])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [NUM_WARPS, 1, 1], [1, 16, 8])
    run = _along(0, NUM_WARPS, HELD) * TILE_RUNS + _along(2, TILE_RUNS, HELD)
    output = _own_outputs(_along(1, _TILE_OUTPUTS, HELD), NUM_OUTPUTS, GATE)
    words = weight.codes.to(gl.pointer_type(gl.int32)) + output.to(gl.int64) * NUM_RUNS * 4 + _along(3, 4, HELD)
    inputs = x + gl.minimum(_along(1, _TILE_ROWS, HELD), num_rows - 1) * NUM_INPUTS + _along(3, RUN, HELD)

    # Codes are loaded one step ahead, and the first while the kernel before this one still runs.
    ahead = _load_runs(weight, words, output, run)
    lane = gl.arange(0, _TILE_OUTPUTS, gl.SliceLayout(1, gl.SliceLayout(0, SUMS)))
    own = _own_outputs(lane[:, None], NUM_OUTPUTS, GATE)
    last_scale = gl.load(find_scales(weight, own, own * 0)) if SCALES_LAST else 1.0
    if weight.output_scales is not None:
        last_scale = gl.load(weight.output_scales + own)
    offset = 0.0 if bias is None else gl.load(bias + own).to(gl.float32)
    await_inputs(CHAINED)
    total = gl.zeros((NUM_WARPS, _TILE_OUTPUTS, _TILE_ROWS), gl.float32, SUMS)
    for first in range(0, NUM_RUNS, STRIDE):
        packed, groups = ahead
        ahead = _load_runs(weight, words, output, first + STRIDE + run)
        values = gl.load(inputs + gl.minimum(first + run, NUM_RUNS - 1) * RUN)
        if weight.output_scales is not None:
            weights = _small_floats(packed, groups, run, weight.GROUP_SIZE)
        elif IS_INTEGER:
            scale, zero = scale_and_zero(groups, values.dtype)
            weights = _integers(packed, zero, weight.BITS).to(values.dtype) * scale
        elif SCALES_LAST:
            weights = _shrunk_floats(packed, values.dtype) * GROWTH
        else:
            weights = _shrunk_floats(packed, values.dtype) * (groups * GROWTH).to(values.dtype)
        left = _in_product_order(weights.to(values.dtype))
        right = gl.permute(_in_product_order(values), (0, 2, 1))
        left = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
        total = mma_v2(left, gl.convert_layout(right, gl.DotOperandLayout(1, SUMS, 2), assert_trivial=True), total)

    result = gl.sum(total, 0) * last_scale + offset
    if GATE is not None:
        gates, ups = gl.split(gl.permute(gl.reshape(result, (2, _TILE_OUTPUTS // 2, _TILE_ROWS)), (1, 2, 0)))
        result = gated(gates, ups, GATE)
    WIDTH: gl.constexpr = NUM_OUTPUTS if GATE is None else NUM_OUTPUTS // 2
    RESULT: gl.constexpr = result.type.layout
    column = gl.program_id(0) * result.shape[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, RESULT))[:, None]
    row = gl.arange(0, _TILE_ROWS, gl.SliceLayout(0, RESULT))[None, :]
    gl.store(out + row * WIDTH + column, result, (row < num_rows) & (column < WIDTH))


@gluon.jit
def _own_outputs(lane: gl.tensor, NUM_OUTPUTS: gl.constexpr, GATE: gl.constexpr) -> gl.tensor:
    """With a gate, half of a tile are gates, and half are what they multiply."""
    HALVES: gl.constexpr = 1 if GATE is None else 2
    TILE: gl.constexpr = _TILE_OUTPUTS // HALVES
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
def _load_runs(weight: Matrix, words: gl.tensor, output: gl.tensor, run: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    RUN: gl.constexpr = 128 // weight.BITS
    inside = run < weight.NUM_INPUTS // RUN
    packed = gl.load(words + run * 4, inside, other=0, eviction_policy="evict_first")
    return packed, gl.load(find_scales(weight, output, run * RUN), inside, other=0)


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
