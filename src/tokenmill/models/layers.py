"""The parts of a decoder. Each loads its own weights, and computes through the kernels."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.twins.layers import NormedUpdate
from tokenmill.kernels.weights import QuantizedWeight, Weight, in_blocks, join
from tokenmill.models.formats import keep_rows, load_transposed, load_weight, skip_zero_bias
from tokenmill.models.loader import Loader, Source
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import WeightSlice, slice_of, stack_slices
from tokenmill.models.spec import DecoderSpec

Update = Tensor | NormedUpdate  # what a block adds to the residual stream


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
        # All slices have the same columns.
        gather_inputs = input_gatherer(loader, [each.loaded for each in weights], weight_slice)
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


class Norm:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, size: int | None = None) -> None:
        self._kernels = kernels
        self._eps = spec.norm_eps
        self.weight = load_norm_weight(loader, name, size or spec.hidden_size, spec)
        self.bias = loader.load(f"{name}.bias", spec.hidden_size) if spec.norm == "layer" else None
        if spec.norm == "layer without bias":  # to the kernels, it is the bias that makes a layer norm
            self.bias = torch.zeros_like(self.weight)

    def __call__(self, residual: Tensor, update: Update | None = None) -> Tensor:
        """Add the last block's `update` to `residual` in place, and return the next block's input."""
        if isinstance(update, NormedUpdate):
            return self._kernels.add_normalised(residual, update, self.weight[None], self._eps)[0]
        return self._kernels.add_and_normalise(residual, update, self.weight, self.bias, self._eps)


class Mlp:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec) -> None:
        self._kernels = kernels
        self._spec = spec
        self._ranks = loader.shard.tensor
        share = loader.shard.share_of_width(spec.intermediate_size, loader.quantization is not None)
        up = slice_of(spec.intermediate_size, spec.hidden_size, rows=share)
        down = slice_of(spec.hidden_size, spec.intermediate_size, columns=share)
        gate_and_up = name_slices(name, spec.names.gate_and_up, [up, up] if spec.is_gated else [up])
        self.gate_and_up = Linear.load(kernels, loader, spec, gate_and_up, spec.mlp_bias)
        self.down = Linear.load(kernels, loader, spec, {f"{name}.{spec.names.down}": down}, spec.mlp_bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._ranks.sum(self.partial_output(x))

    @property
    def is_plain(self) -> bool:
        """Whether this step only multiplies by its weights, and so asks nothing of other ranks."""
        return self.gate_and_up.fusable_weight is not None and self.down.fusable_weight is not None

    def partial_output(self, x: Tensor) -> Tensor:
        """Return this rank's term of the output, which is the sum over all ranks."""
        spec = self._spec
        up = self.gate_and_up.fusable_weight if spec.is_gated else None
        down = self.down.fusable_weight
        if isinstance(up, Tensor):
            return self.down(self._kernels.gated_linear(x, up, spec.activation))
        if up is not None and isinstance(down, QuantizedWeight):
            return self._kernels.quantized_mlp(x, up, down, spec.activation)
        inner = self._kernels.activate(self.gate_and_up(x), spec.activation, spec.is_gated)
        return self.down(inner)


def add_update(kernels: Kernels, residual: Tensor, update: Update | None, eps: float) -> Tensor:
    """Bring the residual stream up to date in place, for a reader that is not a norm."""
    if isinstance(update, NormedUpdate):
        kernels.add_normalised(residual, update, update.gain[None][:0], eps)
    elif update is not None:
        residual.add_(update)
    return residual


def load_norm_weight(loader: Loader, name: str, size: int, spec: DecoderSpec) -> Tensor:
    if spec.norm == "rms plus one":  # in 16 bits, the sum would lose small weights
        return loader.keep(lambda: loader.load(f"{name}.weight", size).float() + 1)
    return loader.load(f"{name}.weight", size)


def name_slices(module: str, names: tuple[str, ...], slices: list[WeightSlice]) -> dict[str, WeightSlice]:
    """Return the slices by their projections' full names. A single name means that one tensor stores them all."""
    if len(names) == 1:
        slices = [stack_slices(slices)]
    return {f"{module}.{name}": weight_slice for name, weight_slice in zip(names, slices, strict=True)}


def input_gatherer(
    loader: Loader, weights: list[Weight], weight_slice: WeightSlice
) -> Callable[[Tensor], Tensor] | None:
    """With act-order, a rank's columns multiply inputs of all ranks. Return the function that gathers those."""
    is_shuffled = any(isinstance(weight, QuantizedWeight) and weight.input_order is not None for weight in weights)
    if not is_shuffled or weight_slice == weight_slice.with_all_columns:
        return None
    return functools.partial(loader.shard.tensor.widen, columns=weight_slice.columns, width=weight_slice.num_inputs)


def load_biases(loader: Loader, names: list[str], weight_slice: WeightSlice) -> Tensor:  # [len(names), num_rows]
    tensors = [f"{name}.bias" for name in names]
    biases = loader.load_stack(tensors, weight_slice.num_outputs, part=weight_slice.take_rows)
    if weight_slice.columns.start > 0:  # the sum over the ranks must hold each bias only once
        biases.zero_()
    return biases
