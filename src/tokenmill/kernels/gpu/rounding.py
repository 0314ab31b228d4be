"""Rounds the inputs of a product to FP8, with a scale for each row or for each group of a row's inputs."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.layers import load_activated
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import FP8_BLOCK

GROUP = tl.constexpr(FP8_BLOCK)
_TILE_GROUPS = tl.constexpr(16)


class Rounded(NamedTuple):
    codes: Tensor  # [num_rows, width], e4m3
    scales: Tensor  # [num_groups, num_rows], float32


def aligned_rows(num_rows: int) -> int:
    """Hopper's products copy scales in bulk, so each group's must start at a multiple of 16 bytes."""
    return math.ceil(num_rows / 4) * 4


def new_rounded(like: Tensor, num_rows: int, width: int) -> Rounded:
    codes = like.new_empty(num_rows, width, dtype=torch.float8_e4m3fn)
    return Rounded(codes, like.new_empty(triton.cdiv(width, FP8_BLOCK), num_rows, dtype=torch.float32))


def round_rows(x: Tensor, num_rows: int, gate: Activation | None = None) -> Rounded:
    """With a `gate`, round the gated activation. The result has `num_rows` rows, and those past x's are unset."""
    width = x.shape[1] // (2 if gate else 1)
    codes = x.new_empty(num_rows, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(1, num_rows, dtype=torch.float32)
    tile = triton.next_power_of_2(width)
    options: dict[str, Any] = {"num_warps": min(max(tile // 1024, 1), 16), **card_of(x.device).chaining}
    _round_rows[(len(x),)](x, codes, scales, gate, width, tile, **options)
    return Rounded(codes, scales)


def round_groups(x: Tensor, num_rows: int, places: Tensor | None = None, gate: Activation | None = None) -> Rounded:
    """The result has `num_rows` rows. Each of x goes to its own or, given `places`, to several. The rest are unset."""
    width = x.shape[1] // (2 if gate else 1)
    rounded = new_rounded(x, num_rows, width)
    _round_groups[len(x), triton.cdiv(len(rounded.scales), _TILE_GROUPS.value)](
        x, *rounded, places, num_rows, gate, width, 1 if places is None else places.shape[1],
        **card_of(x.device).chaining,
    )  # fmt: skip
    return rounded


@triton.jit
def scale_for(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, 1e-12) * (1 / 448)  # the largest e4m3 value


@triton.jit
def _round_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, GATE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, TILE)
    first = tl.program_id(0).to(tl.int64) * WIDTH
    await_inputs(CHAINED)
    source = x + first * (1 if GATE is None else 2) + column
    values = load_activated(source, column < WIDTH, GATE, GATE is not None, WIDTH)
    scale = scale_for(tl.max(tl.abs(values)))
    tl.store(codes + first + column, values * (1 / scale), column < WIDTH)
    tl.store(scales + tl.program_id(0), scale)


@triton.jit(do_not_specialize=["num_rows"])
def _round_groups(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, places: tl.tensor, num_rows: int,
    GATE: tl.constexpr, WIDTH: tl.constexpr, NUM_COPIES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    group = (tl.program_id(1) * _TILE_GROUPS + tl.arange(0, _TILE_GROUPS))[:, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    await_inputs(CHAINED)
    source = x + row * (WIDTH if GATE is None else 2 * WIDTH) + column
    values = load_activated(source, column < WIDTH, GATE, GATE is not None, WIDTH)
    scale = scale_for(tl.max(tl.abs(values), 1, keep_dims=True))
    rounded = (values * (1 / scale)).to(codes.dtype.element_ty)
    for copy in tl.static_range(NUM_COPIES):
        place = row if places is None else tl.load(places + row * NUM_COPIES + copy).to(tl.int64)
        tl.store(codes + place * WIDTH + column, rounded, (place >= 0) & (column < WIDTH))
        tl.store(scales + group * num_rows + place, scale, (place >= 0) & (group * GROUP < WIDTH))
