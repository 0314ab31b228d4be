"""Adds up a product that was split along its inputs, to fill the card."""

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.layers import gated
from tokenmill.kernels.twins.layers import Activation

_TILE = tl.constexpr(512)


def add_parts(parts: Tensor, bias: Tensor | None, out: Tensor, gate: Activation | None = None) -> None:
    """With a `gate`, write the sum's gated activation."""
    num_rows, width = out.shape
    grid = triton.cdiv(width, _TILE.value), num_rows
    _add_parts[grid](parts, bias, out, len(parts), width, gate, **card_of(out.device).chaining)


@triton.jit(do_not_specialize=["num_parts"])
def _add_parts(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor, num_parts: int, WIDTH: tl.constexpr, GATE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    output = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    inside = output < WIDTH
    offset = 0.0 if bias is None else tl.load(bias + output, inside).to(tl.float32)
    await_inputs(CHAINED)
    if GATE is None:
        total = _sum(parts + output, inside, num_parts, WIDTH) + offset
    else:
        gates = _sum(parts + output, inside, num_parts, 2 * WIDTH)
        total = gated(gates, _sum(parts + WIDTH + output, inside, num_parts, 2 * WIDTH), GATE)
    tl.store(out + tl.program_id(1) * WIDTH + output, total, inside)


@triton.jit
def _sum(columns: tl.tensor, inside: tl.tensor, num_parts: int, WIDTH: tl.constexpr) -> tl.tensor:
    total = tl.zeros((_TILE,), tl.float32)
    for first in range(0, num_parts, 8):
        for offset in tl.static_range(8):  # so that their loads overlap
            place = columns + ((first + offset) * tl.num_programs(1) + tl.program_id(1)) * WIDTH
            total += tl.load(place, inside & (first + offset < num_parts), other=0)
    return total
