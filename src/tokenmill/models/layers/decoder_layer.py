"""The ways in which a layer arranges its blocks around the residual stream."""

from functools import partial

import torch
from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.branches import side_by_side
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.twins.layers import NormedUpdate
from tokenmill.models.cache_plan import LayerCache
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.delta_net import DeltaNet
from tokenmill.models.layers.experts import Experts
from tokenmill.models.layers.latent_attention import LatentAttention
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.norm import Norm, Update, load_norm_weight
from tokenmill.models.layers.per_layer import PerLayerBlock
from tokenmill.models.loading.loader import Loader
from tokenmill.models.spec import DecoderSpec


class Layer:
    """A norm and attention, and then a norm and an MLP."""

    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, index: int, rope: list[Tensor]) -> None:
        names = spec.names
        name = names.layer(index)
        self._normalises_stream = index == 0 and names.embedding_norm is not None
        first_norm = f"{name}.{names.attention_norm}"
        if self._normalises_stream:
            first_norm = f"{names.prefix}.{names.embedding_norm}"
        self.attention_norm = Norm(kernels, loader, first_norm, spec)
        self.attention = _load_attention(kernels, loader, spec, index, rope)
        if not (spec.experts and spec.experts.is_beside_mlp):  # there, it is one of three that run together
            self.mlp_norm = Norm(kernels, loader, f"{name}.{names.mlp_norm}", spec)
        self.mlp = Experts(kernels, loader, name, spec) if spec.has_experts(index) else Mlp(kernels, loader, name, spec)
        self.per_layer_block = PerLayerBlock(kernels, loader, name, spec) if spec.per_layer else None

    def attend(self, residual: Tensor, update: Update | None, cache: LayerCache, batch: Batch) -> Tensor:
        x = self.attention_norm(residual, update)
        if self._normalises_stream:
            residual.copy_(x)
        return self.attention(x, cache, batch)

    def feed_forward(self, residual: Tensor, update: Tensor, batch: Batch) -> Update:
        """Return this layer's last update. The next norm adds it to `residual`, in the same kernel."""
        return self.mlp(self.mlp_norm(residual, update), batch)


class _SandwichLayer(Layer):
    """Gemma's: each block's output is normalised too, and the whole stream may be scaled at the end."""

    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, index: int, rope: list[Tensor]) -> None:
        super().__init__(kernels, loader, spec, index, rope)
        name = spec.names.layer(index)
        self._attention_gain = load_norm_weight(loader, f"{name}.post_attention_layernorm", spec.hidden_size, spec)
        self._mlp_gain = load_norm_weight(loader, f"{name}.post_feedforward_layernorm", spec.hidden_size, spec)
        scalar = f"{name}.layer_scalar"
        has_scalar = loader.has(scalar) or (loader.is_dummy and spec.scales_layers)
        self._scale = loader.load(scalar, 1, dtype=torch.float32) if has_scalar else None

    def feed_forward(self, residual: Tensor, update: Tensor, batch: Batch) -> NormedUpdate:
        x = self.mlp_norm(residual, NormedUpdate(update, self._attention_gain))
        return NormedUpdate(self.mlp(x, batch), self._mlp_gain, self._scale)


class _SideBySideLayer(_SandwichLayer):
    """Gemma 4's with experts: they and a plain MLP each lie between two norms, and the router has one too."""

    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, index: int, rope: list[Tensor]) -> None:
        super().__init__(kernels, loader, spec, index, rope)
        name = spec.names.layer(index)
        self._kernels = kernels
        self._ranks = loader.shard.tensor
        self._eps = spec.norm_eps
        self._plain_mlp = Mlp(kernels, loader, name, spec)

        def load_gain(tensor: str) -> Tensor:
            return loader.load(f"{name}.{tensor}", spec.hidden_size, dtype=torch.float32)

        def load_router_gain() -> Tensor:
            return load_gain("router.scale") * spec.hidden_size**-0.5

        plain_gain = partial(load_gain, f"{spec.names.mlp_norm}.weight")
        experts_gain = partial(load_gain, "pre_feedforward_layernorm_2.weight")
        self._input_gains = loader.keep_stacked([plain_gain, experts_gain, load_router_gain])
        output_norms = ("post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
        self._output_gains = loader.keep_stacked([partial(load_gain, f"{norm}.weight") for norm in output_norms])

    def feed_forward(self, residual: Tensor, update: Tensor, batch: Batch) -> NormedUpdate:
        assert isinstance(self.mlp, Experts)
        attended = NormedUpdate(update, self._attention_gain)
        plain_x, experts_x, router_x = self._kernels.add_normalised(residual, attended, self._input_gains, self._eps)
        run_plain = partial(self._plain_mlp.partial_output, plain_x)
        run_experts = partial(self.mlp, experts_x, batch, router_x)
        if self._ranks.is_alone or self._plain_mlp.is_plain:
            plain, mixed = side_by_side(plain_x, run_plain, run_experts)
        else:
            plain, mixed = run_plain(), run_experts()
        return NormedUpdate(self._ranks.sum(plain), self._mlp_gain, self._scale, mixed, self._output_gains)


def load_layer(kernels: Kernels, loader: Loader, spec: DecoderSpec, index: int, rope: list[Tensor]) -> Layer:
    arrangement = _SandwichLayer if spec.has_sandwich_norms else Layer
    if spec.experts and spec.experts.is_beside_mlp:
        arrangement = _SideBySideLayer
    return arrangement(kernels, loader, spec.of_layer(index), index, rope)


def _load_attention(
    kernels: Kernels, loader: Loader, spec: DecoderSpec, index: int, rope: list[Tensor]
) -> Attention | LatentAttention | DeltaNet:
    if spec.is_recurrent(index):
        return DeltaNet(kernels, loader, f"{spec.names.layer(index)}.linear_attn", spec)
    if spec.latent:
        return LatentAttention(kernels, loader, spec.names.attention_of(index), spec, rope[0])
    cos_sin = None
    if rope:
        cos_sin = rope[-1] if spec.windows[index] else rope[0]  # sliding layers may have a table of their own
    return Attention(kernels, loader, spec, index, cos_sin)
