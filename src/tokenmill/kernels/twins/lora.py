"""LoRA for a batch in which each token has its own adapter, or none. Adapters are dealt out like experts."""

from torch import Tensor

from tokenmill.kernels.routing import NO_EXPERT, Assignment


def assign_adapters(slots: Tensor, num_slots: int) -> Assignment:  # slots: [num_tokens], int32; NO_EXPERT for none
    return Assignment(num_slots, slots[:, None], slots)


def lora_down(
    x: Tensor,  # [num_tokens, num_inputs]
    weights: Tensor,  # [num_slots, num_parts * rank, num_inputs]
    assignment: Assignment,
) -> Tensor:  # [num_terms, num_tokens, num_parts * rank], float32: its sum is the product; undefined without an adapter
    out = x.new_zeros(len(x), weights.shape[1])
    for slot, tokens in _tokens_by_slot(assignment):
        out[tokens] = x[tokens] @ weights[slot].T
    return out.float()[None]


def lora_up(
    terms: Tensor,  # as from lora_down
    weights: Tensor,  # [num_slots, sum(widths), rank]
    widths: list[int],  # of up to three parts, each with its own `rank` of the terms' columns
    out: Tensor,  # [num_tokens, sum(widths)]; the product is added to it
    assignment: Assignment,
) -> None:
    inputs = terms.sum(0).to(weights.dtype).chunk(len(widths), dim=1)
    for slot, tokens in _tokens_by_slot(assignment):
        for x, weight, part in zip(inputs, weights[slot].split(widths), out.split(widths, dim=1), strict=True):
            part[tokens] += x[tokens] @ weight.T


def _tokens_by_slot(assignment: Assignment) -> list[tuple[int, Tensor]]:
    slots = assignment.experts[:, 0]
    return [(slot, (slots == slot).nonzero()[:, 0]) for slot in set(slots.tolist()) - {NO_EXPERT}]
