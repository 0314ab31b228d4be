"""The parts of a decoder. Each loads its own weights, and computes through the kernels."""

from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.models.loader import Loader
from tokenmill.models.spec import DecoderSpec


class Linear:
    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None = None) -> None:
        self._kernels = kernels
        self.weight = kernels.pack_weight(weight)
        self.bias = bias

    @classmethod
    def load(cls, kernels: Kernels, loader: Loader, outputs: dict[str, int], num_inputs: int, bias: bool) -> "Linear":
        """Load projections of one input, named with their widths, as a single product."""
        weight = loader.load_joined({f"{name}.weight": width for name, width in outputs.items()}, num_inputs)
        biases = loader.load_joined({f"{name}.bias": width for name, width in outputs.items()}) if bias else None
        return cls(kernels, weight, biases)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self._kernels.linear(x, self.weight, self.bias, out)


class RmsNorm:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec) -> None:
        self._kernels, self._eps = kernels, spec.norm_eps
        self.weight = loader.load(f"{name}.weight", spec.hidden_size)

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Add the last block's `update` to `residual` in place, and return the next block's input."""
        return self._kernels.add_rms_norm(residual, update, self.weight, self._eps)


class Mlp:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec) -> None:
        self._kernels = kernels
        hidden, width = spec.hidden_size, spec.intermediate_size
        gate_and_up = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_and_up = Linear.load(kernels, loader, gate_and_up, hidden, spec.mlp_bias)
        self.down = Linear.load(kernels, loader, {f"{name}.down_proj": hidden}, width, spec.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._kernels.silu_and_multiply(self.gate_and_up(x)))


class Attention:
    """Grouped-query attention, over everything or over a sliding window."""

    def __init__(
        self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, window: int | None, cos_sin: Tensor
    ) -> None:
        self._kernels, self._spec, self._window, self._cos_sin = kernels, spec, window, cos_sin
        self.slot_shape = (2, spec.num_kv_heads, spec.head_dim)  # what one token keeps in the cache
        hidden, width, kv_width = spec.hidden_size, spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        qkv = {f"{name}.q_proj": width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.qkv = Linear.load(kernels, loader, qkv, hidden, spec.qkv_bias)
        self.output = Linear.load(kernels, loader, {f"{name}.o_proj": hidden}, width, spec.output_bias)
        norms = {f"{name}.q_norm.weight": spec.head_dim, f"{name}.k_norm.weight": spec.head_dim}
        self.head_norms = loader.load_joined(norms).view(2, -1) if spec.head_norms else None

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        spec = self._spec
        qkv = self.qkv(x).view(len(x), -1, spec.head_dim)
        queries = self._kernels.rotate_and_cache(qkv, cache, self._cos_sin, batch, self.head_norms, spec.norm_eps)
        return self.output(self._kernels.attend(queries, cache, batch, spec.head_dim**-0.5, self._window).flatten(1))
