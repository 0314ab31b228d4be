"""Mixtures of experts. Grids follow from the number of tokens alone, so the host never waits and graphs work."""

from dataclasses import replace

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import Card, await_inputs, card_of
from tokenmill.kernels.gpu.unpacking import await_product, describe, unpack_tile
from tokenmill.kernels.routing import NO_EXPERT, Assignment, Routing
from tokenmill.kernels.weights import Weight

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_TILE = tl.constexpr(1024)


def route(logits: Tensor, bias: Tensor | None, slots: Tensor, routing: Routing, held: range) -> Assignment:
    num_tokens, num_experts = logits.shape
    chaining = card_of(logits.device).chaining
    weights = logits.new_empty(num_tokens, routing.top_k)
    experts = torch.empty_like(weights, dtype=torch.int32)
    sizes = routing.num_groups, num_experts // routing.num_groups, routing.top_k
    _route[(num_tokens,)](
        logits, bias, slots, experts, weights, routing.scale, held.start, held.stop,
        routing.scoring, routing.normalises,
        routing.top_groups, routing.sums_two_best, *sizes, *map(triton.next_power_of_2, sizes), num_warps=1, **chaining,
    )  # fmt: skip
    assignment = Assignment(len(held), experts, weights)
    num_pairs = experts.numel()
    if num_tokens == 1 or num_pairs <= num_experts // 2:  # few experts are chosen twice, so sorting would not pay
        return assignment
    return sorted_into_tiles(assignment, _tile_pairs(num_pairs, len(held)))


def sorted_into_tiles(assignment: Assignment, tile_pairs: int) -> Assignment:
    experts = assignment.experts
    num_experts = assignment.num_experts
    num_pairs = assignment.experts.numel()
    order = experts.new_empty(num_pairs)
    tiles = experts.new_empty(num_pairs // tile_pairs + num_experts, 3)
    chaining = card_of(experts.device).chaining
    _sort_pairs[(num_experts,)](experts, order, tiles, num_pairs, len(tiles), tile_pairs, **chaining)
    return replace(assignment, order=order, tiles=tiles)


def expert_linear(x: Tensor, weight: Weight, assignment: Assignment) -> Tensor:
    card = card_of(x.device)
    num_pairs = assignment.experts.numel()
    tiles = assignment.tiles
    num_outputs = weight.shape[0] // assignment.num_experts
    tile_pairs = _tile_pairs(num_pairs, assignment.num_experts)
    tile_outputs, tile_inputs, num_warps, num_stages = _product_tiles(card, x.itemsize, tile_pairs, tiles is None)
    described = (weight, None, 0, 0, *weight.shape, 0, 0) if isinstance(weight, Tensor) else describe(weight)
    out = x.new_empty(num_pairs, num_outputs)
    _expert_product[((num_pairs if tiles is None else len(tiles)) * triton.cdiv(num_outputs, tile_outputs),)](
        x, out, assignment.experts, assignment.order, tiles, *described, num_outputs, num_pairs // len(x),
        tile_pairs, tile_outputs, tile_inputs, num_warps=num_warps, num_stages=num_stages, **card.chaining,
    )  # fmt: skip
    return out


def mix_experts(results: Tensor, assignment: Assignment, shared: Tensor | None) -> Tensor:
    num_tokens, top_k = assignment.weights.shape
    width = results.shape[1]
    out = results.new_empty(num_tokens, width)
    grid = num_tokens, triton.cdiv(width, _TILE.value)
    _mix_experts[grid](
        results, assignment.experts, assignment.weights, shared, out, top_k, width, **card_of(out.device).chaining
    )
    return out


def _tile_pairs(num_pairs: int, num_experts: int) -> int:
    if num_pairs <= 12 * num_experts:
        return 16
    return 64 if num_pairs <= 64 * num_experts else 128


def _product_tiles(card: Card, itemsize: int, tile_pairs: int, is_unsorted: bool) -> tuple[int, int, int, int]:
    if itemsize > 2:
        return 32, 32, 4, 2
    if tile_pairs == 16:
        return (32, 256, 4, 3) if is_unsorted else (64, 128, 4, 3)
    if card.shared_bytes < 160 << 10:
        return 64, 64, 4, 3
    return (128, 64, 4, 4) if tile_pairs == 64 else (128, 64, 8, 4)


@triton.jit(do_not_specialize=["first_held", "end_held"])
def _route(
    logits: tl.tensor, bias: tl.tensor, slots: tl.tensor, experts: tl.tensor, weights: tl.tensor, scale: float,
    first_held: int, end_held: int,
    SCORING: tl.constexpr, NORMALISES: tl.constexpr, TOP_GROUPS: tl.constexpr, SUMS_TWO_BEST: tl.constexpr,
    NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, TOP_K: tl.constexpr,
    TILE_GROUPS: tl.constexpr, TILE_GROUP: tl.constexpr, TILE_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    NUM_EXPERTS: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    token = tl.program_id(0)
    group = tl.arange(0, TILE_GROUPS)
    member = tl.arange(0, TILE_GROUP)[None, :]
    expert = group[:, None] * GROUP_SIZE + member
    exists = (group[:, None] < NUM_GROUPS) & (member < GROUP_SIZE)
    is_real = tl.load(slots + token) >= 0
    await_inputs(CHAINED)
    x = tl.load(logits + token * NUM_EXPERTS + expert, exists, other=float("-inf"))
    if SCORING == "softmax":
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x)
    # NaN must still choose experts that exist. It lives on in the weights.
    merits = tl.where(scores >= 0, scores, 0)
    if bias is not None:
        merits += tl.load(bias + expert, exists, other=0)
    merits = tl.where(exists, merits, float("-inf"))
    if TOP_GROUPS < NUM_GROUPS:
        totals = tl.max(merits, 1)
        if SUMS_TWO_BEST:
            totals += tl.max(tl.where(member == tl.argmax(merits, 1)[:, None], float("-inf"), merits), 1)
        is_tied = (totals[None, :] == totals[:, None]) & (group[None, :] < group[:, None])
        num_ahead = tl.sum(((totals[None, :] > totals[:, None]) | is_tied).to(tl.int32), 1)
        merits = tl.where(num_ahead[:, None] < TOP_GROUPS, merits, float("-inf"))

    choice = tl.arange(0, TILE_K)
    chosen = tl.zeros((TILE_K,), tl.int32)
    chosen_scores = tl.zeros((TILE_K,), tl.float32)
    for index in tl.static_range(TOP_K):
        best = tl.min(tl.where(merits == tl.max(merits), expert, NUM_EXPERTS - 1))
        chosen = tl.where(choice == index, best, chosen)
        chosen_scores = tl.where(choice == index, tl.sum(tl.where(expert == best, scores, 0)), chosen_scores)
        merits = tl.where(expert == best, float("-inf"), merits)
    if NORMALISES:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    is_held = is_real & (chosen >= first_held) & (chosen < end_held)
    tl.store(experts + token * TOP_K + choice, tl.where(is_held, chosen - first_held, _NO_EXPERT), choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, chosen_scores * scale, choice < TOP_K)


@triton.jit(do_not_specialize=["num_pairs", "num_tiles", "tile_pairs"])
def _sort_pairs(
    experts: tl.tensor, order: tl.tensor, tiles: tl.tensor, num_pairs: int, num_tiles: int, tile_pairs: int,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program per expert. Its tiles start at first // tile_pairs + expert, leaving room for every remainder."""
    expert = tl.program_id(0)
    lane = tl.arange(0, _TILE)
    await_inputs(CHAINED)
    num_before = tl.zeros((_TILE,), tl.int32)
    for start in range(0, num_pairs, _TILE):
        chosen = tl.load(experts + start + lane, start + lane < num_pairs, other=_NO_EXPERT)
        num_before += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    first = tl.sum(num_before)
    end = first
    for start in range(0, num_pairs, _TILE):
        is_own = tl.load(experts + start + lane, start + lane < num_pairs, other=_NO_EXPERT) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + lane, is_own)
        end += tl.sum(is_own.to(tl.int32))
    first_tile = first // tile_pairs + expert
    end_tile = tl.where(expert == tl.num_programs(0) - 1, num_tiles, end // tile_pairs + expert + 1)
    for start in range(first_tile, end_tile, _TILE):
        tile = start + lane
        begin = first + (start + lane - first_tile) * tile_pairs
        tl.store(tiles + tile * 3, expert, tile < end_tile)
        tl.store(tiles + tile * 3 + 1, begin, tile < end_tile)
        tl.store(tiles + tile * 3 + 2, end - begin, tile < end_tile)


@triton.jit
def read_tile(
    order: tl.tensor, tiles: tl.tensor, tile: int, lane: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's expert, each lane's pair, which lanes have one, and their number."""
    count = tl.load(tiles + tile * 3 + 2)
    pair = tl.load(order + tl.load(tiles + tile * 3 + 1) + lane, lane < count, other=0)
    return tl.load(tiles + tile * 3).to(tl.int64), pair.to(tl.int64), lane < count, count


@triton.jit
def _expert_product(
    x: tl.tensor, out: tl.tensor, experts: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, ROW_STRIDE: tl.constexpr, GROUP_STRIDE: tl.constexpr,
    ALL_OUTPUTS: tl.constexpr, NUM_INPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    TILE_PAIRS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply a tile of one expert's pairs. Unsorted, each pair is a tile."""
    NUM_SLICES: tl.constexpr = (NUM_OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    tile = tl.program_id(0) // NUM_SLICES
    lane = tl.arange(0, TILE_PAIRS)[None, :]
    await_inputs(CHAINED)
    if tiles is None:
        expert = tl.load(experts + tile)
        count = (expert >= 0).to(tl.int32)
        pair = lane * 0 + tile
    else:
        expert, pair, _, count = read_tile(order, tiles, tile, lane)
    if count <= 0:
        return

    output = (tl.program_id(0) % NUM_SLICES * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    row = expert.to(tl.int64) * NUM_OUTPUTS + output % NUM_OUTPUTS
    column = tl.arange(0, TILE_INPUTS)
    source = x + (pair // PAIRS_PER_ROW).to(tl.int64) * NUM_INPUTS + column[:, None]
    total = tl.zeros((TILE_OUTPUTS, TILE_PAIRS), tl.float32)
    for start in range(0, NUM_INPUTS, TILE_INPUTS):
        inside = (start + column < NUM_INPUTS) | (NUM_INPUTS % TILE_INPUTS == 0)
        inputs = tl.load(source + start, inside[:, None] & (lane < count), other=0)
        if BITS:
            weights = unpack_tile(
                row, start, inputs.dtype, TILE_INPUTS,
                codes, scales, ROW_STRIDE, GROUP_STRIDE, NUM_INPUTS, GROUP_SIZE, BITS,
            )  # fmt: skip
        else:
            weights = tl.load(codes + row * NUM_INPUTS + start + column[None, :], inside[None, :], other=0)
        total = tl.dot(weights, inputs, total, input_precision="ieee")
        if BITS:
            await_product()
    tl.store(out + pair.to(tl.int64) * NUM_OUTPUTS + output, total, (lane < count) & (output < NUM_OUTPUTS))


@triton.jit
def _mix_experts(
    results: tl.tensor, experts: tl.tensor, weights: tl.tensor, shared: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    await_inputs(CHAINED)
    total = tl.zeros((_TILE,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        result = tl.load(results + pair * WIDTH + column, column < WIDTH).to(tl.float32)
        total += tl.where(tl.load(experts + pair) >= 0, result, 0) * tl.load(weights + pair)
    if shared is not None:
        total += tl.load(shared + token * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
