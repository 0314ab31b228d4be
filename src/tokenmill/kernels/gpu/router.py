"""Chooses each token's experts."""

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.routing import NO_EXPERT, Assignment, Routing

_NO_EXPERT = tl.constexpr(NO_EXPERT)


def route(
    logits: Tensor, bias: Tensor | None, slots: Tensor, routing: Routing, held: range, gains: Tensor | None = None
) -> Assignment:
    num_tokens, num_experts = logits.shape
    chaining = card_of(logits.device).chaining
    weights = logits.new_empty(num_tokens, routing.top_k)
    experts = torch.empty_like(weights, dtype=torch.int32)
    sizes = routing.num_groups, num_experts // routing.num_groups
    _route[(num_tokens,)](
        logits, bias, gains, slots, experts, weights, routing.scale, held.start, held.stop,
        routing.scoring, routing.normalises, routing.top_groups, routing.sums_two_best, routing.top_k,
        *sizes, *map(triton.next_power_of_2, sizes), num_warps=1, **chaining,
    )  # fmt: skip
    return Assignment(len(held), experts, weights, share=len(held) / num_experts)


@triton.jit(do_not_specialize=["first_held", "end_held"])
def _route(
    logits: tl.tensor, bias: tl.tensor, gains: tl.tensor, slots: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    scale: float, first_held: int, end_held: int,
    SCORING: tl.constexpr, NORMALISES: tl.constexpr, TOP_GROUPS: tl.constexpr, SUMS_TWO_BEST: tl.constexpr,
    TOP_K: tl.constexpr, NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    TILE_GROUPS: tl.constexpr, TILE_GROUP: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    NUM_EXPERTS: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    token = tl.program_id(0)
    group = tl.arange(0, TILE_GROUPS)
    member = tl.arange(0, TILE_GROUP)[None, :]
    expert = group[:, None] * GROUP_SIZE + member
    exists = (group[:, None] < NUM_GROUPS) & (member < GROUP_SIZE)
    is_real = tl.load(slots + token) >= 0
    offsets = 0.0 if bias is None else tl.load(bias + expert, exists, other=0)
    factors = scale if gains is None else scale * tl.load(gains + expert, exists, other=0)
    await_inputs(CHAINED)
    x = tl.load(logits + token * NUM_EXPERTS + expert, exists, other=float("-inf"))
    if SCORING == "softmax":
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x)
    # NaN must still choose experts that exist. It lives on in the weights.
    merits = tl.where(exists, tl.where(scores >= 0, scores, 0) + offsets, float("-inf"))
    if TOP_GROUPS < NUM_GROUPS:
        totals = tl.max(merits, 1)
        if SUMS_TWO_BEST:
            totals += tl.max(tl.where(member == tl.argmax(merits, 1)[:, None], float("-inf"), merits), 1)
        is_tied = (totals[None, :] == totals[:, None]) & (group[None, :] < group[:, None])
        num_ahead = tl.sum(((totals[None, :] > totals[:, None]) | is_tied).to(tl.int32), 1)
        merits = tl.where(num_ahead[:, None] < TOP_GROUPS, merits, float("-inf"))

    # A warp finds the greatest of its integers in one instruction. These are in the same order as the merits.
    bits = merits.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    choice = tl.full(keys.shape, TOP_K, tl.int32)
    for index in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), expert, TILE_GROUPS * TILE_GROUP))
        is_best = exists & (expert == best)
        choice = tl.where(is_best, index, choice)
        keys = tl.where(is_best, -0x7FFFFFFF, keys)
    is_chosen = choice < TOP_K
    if NORMALISES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0)) + 1e-20
    is_held = is_real & (expert >= first_held) & (expert < end_held)
    tl.store(experts + token * TOP_K + choice, tl.where(is_held, expert - first_held, _NO_EXPERT), is_chosen)
    tl.store(weights + token * TOP_K + choice, scores * factors, is_chosen)
