"""What a model's layers keep of a sequence, and which of them share their blocks."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from tokenmill.kernels.recurrence import DeltaShape, DeltaState
from tokenmill.models.sharding import Shard
from tokenmill.models.spec import DecoderSpec

LayerCache = Tensor | DeltaState  # the former is [num_slots, *slot_shape]

_MAX_SLIDING_GROUPS = 10  # each costs the host a table of blocks


class SlotKind(NamedTuple):
    """What one token keeps in one layer's cache."""

    shape: tuple[int, int, int]
    kv_heads: range  # those of the whole model that this rank caches
    is_sparse: bool = False  # the device chooses the keys to attend to, so the host plans nothing

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class LayerPlan(NamedTuple):
    group: int | None  # None for a layer that keeps a recurrent state
    kind: int = 0
    lender: int | None = None  # the place, among this rank's layers, of the one whose cache it reads


@dataclass(frozen=True, kw_only=True)
class CachePlan:
    """For one rank."""

    kinds: tuple[SlotKind, ...]
    layers: tuple[LayerPlan, ...]
    windows: tuple[int | None, ...] = (None,)  # of each group
    state_shape: DeltaShape | None = None
    first_key_head: int = 0  # of the state, among those of the whole model

    def count(self, group: int | None, kind: int = 0) -> int:
        """Count the layers that have a cache of their own."""
        return self.layers.count(LayerPlan(group, kind))

    def place_of(self, index: int) -> int:
        """Return where a layer's cache is among those of its group and kind."""
        lender = self.layers[index].lender
        owner = index if lender is None else lender
        return self.layers[:owner].count(self.layers[owner])

    def in_one_group(self) -> "CachePlan":
        layers = (layer if layer.group is None else layer._replace(group=0) for layer in self.layers)
        return replace(self, layers=tuple(layers), windows=(None,))


def plan_cache(spec: DecoderSpec, shard: Shard, layers: range) -> CachePlan:
    """Groups and kinds follow from the whole spec, so that a pipeline's stages and an engine's peers agree on them."""
    groups, windows = _deal_layers(spec)
    kind_by_layer = [_slot_kind(spec.of_layer(layer), shard) for layer in range(spec.num_layers)]
    kinds = tuple(dict.fromkeys(kind_by_layer))

    def plan_layer(layer: int) -> LayerPlan:
        lender = spec.lender_of(layer)
        if lender is None:
            return LayerPlan(groups.get(layer), kinds.index(kind_by_layer[layer]))
        return plan_layer(lender)._replace(lender=layers.index(lender))

    plan = CachePlan(kinds=kinds, layers=tuple(map(plan_layer, layers)), windows=windows)
    if spec.delta_net is None:
        return plan
    key_heads = shard.share(spec.delta_net.shape.num_key_heads)
    shape = replace(spec.delta_net.shape, num_key_heads=len(key_heads))
    return replace(plan, state_shape=shape, first_key_head=key_heads.start)


def plan_plain_cache(num_layers: int, num_kv_heads: int, head_dim: int) -> CachePlan:
    """For a model without a spec: every layer keeps all its keys and values."""
    kind = SlotKind((2, num_kv_heads, head_dim), range(num_kv_heads))
    return CachePlan(kinds=(kind,), layers=(LayerPlan(group=0),) * num_layers)


def _slot_kind(spec: DecoderSpec, shard: Shard) -> SlotKind:
    if spec.latent:
        index_width = spec.indexer.head_dim if spec.indexer and spec.has_index_keys else 0
        return SlotKind((1, 1, spec.latent.rank + spec.head_dim + index_width), range(1), spec.indexer is not None)
    kv_heads = shard.share(spec.num_kv_heads)
    return SlotKind((2, len(kv_heads), spec.head_dim), kv_heads)


def _deal_layers(spec: DecoderSpec) -> tuple[dict[int, int], tuple[int | None, ...]]:
    """Return the group of each layer that caches keys, and each group's window. Those that see everything come first.

    All blocks are as large as the largest group needs, so the groups should be about equal.
    """
    caching = [layer for layer in range(spec.num_layers) if not spec.is_recurrent(layer)]
    caching = [layer for layer in caching if spec.lender_of(layer) is None]
    widths = {layer: _slot_kind(spec.of_layer(layer), Shard()).width for layer in caching}
    full = [layer for layer in caching if spec.windows[layer] is None]
    sliding = [layer for layer in caching if spec.windows[layer] is not None]
    full_width = sum(widths[layer] for layer in full)
    if not sliding or sum(widths[layer] for layer in sliding) < full_width:  # groups would waste more than they save
        return dict.fromkeys(caching, 0), (None,)
    window = max(spec.windows[layer] or 0 for layer in sliding)
    if not full:
        return dict.fromkeys(caching, 0), (window,)
    group_size = math.ceil(full_width / widths[sliding[0]])
    num_sliding_groups = min(math.ceil(len(sliding) / group_size), _MAX_SLIDING_GROUPS)
    groups = {layer: 1 + index % num_sliding_groups for index, layer in enumerate(sliding)}
    return dict.fromkeys(full, 0) | groups, (None, *[window] * num_sliding_groups)
