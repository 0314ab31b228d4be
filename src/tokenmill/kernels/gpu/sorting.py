"""Sorts the pairs of a token and an expert into tiles of one expert each.

Grids follow from the number of pairs alone, so the host never waits and graphs work.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.routing import NO_EXPERT, Assignment

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_TILE = tl.constexpr(1024)
_LONG_TILE = tl.constexpr(8192)
_FEW_PAIRS = 512


class Placement(NamedTuple):
    """Rows for the pairs, in which each expert's start a new tile and no tile in use is empty."""

    places: Tensor  # [num_tokens, top_k]; negative without an expert
    tile_experts: Tensor  # [max_tiles]
    num_tiles: Tensor  # []


def sorted_into_tiles(assignment: Assignment, tile_pairs: int) -> Assignment:
    """The tiles in use come first, and the rest have no pairs."""
    experts = assignment.experts
    num_experts = assignment.num_experts
    num_pairs = experts.numel()
    order = experts.new_empty(num_pairs)
    tiles = experts.new_empty(min(num_pairs // tile_pairs + num_experts, num_pairs), 3)
    num_tiles = experts.new_empty(())
    # With few pairs, each program counts those of all experts, which saves a kernel.
    has_few = num_pairs <= _FEW_PAIRS
    _sort_pairs[(num_experts,)](
        experts, None if has_few else _count(assignment), order, tiles, num_tiles, num_pairs, len(tiles), tile_pairs,
        max(triton.next_power_of_2(num_experts), 32), _FEW_PAIRS if has_few else 2048,
        num_warps=4 if has_few else 8, **card_of(experts.device).chaining,
    )  # fmt: skip
    return replace(assignment, order=order, tiles=tiles, num_tiles=num_tiles, tile_pairs=tile_pairs)


def _count(assignment: Assignment) -> Tensor:
    experts = assignment.experts
    counts = experts.new_empty(assignment.num_experts)
    _count_pairs[(len(counts),)](experts, counts, experts.numel(), num_warps=16, **card_of(experts.device).chaining)
    return counts


def place_pairs(assignment: Assignment, tile_pairs: int) -> Placement:
    experts = assignment.experts
    num_experts = assignment.num_experts
    num_pairs = experts.numel()
    chaining = card_of(experts.device).chaining
    counts = _count(assignment)
    placement = Placement(
        places=experts.new_empty(experts.shape),
        tile_experts=experts.new_empty(num_pairs // tile_pairs + num_experts),
        num_tiles=experts.new_empty(()),
    )
    _place_pairs[(num_experts,)](
        experts, counts, *placement, num_pairs, tile_pairs, triton.next_power_of_2(num_experts), num_warps=16,
        **chaining,
    )  # fmt: skip
    return placement


def spread_rows(x: Tensor, num_rows: int, places: Tensor) -> Tensor:
    """Return `num_rows` rows, with a copy of each token's at its pairs' places. The rest are unset."""
    width = x.shape[1]
    out = x.new_empty(num_rows, width)
    grid = len(x), triton.cdiv(width, _TILE.value)
    _spread_rows[grid](x, out, places, width, places.shape[1], **card_of(x.device).chaining)
    return out


@triton.jit(do_not_specialize=["num_pairs", "max_tiles", "tile_pairs"])
def _sort_pairs(
    experts: tl.tensor, counts: tl.tensor, order: tl.tensor, tiles: tl.tensor, num_tiles: tl.tensor, num_pairs: int,
    max_tiles: int, tile_pairs: int, TILE_EXPERTS: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program per expert. Without `counts`, all pairs must fit one tile."""
    expert = tl.program_id(0)
    other = tl.arange(0, TILE_EXPERTS)
    lane = tl.arange(0, TILE)
    await_inputs(CHAINED)
    if counts is None:
        chosen = _load_experts(experts, lane, num_pairs)
        sizes = tl.histogram(tl.maximum(chosen, 0), TILE_EXPERTS, chosen >= 0)
    else:
        sizes = tl.load(counts + other, other <= expert, other=0)
    first = tl.sum(tl.where(other < expert, sizes, 0))
    first_tile = tl.sum(tl.where(other < expert, tl.cdiv(sizes, tile_pairs), 0))
    end = first
    for start in range(0, num_pairs, TILE):
        is_own = _load_experts(experts, start + lane, num_pairs) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + lane, is_own)
        end += tl.sum(is_own.to(tl.int32))
    end_tile = first_tile + tl.cdiv(end - first, tile_pairs)
    if expert == tl.num_programs(0) - 1:
        tl.store(num_tiles, end_tile)
        end_tile = max_tiles
    for start in range(first_tile, end_tile, TILE):
        tile = start + lane
        begin = first + (tile - first_tile) * tile_pairs
        tl.store(tiles + tile * 3, expert, tile < end_tile)
        tl.store(tiles + tile * 3 + 1, begin, tile < end_tile)
        tl.store(tiles + tile * 3 + 2, end - begin, tile < end_tile)


@triton.jit
def read_tile(
    order: tl.tensor, tiles: tl.tensor, tile: int, lane: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's expert, each lane's pair, which lanes have one, and their number."""
    count = tl.load(tiles + tile * 3 + 2)
    pair = find_pairs(order, tl.load(tiles + tile * 3 + 1), lane, count)
    return tl.load(tiles + tile * 3).to(tl.int64), pair, lane < count, count


@triton.jit
def find_pairs(order: tl.tensor, first: int, lane: tl.tensor, count: int) -> tl.tensor:
    """Return each lane's pair in a tile that has `count` of them. Without an `order`, they are simply rows."""
    pair = first + lane if order is None else tl.load(order + first + lane, lane < count, other=0)
    return pair.to(tl.int64)


@triton.jit
def _load_experts(experts: tl.tensor, pair: tl.tensor, num_pairs: int) -> tl.tensor:
    return tl.load(experts + pair, pair < num_pairs, other=_NO_EXPERT)


@triton.jit(do_not_specialize=["num_pairs"])
def _count_pairs(experts: tl.tensor, counts: tl.tensor, num_pairs: int, CHAINED: tl.constexpr) -> None:
    expert = tl.program_id(0)
    await_inputs(CHAINED)
    found = tl.zeros((_LONG_TILE,), tl.int32)
    for start in range(0, num_pairs, _LONG_TILE):
        found += (_load_experts(experts, start + tl.arange(0, _LONG_TILE), num_pairs) == expert).to(tl.int32)
    tl.store(counts + expert, tl.sum(found))


@triton.jit(do_not_specialize=["num_pairs"])
def _place_pairs(
    experts: tl.tensor, counts: tl.tensor, places: tl.tensor, tile_experts: tl.tensor, num_tiles: tl.tensor,
    num_pairs: int, TILE_PAIRS: tl.constexpr, TILE_EXPERTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program per expert. Each lane numbers the pairs that it sees, after those of the lanes before it."""
    expert = tl.program_id(0)
    other = tl.arange(0, TILE_EXPERTS)
    lane = tl.arange(0, _TILE)
    await_inputs(CHAINED)
    tile_counts = tl.cdiv(tl.load(counts + other, other <= expert, other=0), TILE_PAIRS)
    first_tile = tl.sum(tl.where(other < expert, tile_counts, 0))
    end_tile = tl.sum(tile_counts)
    for start in range(first_tile, end_tile, _TILE):
        tl.store(tile_experts + start + lane, expert, start + lane < end_tile)
    tl.store(num_tiles, end_tile, expert == tl.num_programs(0) - 1)

    found = tl.zeros((_TILE,), tl.int32)
    for start in range(0, num_pairs, _LONG_TILE):
        for offset in tl.static_range(0, _LONG_TILE, _TILE):  # so that their loads overlap
            found += (_load_experts(experts, start + offset + lane, num_pairs) == expert).to(tl.int32)
    place = first_tile * TILE_PAIRS + tl.cumsum(found, 0) - found
    for start in range(0, num_pairs, _LONG_TILE):
        pair = start + tl.arange(0, _LONG_TILE // _TILE)[:, None] * _TILE + lane[None, :]
        chosen = _load_experts(experts, pair, num_pairs)
        is_own = (chosen == expert).to(tl.int32)
        is_idle = (chosen == _NO_EXPERT) & (pair < num_pairs) & (expert == 0)
        own_place = place[None, :] + tl.cumsum(is_own, 0) - 1
        tl.store(places + pair, tl.where(is_idle, -1, own_place), (chosen == expert) | is_idle)
        place += tl.sum(is_own, 0)


@triton.jit
def _spread_rows(
    x: tl.tensor, out: tl.tensor, places: tl.tensor, WIDTH: tl.constexpr, TOP_K: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    await_inputs(CHAINED)
    values = tl.load(x + token * WIDTH + column, column < WIDTH)
    for choice in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + choice).to(tl.int64)
        tl.store(out + place * WIDTH + column, values, (place >= 0) & (column < WIDTH))
