"""The kinds of attention. Each states what a token keeps in the cache."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.models.formats import load_dense, read_cache_scales
from tokenmill.models.layers import Linear, Norm, load_gain, named
from tokenmill.models.loader import Loader
from tokenmill.models.sharding import cut
from tokenmill.models.spec import DecoderSpec

_LATENT_EPS = 1e-6  # the inner norms do not follow the config


class Attention:
    """Grouped-query attention, over everything or over a sliding window."""

    def __init__(
        self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, window: int | None, cos_sin: Tensor | None
    ) -> None:
        self._kernels, self._spec, self._cos_sin = kernels, spec, cos_sin
        self._settings = AttentionSettings(
            spec.attention_scale or spec.head_dim**-0.5, window, spec.attention_cap, not spec.is_encoder, None,
            *read_cache_scales(loader, name),
        )  # fmt: skip
        size, inputs = spec.head_dim, spec.attention_inputs or spec.hidden_size
        heads, kv_heads = (loader.shard.share(count, size) for count in (spec.num_heads, spec.num_kv_heads))
        self._ranks, self.slot_shape = loader.shard.tensor, (2, len(kv_heads) // size, size)
        cuts = [cut(spec.num_heads * size, inputs, heads), *[cut(spec.num_kv_heads * size, inputs, kv_heads)] * 2]
        qkv, order = named(name, spec.names.qkv, cuts), None
        if spec.groups_qkv:
            qkv = {key: replace(own, rows=_grouped_rows(spec, heads, kv_heads)) for key, own in qkv.items()}
            order = _ungrouped_order(len(heads) + 2 * len(kv_heads), self.slot_shape[1], size).to(loader.device)
        self.qkv = Linear.load(kernels, loader, spec, qkv, spec.qkv_bias, order)
        output = {f"{name}.{spec.names.output}": cut(spec.hidden_size, spec.num_heads * size, columns=heads)}
        self.output = Linear.load(kernels, loader, spec, output, spec.output_bias)
        norms = [load_gain(loader, f"{name}.{part}_norm", spec.head_dim, spec) for part in "qk" if spec.head_norms]
        self._head_norms = torch.stack(norms) if norms else None

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x).view(len(x), -1, self._spec.head_dim)
        queries = self._kernels.rotate_and_cache(
            qkv, cache, self._cos_sin, batch, self._settings, self._head_norms, self._spec.norm_eps
        )
        return self._ranks.sum(self.output(self._kernels.attend(queries, cache, batch, self._settings).flatten(1)))


class LatentAttention:
    """DeepSeek's attention. Keys and values are never expanded: queries are projected into the latent space instead."""

    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, cos_sin: Tensor) -> None:
        assert spec.latent
        assert spec.attention_scale
        self._kernels, self._cos_sin, latent, num_heads = kernels, cos_sin, spec.latent, spec.num_heads
        self.slot_shape = (1, 1, latent.rank + spec.head_dim)
        scale, _ = read_cache_scales(loader, name)
        self._settings = AttentionSettings(
            spec.attention_scale, latent_rank=latent.rank, key_scale=scale, value_scale=scale
        )
        shard, query_dim, self._ranks = loader.shard, latent.plain_dim + spec.head_dim, loader.shard.tensor
        queries = cut(num_heads * query_dim, latent.query_rank or spec.hidden_size, shard.share(num_heads, query_dim))
        inputs, self._expand_queries = {f"{name}.q_proj": queries}, None
        if rank := latent.query_rank:
            inputs = {f"{name}.q_a_proj": cut(rank, spec.hidden_size)}
            norm = Norm(kernels, loader, f"{name}.q_a_layernorm", replace(spec, norm_eps=_LATENT_EPS), rank)
            expand = Linear.load(kernels, loader, spec, {f"{name}.q_b_proj": queries})
            self._expand_queries = lambda x: expand(norm(x.contiguous()))
        inputs[f"{name}.kv_a_proj_with_mqa"] = cut(self.slot_shape[2], spec.hidden_size)
        self.compress, self._widths = (
            Linear.load(kernels, loader, spec, inputs),
            [own.shape[0] for own in inputs.values()],
        )
        self._gain = loader.load(f"{name}.kv_a_layernorm.weight", latent.rank)
        size = sum(sizes := [latent.plain_dim, latent.value_dim])
        expansion = load_dense(loader, f"{name}.kv_b_proj", num_heads * size, latent.rank, shard.share(num_heads, size))
        self._to_keys, self._to_values = expansion.view(-1, size, latent.rank).split(sizes, dim=1)
        output = cut(spec.hidden_size, num_heads * latent.value_dim, columns=shard.share(num_heads, latent.value_dim))
        self.output = Linear.load(kernels, loader, spec, {f"{name}.o_proj": output})

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        num_heads, plain_dim, rank = self._to_keys.shape
        heads, latents = self.compress(x).split(self._widths, dim=1)
        heads = (self._expand_queries(heads) if self._expand_queries else heads).unflatten(1, (num_heads, -1))
        queries = self._kernels.cache_latent(
            heads[..., plain_dim:], latents, cache, self._cos_sin, batch, self._settings, self._gain, _LATENT_EPS
        )
        torch.bmm(heads[..., :plain_dim].transpose(0, 1), self._to_keys, out=queries[..., :rank].transpose(0, 1))
        mixed = self._kernels.attend(queries, cache, batch, self._settings)
        values = x.new_empty(len(x), num_heads, self._to_values.shape[1])
        torch.bmm(mixed.transpose(0, 1), self._to_values.mT, out=values.transpose(0, 1))
        return self._ranks.sum(self.output(values.flatten(1)))


def _grouped_rows(spec: DecoderSpec, heads: range, kv_heads: range) -> tuple[range, ...]:
    """Return a rank's rows of a projection that holds each KV head's queries, key and value together."""
    size, width = spec.head_dim, spec.num_heads // spec.num_kv_heads * spec.head_dim  # of a group's queries
    rows = []
    for group in range(kv_heads.start // size, kv_heads.stop // size):
        begin, end, shift = max(heads.start, group * width), min(heads.stop, (group + 1) * width), group * 2 * size
        rows += [
            range(begin + shift, end + shift),
            range((group + 1) * width + shift, (group + 1) * (width + 2 * size)),
        ]
    return tuple(rows)


def _ungrouped_order(width: int, num_kv_heads: int, head_dim: int) -> Tensor:
    """Return where all queries, then all keys, then all values are among outputs that are grouped by KV head."""
    groups = torch.arange(width).view(num_kv_heads, -1, head_dim)
    return torch.cat([groups[:, :-2].flatten(), groups[:, -2].flatten(), groups[:, -1].flatten()])
