"""Turns the codes of quantized weights into tiles of numbers, for the kernels that multiply by them."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton import language as tl
from triton.language import target_info

from tokenmill.kernels.gpu.card import IS_INTERPRETED, constants
from tokenmill.kernels.gpu.fp8 import for_kernel, widen
from tokenmill.kernels.weights import FP4_SCALE_BIAS, Fp4Weight, Fp8Weight, QuantizedWeight, Weight

# With a scale's byte below them, these bits are a bfloat16: the scale times 2 ** 126.
_FP4_FACTOR = tl.constexpr(127 + 126 - FP4_SCALE_BIAS << 7)


class Matrix(NamedTuple):
    """A weight as a kernel's argument. A dense one has no scales, and an integer one has its zeros among them.

    Only FP4 has output scales. To the kernels, its group is the four whose scales share a word.
    """

    codes: tl.tensor
    scales: tl.tensor
    output_scales: tl.tensor
    NUM_OUTPUTS: tl.constexpr  # of one expert, if it stacks several
    NUM_INPUTS: tl.constexpr
    BITS: tl.constexpr
    GROUP_SIZE: tl.constexpr
    BLOCK_HEIGHT: tl.constexpr
    BLOCK_STRIDE: tl.constexpr  # these two find a scale
    GROUP_STRIDE: tl.constexpr
    SCALES_EARLY: tl.constexpr  # they cannot wait for the end of a sum


def describe(weight: Weight, num_experts: int = 1) -> Matrix:
    shape = weight.shape[0] // num_experts, weight.shape[1]
    if isinstance(weight, Tensor):
        return Matrix(weight, None, None, *constants(*shape, 8 * weight.itemsize, shape[1], 1, 0, 0, False))
    if isinstance(weight, Fp4Weight):
        layout = constants(*shape, 4, 4 * weight.group_size, 1, *weight.scales.stride(), True)
        return Matrix(weight.codes, weight.scales, weight.output_scales, *layout)
    if isinstance(weight, Fp8Weight):
        blocks = weight.block_height, *weight.scales.stride(), weight.scales.shape[1] > 1
    else:
        blocks = 1, *(stride // 2 for stride in weight.scales.stride()), True
    layout = constants(*shape, weight.bits, weight.group_size, *blocks)
    return Matrix(for_kernel(weight.codes), weight.scales, None, *layout)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    out = weight.scales.new_empty(weight.shape, dtype=dtype)
    _dequantize[triton.cdiv(out.shape[1], 512), triton.cdiv(len(out), 16)](out, describe(weight), 16, 512)
    return out


@triton.jit
def find_scales(weight: Matrix, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Point to these weights' scales, each with its zero if it has one. Triton pipelines no load under 32 bits."""
    scales = weight.scales
    if weight.codes.dtype.element_ty == tl.int32:
        both: tl.constexpr = tl.int64 if scales.dtype.element_ty == tl.float32 else tl.int32
        scales = scales.to(tl.pointer_type(both))
    group = (column.to(tl.uint32) // weight.GROUP_SIZE).to(tl.int32)
    return scales + row // weight.BLOCK_HEIGHT * weight.BLOCK_STRIDE + group * weight.GROUP_STRIDE


@triton.jit
def scale_outputs(sums: tl.tensor, weight: Matrix, row: tl.tensor) -> tl.tensor:
    """Apply what `load_tile` leaves for the end of a sum."""
    return sums if weight.output_scales is None else sums * tl.load(weight.output_scales + row)


@triton.jit
def scale_and_zero(groups: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    bits: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int16
    scale = groups.to(bits).to(dtype, bitcast=True)
    zero = (groups >> dtype.primitive_bitwidth).to(bits).to(dtype, bitcast=True)
    return scale, zero


@triton.jit
def load_tile(weight: Matrix, row: tl.tensor, start: int, dtype: tl.constexpr, TILE_INPUTS: tl.constexpr) -> tl.tensor:
    """Return the weights of each `row` from input `start` on, and 0 past the last input.

    Only loads and constants may lead to the tile: then Triton unpacks it in the registers that a product reads.
    """
    if weight.scales is None:
        place = start + tl.arange(0, TILE_INPUTS)[None, :]
        inside = (place < weight.NUM_INPUTS) | (weight.NUM_INPUTS % TILE_INPUTS == 0)
        tile = tl.load(weight.codes + row * weight.NUM_INPUTS + place, inside, other=0)
    else:
        tile = _unpack_tile(weight, row, start, dtype, TILE_INPUTS)
    return tile


@triton.jit
def _unpack_tile(
    weight: Matrix, row: tl.tensor, start: int, dtype: tl.constexpr, TILE_INPUTS: tl.constexpr
) -> tl.tensor:
    NUM_INPUTS: tl.constexpr = weight.NUM_INPUTS
    BITS: tl.constexpr = weight.BITS
    SPAN: tl.constexpr = min(weight.GROUP_SIZE & -weight.GROUP_SIZE, TILE_INPUTS)
    NUM_ROWS: tl.constexpr = row.shape[0]
    column = start + tl.arange(0, TILE_INPUTS // SPAN)[None, :] * SPAN
    scale = tl.load(find_scales(weight, row, column), column < NUM_INPUTS, other=0)
    # Loads are two-dimensional: in three, Triton spreads a warp over rows, and its reads do not coalesce.
    if weight.codes.dtype.element_ty != tl.int32:
        place = start + tl.arange(0, TILE_INPUTS)[None, :]
        codes = tl.load(weight.codes + row * NUM_INPUTS + place, place < NUM_INPUTS, other=0.0)
        if IS_INTERPRETED or dtype == tl.float32:
            values = widen(codes, tl.float32)
        else:
            values = shrunk_floats(codes, dtype)
            scale = (scale * growth(dtype)).to(dtype)
        values = tl.reshape(values, (NUM_ROWS, TILE_INPUTS // SPAN, SPAN)) * scale[:, :, None]
    else:
        FIELDS: tl.constexpr = 16 // BITS
        place = start // (8 * FIELDS) * 8 + tl.arange(0, TILE_INPUTS // FIELDS)[None, :]
        source = weight.codes.to(tl.pointer_type(tl.int16)) + row * (NUM_INPUTS // FIELDS) + place
        halves = tl.load(source, place < NUM_INPUTS // FIELDS, other=0)
        halves = tl.reshape(halves, (NUM_ROWS, TILE_INPUTS // SPAN, SPAN // FIELDS))
        if weight.output_scales is None:
            scale, zero = scale_and_zero(scale, weight.scales.dtype.element_ty)
            values = unpack_fields(halves, zero[:, :, None], scale[:, :, None], BITS, dtype)
        else:
            run = tl.reshape(place // 8, (1, TILE_INPUTS // SPAN, SPAN // FIELDS))
            values = unpack_fp4(halves, scale[:, :, None], run, weight.GROUP_SIZE, dtype)
        values = tl.trans(tl.reshape(values, (NUM_ROWS, TILE_INPUTS // FIELDS // 8, 8, FIELDS)), 0, 1, 3, 2)
    return tl.reshape(values.to(dtype), (NUM_ROWS, TILE_INPUTS))


@triton.jit
def await_product() -> None:
    """Call this after multiplying by an unpacked tile in a loop.

    On Hopper, Triton 3.6 lets the next round overwrite registers that the tensor cores have yet to read
    (triton-lang/triton#9433).
    """
    if not IS_INTERPRETED:  # noqa: SIM102 (the interpreter has no target)
        if target_info.cuda_capability_geq(9, 0) and not target_info.cuda_capability_geq(10, 0):
            tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.constexpr_function
def growth(half: tl.dtype) -> float:
    """The difference between the exponents' biases in this type and in e4m3, as a factor."""
    return 2.0 ** (half.exponent_bias - 7)


@triton.jit
def shrunk_floats(codes: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """Return e4m3 codes over `growth(half)`. Moving their bits is quicker than the card's conversion."""
    SHIFT: tl.constexpr = half.fp_mantissa_width - 3
    MASK: tl.constexpr = (0x8000 | 0x7F << SHIFT) * 0x10001
    WIDEN: tl.constexpr = "prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xB3A2;"  # each byte, with its sign
    MOVE: tl.constexpr = f"shl.b32 a, a, {SHIFT}; shl.b32 b, b, {SHIFT}; and.b32 $0, a, {MASK}; and.b32 $1, b, {MASK};"
    FOUR: tl.constexpr = f"{{ .reg .b32 a, b; {WIDEN} {MOVE} }}"
    return tl.inline_asm_elementwise(FOUR, "=r,=r,r", [codes], tl.int16, is_pure=True, pack=4).to(half, bitcast=True)


@triton.jit
def unpack_fields(
    halves: tl.tensor, zero: tl.tensor, scale: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Return each half's codes less their zero and times any scale, along new axes of two."""
    fields = tl.join(_field(halves, zero, scale, 0, BITS, dtype), _field(halves, zero, scale, 8, BITS, dtype))
    if BITS == 4:
        more = tl.join(_field(halves, zero, scale, 4, BITS, dtype), _field(halves, zero, scale, 12, BITS, dtype))
        fields = tl.join(fields, more)
    return fields


@triton.jit
def _field(
    halves: tl.tensor, zero: tl.tensor, scale: tl.tensor, START: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """A field needs no conversion. With the bits of a power of two around it, it is a float: that power plus itself."""
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 and BITS == 4 else tl.float16
    PLACE: tl.constexpr = START % 8 if half == tl.float16 else 0  # float16 has room for a field that stays where it is
    EXPONENT: tl.constexpr = half.fp_mantissa_width - PLACE
    POWER: tl.constexpr = (half.exponent_bias + EXPONENT) * 2**half.fp_mantissa_width
    MASK: tl.constexpr = (2**BITS - 1) * 2**PLACE
    offset = -(zero.to(half) + 2**EXPONENT)
    if IS_INTERPRETED:
        field = (halves >> (START - PLACE) & MASK | POWER).to(half, bitcast=True) + offset
    else:  # two fields at a time, in two instructions where the compiler finds five
        MERGE: tl.constexpr = f"lop3.b32 $0, $0, {MASK * 0x10001}, {POWER * 0x10001}, 0xEA;"
        BOTH: tl.constexpr = f"shr.b32 $0, $1, {START - PLACE}; {MERGE}"
        bits = tl.inline_asm_elementwise(BOTH, "=r,r", [halves], tl.int16, is_pure=True, pack=2)
        field = _multiply_and_add(bits.to(half, bitcast=True), tl.cast(1.0, half), offset)
    if scale is None:
        field = field.to(dtype)
    elif IS_INTERPRETED or half != dtype:
        field = field.to(dtype) * scale
    else:
        field = _multiply_and_add(field, scale, tl.cast(0.0, half))
    return field


@triton.jit
def unpack_fp4(
    halves: tl.tensor, words: tl.tensor, run: tl.tensor, WORD_INPUTS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Like `unpack_fields`. Each half has its word of scales, and its run's number from the start of any word."""
    first_factor = _fp4_factor(words, run * 32 // (WORD_INPUTS // 4))
    last_factor = _fp4_factor(words, (run * 32 + 16) // (WORD_INPUTS // 4))
    evens = tl.join(_fp4_field(halves, first_factor, 0, dtype), _fp4_field(halves, last_factor, 2, dtype))
    odds = tl.join(_fp4_field(halves, first_factor, 1, dtype), _fp4_field(halves, last_factor, 3, dtype))
    return tl.join(evens, odds)


@triton.jit
def _fp4_factor(words: tl.tensor, group: tl.tensor) -> tl.tensor:
    return ((words >> (group & 3) * 8 & 0xFF) << 4 | _FP4_FACTOR).to(tl.int16)


@triton.jit
def _fp4_field(halves: tl.tensor, factor: tl.tensor, FIELD: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Move a field to the first one's places, which weights.FP4_BITS lists, and scale it."""
    if IS_INTERPRETED:  # it has neither assembly nor a sound bfloat16
        wide = halves.to(tl.int32)
        bits = wide << 3 * FIELD & 0x81C0 if FIELD < 3 else wide << 1 & 0x8000 | wide >> 5 & 0x100 | wide >> 4 & 0xC0
        field = (bits << 16).to(tl.float32, bitcast=True) * (factor.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        SHIFTED: tl.constexpr = f"shl.b32 $0, $1, {3 * FIELD}; and.b32 $0, $0, 0x81C081C0;"
        SIGN: tl.constexpr = "shl.b32 a, $1, 1; and.b32 a, a, 0x80008000;"
        HIGH: tl.constexpr = "shr.b32 b, $1, 5; lop3.b32 a, b, 0x01000100, a, 0xEA;"
        LOW: tl.constexpr = "shr.b32 b, $1, 4; lop3.b32 $0, b, 0x00C000C0, a, 0xEA;"
        MOVE: tl.constexpr = SHIFTED if FIELD < 3 else f"{{ .reg .b32 a, b; {SIGN} {HIGH} {LOW} }}"
        bits = tl.inline_asm_elementwise(MOVE, "=r,r", [halves], tl.int16, is_pure=True, pack=2)
        shrunk = bits.to(tl.bfloat16, bitcast=True)
        field = _multiply_and_add(shrunk, factor.to(tl.bfloat16, bitcast=True), tl.cast(0.0, tl.bfloat16))
    return field.to(dtype)


@triton.jit
def _multiply_and_add(x: tl.tensor, factor: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Take neighbours two at a time. Left alone, the compiler may pair others, and then has to sort them out."""
    CODE: tl.constexpr = f"fma.rn.{'bf16x2' if x.dtype == tl.bfloat16 else 'f16x2'} $0, $1, $2, $3;"
    result = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [x, factor, term], tl.int16, is_pure=True, pack=2)
    return result.to(x.dtype, bitcast=True)


@triton.jit
def _dequantize(out: tl.tensor, weight: Matrix, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr) -> None:
    row = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[:, None]
    start = tl.program_id(0) * TILE_INPUTS
    source = row % weight.NUM_OUTPUTS
    tile = scale_outputs(load_tile(weight, source, start, out.dtype.element_ty, TILE_INPUTS), weight, source)
    column = start + tl.arange(0, TILE_INPUTS)[None, :]
    tl.store(out + row * weight.NUM_INPUTS + column, tile, (row < weight.NUM_OUTPUTS) & (column < weight.NUM_INPUTS))
