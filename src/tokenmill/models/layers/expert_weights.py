"""Loads each projection of a layer's experts into a single weight, many experts at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.weights import Weight, in_blocks, join
from tokenmill.models.formats import Stack, keep_rows, load_stack, skip_zero_biases, storage_of
from tokenmill.models.layers.linear import input_gatherer, load_biases
from tokenmill.models.loading.loader import Loader, Source
from tokenmill.models.sharding import WeightSlice, slice_of
from tokenmill.models.spec import DecoderSpec

_MAX_STACK_ELEMENTS = 1 << 27  # repacking takes about 4 bytes for each, and quantizing on load about 10


@dataclass(frozen=True)
class ExpertWeight:
    """One projection of each of this rank's experts, under each other."""

    weight: Weight  # [num_local_experts * num_rows, num_columns]
    # With act-order, each expert wants its inputs in another order, and a rank's columns multiply inputs of all ranks.
    input_orders: Tensor | None  # [num_local_experts, num_columns]: the input that each column multiplies
    gather_inputs: Callable[[Tensor], Tensor] | None
    bias: Tensor | None  # [num_local_experts * num_rows]


@dataclass(frozen=True)
class ExpertWeights:
    local_experts: range
    gate_and_up: list[ExpertWeight]  # one with each expert's gate above its up, or two if those are quantized apart
    down: ExpertWeight


def load_expert_weights(loader: Loader, block: str, spec: DecoderSpec) -> ExpertWeights:
    """Load this rank's part of the routed experts: some experts whole, or a share of the width of all."""
    assert spec.experts
    width = spec.experts.width
    num_experts = spec.experts.routing.num_experts
    if loader.shard.splits_experts:
        local_experts = loader.shard.share_of_experts(num_experts)
        share = range(width)
    else:
        local_experts = range(num_experts)
        share = loader.shard.share_of_width(width, loader.quantization is not None)
    loader.skip_modules(f"{block}.experts.{index}" for index in range(num_experts) if index not in local_experts)

    gates, ups, downs = (
        [f"{block}.experts.{index}.{projection}" for index in local_experts] for projection in spec.experts.projections
    )
    up_slice = slice_of(width, spec.hidden_size, rows=share)
    down_slice = slice_of(spec.hidden_size, width, columns=share)
    interleaved = [name for pair in zip(gates, ups, strict=True) for name in pair]
    up_biases: list[Tensor] = []  # of the gates and of the ups, each [num_local_experts, num_rows]
    down_bias = None
    if spec.experts.has_biases:
        up_biases = [load_biases(loader, names, up_slice) for names in (gates, ups)]
        down_bias = load_biases(loader, downs, down_slice)
    loaded = loader.source(lambda: _load_gate_and_up(loader, block, gates, ups, up_slice))
    if up_biases and len(loaded.loaded) == 1:
        up_biases = [torch.cat(up_biases, dim=1)]
    projections = [interleaved] if len(loaded.loaded) == 1 else [gates, ups]
    gate_and_up = [
        _complete(loader, stack, bias, up_slice, names, loaded.names)
        for stack, bias, names in itertools.zip_longest(loaded.loaded, up_biases, projections)
    ]
    down = loader.source(lambda: _load(loader, block, downs, down_slice))
    return ExpertWeights(
        local_experts=local_experts,
        gate_and_up=gate_and_up,
        down=_complete(loader, down.loaded, down_bias, down_slice, downs, down.names),
    )


def _load_gate_and_up(
    loader: Loader, block: str, gates: list[str], ups: list[str], weight_slice: WeightSlice
) -> list[Stack]:
    """Return the weights for one product or, if gate and up are quantized differently, for two."""
    pairs = list(zip(gates, ups, strict=True))
    if any(storage_of(loader, gate) != storage_of(loader, up) for gate, up in pairs):
        return [_load(loader, block, names, weight_slice) for names in (gates, ups)]
    stack = _load(loader, block, [name for pair in pairs for name in pair], weight_slice)
    if stack.input_orders is None:
        return [stack]
    gate_orders = stack.input_orders[0::2].contiguous()
    up_orders = stack.input_orders[1::2].contiguous()
    if gate_orders.equal(up_orders):
        return [Stack(stack.weight, gate_orders)]
    rows = torch.arange(stack.weight.shape[0], device=loader.device).view(len(pairs), 2, -1)
    return [
        Stack(stack.weight[rows[:, 0].flatten()], gate_orders),
        Stack(stack.weight[rows[:, 1].flatten()], up_orders),
    ]


def _load(loader: Loader, block: str, names: list[str], weight_slice: WeightSlice) -> Stack:
    batches = list(_batches(loader, names, weight_slice))
    stacks = []
    for batch in batches:
        skip_zero_biases(loader, batch, weight_slice.num_outputs)
        stacks.append(load_stack(loader, batch, weight_slice))
    weight = join([stack.weight for stack in stacks])
    if weight is None:
        raise ConfigError(f"The experts of {block} are quantized in different ways, which is not supported.")
    if all(stack.input_orders is None for stack in stacks):
        return Stack(weight)
    unshuffled = torch.arange(weight_slice.columns.start, weight_slice.columns.stop, device=loader.device)
    orders = [
        unshuffled.expand(len(batch), -1) if stack.input_orders is None else stack.input_orders
        for batch, stack in zip(batches, stacks, strict=True)
    ]
    return Stack(weight, torch.cat(orders))


def _batches(loader: Loader, names: list[str], weight_slice: WeightSlice) -> Iterator[list[str]]:
    """Split the projections into runs that are stored alike, and small enough to repack at once."""
    # Whole matrices count, because act-order and quantizing on load read more than the slice.
    max_length = max(_MAX_STACK_ELEMENTS // (weight_slice.num_outputs * weight_slice.num_inputs), 1)
    for _, run in itertools.groupby(names, key=functools.partial(storage_of, loader)):
        alike = list(run)
        for start in range(0, len(alike), max_length):
            yield alike[start : start + max_length]


def _complete(
    loader: Loader,
    stack: Stack,
    bias: Tensor | None,
    weight_slice: WeightSlice,
    projections: list[str],  # in the order of their rows
    tensors: tuple[str, ...],  # that were read for them
) -> ExpertWeight:
    gather_inputs = None if stack.input_orders is None else input_gatherer(loader, weight_slice)
    weight = stack.weight if isinstance(stack.weight, Tensor) else in_blocks(stack.weight)
    complete = ExpertWeight(weight, stack.input_orders, gather_inputs, None if bias is None else bias.flatten())
    _keep_each_expert(loader, complete, weight_slice, projections, tensors)
    return complete


def _keep_each_expert(
    loader: Loader, stacked: ExpertWeight, weight_slice: WeightSlice, projections: list[str], tensors: tuple[str, ...]
) -> None:
    """Let an update bring one projection of one expert at a time."""
    orders = stacked.input_orders
    tensors_by_projection: dict[str, list[str]] = {}
    for tensor in tensors:
        tensors_by_projection.setdefault(tensor.rpartition(".")[0], []).append(tensor)

    def load_weight(index: int) -> Weight:
        stack = load_stack(loader, [projections[index]], weight_slice)
        unshuffled = list(weight_slice.columns) if orders is not None or stack.input_orders is not None else None
        old_order = unshuffled if orders is None else orders[index * len(orders) // len(projections)].tolist()
        new_order = unshuffled if stack.input_orders is None else stack.input_orders[0].tolist()
        if new_order != old_order:
            raise ValueError("its order of inputs is not that of the weight that it replaces")
        return stack.weight

    def load_bias(name: str) -> Tensor:
        return load_biases(loader, [name], weight_slice)[0]

    for index, name in enumerate(projections):
        names = tuple(tensors_by_projection[name])
        keep_rows(loader, names, functools.partial(load_weight, index), stacked.weight, index * weight_slice.num_rows)
    if stacked.bias is not None:
        places = stacked.bias.chunk(len(projections))
        pairs = zip(projections, places, strict=True)
        loader.keep_parts(
            [Source(row, (f"{name}.bias",), functools.partial(load_bias, name)) for name, row in pairs], places
        )
