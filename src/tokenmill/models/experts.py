"""A mixture of experts, in place of a layer's MLP."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.routing import Assignment
from tokenmill.kernels.weights import QuantizedWeight, Weight, join
from tokenmill.models.formats import load_dense, load_weight, skip_zero_bias
from tokenmill.models.layers import Linear, Mlp, widener
from tokenmill.models.loader import Loader
from tokenmill.models.sharding import WeightSlice, cut
from tokenmill.models.spec import DecoderSpec, Names


class _Stack:
    """One projection of every expert, under each other."""

    def __init__(self, kernels: Kernels, loader: Loader, name: str, weights: list[Weight], own: WeightSlice) -> None:
        self._kernels, self._widen = kernels, widener(loader, weights, own)
        orders = [weight.input_order if isinstance(weight, QuantizedWeight) else None for weight in weights]
        self._orders = None
        if any(order is not None for order in orders):
            plain = torch.arange(own.columns.start, own.columns.stop, device=loader.device)
            self._orders = torch.stack([plain if order is None else order for order in orders])
        stacked = join([each if isinstance(each, Tensor) else replace(each, input_order=None) for each in weights])
        if stacked is None:
            raise ConfigError(f"The experts of {name} are quantized in different ways, which is not supported.")
        self._weight = stacked

    def __call__(self, x: Tensor, assignment: Assignment) -> Tensor:
        if self._orders is not None:
            experts, x = assignment.experts.flatten().clamp(min=0), self._widen(x) if self._widen else x
            x = x.repeat_interleave(len(experts) // len(x), 0).gather(1, self._orders.index_select(0, experts))
        return self._kernels.expert_linear(x, self._weight, assignment)


class Experts:
    def __init__(self, kernels: Kernels, loader: Loader, layer: str, spec: DecoderSpec) -> None:
        assert spec.experts
        own, hidden = spec.experts, spec.hidden_size
        self._kernels, self._routing, self._activation = kernels, own.routing, spec.activation
        name, count = f"{layer}.{own.block}", own.routing.num_experts
        self._router = Linear(kernels, [load_dense(loader, f"{name}.gate", count, hidden)])
        self._bias = None
        if own.has_choice_bias:  # 16 bits would change the choice
            self._bias = loader.load(f"{name}.gate.e_score_correction_bias", count, dtype=torch.float32)

        shard, self._ranks = loader.shard, loader.shard.tensor
        self._held = shard.share(count) if shard.splits_experts else range(count)
        inner = None if shard.splits_experts else shard.share_of_width(own.width, loader.quantization is not None)
        up, down = cut(own.width, hidden, inner), cut(hidden, own.width, columns=inner)
        loader.skip_modules(f"{name}.experts.{index}" for index in range(count) if index not in self._held)

        def load(projection: str, part: WeightSlice) -> list[Weight]:
            names = [f"{name}.experts.{index}.{projection}" for index in self._held]
            for each in names:
                skip_zero_bias(loader, each, part.num_outputs)
            return [load_weight(loader, each, part) for each in names]

        gates, ups = (load(projection, up) for projection in own.projections[:2])
        joined = [both for pair in zip(gates, ups, strict=True) if (both := join(list(pair))) is not None]
        parts = [joined] if len(joined) == len(gates) else [gates, ups]
        del gates, ups  # a layer's experts can take gigabytes
        self._gate_and_up = [_Stack(kernels, loader, name, part, up) for part in parts]
        del joined, parts
        self._down = _Stack(kernels, loader, name, load(own.projections[2], down), down)

        self._shared, self._shared_gate = None, None
        if own.shared_width:
            names = Names(gate_and_up=own.projections[:2], down=own.projections[2])
            shared_spec = replace(spec, intermediate_size=own.shared_width, names=names)
            self._shared = Mlp(kernels, loader, f"{name}.{own.shared}", shared_spec)
        if own.shared_gate:
            self._shared_gate = Linear(kernels, [load_dense(loader, f"{name}.{own.shared_gate}", 1, hidden)])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        logits = self._router(x, out=x.new_empty(len(x), self._routing.num_experts, dtype=torch.float32))
        assignment = self._kernels.route(logits, self._bias, batch.slots, self._routing, self._held)
        parts = [stack(x, assignment) for stack in self._gate_and_up]
        inner = self._kernels.activate(torch.cat(parts, 1) if parts[1:] else parts[0], self._activation, is_gated=True)
        shared = self._shared.own_term(x) if self._shared else None
        if shared is not None and self._shared_gate:
            shared *= self._shared_gate(x).sigmoid_()
        return self._ranks.sum(self._kernels.mix_experts(self._down(inner, assignment), assignment, shared))
