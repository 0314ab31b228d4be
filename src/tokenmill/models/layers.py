"""The parts of a decoder. Each loads its own weights, and computes through the kernels."""

import itertools

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import Weight, join
from tokenmill.models.formats import load_weight
from tokenmill.models.loader import Loader
from tokenmill.models.spec import DecoderSpec


class Linear:
    """Projections of one input. They are a single product, unless they are quantized in different ways."""

    def __init__(self, kernels: Kernels, weights: list[Weight], biases: list[Tensor] | None = None) -> None:
        self._kernels = kernels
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
            # Some quantizers store a bias of zeros for layers that have none.
            if loader.quantization and loader.has(f"{name}.bias") and loader.load(f"{name}.bias", width).any():
                raise ConfigError(f"The checkpoint holds {name}.bias, which its config.json has no place for.")
        if order is not None:
            weights, biases = [weights[0][order]], [bias[order] for bias in biases]
        return cls(kernels, weights, biases)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if len(self._parts) == 1:
            return self._multiply(x, *self._parts[0], out)
        return torch.cat([self._multiply(x, *part, None) for part in self._parts], dim=1)

    def _multiply(self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return self._kernels.linear(x, weight, bias, out)
        product = self._kernels.quantized_linear(x, weight, bias)
        return product if out is None else out.copy_(product)


class Norm:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec) -> None:
        self._kernels, self._eps = kernels, spec.norm_eps
        self.weight = _load_gain(loader, name, spec.hidden_size, spec)
        self.bias = loader.load(f"{name}.bias", spec.hidden_size) if spec.norm == "layer" else None

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Add the last block's `update` to `residual` in place, and return the next block's input."""
        return self._kernels.add_and_normalise(residual, update, self.weight, self.bias, self._eps)


class Mlp:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec) -> None:
        self._kernels, self._spec = kernels, spec
        hidden, width = spec.hidden_size, spec.intermediate_size
        gate_and_up = _named(name, spec.names.gate_and_up, [width] * (1 + spec.is_gated))
        self.gate_and_up = Linear.load(kernels, loader, spec, gate_and_up, hidden, spec.mlp_bias)
        self.down = Linear.load(kernels, loader, spec, {f"{name}.{spec.names.down}": hidden}, width, spec.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._kernels.activate(self.gate_and_up(x), self._spec.activation, self._spec.is_gated))


class Attention:
    """Grouped-query attention, over everything or over a sliding window."""

    def __init__(
        self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, window: int | None, cos_sin: Tensor
    ) -> None:
        self._kernels, self._spec, self._window, self._cos_sin = kernels, spec, window, cos_sin
        self.slot_shape = (2, spec.num_kv_heads, spec.head_dim)  # what one token keeps in the cache
        hidden, width, kv_width = spec.hidden_size, spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        qkv = _named(name, spec.names.qkv, [width, kv_width, kv_width])
        order = _ungrouped_order(spec).to(loader.device) if spec.groups_qkv else None
        self.qkv = Linear.load(kernels, loader, spec, qkv, hidden, spec.qkv_bias, order)
        self.output = Linear.load(
            kernels, loader, spec, {f"{name}.{spec.names.output}": hidden}, width, spec.output_bias
        )
        norms = [_load_gain(loader, f"{name}.{part}_norm", spec.head_dim, spec) for part in "qk" if spec.head_norms]
        self.head_norms = torch.stack(norms) if norms else None

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        spec = self._spec
        qkv = self.qkv(x).view(len(x), -1, spec.head_dim)
        queries = self._kernels.rotate_and_cache(qkv, cache, self._cos_sin, batch, self.head_norms, spec.norm_eps)
        scale = spec.attention_scale or spec.head_dim**-0.5
        return self.output(
            self._kernels.attend(queries, cache, batch, scale, self._window, spec.attention_cap).flatten(1)
        )


def _load_gain(loader: Loader, name: str, size: int, spec: DecoderSpec) -> Tensor:
    gain = loader.load(f"{name}.weight", size)
    return gain.float() + 1 if spec.norm == "rms plus one" else gain  # 16 bits would lose small offsets


def _named(layer: str, names: tuple[str, ...], widths: list[int]) -> dict[str, int]:
    """Pair projections with their widths. A single name stores them all."""
    return {f"{layer}.{n}": width for n, width in zip(names, widths if names[1:] else [sum(widths)], strict=True)}


def _ungrouped_order(spec: DecoderSpec) -> Tensor:
    """Return where all queries, then all keys, then all values are among outputs that are grouped by KV head."""
    outputs = torch.arange((spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
    groups = outputs.view(spec.num_kv_heads, -1, spec.head_dim)
    return torch.cat([groups[:, :-2].flatten(), groups[:, -2].flatten(), groups[:, -1].flatten()])
