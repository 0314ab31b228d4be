"""The parts of a decoder. Each loads its own weights, and computes through the kernels."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import QuantizedWeight, Weight, join
from tokenmill.models.formats import load_weight, skip_zero_bias
from tokenmill.models.loader import Loader
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import WeightSlice, cut, side_by_side
from tokenmill.models.spec import DecoderSpec


class Linear:
    """Projections of one input. They are a single product, unless they are quantized in different ways."""

    def __init__(
        self,
        kernels: Kernels,
        weights: list[Weight],
        biases: list[Tensor] | None = None,
        site: LoraLayer | None = None,
        widen: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._kernels, self._site, self._widen = kernels, site, widen
        if (joined := join(weights)) is not None:
            weights, biases = [joined], biases and [torch.cat(biases)]
        packed = [kernels.pack_weight(weight) if isinstance(weight, Tensor) else weight for weight in weights]
        self._parts = list(itertools.zip_longest(packed, biases or ()))

    @classmethod
    def load(
        cls,
        kernels: Kernels,
        loader: Loader,
        spec: DecoderSpec,
        cuts: dict[str, WeightSlice],  # by projection. If inputs are cut, the result is this rank's term of a sum
        has_bias: bool = False,
        order: Tensor | None = None,  # of a single projection's outputs, if they are stored in another
    ) -> "Linear":
        if spec.stores_transposed and loader.quantization:
            raise ConfigError("This family cannot be quantized. Use its 16 or 32-bit checkpoint as it is.")
        weights, biases = list[Weight](), []
        for name, own in cuts.items():
            weights.append((_load_transposed if spec.stores_transposed else load_weight)(loader, name, own))
            if has_bias:
                bias = loader.load(f"{name}.bias", own.num_outputs, part=own.of_rows)
                biases.append(bias if own.columns.start == 0 else bias.zero_())  # the sum must hold it once
            skip_zero_bias(loader, name, own.num_outputs)
        if order is not None:
            weights, biases = [weights[0][order]], [bias[order] for bias in biases]
        loader.lora_layers.append(site := LoraLayer(kernels, cuts, order))
        return cls(kernels, weights, biases, site, widener(loader, weights, own))

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        inputs = self._widen(x) if self._widen else x
        if len(self._parts) == 1:
            out = self._multiply(inputs, *self._parts[0], out)
        else:
            out = torch.cat([self._multiply(inputs, *part, None) for part in self._parts], dim=1)
        return self._site.add(x, out) if self._site else out

    @property
    def bare_codes(self) -> QuantizedWeight | None:
        """Its quantized weight, if it now does nothing but multiply by that."""
        (weight, bias), *others = self._parts
        does_more = others or bias is not None or self._widen or (self._site and self._site.assignment)
        return None if does_more or isinstance(weight, Tensor) else weight

    def _multiply(self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return self._kernels.linear(x, weight, bias, out)
        product = self._kernels.quantized_linear(x, weight, bias)
        return product if out is None else out.copy_(product)


class Norm:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, size: int | None = None) -> None:
        self._kernels, self._eps = kernels, spec.norm_eps
        self.weight = load_gain(loader, name, size or spec.hidden_size, spec)
        self.bias = loader.load(f"{name}.bias", spec.hidden_size) if spec.norm == "layer" else None

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Add the last block's `update` to `residual` in place, and return the next block's input."""
        return self._kernels.add_and_normalise(residual, update, self.weight, self.bias, self._eps)


class Mlp:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec) -> None:
        self._kernels, self._spec, self._ranks = kernels, spec, loader.shard.tensor
        hidden, width = spec.hidden_size, spec.intermediate_size
        own = loader.shard.share_of_width(width, loader.quantization is not None)
        gate_and_up = named(name, spec.names.gate_and_up, [cut(width, hidden, own)] * (1 + spec.is_gated))
        self.gate_and_up = Linear.load(kernels, loader, spec, gate_and_up, spec.mlp_bias)
        down = {f"{name}.{spec.names.down}": cut(hidden, width, columns=own)}
        self.down = Linear.load(kernels, loader, spec, down, spec.mlp_bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._ranks.sum(self.own_term(x))

    def own_term(self, x: Tensor) -> Tensor:
        if self._spec.is_gated and (up := self.gate_and_up.bare_codes) and (down := self.down.bare_codes):
            return self._kernels.quantized_mlp(x, up, down, self._spec.activation)
        return self.down(self._kernels.activate(self.gate_and_up(x), self._spec.activation, self._spec.is_gated))


def load_gain(loader: Loader, name: str, size: int, spec: DecoderSpec) -> Tensor:
    gain = loader.load(f"{name}.weight", size)
    return gain.float() + 1 if spec.norm == "rms plus one" else gain  # 16 bits would lose small offsets


def named(layer: str, names: tuple[str, ...], cuts: list[WeightSlice]) -> dict[str, WeightSlice]:
    """Pair projections with their cuts. A single name stores them all."""
    return {f"{layer}.{n}": own for n, own in zip(names, cuts if names[1:] else [side_by_side(cuts)], strict=True)}


def widener(loader: Loader, weights: list[Weight], own: WeightSlice) -> Callable[[Tensor], Tensor] | None:
    """With act-order, a rank's columns multiply inputs of all ranks. Return the function that fetches those."""
    is_shuffled = any(not isinstance(weight, Tensor) and weight.input_order is not None for weight in weights)
    if not is_shuffled or own == own.with_all_columns:
        return None
    return functools.partial(loader.shard.tensor.widen, columns=own.columns, width=own.num_inputs)


def _load_transposed(loader: Loader, name: str, own: WeightSlice) -> Weight:
    return loader.load(f"{name}.weight", own.num_inputs, own.num_outputs, part=lambda stored: own.of(stored.T))
