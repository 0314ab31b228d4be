"""Products with quantized weights. One row streams the codes, a few unpack tiles for the tensor cores,
and many go to cuBLAS: in FP8 where that is allowed, and otherwise on an unpacked copy.
"""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton import language as tl

from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.fp8 import for_kernel, widen
from tokenmill.kernels.weights import QuantizedWeight

_MAX_FUSED_ROWS = 64
_MAX_FUSED_FP8_ROWS = 16  # past this, FP8's own tensor cores win


def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    if weight.input_order is not None:
        x = x.index_select(1, weight.input_order)
    card, num_rows, (num_outputs, num_inputs) = card_of(x.device), len(x), weight.shape
    if num_rows > _MAX_FUSED_FP8_ROWS and _can_multiply_in_fp8(x, weight):
        codes, scales = round_to_fp8(x)
        return torch._scaled_mm(codes, weight.codes.T, scales, weight.scales.T, bias, out_dtype=x.dtype)
    if num_rows > (_MAX_FUSED_ROWS if x.itemsize == 2 else 1):
        return functional.linear(x, dequantize(weight, x.dtype), bias)

    out = x.new_empty(num_rows, num_outputs)
    if num_rows == 1:
        tile_outputs, tile_inputs, num_warps = _vector_tiles(num_inputs, weight.bits)
        kernel = _fp8_vector if weight.zeros is None else _integer_vector
        kernel[(triton.cdiv(num_outputs, tile_outputs),)](
            x, bias, out, *_describe(weight), tile_outputs, tile_inputs, num_warps=num_warps, **card.chaining
        )
    else:
        tile_rows = 16 if num_rows <= 16 else _MAX_FUSED_ROWS
        tile_outputs, tile_inputs, num_warps, num_stages, programs_each = _rows_tiles()
        # Unpacking is slow enough that the card must be full, so narrow products are split along their inputs.
        num_tiles, num_steps = triton.cdiv(num_outputs, tile_outputs), triton.cdiv(num_inputs, tile_inputs)
        steps_each = triton.cdiv(num_steps, min(max(programs_each * card.num_multiprocessors // num_tiles, 1), 16))
        parts = x.new_empty(triton.cdiv(num_steps, steps_each), num_rows, num_outputs, dtype=torch.float32)
        _quantized_rows[num_tiles, len(parts)](
            x, parts, num_rows, *_describe(weight), steps_each, tile_rows, tile_outputs, tile_inputs,
            num_warps=num_warps, num_stages=num_stages, **card.chaining,
        )  # fmt: skip
        _add_parts[triton.cdiv(num_outputs, 512), num_rows](parts, bias, out, len(parts), num_outputs, **card.chaining)
    return out


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    out = weight.scales.new_empty(weight.shape, dtype=dtype)
    _dequantize[triton.cdiv(out.shape[1], 512), triton.cdiv(len(out), 16)](out, *_describe(weight), 16, 512)
    return out


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row in e4m3, and its scale."""
    codes, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1, dtype=torch.float32)
    tile = triton.next_power_of_2(x.shape[1])
    options: dict[str, Any] = {"num_warps": min(max(tile // 1024, 1), 16), **card_of(x.device).chaining}
    _round_to_fp8[(len(x),)](x, codes, scales, x.shape[1], tile, **options)
    return codes, scales


def _can_multiply_in_fp8(x: Tensor, weight: QuantizedWeight) -> bool:
    is_plain = weight.rounds_inputs and weight.scales.shape[1] == 1 and not any(size % 16 for size in weight.shape)
    return is_plain and x.itemsize == 2 and card_of(x.device).capability >= 89


def _describe(weight: QuantizedWeight) -> tuple[Any, ...]:
    return for_kernel(weight.codes), weight.scales, weight.zeros, *weight.shape, weight.group_size, weight.bits


# Both rules come from benchmarks/tiles.py on an H200.
def _vector_tiles(num_inputs: int, bits: int) -> tuple[int, int, int]:
    if bits == 4:
        return (8, 4096, 4) if num_inputs <= 4096 else (8, 2048, 2)
    return (4, 4096, 4) if num_inputs <= 4096 else (4, 2048, 4)


def _rows_tiles() -> tuple[int, int, int, int, int]:
    return 64, 128, 4, 3, 3


@triton.jit
def load_groups(
    scales: tl.tensor, zeros: tl.tensor, row: tl.tensor, start: int,
    NUM_INPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the scale and zero of each run of four words in a tile. Triton cannot pipeline loads this narrow."""
    RUN: tl.constexpr = 128 // BITS
    column = start + tl.arange(0, TILE_INPUTS // RUN)[None, :] * RUN
    group = row * (NUM_INPUTS // GROUP_SIZE) + column // GROUP_SIZE
    scale = tl.load(scales + group, column < NUM_INPUTS, other=0)
    return scale, scale if zeros is None else tl.load(zeros + group, column < NUM_INPUTS, other=0)


@triton.jit
def _fp8_vector(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: None,
    NUM_OUTPUTS: tl.constexpr, NUM_INPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    # Eight codes to a thread, like the inputs: with sixteen, each tile would be shuffled to match them.
    row, column = (output % NUM_OUTPUTS).to(tl.int64), tl.max_contiguous(tl.arange(0, TILE_INPUTS), 8)[None, :]
    source = codes + row[:, None] * NUM_INPUTS + column
    ahead = tl.load(source, column < NUM_INPUTS, other=0.0, eviction_policy="evict_first")
    await_inputs(CHAINED)
    total = tl.zeros((TILE_OUTPUTS, TILE_INPUTS), tl.float32)
    for start in range(0, NUM_INPUTS, TILE_INPUTS):
        values, following, inside = widen(ahead, tl.float32), start + TILE_INPUTS, start + column < NUM_INPUTS
        ahead = tl.load(source + following, following + column < NUM_INPUTS, other=0.0, eviction_policy="evict_first")
        if GROUP_SIZE < NUM_INPUTS:
            values *= tl.load(scales + (row[:, None] * NUM_INPUTS + start + column) // GROUP_SIZE, inside, other=0)
        total += values * tl.load(x + start + column, inside, other=0).to(tl.float32)
    result = tl.sum(total, 1)
    if GROUP_SIZE == NUM_INPUTS:
        result *= tl.load(scales + row)
    _store_vector(result, bias, out, output, NUM_OUTPUTS)


@triton.jit
def _integer_vector(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    NUM_OUTPUTS: tl.constexpr, NUM_INPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A field in the low 24 bits of a word, read as a float32, is its value times 2^-149: no conversion is needed."""
    FIELDS: tl.constexpr = 32 // BITS
    RUN: tl.constexpr = 4 * FIELDS
    NUM_RUNS: tl.constexpr = TILE_INPUTS // RUN
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    row, word = (output % NUM_OUTPUTS).to(tl.int64)[:, None], tl.arange(0, NUM_RUNS * 4)[None, :]
    source = codes + row * (NUM_INPUTS // FIELDS) + word
    ahead = tl.load(source, word < NUM_INPUTS // FIELDS, other=0, eviction_policy="evict_first")
    next_scale, next_zero = load_groups(scales, zeros, row, 0, NUM_INPUTS, GROUP_SIZE, BITS, TILE_INPUTS)
    await_inputs(CHAINED)
    total = tl.zeros((TILE_OUTPUTS, NUM_RUNS), tl.float32)
    for first in range(0, NUM_INPUTS // FIELDS, NUM_RUNS * 4):
        words, following = ahead, first + NUM_RUNS * 4
        ahead = tl.load(
            source + following, following + word < NUM_INPUTS // FIELDS, other=0, eviction_policy="evict_first"
        )
        scale, zero = next_scale.to(tl.float32), next_zero.to(tl.float32)
        next_scale, next_zero = load_groups(
            scales, zeros, row, following * FIELDS, NUM_INPUTS, GROUP_SIZE, BITS, TILE_INPUTS
        )
        products, inputs = tl.zeros(words.shape, tl.float32), tl.zeros(word.shape, tl.float32)
        for field in tl.static_range(FIELDS):
            place = first * FIELDS + word // 4 * RUN + field * 4 + word % 4
            value = tl.load(x + place, first + word < NUM_INPUTS // FIELDS, other=0).to(tl.float32)
            bits = (words >> (field * BITS // 24 * 24)) & (((1 << BITS) - 1) << (field * BITS % 24))
            products += bits.to(tl.float32, bitcast=True) * (value * 2.0 ** (80 - field * BITS % 24))
            inputs += value
        products = tl.sum(tl.reshape(products, (TILE_OUTPUTS, NUM_RUNS, 4)), 2)
        total += (products * 2.0**69 - tl.sum(tl.reshape(inputs, (1, NUM_RUNS, 4)), 2) * zero) * scale
    _store_vector(tl.sum(total, 1), bias, out, output, NUM_OUTPUTS)


@triton.jit
def _store_vector(result: tl.tensor, bias: tl.tensor, out: tl.tensor, output: tl.tensor, SIZE: tl.constexpr) -> None:
    if bias is not None:
        result += tl.load(bias + output % SIZE).to(tl.float32)
    tl.store(out + output, result, output < SIZE)


@triton.jit
def unpack_tile(
    codes: tl.tensor, scale: tl.tensor, zero: tl.tensor, row: tl.tensor, start: int, dtype: tl.constexpr,
    NUM_INPUTS: tl.constexpr, BITS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the weights of each `row` from input `start` on, and 0 past the last input."""
    FIELDS: tl.constexpr = 32 // BITS
    RUN: tl.constexpr = 4 * FIELDS
    # Loads are two-dimensional: in three, Triton spreads a warp over rows, and its reads do not coalesce.
    scale = scale.to(tl.float32)
    if codes.dtype.element_ty != tl.int32:
        place = start + tl.arange(0, TILE_INPUTS)[None, :]
        values = widen(tl.load(codes + row * NUM_INPUTS + place, place < NUM_INPUTS, other=0.0), tl.float32)
        tile = (tl.reshape(values, (row.shape[0], TILE_INPUTS // RUN, RUN)) * scale[:, :, None]).to(dtype)
    else:
        word = start // RUN * 4 + tl.arange(0, TILE_INPUTS // FIELDS)[None, :]
        words = tl.load(codes + row * (NUM_INPUTS // FIELDS) + word, word < NUM_INPUTS // FIELDS, other=0)
        shifts = (tl.arange(0, FIELDS) * BITS)[None, None, :, None]
        fields = (tl.reshape(words, (row.shape[0], TILE_INPUTS // RUN, 1, 4)) >> shifts) & ((1 << BITS) - 1)
        # With 2^23's bits around it, a field reads as the float 2^23 + field, which is quicker than converting it.
        offset = zero.to(tl.float32) + 2.0**23
        values = (fields | 0x4B000000).to(tl.float32, bitcast=True) - offset[:, :, None, None]
        tile = (values * scale[:, :, None, None]).to(dtype)
    return tl.reshape(tile, (row.shape[0], TILE_INPUTS))


@triton.jit(do_not_specialize=["num_rows"])
def _quantized_rows(
    x: tl.tensor, parts: tl.tensor, num_rows: int, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    NUM_OUTPUTS: tl.constexpr, NUM_INPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr,
    NUM_STEPS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    output = (tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    source, first = (output % NUM_OUTPUTS).to(tl.int64), tl.program_id(1) * NUM_STEPS * TILE_INPUTS
    row, column = tl.arange(0, TILE_ROWS)[None, :], tl.arange(0, TILE_INPUTS)[:, None]
    scale, zero = load_groups(scales, zeros, source, first, NUM_INPUTS, GROUP_SIZE, BITS, TILE_INPUTS)
    await_inputs(CHAINED)
    total = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for step in range(NUM_STEPS):
        start = first + step * TILE_INPUTS
        inputs = tl.load(
            x + row * NUM_INPUTS + start + column, (start + column < NUM_INPUTS) & (row < num_rows), other=0
        )
        tile = unpack_tile(codes, scale, zero, source, start, inputs.dtype, NUM_INPUTS, BITS, TILE_INPUTS)
        scale, zero = load_groups(scales, zeros, source, start + TILE_INPUTS, NUM_INPUTS, GROUP_SIZE, BITS, TILE_INPUTS)
        total = tl.dot(tile, inputs, total)
    place = (tl.program_id(1) * num_rows + row) * NUM_OUTPUTS + output
    tl.store(parts + place, total, (row < num_rows) & (output < NUM_OUTPUTS))


@triton.jit
def _add_parts(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    NUM_PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    output, row = tl.program_id(0) * 512 + tl.arange(0, 512), tl.program_id(1)
    await_inputs(CHAINED)
    total = tl.zeros((512,), tl.float32)
    for part in tl.static_range(NUM_PARTS):
        total += tl.load(parts + (part * tl.num_programs(1) + row) * SIZE + output, output < SIZE, other=0)
    _store_vector(total, bias, out + row * SIZE, output, SIZE)


@triton.jit
def _dequantize(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    NUM_OUTPUTS: tl.constexpr, NUM_INPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    output, start = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS), tl.program_id(0) * TILE_INPUTS
    source = (output % NUM_OUTPUTS).to(tl.int64)[:, None]
    scale, zero = load_groups(scales, zeros, source, start, NUM_INPUTS, GROUP_SIZE, BITS, TILE_INPUTS)
    tile = unpack_tile(codes, scale, zero, source, start, out.dtype.element_ty, NUM_INPUTS, BITS, TILE_INPUTS)
    row, column = output.to(tl.int64)[:, None], start + tl.arange(0, TILE_INPUTS)[None, :]
    tl.store(out + row * NUM_INPUTS + column, tile, (row < NUM_OUTPUTS) & (column < NUM_INPUTS))


@triton.jit
def _round_to_fp8(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    column = tl.arange(0, TILE)
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    await_inputs(CHAINED)
    values = tl.load(x + place, column < WIDTH, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / 448  # the largest e4m3 value
    tl.store(codes + place, values * (1 / scale), column < WIDTH)
    tl.store(scales + tl.program_id(0), scale)
