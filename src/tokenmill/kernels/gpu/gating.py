"""Folds a gated activation into a product whose tiles are [outputs, rows].

Eight gates alternate with the eight outputs that they multiply, so that the tensor cores leave both in one thread.
"""

import triton
from triton import language as tl

from tokenmill.kernels.gpu.layers import gated


@triton.jit
def own_outputs(index: int, lane: tl.tensor, NUM_OUTPUTS: tl.constexpr, GATE: tl.constexpr) -> tl.tensor:
    """Return the weight's row for each lane of the tile with this index. Lanes past the end repeat the last."""
    TILE: tl.constexpr = lane.numel
    if GATE is None:
        output = tl.minimum(index * TILE + lane, NUM_OUTPUTS - 1)
    else:
        WIDTH: tl.constexpr = NUM_OUTPUTS // 2
        output = tl.minimum(index * (TILE // 2) + lane // 16 * 8 + lane % 8, WIDTH - 1) + lane // 8 % 2 * WIDTH
    return output


@triton.jit
def activate_tile(tile: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    NUM_OUTPUTS: tl.constexpr = tile.shape[0]
    NUM_ROWS: tl.constexpr = tile.shape[1]
    gates, ups = tile.reshape(NUM_OUTPUTS // 16, 2, 8, NUM_ROWS).permute(0, 2, 3, 1).split()
    return gated(gates, ups, GATE).reshape(NUM_OUTPUTS // 2, NUM_ROWS)
