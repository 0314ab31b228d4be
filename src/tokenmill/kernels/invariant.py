"""Operations whose result for a token is the same to the bit, whatever else is in the step.

In plain PyTorch, only a call of one shape is sure to add in one order, so these give the twins a token at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch, RowTables
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.routing import NO_BIASES, Assignment, Biases, Routing
from tokenmill.kernels.twins import attention, cache, delta, experts, latent, layers, linear, lora, quantized, sampling
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import QuantizedWeight, Weight


def _by_row(operation: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return torch.cat([operation(*rows) for rows in zip(*(each.split(1) for each in tensors), strict=True)])


def _tokens_of(batch: Batch) -> list[tuple[slice, Batch]]:
    """Return each token, with the batch that RoPE and the cache need for it alone."""
    singles = []
    for index in range(len(batch.slots)):
        token = slice(index, index + 1)
        shifts = None if batch.rope_shifts is None else batch.rope_shifts[:, token]
        own = replace(batch, positions=batch.positions[token], slots=batch.slots[token], rope_shifts=shifts, memo={})
        singles.append((token, own))
    return singles


def _each_assignment(assignment: Assignment) -> Iterator[tuple[slice, Assignment]]:
    for index in range(len(assignment.experts)):
        token = slice(index, index + 1)
        yield token, replace(assignment, experts=assignment.experts[token], weights=assignment.weights[token])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    product = _by_row(lambda row: linear.linear(row.clone(), weight, bias), x)  # a copy has the same alignment always
    return product if out is None else out.copy_(product)


def _quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    inputs = x if weight.input_order is None else x.index_select(1, weight.input_order)
    return _linear(inputs, quantized.dequantize(weight, x.dtype), bias)


def _activate(x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
    return _by_row(lambda row: layers.activate(row, activation, is_gated), x)


def _gated_linear(x: Tensor, gate_and_up: Tensor, activation: Activation) -> Tensor:
    return _activate(_linear(x, gate_and_up), activation, is_gated=True)


def _quantized_mlp(x: Tensor, gate_and_up: QuantizedWeight, down: QuantizedWeight, activation: Activation) -> Tensor:
    return _quantized_linear(_activate(_quantized_linear(x, gate_and_up), activation, is_gated=True), down)


def _gate(x: Tensor, gates: Tensor) -> Tensor:
    return _by_row(layers.gate, x, gates)


def _route(
    logits: Tensor, bias: Tensor | None, slots: Tensor, routing: Routing, held: range, gains: Tensor | None = None
) -> Assignment:
    rows = zip(logits.split(1), slots.split(1), strict=False)
    parts = [experts.route(row, bias, slot, routing, held, gains) for row, slot in rows]
    chosen = torch.cat([each.experts for each in parts])
    return replace(parts[0], experts=chosen, weights=torch.cat([each.weights for each in parts]))


def _expert_linear(x: Tensor, weight: Weight, assignment: Assignment, bias: Tensor | None = None) -> Tensor:
    inputs = x.unflatten(0, (len(assignment.experts), -1))  # for each token, one row or one for each pair
    return torch.cat(
        [experts.expert_linear(inputs[token][0], weight, own, bias) for token, own in _each_assignment(assignment)]
    )


def _mix_experts(results: Tensor, assignment: Assignment, shared: Tensor | None) -> Tensor:
    by_token = results.unflatten(0, (len(assignment.experts), -1))
    mixed = []
    for token, own in _each_assignment(assignment):
        mixed.append(experts.mix_experts(by_token[token][0], own, None if shared is None else shared[token]))
    return torch.cat(mixed)


def _expert_mlp(
    x: Tensor, gate_and_up: Weight, down: Weight, activation: Activation, assignment: Assignment, shared: Tensor | None,
    biases: Biases = NO_BIASES,
) -> Tensor:  # fmt: skip
    inner = _activate(_expert_linear(x, gate_and_up, assignment, biases.gate_and_up), activation, is_gated=True)
    return _mix_experts(_expert_linear(inner, down, assignment, biases.down), assignment, shared)


def _lora_down(x: Tensor, weights: Tensor, assignment: Assignment) -> Tensor:
    return torch.cat([lora.lora_down(x[token], weights, own) for token, own in _each_assignment(assignment)], dim=1)


def _lora_up(terms: Tensor, weights: Tensor, widths: list[int], out: Tensor, assignment: Assignment) -> None:
    for token, own in _each_assignment(assignment):
        lora.lora_up(terms[:, token], weights, widths, out[token], own)


def _rotate_and_cache(qkv: Tensor, kv_cache: Tensor, cos_sin: Tensor | None, batch: Batch, *rest: Any) -> Tensor:
    singles = batch.once(_tokens_of, batch)
    return torch.cat([cache.rotate_and_cache(qkv[token], kv_cache, cos_sin, own, *rest) for token, own in singles])


def _cache_latent(
    tails: Tensor, latents: Tensor, kv_cache: Tensor, cos_sin: Tensor, batch: Batch, *rest: Any
) -> Tensor:
    singles = batch.once(_tokens_of, batch)
    return torch.cat(
        [cache.cache_latent(tails[token], latents[token], kv_cache, cos_sin, own, *rest) for token, own in singles]
    )


def _by_head(x: Tensor, weights: Tensor, out: Tensor) -> None:
    out.copy_(_by_row(lambda row: (row[0, :, None].contiguous() @ weights).transpose(0, 1), x))


def _attend_latent(
    plain: Tensor, queries: Tensor, kv_cache: Tensor, expansion: Tensor, batch: Batch, settings: AttentionSettings
) -> Tensor:
    out = plain.new_empty(*plain.shape[:2], expansion.shape[1] - plain.shape[2])
    attend = attention.attend_token_by_token
    latent.attend_in_latent_space(attend, plain, queries, kv_cache, expansion, batch, settings, out, _by_head)
    return out


def _sample(logits: Tensor, rows: Tensor, positions: Tensor, tables: RowTables, out: Tensor) -> None:
    for own in zip(logits.split(1), rows.split(1), positions.split(1), out.split(1), strict=True):
        sampling.sample(*own[:3], tables, own[3])


def _filtered_logits(logits: Tensor, rows: Tensor, tables: RowTables) -> Tensor:
    return _by_row(lambda own, row: sampling.filtered_logits(own, row, tables), logits, rows)


def _rank_and_normalise(logits: Tensor, own_logits: Tensor) -> tuple[Tensor, Tensor]:
    ranks, normalisers = zip(*map(sampling.rank_and_normalise, logits.split(1), own_logits.split(1)), strict=True)
    return torch.cat(ranks), torch.cat(normalisers)


class InvariantKernels(Kernels):
    """The norms treat each row alike as they are."""

    name = "batch-invariant PyTorch"
    is_invariant = True

    gated_linear = staticmethod(_gated_linear)
    linear = staticmethod(_linear)
    quantized_linear = staticmethod(_quantized_linear)
    quantized_mlp = staticmethod(_quantized_mlp)
    activate = staticmethod(_activate)
    gate = staticmethod(_gate)
    route = staticmethod(_route)
    expert_mlp = staticmethod(_expert_mlp)
    expert_linear = staticmethod(_expert_linear)
    mix_experts = staticmethod(_mix_experts)
    lora_down = staticmethod(_lora_down)
    lora_up = staticmethod(_lora_up)
    rotate_and_cache = staticmethod(_rotate_and_cache)  # type: ignore[assignment]
    cache_latent = staticmethod(_cache_latent)  # type: ignore[assignment]
    attend = staticmethod(attention.attend_token_by_token)
    attend_latent = staticmethod(_attend_latent)  # type: ignore[assignment]
    delta_net = staticmethod(delta.delta_net_token_by_token)
    sample = staticmethod(_sample)
    filtered_logits = staticmethod(_filtered_logits)
    rank_and_normalise = staticmethod(_rank_and_normalise)
