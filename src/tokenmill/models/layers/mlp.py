"""A layer's MLP, with or without a gate."""

from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import QuantizedWeight
from tokenmill.models.layers.linear import Linear, name_slices
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sharding import slice_of
from tokenmill.models.spec import DecoderSpec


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
