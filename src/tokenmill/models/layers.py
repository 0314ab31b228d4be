"""The parts of a decoder. Each loads its own weights, and computes through the kernels."""

import itertools

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import Weight, join
from tokenmill.models.formats import load_weight, skip_zero_bias
from tokenmill.models.loader import Loader
from tokenmill.models.lora import Site
from tokenmill.models.spec import DecoderSpec


class Linear:
    """Projections of one input. They are a single product, unless they are quantized in different ways."""

    def __init__(
        self, kernels: Kernels, weights: list[Weight], biases: list[Tensor] | None = None, site: Site | None = None
    ) -> None:
        self._kernels, self._site = kernels, site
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
        outputs: dict[str, int],  # each projection's name and width
        num_inputs: int,
        has_bias: bool,
        order: Tensor | None = None,  # of a single projection's outputs, if they are stored in another
    ) -> "Linear":
        if spec.stores_transposed and loader.quantization:
            raise ConfigError("This family cannot be quantized. Use its 16 or 32-bit checkpoint as it is.")
        weights: list[Weight] = [
            loader.load(f"{name}.weight", num_inputs, width).T.contiguous()
            if spec.stores_transposed
            else load_weight(loader, name, width, num_inputs)
            for name, width in outputs.items()
        ]
        biases = [loader.load(f"{name}.bias", width) for name, width in outputs.items()] if has_bias else []
        for name, width in outputs.items():
            skip_zero_bias(loader, name, width)
        if order is not None:
            weights, biases = [weights[0][order]], [bias[order] for bias in biases]
        loader.sites.append(site := Site(kernels, outputs, num_inputs, order))
        return cls(kernels, weights, biases, site)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if len(self._parts) == 1:
            out = self._multiply(x, *self._parts[0], out)
        else:
            out = torch.cat([self._multiply(x, *part, None) for part in self._parts], dim=1)
        return self._site.add(x, out) if self._site else out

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
        self._kernels, self._spec = kernels, spec
        hidden, width = spec.hidden_size, spec.intermediate_size
        gate_and_up = named(name, spec.names.gate_and_up, [width] * (1 + spec.is_gated))
        self.gate_and_up = Linear.load(kernels, loader, spec, gate_and_up, hidden, spec.mlp_bias)
        self.down = Linear.load(kernels, loader, spec, {f"{name}.{spec.names.down}": hidden}, width, spec.mlp_bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self._kernels.activate(self.gate_and_up(x), self._spec.activation, self._spec.is_gated))


def load_gain(loader: Loader, name: str, size: int, spec: DecoderSpec) -> Tensor:
    gain = loader.load(f"{name}.weight", size)
    return gain.float() + 1 if spec.norm == "rms plus one" else gain  # 16 bits would lose small offsets


def named(layer: str, names: tuple[str, ...], widths: list[int]) -> dict[str, int]:
    """Pair projections with their widths. A single name stores them all."""
    return {f"{layer}.{n}": width for n, width in zip(names, widths if names[1:] else [sum(widths)], strict=True)}
