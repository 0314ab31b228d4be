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
from tokenmill.models.spec import DecoderSpec

_LATENT_EPS = 1e-6  # the inner norms do not follow the config


class Attention:
    """Grouped-query attention, over everything or over a sliding window."""

    def __init__(
        self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, window: int | None, cos_sin: Tensor | None
    ) -> None:
        self._kernels, self._spec, self._cos_sin = kernels, spec, cos_sin
        self.slot_shape = (2, spec.num_kv_heads, spec.head_dim)
        self._settings = AttentionSettings(
            spec.attention_scale or spec.head_dim**-0.5, window, spec.attention_cap, not spec.is_encoder, None,
            *read_cache_scales(loader, name),
        )  # fmt: skip
        hidden, width, kv_width = spec.hidden_size, spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        qkv, output = named(name, spec.names.qkv, [width, kv_width, kv_width]), {f"{name}.{spec.names.output}": hidden}
        order = _ungrouped_order(spec).to(loader.device) if spec.groups_qkv else None
        self.qkv = Linear.load(kernels, loader, spec, qkv, spec.attention_inputs or hidden, spec.qkv_bias, order)
        self.output = Linear.load(kernels, loader, spec, output, width, spec.output_bias)
        norms = [load_gain(loader, f"{name}.{part}_norm", spec.head_dim, spec) for part in "qk" if spec.head_norms]
        self._head_norms = torch.stack(norms) if norms else None

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x).view(len(x), -1, self._spec.head_dim)
        queries = self._kernels.rotate_and_cache(
            qkv, cache, self._cos_sin, batch, self._settings, self._head_norms, self._spec.norm_eps
        )
        return self.output(self._kernels.attend(queries, cache, batch, self._settings).flatten(1))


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
        query_width = num_heads * (latent.plain_dim + spec.head_dim)
        inputs = {f"{name}.q_a_proj": latent.query_rank} if latent.query_rank else {f"{name}.q_proj": query_width}
        inputs[f"{name}.kv_a_proj_with_mqa"] = self.slot_shape[2]
        self.compress = Linear.load(kernels, loader, spec, inputs, spec.hidden_size, has_bias=False)
        self._widths, self._expand_queries = list(inputs.values()), None
        if rank := latent.query_rank:
            norm = Norm(kernels, loader, f"{name}.q_a_layernorm", replace(spec, norm_eps=_LATENT_EPS), rank)
            expand = Linear.load(kernels, loader, spec, {f"{name}.q_b_proj": query_width}, rank, has_bias=False)
            self._expand_queries = lambda x: expand(norm(x.contiguous()))
        self._gain = loader.load(f"{name}.kv_a_layernorm.weight", latent.rank)
        sizes = [latent.plain_dim, latent.value_dim]
        expansion = load_dense(loader, f"{name}.kv_b_proj", num_heads * sum(sizes), latent.rank)
        self._to_keys, self._to_values = expansion.view(num_heads, -1, latent.rank).split(sizes, dim=1)
        output = {f"{name}.o_proj": spec.hidden_size}
        self.output = Linear.load(kernels, loader, spec, output, num_heads * latent.value_dim, has_bias=False)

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
        return self.output(values.flatten(1))


def _ungrouped_order(spec: DecoderSpec) -> Tensor:
    """Return where all queries, then all keys, then all values are among outputs that are grouped by KV head."""
    outputs = torch.arange((spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
    groups = outputs.view(spec.num_kv_heads, -1, spec.head_dim)
    return torch.cat([groups[:, :-2].flatten(), groups[:, -2].flatten(), groups[:, -1].flatten()])
