"""Mixtures of experts: choosing them, multiplying by their weights, and summing their results."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.batch import NO_SLOT
from tokenmill.kernels.routing import NO_BIASES, NO_EXPERT, Assignment, Biases, Routing
from tokenmill.kernels.twins.layers import Activation, activate
from tokenmill.kernels.twins.quantized import quantized_linear
from tokenmill.kernels.weights import Weight


def route(
    logits: Tensor,  # [num_tokens, num_experts], float32
    bias: Tensor | None,  # [num_experts]; it sways the choice, but not the weights
    slots: Tensor,  # they tell which tokens are padding; a trimmed step has more of them than rows of logits
    routing: Routing,
    held: range,  # the experts of this rank, which the result numbers from 0
    gains: Tensor | None = None,  # [num_experts]; they multiply the finished weights
) -> Assignment:
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = scores if bias is None else scores + bias
    if routing.top_groups < routing.num_groups:
        groups = merits.unflatten(1, (routing.num_groups, -1))
        group_merits = groups.topk(2 if routing.sums_two_best else 1).values.sum(-1)
        best = group_merits.topk(routing.top_groups).indices
        penalties = torch.full_like(groups[..., 0], -torch.inf).scatter_(1, best, 0)
        merits = (groups + penalties[..., None]).flatten(1)
    experts = merits.topk(routing.top_k).indices
    weights = scores.gather(1, experts)
    if routing.normalises:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    if gains is not None:
        weights *= gains[experts]
    is_idle = (slots[: len(logits), None] == NO_SLOT) | (experts < held.start) | (experts >= held.stop)
    held_experts = (experts.int() - held.start).masked_fill_(is_idle, NO_EXPERT)
    return Assignment(len(held), held_experts, weights * routing.scale, share=len(held) / routing.num_experts)


def expert_mlp(
    x: Tensor,
    gate_and_up: Weight,
    down: Weight,
    activation: Activation,
    assignment: Assignment,
    shared: Tensor | None,
    biases: Biases = NO_BIASES,
) -> Tensor:
    """All that follows `route`, so that kernels can fuse it. They may round inputs to FP8 if the weights say so."""
    inner = activate(expert_linear(x, gate_and_up, assignment, biases.gate_and_up), activation, is_gated=True)
    return mix_experts(expert_linear(inner, down, assignment, biases.down), assignment, shared)


def expert_linear(
    x: Tensor,  # a row for each token, or for each pair
    weight: Weight,  # [num_experts * num_outputs, num_inputs], with no input_order
    assignment: Assignment,
    bias: Tensor | None = None,  # [num_experts * num_outputs]
) -> Tensor:  # [num_pairs, num_outputs]; undefined without an expert, but `mix_experts` skips those
    experts = assignment.experts.flatten()
    width = weight.shape[0] // assignment.num_experts
    out = x.new_zeros(len(experts), width)
    used, counts = experts.unique(return_counts=True)
    for expert, pairs in zip(used.tolist(), experts.argsort().split(counts.tolist()), strict=True):
        if expert != NO_EXPERT:
            inputs = x[pairs // (len(experts) // len(x))]
            rows = slice(expert * width, (expert + 1) * width)
            matrix = weight[rows]
            own_bias = None if bias is None else bias[rows]
            if isinstance(matrix, Tensor):
                out[pairs] = functional.linear(inputs, matrix, own_bias)
            else:
                out[pairs] = quantized_linear(inputs, matrix, own_bias)
    return out


def mix_experts(results: Tensor, assignment: Assignment, shared: Tensor | None) -> Tensor:
    """Sum each token's pairs by their weights, and add `shared`."""
    total = (results.view(*assignment.weights.shape, -1) * assignment.weights[..., None]).sum(1)
    if shared is not None:
        total += shared
    return total.to(results.dtype)
