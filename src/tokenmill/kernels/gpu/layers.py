"""The element-wise work between a layer's matrix products, one kernel for each gap."""

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import IS_INTERPRETED, await_inputs, card_of
from tokenmill.kernels.twins.layers import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation, NormedUpdate

_SWIGLU_LIMIT = tl.constexpr(SWIGLU_LIMIT)
_SWIGLU_SLOPE = tl.constexpr(SWIGLU_SLOPE)
_ACTIVATION_TILE = 1024


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """For a few int32 indices, torch takes two kernels, and over 5 µs on an H200."""
    width = table.shape[1]
    out = table.new_empty(len(indices), width)
    _look_up[len(indices), triton.cdiv(width, _ACTIVATION_TILE)](
        table, indices, out, table.stride(0), width, _ACTIVATION_TILE, **card_of(out.device).chaining
    )
    return out


def add_and_normalise(
    residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    num_tokens, width = residual.shape
    out = residual.new_empty(residual.shape)
    tile = triton.next_power_of_2(width)
    _add_and_normalise[(num_tokens,)](
        residual, update, weight, bias, out, eps, width, tile,
        num_warps=min(max(tile // 512, 1), 16), **card_of(out.device).chaining,
    )  # fmt: skip
    return out


def add_normalised(residual: Tensor, update: NormedUpdate, gains: Tensor, eps: float) -> Tensor:
    num_tokens, width = residual.shape
    out = residual.new_empty(len(gains), num_tokens, width)
    tile = triton.next_power_of_2(width)
    _add_normalised[(num_tokens,)](
        residual, *update, gains, out, eps, len(gains), width, tile,
        num_warps=min(max(tile // 512, 1), 16), **card_of(out.device).chaining,
    )  # fmt: skip
    return out


def mean_squares(x: Tensor, first_width: int, second_width: int, factor: float) -> Tensor:
    means = x.new_empty(len(x), 2, dtype=torch.float32)
    tile = triton.next_power_of_2(first_width + second_width)
    _mean_squares[(len(x),)](
        x, means, factor, x.stride(0), first_width, second_width, tile,
        num_warps=min(max(tile // 512, 1), 16), **card_of(x.device).chaining,
    )  # fmt: skip
    return means


def normalise_spans(x: Tensor, first_gain: Tensor, second_gain: Tensor, means: Tensor, eps: float) -> None:
    widths = len(first_gain), len(second_gain)
    grid = (len(x), triton.cdiv(sum(widths), _ACTIVATION_TILE))
    _normalise_spans[grid](
        x, first_gain, second_gain, means, eps, x.stride(0), *widths, _ACTIVATION_TILE, **card_of(x.device).chaining
    )


def activate(x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
    num_tokens = len(x)
    width = x.shape[1] // (1 + is_gated)
    out = x.new_empty(num_tokens, width)
    grid = (num_tokens * triton.cdiv(width, _ACTIVATION_TILE),)
    _activate[grid](x, out, activation, is_gated, width, _ACTIVATION_TILE, **card_of(out.device).chaining)
    return out


def gate(x: Tensor, gates: Tensor) -> Tensor:
    num_tokens, width = x.shape
    grid = (num_tokens, triton.cdiv(width, _ACTIVATION_TILE))
    _gate[grid](x, gates, *gates.expand_as(x).stride(), width, _ACTIVATION_TILE, **card_of(x.device).chaining)
    return x


@triton.jit(do_not_specialize_on_alignment=["indices"])
def _look_up(
    table: tl.tensor, indices: tl.tensor, out: tl.tensor, ROW_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    await_inputs(CHAINED)
    row = tl.load(indices + place).to(tl.int64)
    tl.store(out + place * WIDTH + column, tl.load(table + row * ROW_STRIDE + column, column < WIDTH), column < WIDTH)


@triton.jit
def _mean_squares(
    x: tl.tensor, means: tl.tensor, factor: float, TOKEN_STRIDE: tl.constexpr, FIRST_WIDTH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, TILE)
    await_inputs(CHAINED)
    values = tl.load(x + token * TOKEN_STRIDE + column, column < FIRST_WIDTH + SECOND_WIDTH, other=0).to(tl.float32)
    squares = values * values
    tl.store(means + token * 2, tl.sum(tl.where(column < FIRST_WIDTH, squares, 0)) * factor / FIRST_WIDTH)
    tl.store(means + token * 2 + 1, tl.sum(tl.where(column < FIRST_WIDTH, 0, squares)) * factor / SECOND_WIDTH)


@triton.jit
def _normalise_spans(
    x: tl.tensor, first_gain: tl.tensor, second_gain: tl.tensor, means: tl.tensor, eps: float,
    TOKEN_STRIDE: tl.constexpr, FIRST_WIDTH: tl.constexpr, SECOND_WIDTH: tl.constexpr, TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < FIRST_WIDTH + SECOND_WIDTH
    is_second = column >= FIRST_WIDTH
    gain = tl.load(first_gain + column, column < FIRST_WIDTH, other=0).to(tl.float32)
    gain += tl.load(second_gain + column - FIRST_WIDTH, inside & is_second, other=0).to(tl.float32)
    await_inputs(CHAINED)
    mean = tl.where(is_second, tl.load(means + token * 2 + 1), tl.load(means + token * 2))
    place = x + token * TOKEN_STRIDE + column
    tl.store(place, tl.load(place, inside, other=0).to(tl.float32) * tl.rsqrt(mean + eps) * gain, inside)


@triton.jit
def _gate(
    x: tl.tensor, gates: tl.tensor, token_stride: int, COLUMN_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    await_inputs(CHAINED)
    factor = sigmoid(tl.load(gates + token * token_stride + column * COLUMN_STRIDE, inside, other=0).to(tl.float32))
    place = x + token * WIDTH + column
    tl.store(place, tl.load(place, inside, other=0) * factor, inside)


@triton.jit
def _add_and_normalise(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: float,
    WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, TILE)
    inside = column < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, inside, other=0).to(tl.float32)
    await_inputs(CHAINED)
    total = tl.load(residual + place, inside, other=0)
    if update is not None:
        total = (total.to(tl.float32) + tl.load(update + place, inside, other=0).to(tl.float32)).to(total.dtype)
        tl.store(residual + place, total, inside)
    x = total.to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + column, inside, other=0).to(tl.float32)
    tl.store(out + place, x, inside)


@triton.jit
def _add_normalised(
    residual: tl.tensor, term: tl.tensor, gain: tl.tensor, scale: tl.tensor, other_term: tl.tensor,
    term_gains: tl.tensor, gains: tl.tensor, out: tl.tensor, eps: float,
    NUM_GAINS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, TILE)
    inside = column < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    # Gains come from far memory, so they travel while the kernel before this one still runs.
    sum_gain = tl.load(gain + column, inside, other=0)
    factor = 1.0 if scale is None else tl.load(scale)
    if other_term is not None:
        own_gain = tl.load(term_gains + column, inside, other=0)
        other_gain = tl.load(term_gains + WIDTH + column, inside, other=0)
    out_gains: tl.tuple = ()
    for index in tl.static_range(NUM_GAINS):
        out_gains += (tl.load(gains + index * WIDTH + column, inside, other=0),)
    await_inputs(CHAINED)
    total = tl.load(residual + place, inside, other=0)
    x = tl.load(term + place, inside, other=0)
    if other_term is not None:
        other = tl.load(other_term + place, inside, other=0)
        x = _rms_norm(x, eps, WIDTH) * own_gain + _rms_norm(other, eps, WIDTH) * other_gain
    total = ((total.to(tl.float32) + _rms_norm(x, eps, WIDTH) * sum_gain) * factor).to(total.dtype)
    tl.store(residual + place, total, inside)
    normalised = _rms_norm(total, eps, WIDTH)
    for index in tl.static_range(NUM_GAINS):
        tl.store(out + index * tl.num_programs(0) * WIDTH + place, normalised * out_gains[index], inside)


@triton.jit
def _rms_norm(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)


@triton.jit
def _activate(
    inputs: tl.tensor, out: tl.tensor, KIND: tl.constexpr, IS_GATED: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    NUM_TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // NUM_TILES).to(tl.int64)
    column = tl.program_id(0) % NUM_TILES * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    source = inputs + token * (2 * WIDTH if IS_GATED else WIDTH) + column
    await_inputs(CHAINED)
    tl.store(out + token * WIDTH + column, load_activated(source, inside, KIND, IS_GATED, WIDTH), inside)


@triton.jit
def load_activated(
    source: tl.tensor, inside: tl.tensor, KIND: tl.constexpr, IS_GATED: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    x = tl.load(source, inside, other=0).to(tl.float32)
    return gated(x, tl.load(source + WIDTH, inside, other=0).to(tl.float32), KIND) if IS_GATED else activated(x, KIND)


@triton.jit
def gated(gates: tl.tensor, ups: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "clamped_swiglu":  # NaN must survive the limits, so that its request fails
        gates = tl.minimum(gates, _SWIGLU_LIMIT, tl.PropagateNan.ALL)
        ups = tl.maximum(tl.minimum(ups, _SWIGLU_LIMIT, tl.PropagateNan.ALL), -_SWIGLU_LIMIT, tl.PropagateNan.ALL)
        result = gates * sigmoid(_SWIGLU_SLOPE * gates) * (ups + 1)
    else:
        result = activated(gates, KIND) * ups
    return result


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x *= sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(z)) / 2 is sigmoid(2z)
    elif KIND == "relu":
        x = tl.where(x < 0, 0, x)
    return x


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Triton's own takes three times the instructions, to keep subnormal numbers."""
    divisor = 1 + tl.exp2(x * -1.4426950408889634)
    if IS_INTERPRETED:
        return 1 / divisor
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [divisor], tl.float32, is_pure=True, pack=1)
