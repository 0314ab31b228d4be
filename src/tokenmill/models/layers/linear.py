"""Projections: products with a weight in any format, to which LoRA adapters may add."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import QuantizedWeight, Weight, in_blocks, join
from tokenmill.models.formats import keep_rows, load_transposed, load_weight, skip_zero_bias
from tokenmill.models.loading.loader import Loader, Source
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import WeightSlice, stack_slices
from tokenmill.models.spec import DecoderSpec


class _Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None


class Linear:
    """Projections of one input. They are a single product, unless they are quantized in different ways."""

    def __init__(
        self,
        kernels: Kernels,
        loader: Loader,
        weights: Sequence[Source[Weight]],
        biases: Sequence[Source[Tensor]] = (),
        lora_layer: LoraLayer | None = None,
        gather_inputs: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._kernels = kernels
        self._lora_layer = lora_layer
        self._gather_inputs = gather_inputs
        joined = join([each.loaded for each in weights])
        if joined is None:
            parts = enumerate(weights)
            self._projections = [_place(kernels, loader, each.loaded, [each], biases[i : i + 1]) for i, each in parts]
        else:
            self._projections = [_place(kernels, loader, joined, weights, biases)]

    @classmethod
    def load(
        cls,
        kernels: Kernels,
        loader: Loader,
        spec: DecoderSpec,
        slices: dict[str, WeightSlice],  # by projection
        has_bias: bool = False,
        output_order: Tensor | None = None,  # puts the outputs of a single projection in another order
    ) -> "Linear":
        """Load projections that LoRA can adapt. If the slices leave inputs out, the ranks must sum their results."""
        load = load_transposed if spec.stores_transposed else load_weight

        def load_in_order(name: str) -> Weight:
            weight = load(loader, name, slices[name])
            return weight if output_order is None else weight[output_order]

        def load_bias(name: str) -> Tensor:
            bias = load_biases(loader, [name], slices[name])[0]
            return bias if output_order is None else bias[output_order]

        weights = []
        biases = []
        for name, weight_slice in slices.items():
            weights.append(loader.source(functools.partial(load_in_order, name)))
            if has_bias:
                biases.append(loader.source(functools.partial(load_bias, name)))
            skip_zero_bias(loader, name, weight_slice.num_outputs)
        lora_layer = LoraLayer(kernels, slices, output_order)
        loader.lora_layers.append(lora_layer)
        is_shuffled = any(_is_shuffled(each.loaded) for each in weights)
        gather_inputs = input_gatherer(loader, weight_slice) if is_shuffled else None  # all have the same columns
        return cls(kernels, loader, weights, biases, lora_layer, gather_inputs)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        inputs = self._gather_inputs(x) if self._gather_inputs else x
        if len(self._projections) == 1:
            out = self._multiply(inputs, self._projections[0], out)
        else:
            products = [self._multiply(inputs, projection, out=None) for projection in self._projections]
            out = torch.cat(products, dim=1)
        return self._lora_layer.add(x, out) if self._lora_layer else out

    @property
    def fusable_weight(self) -> Weight | None:
        """Its weight, if a call in this step would do nothing but multiply by that."""
        weight, bias = self._projections[0]
        if bias is not None or len(self._projections) > 1 or self._gather_inputs:
            return None
        is_adapted = self._lora_layer and self._lora_layer.assignment
        return None if is_adapted else weight

    def _multiply(self, x: Tensor, projection: _Projection, out: Tensor | None) -> Tensor:
        weight, bias = projection
        if isinstance(weight, Tensor):
            return self._kernels.linear(x, weight, bias, out)
        product = self._kernels.quantized_linear(x, weight, bias)
        return product if out is None else out.copy_(product)


def _place(
    kernels: Kernels,
    loader: Loader,
    joined: Weight,
    weights: Sequence[Source[Weight]],
    biases: Sequence[Source[Tensor]],
) -> _Projection:
    """Lay a product out for the kernels, and tell the loader where each of its sources has ended up."""
    weight = kernels.pack_weight(joined) if isinstance(joined, Tensor) else in_blocks(joined)
    heights = [each.loaded.shape[0] for each in weights]
    for source, first_row in zip(weights, itertools.accumulate(heights, initial=0), strict=False):
        keep_rows(loader, source.names, source.load, weight, first_row)
    if not biases:
        return _Projection(weight, None)
    bias = torch.cat([each.loaded for each in biases])
    loader.keep_parts(biases, bias.split(heights))
    return _Projection(weight, bias)


def name_slices(module: str, names: tuple[str, ...], slices: list[WeightSlice]) -> dict[str, WeightSlice]:
    """Return the slices by their projections' full names. A single name means that one tensor stores them all."""
    if len(names) == 1:
        slices = [stack_slices(slices)]
    return {f"{module}.{name}": weight_slice for name, weight_slice in zip(names, slices, strict=True)}


def _is_shuffled(weight: Weight) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.input_order is not None


def input_gatherer(loader: Loader, weight_slice: WeightSlice) -> Callable[[Tensor], Tensor] | None:
    """With act-order, a rank's columns multiply inputs of all ranks. Return the function that gathers those."""
    if weight_slice == weight_slice.with_all_columns:
        return None
    return functools.partial(loader.shard.tensor.widen, columns=weight_slice.columns, width=weight_slice.num_inputs)


def load_biases(loader: Loader, names: list[str], weight_slice: WeightSlice) -> Tensor:  # [len(names), num_rows]
    tensors = [f"{name}.bias" for name in names]
    biases = loader.load_stack(tensors, weight_slice.num_outputs, part=weight_slice.take_rows)
    if weight_slice.columns.start > 0:  # the sum over the ranks must hold each bias only once
        biases.zero_()
    return biases
