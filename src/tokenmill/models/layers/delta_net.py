"""A gated delta net, which takes the place of attention and keeps a state of fixed size for each sequence."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.recurrence import DeltaInputs, DeltaShape, DeltaState, DeltaWeights
from tokenmill.models.cache_plan import LayerCache
from tokenmill.models.layers.linear import Linear
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sharding import WeightSlice, slice_of
from tokenmill.models.spec import DecoderSpec


class DeltaNet:
    """Ranks split it by key heads, each with its group of value heads."""

    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec) -> None:
        assert spec.delta_net
        whole = spec.delta_net.shape
        self._kernels = kernels
        self._ranks = loader.shard.tensor
        self._is_grouped = spec.delta_net.groups_projections
        self._key_heads = loader.shard.share(whole.num_key_heads)
        self._weights = _load_weights(loader, name, spec, self._key_heads)

        wide, narrow = _slice_inputs(name, spec, self._key_heads)
        self._widths = [sum(weight_slice.num_rows for weight_slice in each.values()) for each in (wide, narrow)]
        # Quantizers leave the narrow projections alone, and those could not join a quantized product.
        products = [wide, narrow] if loader.quantization else [wide | narrow]
        self._inputs = [Linear.load(kernels, loader, spec, slices) for slices in products]
        columns = loader.shard.share(whole.num_key_heads, whole.group * whole.value_dim)
        output = slice_of(spec.hidden_size, whole.num_value_heads * whole.value_dim, columns=columns)
        self.output = Linear.load(kernels, loader, spec, {f"{name}.out_proj": output})

    def __call__(self, x: Tensor, state: LayerCache, batch: Batch) -> Tensor:
        assert isinstance(state, DeltaState)
        products = [linear(x) for linear in self._inputs]
        wide, narrow = products if len(products) == 2 else products[0].split(self._widths, dim=1)
        mixed = self._kernels.delta_net(self._view(wide, narrow), self._weights, state, batch)
        return self._ranks.sum(self.output(mixed))

    def _view(self, wide: Tensor, narrow: Tensor) -> DeltaInputs:
        shape = self._weights.shape
        by_head = (shape.num_key_heads, -1)
        if self._is_grouped:
            qkv, gates = wide.unflatten(1, by_head).tensor_split([shape.head_channels], dim=2)
            scalars = narrow.unflatten(1, (-1, 2, shape.group))
        else:
            parts = wide.tensor_split([shape.num_key_heads * shape.head_channels], dim=1)
            qkv, gates = (part.unflatten(1, by_head) for part in parts)
            scalars = narrow.unflatten(1, (2, -1, shape.group)).transpose(1, 2)
        strengths, time_steps = scalars[:, self._key_heads.start : self._key_heads.stop].unbind(2)
        return DeltaInputs(qkv, gates, strengths, time_steps)


def _slice_inputs(
    name: str, spec: DecoderSpec, key_heads: range
) -> tuple[dict[str, WeightSlice], dict[str, WeightSlice]]:
    """Return the wide projections and the narrow ones. Each rank has the latter whole: a part may not fill a word."""
    assert spec.delta_net
    shape = spec.delta_net.shape

    def by_key_head(width: int) -> WeightSlice:
        rows = range(key_heads.start * width, key_heads.stop * width)
        return slice_of(shape.num_key_heads * width, spec.hidden_size, rows=rows)

    gate_width = shape.group * shape.value_dim
    if spec.delta_net.groups_projections:
        wide = {f"{name}.in_proj_qkvz": by_key_head(shape.head_channels + gate_width)}
        return wide, {f"{name}.in_proj_ba": slice_of(2 * shape.num_value_heads, spec.hidden_size)}
    wide = {
        f"{name}.in_proj_qkv": _slice_channels(shape, key_heads, spec.hidden_size),
        f"{name}.in_proj_z": by_key_head(gate_width),
    }
    scalars = slice_of(shape.num_value_heads, spec.hidden_size)
    return wide, {f"{name}.in_proj_b": scalars, f"{name}.in_proj_a": scalars}


def _slice_channels(shape: DeltaShape, key_heads: range, num_inputs: int) -> WeightSlice:
    """From rows that are all queries, all keys and then all values, take each key head's together."""
    widths = (shape.key_dim, shape.key_dim, shape.group * shape.value_dim)
    rows = []
    for head in key_heads:
        for index, width in enumerate(widths):
            start = index * shape.num_key_heads * shape.key_dim + head * width
            rows.append(range(start, start + width))
    return replace(slice_of(shape.num_key_heads * shape.head_channels, num_inputs), rows=tuple(rows))


def _load_weights(loader: Loader, name: str, spec: DecoderSpec, key_heads: range) -> DeltaWeights:
    assert spec.delta_net
    whole = spec.delta_net.shape
    channels = _slice_channels(whole, key_heads, whole.num_taps)
    value_heads = slice(key_heads.start * whole.group, key_heads.stop * whole.group)

    def load_taps() -> Tensor:
        taps = loader.load(f"{name}.conv1d.weight", channels.num_outputs, 1, whole.num_taps, dtype=torch.float32)
        return channels.take_rows(taps[:, 0]).T.contiguous().unflatten(1, (len(key_heads), -1))

    def load_by_head(tensor: str) -> Tensor:
        return loader.load(f"{name}.{tensor}", whole.num_value_heads, dtype=torch.float32)[value_heads].clone()

    return DeltaWeights(
        shape=replace(whole, num_key_heads=len(key_heads)),
        taps=loader.keep(load_taps),
        decay_rates=loader.keep(lambda: -load_by_head("A_log").exp()),
        time_step_bias=loader.keep(lambda: load_by_head("dt_bias")),
        gain=loader.load(f"{name}.norm.weight", whole.value_dim, dtype=torch.float32),
        eps=spec.norm_eps,
        gating=spec.delta_net.gating,
    )
