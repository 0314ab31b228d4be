"""Attention with keys and values for each KV head."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.models.cache_plan import LayerCache
from tokenmill.models.formats import read_cache_scales
from tokenmill.models.layers.linear import Linear, name_slices
from tokenmill.models.layers.norm import load_norm_weight
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sharding import slice_of
from tokenmill.models.spec import DecoderSpec


class Attention:
    """Grouped-query attention, over everything or over a sliding window."""

    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, layer: int, cos_sin: Tensor | None) -> None:
        name = spec.names.attention_of(layer)
        lender = spec.lender_of(layer)
        window = spec.windows[layer]
        rope = spec.sliding_rope if window and spec.sliding_rope else spec.rope
        axes = spec.vision.rope_axes if spec.vision else ()
        self._kernels = kernels
        self._spec = spec
        self._cos_sin = cos_sin
        self._ranks = loader.shard.tensor
        key_scale, value_scale = read_cache_scales(loader, name if lender is None else spec.names.attention_of(lender))
        self._settings = AttentionSettings(
            scale=spec.attention_scale or spec.head_dim**-0.5,
            window=window,
            cap=spec.attention_cap,
            is_causal=not spec.is_encoder,
            sees_ahead=spec.sees_ahead(layer),
            key_scale=key_scale,
            value_scale=value_scale,
            sinks=_load_sinks(loader, name, spec) if spec.has_sinks else None,
            kv_parts=spec.kv_parts,
            normalises_values=spec.normalises_values,
            pairs_span_head=rope.get("rope_type") == "proportional",
            rope_axes=torch.tensor(axes, dtype=torch.int32, device=loader.device) if axes else None,
        )
        if lender is not None:  # some checkpoints store these, though nothing reads them
            loader.skip_modules(f"{name}.{module}" for module in (*spec.names.qkv[1:], "k_norm"))
        self.qkv = _load_qkv(kernels, loader, name, spec)
        columns = loader.shard.share(spec.num_heads, spec.head_dim)
        self._num_gates = len(columns) if spec.gates_attention else 0
        output = slice_of(spec.hidden_size, spec.num_heads * spec.head_dim, columns=columns)
        self.output = Linear.load(kernels, loader, spec, {f"{name}.{spec.names.output}": output}, spec.output_bias)
        self._head_norms = None
        if spec.head_norms:
            norms = ("q_norm", "k_norm") if lender is None else ("q_norm",)
            gains = [partial(load_norm_weight, loader, f"{name}.{norm}", spec.head_dim, spec) for norm in norms]
            self._head_norms = loader.keep_stacked(gains)
        self._spanning_norms = _SpanningNorms(kernels, loader, name, spec) if spec.spanning_norms else None

    def __call__(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        assert isinstance(cache, Tensor)
        projected = self.qkv(x)
        if self._spanning_norms:
            self._spanning_norms(projected)
        qkv = projected[:, self._num_gates :].view(len(x), -1, self._spec.head_dim)
        queries = self._kernels.rotate_and_cache(
            qkv, cache, self._cos_sin, batch, self._settings, self._head_norms, self._spec.norm_eps
        )
        attended = self._kernels.attend(queries, cache, batch, self._settings).flatten(1)
        if self._num_gates:
            attended = self._kernels.gate(attended, projected[:, : self._num_gates])
        return self._ranks.sum(self.output(attended))


class _SpanningNorms:
    """One norm over all of a token's queries and one over all its keys, of which each rank has only some."""

    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec) -> None:
        self._kernels = kernels
        self._ranks = loader.shard.tensor
        self._eps = spec.norm_eps

        def load_gain(norm: str, num_heads: int) -> Tensor:
            width = num_heads * spec.head_dim
            own = slice_of(width, 1, rows=loader.shard.share(num_heads, spec.head_dim))
            return loader.load(f"{name}.{norm}.weight", width, part=own.take_rows)

        self._gains = load_gain("q_norm", spec.num_heads), load_gain("k_norm", spec.num_kv_heads)

    def __call__(self, projected: Tensor) -> None:
        # Ranks that outnumber the KV heads hold equally many copies of each, so the mean of their means is right too.
        query_width, key_width = map(len, self._gains)
        terms = self._kernels.mean_squares(projected, query_width, key_width, 1 / self._ranks.size)
        self._kernels.normalise_spans(projected, *self._gains, self._ranks.sum(terms), self._eps)


def _load_sinks(loader: Loader, name: str, spec: DecoderSpec) -> Tensor:
    heads = slice_of(spec.num_heads, 1, rows=loader.shard.share(spec.num_heads))
    return loader.load(f"{name}.sinks", spec.num_heads, dtype=torch.float32, part=heads.take_rows)


def _load_qkv(kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec) -> Linear:
    """Load the projection that gives this rank's gates if it has any, then its queries, its keys and its values."""
    num_inputs = spec.attention_inputs or spec.hidden_size
    query_rows = loader.shard.share(spec.num_heads, spec.head_dim)
    kv_rows = loader.shard.share(spec.num_kv_heads, spec.head_dim)
    query_slice = slice_of(spec.num_heads * spec.head_dim, num_inputs, rows=query_rows)
    if spec.gates_attention:
        heads = loader.shard.share(spec.num_heads)
        starts = [(2 * head + half) * spec.head_dim for half in (1, 0) for head in heads]
        gates_then_queries = tuple(range(start, start + spec.head_dim) for start in starts)
        query_slice = replace(query_slice, num_outputs=2 * query_slice.num_outputs, rows=gates_then_queries)
    kv_slice = slice_of(spec.num_kv_heads * spec.head_dim, num_inputs, rows=kv_rows)
    slices = name_slices(name, spec.names.qkv[: 1 + spec.kv_parts], [query_slice, *[kv_slice] * spec.kv_parts])
    output_order = None
    if spec.groups_qkv:
        rows = _grouped_rows(spec, query_rows, kv_rows)
        slices = {projection: replace(weight_slice, rows=rows) for projection, weight_slice in slices.items()}
        output_order = _ungrouped_order(query_rows, kv_rows, spec.head_dim).to(loader.device)
    return Linear.load(kernels, loader, spec, slices, spec.qkv_bias, output_order)


def _grouped_rows(spec: DecoderSpec, query_rows: range, kv_rows: range) -> tuple[range, ...]:
    """Return a rank's rows of a projection that holds each KV head's queries, key and value together."""
    query_width = spec.num_heads // spec.num_kv_heads * spec.head_dim  # of one group
    kv_width = 2 * spec.head_dim
    rows = []
    for group in range(kv_rows.start // spec.head_dim, kv_rows.stop // spec.head_dim):
        # Ranks that share a KV head each hold only some of its queries.
        query_start = max(query_rows.start, group * query_width)
        query_stop = min(query_rows.stop, (group + 1) * query_width)
        offset = group * kv_width  # past the keys and values of the groups before
        rows.append(range(offset + query_start, offset + query_stop))
        group_stop = (group + 1) * (query_width + kv_width)
        rows.append(range(group_stop - kv_width, group_stop))
    return tuple(rows)


def _ungrouped_order(query_rows: range, kv_rows: range, head_dim: int) -> Tensor:
    """Return where all queries, then all keys, then all values are among outputs that are grouped by KV head."""
    num_outputs = len(query_rows) + 2 * len(kv_rows)
    groups = torch.arange(num_outputs).view(len(kv_rows) // head_dim, -1, head_dim)
    queries = groups[:, :-2]
    keys = groups[:, -2]
    values = groups[:, -1]
    return torch.cat([queries.flatten(), keys.flatten(), values.flatten()])
