"""LoRA in two kernels, over tiles of tokens that share an adapter."""

import triton
from torch import Tensor, float32
from triton import language as tl

from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.sorting import read_tile, sorted_into_tiles
from tokenmill.kernels.routing import Assignment

_FEW_TOKENS = 512


def assign_adapters(slots: Tensor, num_slots: int, max_few: int = _FEW_TOKENS) -> Assignment:
    return sorted_into_tiles(Assignment(num_slots, slots[:, None], slots), _tile_tokens(len(slots) <= max_few))


def lora_down(x: Tensor, weights: Tensor, assignment: Assignment, max_few: int = _FEW_TOKENS) -> Tensor:
    assert assignment.tiles is not None
    num_tokens, num_inputs = x.shape
    width = weights.shape[1]
    # There are too few outputs to fill the card, so the inputs are split.
    tile_inputs = 256 // x.itemsize
    tile_width = min(triton.next_power_of_2(width), 64)
    num_steps = triton.cdiv(num_inputs, tile_inputs * (8 if num_tokens <= max_few else 2))
    terms = x.new_empty(triton.cdiv(num_inputs, tile_inputs * num_steps), num_tokens, width, dtype=float32)
    _lora_down[len(assignment.tiles), len(terms), triton.cdiv(width, tile_width)](
        x, weights, terms, assignment.order, assignment.tiles, num_tokens, num_inputs, width, num_steps,
        assignment.tile_pairs, tile_width, tile_inputs, num_stages=3, **card_of(x.device).chaining,
    )  # fmt: skip
    return terms


def lora_up(
    terms: Tensor, weights: Tensor, widths: list[int], out: Tensor, assignment: Assignment, max_few: int = _FEW_TOKENS
) -> None:
    assert assignment.tiles is not None
    rank = weights.shape[2]
    tile_outputs = 256 if len(out) <= max_few else 128
    num_slices = sum(triton.cdiv(width, tile_outputs) for width in widths)
    _lora_up[(len(assignment.tiles) * num_slices,)](
        terms, weights, out, assignment.order, assignment.tiles, len(out), len(terms), terms.shape[2], rank,
        tuple(widths), sum(widths), num_slices, assignment.tile_pairs, tile_outputs, min(rank, 32), num_stages=1,
        **card_of(out.device).chaining,
    )  # fmt: skip


def _tile_tokens(are_few: bool) -> int:
    return 16 if are_few else 64


@triton.jit(do_not_specialize=["num_tokens"])
def _lora_down(
    x: tl.tensor, weights: tl.tensor, terms: tl.tensor, order: tl.tensor, tiles: tl.tensor, num_tokens: int,
    NUM_INPUTS: tl.constexpr, WIDTH: tl.constexpr, NUM_STEPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_WIDTH: tl.constexpr, TILE_INPUTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    slot, token, is_real, count = read_tile(order, tiles, tl.program_id(0), tl.arange(0, TILE_TOKENS)[:, None])
    await_inputs(CHAINED)
    if count <= 0:
        return
    output = (tl.program_id(2) * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
    total = tl.zeros((TILE_TOKENS, TILE_WIDTH), tl.float32)
    for step in range(NUM_STEPS):
        column = (tl.program_id(1) * NUM_STEPS + step) * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
        inside = column < NUM_INPUTS
        inputs = tl.load(x + token * NUM_INPUTS + column[None, :], is_real & inside[None, :], other=0)
        place = weights + (slot * WIDTH + output) * NUM_INPUTS + column[:, None]
        weight = tl.load(place, inside[:, None] & (output < WIDTH), other=0)
        total = tl.dot(inputs, weight, total, input_precision="ieee")
    tl.store(terms + (tl.program_id(1) * num_tokens + token) * WIDTH + output, total, is_real & (output < WIDTH))


@triton.jit(do_not_specialize=["num_tokens"])
def _lora_up(
    terms: tl.tensor, weights: tl.tensor, out: tl.tensor, order: tl.tensor, tiles: tl.tensor, num_tokens: int,
    NUM_TERMS: tl.constexpr, TERM_WIDTH: tl.constexpr, RANK: tl.constexpr,
    WIDTHS: tl.constexpr, NUM_OUTPUTS: tl.constexpr, NUM_SLICES: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_RANK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.arange(0, TILE_TOKENS)[:, None]
    slot, token, is_real, count = read_tile(order, tiles, tl.program_id(0) // NUM_SLICES, lane)
    await_inputs(CHAINED)
    if count <= 0:
        return
    part, first_output, part_end = _locate_slice(tl.program_id(0) % NUM_SLICES, WIDTHS, TILE_OUTPUTS)
    output = (first_output + tl.arange(0, TILE_OUTPUTS))[None, :]
    inside = output < part_end
    total = tl.load(out + token * NUM_OUTPUTS + output, is_real & inside, other=0).to(tl.float32)
    for start in range(0, RANK, TILE_RANK):
        rank = start + tl.arange(0, TILE_RANK)
        inputs = tl.zeros((TILE_TOKENS, TILE_RANK), tl.float32)
        weight = tl.load(weights + (slot * NUM_OUTPUTS + output) * RANK + rank[:, None], inside, other=0)
        for term in tl.static_range(NUM_TERMS):
            place = terms + (term * num_tokens + token) * TERM_WIDTH + part * RANK + rank[None, :]
            inputs += tl.load(place, is_real, other=0)
        total = tl.dot(inputs.to(weight.dtype), weight, total, input_precision="ieee")
    tl.store(out + token * NUM_OUTPUTS + output, total, is_real & inside)


@triton.jit
def _locate_slice(
    index: tl.tensor, WIDTHS: tl.constexpr, TILE_OUTPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The outputs are in parts, and no slice straddles two. Return its part, its first output and the part's end."""
    part = 0
    first_output = index * TILE_OUTPUTS
    part_end = WIDTHS[0]
    for later in tl.static_range(1, len(WIDTHS)):
        is_past = first_output >= part_end
        part += is_past.to(tl.int32)
        first_output -= tl.where(is_past, (TILE_OUTPUTS - WIDTHS[later - 1] % TILE_OUTPUTS) % TILE_OUTPUTS, 0)
        part_end += tl.where(is_past, WIDTHS[later], 0)
    return part, first_output, part_end
