"""A mixture of experts, in place of a layer's MLP."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.branches import can_branch, side_by_side
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.routing import Assignment, Biases
from tokenmill.models.formats import load_dense
from tokenmill.models.layers.expert_weights import ExpertWeight, load_expert_weights
from tokenmill.models.layers.linear import Linear
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.loading.loader import Loader
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import slice_of
from tokenmill.models.spec import DecoderSpec, ExpertsSpec, Names


class _ExpertLinear:
    """One projection of every expert, stacked into a single weight."""

    def __init__(self, kernels: Kernels, loaded: ExpertWeight) -> None:
        self._kernels = kernels
        self.weight = loaded.weight
        self.bias = loaded.bias
        self._input_orders = loaded.input_orders
        self._gather_inputs = loaded.gather_inputs

    def __call__(self, x: Tensor, assignment: Assignment) -> Tensor:
        if self._input_orders is not None:
            experts = assignment.experts.flatten().clamp(min=0)  # [num_tokens * top_k]; any order serves NO_EXPERT
            if self._gather_inputs:
                x = self._gather_inputs(x)
            x = x.repeat_interleave(len(experts) // len(x), 0)  # a row for each choice of an expert
            x = x.gather(1, self._input_orders.index_select(0, experts))
        return self._kernels.expert_linear(x, self.weight, assignment, self.bias)


class Experts:
    def __init__(self, kernels: Kernels, loader: Loader, layer: str, spec: DecoderSpec) -> None:
        assert spec.experts
        experts = spec.experts
        name = f"{layer}.{experts.block}" if experts.block else layer
        num_experts = experts.routing.num_experts
        self._kernels = kernels
        self._routing = experts.routing
        self._activation = spec.activation
        self._ranks = loader.shard.tensor
        self._lanes = loader.shard.lanes

        self._router = _load_router(kernels, loader, f"{name}.{experts.router}", experts, spec.hidden_size)
        self._gains = None
        if experts.gains:
            self._gains = loader.load(f"{name}.{experts.gains}", num_experts, dtype=torch.float32)
        self._choice_bias = None
        if experts.choice_bias:  # rounding it to 16 bits would change the choice
            self._choice_bias = loader.load(f"{name}.{experts.choice_bias}", num_experts, dtype=torch.float32)

        weights = load_expert_weights(loader, name, spec)
        self._local_experts = weights.local_experts
        self._gate_and_up = [_ExpertLinear(kernels, each) for each in weights.gate_and_up]
        self._down = _ExpertLinear(kernels, weights.down)
        is_shuffled = any(each.input_orders is not None for each in (*weights.gate_and_up, weights.down))
        self._is_fusable = len(weights.gate_and_up) == 1 and not is_shuffled

        self._shared = None
        if experts.shared_width:
            gate_name, up_name, down_name = experts.projections
            names = Names(gate_and_up=(gate_name, up_name), down=down_name)
            shared_spec = replace(spec, intermediate_size=experts.shared_width, names=names)
            self._shared = Mlp(kernels, loader, f"{name}.{experts.shared}", shared_spec)
        self._shared_gate = None
        if experts.shared_gate:
            weight = loader.source(lambda: load_dense(loader, f"{name}.{experts.shared_gate}", 1, spec.hidden_size))
            self._shared_gate = Linear(kernels, loader, [weight])
        self.routes: Tensor | None = None  # [max_step_tokens, top_k]: where to leave each token's experts

    def __call__(self, x: Tensor, batch: Batch, router_x: Tensor | None = None) -> Tensor:
        run_routed = partial(self._run_routed, x, x if router_x is None else router_x, batch)
        if self._shared and self._shared.is_plain and can_branch(x) and not self._kernels.is_invariant:
            shared, routed = side_by_side(x, partial(self._run_shared, x), run_routed)
            return self._ranks.sum(routed.add_(shared))
        return self._ranks.sum(run_routed(self._run_shared(x) if self._shared else None))

    def _run_routed(self, x: Tensor, router_x: Tensor, batch: Batch, shared: Tensor | None = None) -> Tensor:
        """With several lanes, every rank runs its experts on the tokens of all, and each lane gets its own back."""
        logits = self._router(router_x, out=x.new_empty(len(x), self._routing.num_experts, dtype=torch.float32))
        if self.routes is not None:
            self.routes[: len(x)] = self._route(logits, batch.slots, range(self._routing.num_experts)).experts
        if self._lanes.is_alone:
            return self._run_and_mix(x, self._route(logits, batch.slots, self._local_experts), shared)
        all_slots = batch.once(_gather_slots, self._lanes, batch)
        all_x, all_logits = self._lanes.gather_rows(x, logits)
        assignment = self._route(all_logits, all_slots, self._local_experts)
        own = self._lanes.sum_own_rows(self._run_and_mix(all_x, assignment, shared=None))
        return own if shared is None else own.add_(shared)

    def _route(self, logits: Tensor, slots: Tensor, held: range) -> Assignment:
        return self._kernels.route(logits, self._choice_bias, slots, self._routing, held, self._gains)

    def _run_shared(self, x: Tensor) -> Tensor:
        assert self._shared
        shared = self._shared.partial_output(x)
        return self._kernels.gate(shared, self._shared_gate(x)) if self._shared_gate else shared

    def _run_and_mix(self, x: Tensor, assignment: Assignment, shared: Tensor | None) -> Tensor:
        if self._is_fusable:
            weights = self._gate_and_up[0].weight, self._down.weight
            biases = Biases(self._gate_and_up[0].bias, self._down.bias)
            return self._kernels.expert_mlp(x, *weights, self._activation, assignment, shared, biases)
        products = [linear(x, assignment) for linear in self._gate_and_up]
        gate_and_up = products[0] if len(products) == 1 else torch.cat(products, dim=1)
        inner = self._kernels.activate(gate_and_up, self._activation, is_gated=True)
        return self._kernels.mix_experts(self._down(inner, assignment), assignment, shared)


def _gather_slots(lanes: Group, batch: Batch) -> Tensor:
    return lanes.gather(batch.slots).flatten()


def _load_router(kernels: Kernels, loader: Loader, name: str, experts: ExpertsSpec, hidden_size: int) -> Linear:
    num_experts = experts.routing.num_experts
    biases = [loader.source(lambda: loader.load(f"{name}.bias", num_experts))] if experts.has_biases else []
    lora_layer = None
    if experts.is_beside_mlp:  # only there is it a linear module, which PEFT's "all-linear" adapts
        lora_layer = LoraLayer(kernels, {name: slice_of(num_experts, hidden_size)})
        loader.lora_layers.append(lora_layer)
    weight = loader.source(lambda: load_dense(loader, name, num_experts, hidden_size))
    return Linear(kernels, loader, [weight], biases, lora_layer)
