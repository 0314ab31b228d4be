"""Draws tokens and scores them. The twin explains the method.

A draw starts with heats, in which many programs each find the best of a stretch of the vocabulary. One program per item
then chooses among those, and reads the logits itself only if the request filters them.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.core.step import NO_TOKEN
from tokenmill.kernels.batch import RowTables
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.twins.sampling import HASH_MULTIPLIERS

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, HASH_MULTIPLIERS)
_INF = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(3e38)
_LOG2_E = tl.constexpr(1.4426950408889634)
_HEAT_TOKENS = tl.constexpr(4096)


class _Heats(NamedTuple):
    """Each is [num_items, num_heats]. The last three are written only for a random draw without a floor."""

    bests: tl.tensor  # logits; infinite if one is NaN
    best_tokens: tl.tensor
    scores: tl.tensor  # with noise. These and the masses count from the heat's best logit
    winners: tl.tensor
    masses: tl.tensor


def sample(logits: Tensor, rows: Tensor, positions: Tensor, tables: RowTables, out: Tensor) -> None:
    num_items, vocab_size = logits.shape
    num_heats = triton.cdiv(vocab_size, _HEAT_TOKENS.value)
    dtypes = torch.float32, torch.int32, torch.float32, torch.int32, torch.float32
    heats = _Heats(*(logits.new_empty(num_items, num_heats, dtype=dtype) for dtype in dtypes))
    draws = logits, rows, positions, tables.seed, tables.temperature, tables.top_k, tables.min_p, heats
    chaining = card_of(logits.device).chaining
    _run_heats[num_items, num_heats](*draws, vocab_size, num_warps=8, **chaining)
    tile = min(8192, triton.next_power_of_2(vocab_size))
    _sample[(num_items,)](*draws, tables.top_p, out, vocab_size, tile, num_warps=max(tile // 512, 1), **chaining)


def filtered_logits(logits: Tensor, rows: Tensor, tables: RowTables) -> Tensor:
    out = torch.empty_like(logits)
    tile = min(8192, triton.next_power_of_2(logits.shape[1]))
    _filter[(len(logits),)](
        logits, rows, tables.temperature, tables.top_k, tables.top_p, tables.min_p, out, logits.shape[1], tile,
        num_warps=max(tile // 512, 1),
    )  # fmt: skip
    return out


def rank_and_normalise(logits: Tensor, own_logits: Tensor) -> tuple[Tensor, Tensor]:
    ranks = logits.new_empty(len(logits), dtype=torch.int32)
    normalisers = logits.new_empty(len(logits))
    tile = min(8192, triton.next_power_of_2(logits.shape[1]))
    _rank_and_normalise[(len(logits),)](
        logits, own_logits, ranks, normalisers, logits.shape[1], tile, num_warps=max(tile // 512, 1)
    )
    return ranks, normalisers


@triton.jit
def _rank_and_normalise(
    all_logits: tl.tensor, own_logits: tl.tensor, ranks: tl.tensor, normalisers: tl.tensor,
    VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    logits = all_logits + tl.program_id(0).to(tl.int64) * VOCAB_SIZE
    own = tl.load(own_logits + tl.program_id(0))
    counts = tl.zeros((TILE,), tl.int32)
    lane_best = tl.full((TILE,), -_LARGEST, tl.float32)  # finite, so that a lane of masked tokens makes no NaN
    masses = tl.zeros((TILE,), tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        x = _load_tile(logits, start, VOCAB_SIZE, TILE)
        counts += (x > own).to(tl.int32)
        new_best = tl.maximum(lane_best, x)
        masses = masses * tl.exp(lane_best - new_best) + tl.exp(x - new_best)
        lane_best = new_best
    best = tl.max(lane_best)
    tl.store(ranks + tl.program_id(0), tl.sum(counts) + 1)
    tl.store(normalisers + tl.program_id(0), best + tl.log(tl.sum(masses * tl.exp(lane_best - best))))


@triton.jit
def _filter(
    all_logits: tl.tensor, rows: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    min_ps: tl.tensor, all_out: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * VOCAB_SIZE
    logits = all_logits + first
    row = tl.maximum(tl.load(rows + tl.program_id(0)), 0)
    temperature = tl.load(temperatures + row)
    min_p = tl.load(min_ps + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    floor = tl.full((), -_INF, tl.float32)
    if (temperature > 0) & ((min_p > 0) | (top_k > 0) | (top_p < 1)):
        lane_best = _lane_bests(logits, VOCAB_SIZE, TILE)
        best = tl.max(lane_best)
        if tl.abs(best) != _INF:
            floor = _floor_of(logits, best, lane_best, temperature, min_p, top_k, VOCAB_SIZE, TILE)
            if top_p < 1:
                floor = _least_in_nucleus(logits, best, _LOG2_E / temperature, floor, top_p, VOCAB_SIZE, TILE)
    divisor = tl.where(temperature > 0, temperature, 1)
    for start in range(0, VOCAB_SIZE, TILE):
        token = start + tl.arange(0, TILE)
        x = _load_tile(logits, start, VOCAB_SIZE, TILE)
        tl.store(all_out + first + token, tl.where(x < floor, -_INF, tl.div_rn(x, divisor)), token < VOCAB_SIZE)


@triton.jit
def _least_in_nucleus(
    logits: tl.tensor, best: float, rate: float, floor: float, top_p: float, VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Narrow two logits that bracket it until they meet. A token is in the nucleus if likelier ones do not fill it."""
    masses = tl.zeros((TILE,), tl.float32)
    least = tl.full((TILE,), _INF, tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        x = _load_tile(logits, start, VOCAB_SIZE, TILE)
        weights = tl.where(x >= floor, tl.exp2((x - best) * rate), 0)
        masses += weights
        least = tl.minimum(least, tl.where(weights > 0, x, _INF))
    limit = top_p * tl.sum(masses)
    low = tl.min(least)
    high = best
    while low < high:
        pivot = _between(low, high)
        masses = tl.zeros((TILE,), tl.float32)
        above = tl.full((TILE,), _INF, tl.float32)
        below = tl.full((TILE,), -_INF, tl.float32)
        for start in range(0, VOCAB_SIZE, TILE):
            x = _load_tile(logits, start, VOCAB_SIZE, TILE)
            masses += tl.where(x > pivot, tl.exp2((x - best) * rate), 0)
            above = tl.minimum(above, tl.where(x > pivot, x, _INF))
            below = tl.maximum(below, tl.where(x > pivot, -_INF, x))
        if tl.sum(masses) < limit:
            high = tl.max(below)
        else:
            low = tl.min(above)
    return low


@triton.jit
def _lane_bests(logits: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return each lane's best of the logits that pass through it. NaN counts as infinite."""
    lane_best = tl.full((TILE,), -_INF, tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        x = _load_tile(logits, start, VOCAB_SIZE, TILE)
        lane_best = tl.maximum(tl.where(x == x, x, _INF), lane_best)
    return lane_best


@triton.jit
def _floor_of(
    logits: tl.tensor, best: float, lane_best: tl.tensor, temperature: float, min_p: float, top_k: int,
    VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the least logit that min-p and top-k keep."""
    floor = tl.where(min_p > 0, best + temperature * tl.log(tl.maximum(min_p, 1e-37)), -_INF)
    if top_k > 0:
        floor = tl.maximum(floor, _kth_largest(logits, top_k, lane_best, best, VOCAB_SIZE, TILE))
    return floor


@triton.jit
def _run_heats(
    all_logits: tl.tensor, rows: tl.tensor, positions: tl.tensor, seeds: tl.tensor, temperatures: tl.tensor,
    top_ks: tl.tensor, min_ps: tl.tensor, heats: _Heats, VOCAB_SIZE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    item = tl.program_id(0)
    start = tl.program_id(1) * _HEAT_TOKENS
    heat = item * tl.num_programs(1) + tl.program_id(1)
    token = start + tl.arange(0, _HEAT_TOKENS)
    await_inputs(CHAINED)
    row = tl.load(rows + item)
    if row < 0:
        return
    temperature = tl.load(temperatures + row)
    x = _load_tile(all_logits + item.to(tl.int64) * VOCAB_SIZE, start, VOCAB_SIZE, _HEAT_TOKENS)
    best, best_token = _first_best(tl.where(x == x, x, _INF), token)
    tl.store(heats.bests + heat, best)
    tl.store(heats.best_tokens + heat, best_token)
    if (temperature > 0) & (tl.load(min_ps + row) <= 0) & (tl.load(top_ks + row) <= 0):
        scaled = (x - tl.where(tl.abs(best) == _INF, 0, best)) * (_LOG2_E / temperature)
        score, winner = _first_best(scaled + _noise(token, _noise_key(seeds, row, positions + item)), token)
        tl.store(heats.scores + heat, score)
        tl.store(heats.winners + heat, winner)
        tl.store(heats.masses + heat, tl.sum(tl.exp2(scaled)))


@triton.jit
def _sample(
    all_logits: tl.tensor, rows: tl.tensor, positions: tl.tensor, seeds: tl.tensor, temperatures: tl.tensor,
    top_ks: tl.tensor, min_ps: tl.tensor, heats: _Heats, top_ps: tl.tensor, out: tl.tensor,
    VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    NUM_HEATS: tl.constexpr = triton.cdiv(VOCAB_SIZE, _HEAT_TOKENS)
    item = tl.program_id(0)
    row = tl.load(rows + item)
    temperature = tl.load(temperatures + row, row >= 0, other=0)
    await_inputs(CHAINED)
    if row < 0:
        tl.store(out + item, _NO_TOKEN)
        return
    lane = tl.arange(0, triton.next_power_of_2(NUM_HEATS))
    heat = item * NUM_HEATS + tl.minimum(lane, NUM_HEATS - 1)
    bests = tl.load(heats.bests + heat, lane < NUM_HEATS, other=-_INF)
    best, token = _first_best(bests, tl.load(heats.best_tokens + heat))
    if tl.abs(best) == _INF:
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif temperature > 0:
        logits = all_logits + item.to(tl.int64) * VOCAB_SIZE
        min_p = tl.load(min_ps + row)
        top_k = tl.load(top_ks + row)
        top_p = tl.load(top_ps + row)
        key = _noise_key(seeds, row, positions + item)
        rate = _LOG2_E / temperature  # to base 2
        floor = tl.full((), -_INF, tl.float32)
        if (min_p > 0) | (top_k > 0):
            lane_best = _lane_bests(logits, VOCAB_SIZE, TILE)
            floor = _floor_of(logits, best, lane_best, temperature, min_p, top_k, VOCAB_SIZE, TILE)
            token, mass = _race(logits, best, rate, floor, -_INF, key, VOCAB_SIZE, TILE)
        else:
            handicaps = (bests - best) * rate
            token = _first_best(tl.load(heats.scores + heat) + handicaps, tl.load(heats.winners + heat))[1]
            mass = tl.sum(tl.load(heats.masses + heat) * tl.exp2(handicaps))

        # A winner outside the nucleus rules out all that are no likelier, and the rest race again.
        may_be_outside = top_p < 1
        while may_be_outside:
            beaten = tl.load(logits + token)
            may_be_outside = beaten < best
            if may_be_outside:
                may_be_outside = _mass_above(logits, best, rate, beaten, VOCAB_SIZE, TILE) >= top_p * mass
            if may_be_outside:
                token = _race(logits, best, rate, floor, beaten, key, VOCAB_SIZE, TILE)[0]
    tl.store(out + item, token)


@triton.jit
def _load_tile(logits: tl.tensor, start: int, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, TILE)
    return tl.load(logits + token, token < VOCAB_SIZE, other=-_INF)


@triton.jit
def _first_best(values: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, 0x7FFFFFFF))


@triton.jit
def _kth_largest(
    logits: tl.tensor, k: int, lane_best: tl.tensor, best: float, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Narrow two logits that bracket the answer until they meet."""
    # The k-th best lane bounds it from below, and is the answer unless two of the top k share a lane.
    low = tl.full((), -_INF, tl.float32)
    high = best
    if k <= TILE:
        low = tl.min(lane_best)
        while low < high:
            pivot = _between(low, high)
            if tl.sum((lane_best > pivot).to(tl.int32)) < k:
                high = tl.max(tl.where(lane_best > pivot, -_INF, lane_best))
            else:
                low = tl.min(tl.where(lane_best > pivot, lane_best, _INF))
        high = best
    num_passes = 0
    while low < high:
        pivot = tl.where(num_passes < 3, low, _between(low, high))
        counts = tl.zeros((TILE,), tl.int32)
        above = tl.full((TILE,), _INF, tl.float32)
        below = tl.full((TILE,), -_INF, tl.float32)
        for start in range(0, VOCAB_SIZE, TILE):
            x = _load_tile(logits, start, VOCAB_SIZE, TILE)
            counts += (x > pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(x > pivot, x, _INF))
            below = tl.maximum(below, tl.where(x > pivot, -_INF, x))
        if tl.sum(counts) < k:
            high = tl.max(below)
        else:
            low = tl.min(above)
        num_passes += 1
    return low


@triton.jit
def _between(low: float, high: float) -> tl.tensor:
    """Return a value from `low` up to, but never at, `high`."""
    middle = low * 0.5 + high * 0.5
    return tl.where(middle < high, tl.maximum(middle, low), low)


@triton.jit
def _race(
    logits: tl.tensor, best: float, rate: float, floor: float, beaten: float, key: tl.tuple,
    VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the winner among the logits from `floor` up and above `beaten`, and their total weight."""
    lane_best = tl.full((TILE,), -_INF, tl.float32)
    lane_start = tl.zeros((TILE,), tl.int32)
    mass = tl.zeros((TILE,), tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        x = _load_tile(logits, start, VOCAB_SIZE, TILE)
        scaled = tl.where((x >= floor) & (x > beaten), (x - best) * rate, -_INF)
        mass += tl.exp2(scaled)
        score = scaled + _noise(start + tl.arange(0, TILE), key)
        lane_start = tl.where(score > lane_best, start, lane_start)
        lane_best = tl.maximum(score, lane_best)
    return _first_best(lane_best, lane_start + tl.arange(0, TILE))[1], tl.sum(mass)


@triton.jit
def _mass_above(
    logits: tl.tensor, best: float, rate: float, value: float, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    mass = tl.zeros((TILE,), tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        x = _load_tile(logits, start, VOCAB_SIZE, TILE)
        mass += tl.where(x > value, tl.exp2((x - best) * rate), 0)
    return tl.sum(mass)


@triton.jit
def _noise_key(seeds: tl.tensor, row: int, position_place: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    seed_low = tl.load(seeds + 2 * row).to(tl.uint32)
    seed_high = tl.load(seeds + 2 * row + 1).to(tl.uint32)
    position = tl.load(position_place).to(tl.uint32)
    low = _mix(seed_low ^ _mix(seed_high + position))
    high = _mix((seed_high ^ 0xFFFFFFFF) + _mix((seed_low ^ 0xFFFFFFFF) + position))
    return low, high


@triton.jit
def _noise(token: tl.tensor, key: tl.tuple) -> tl.tensor:
    """Gumbel noise, in base 2."""
    bits = _mix(_mix(token.to(tl.uint32) + key[0]) ^ key[1])
    u = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u), by its series where the subtraction would lose the digits that matter.
    exponential = tl.where(u < 0.03, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))
    return -tl.log2(exponential)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)
