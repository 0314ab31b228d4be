"""Latent attention, over all earlier tokens or over those that an indexer selects."""

from dataclasses import replace

from torch import Tensor

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.selection import as_batch
from tokenmill.models.cache_plan import LayerCache
from tokenmill.models.formats import load_dense, read_cache_scales
from tokenmill.models.layers.indexer import Indexer
from tokenmill.models.layers.linear import Linear
from tokenmill.models.layers.norm import Norm
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sharding import slice_of
from tokenmill.models.spec import DecoderSpec

_LATENT_EPS = 1e-6  # of the norms inside latent attention, whatever config.json says
_SELECTED = "selected"  # in a batch's memo: the keys that the last indexer chose


class LatentAttention:
    """DeepSeek's attention. The cache holds one latent for each token, from which all its keys and values follow."""

    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, cos_sin: Tensor) -> None:
        assert spec.latent
        assert spec.attention_scale
        latent = spec.latent
        self._kernels = kernels
        self._cos_sin = cos_sin
        self._ranks = loader.shard.tensor
        cache_scale, _ = read_cache_scales(loader, name)  # one latent is both key and value
        self._settings = AttentionSettings(
            scale=spec.attention_scale, latent_rank=latent.rank, key_scale=cache_scale, value_scale=cache_scale
        )
        slot_width = self._slot_width = latent.rank + spec.head_dim  # an indexer's key may follow

        query_dim = latent.plain_dim + spec.head_dim
        query_rows = loader.shard.share(spec.num_heads, query_dim)
        query_slice = slice_of(spec.num_heads * query_dim, latent.query_rank or spec.hidden_size, rows=query_rows)
        self._query_norm = None
        if latent.query_rank:
            slices = {f"{name}.q_a_proj": slice_of(latent.query_rank, spec.hidden_size)}
            norm_spec = replace(spec, norm_eps=_LATENT_EPS)
            self._query_norm = Norm(kernels, loader, f"{name}.q_a_layernorm", norm_spec, size=latent.query_rank)
            self._expand_queries = Linear.load(kernels, loader, spec, {f"{name}.q_b_proj": query_slice})
        else:
            slices = {f"{name}.q_proj": query_slice}
        slices[f"{name}.kv_a_proj_with_mqa"] = slice_of(slot_width, spec.hidden_size)
        self.compress = Linear.load(kernels, loader, spec, slices)
        self._compressed_widths = [weight_slice.num_rows for weight_slice in slices.values()]
        self._latent_norm = loader.load(f"{name}.kv_a_layernorm.weight", latent.rank)
        self._expansion = _load_kv_expansion(loader, name, spec)
        self._plain_dim = latent.plain_dim
        self._indexer = Indexer(kernels, loader, f"{name}.indexer", spec, cos_sin) if spec.has_index_keys else None
        self._is_sparse = spec.indexer is not None

        columns = loader.shard.share(spec.num_heads, latent.value_dim)
        output = slice_of(spec.hidden_size, spec.num_heads * latent.value_dim, columns=columns)
        self.output = Linear.load(kernels, loader, spec, {f"{name}.o_proj": output})

    def __call__(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        assert isinstance(cache, Tensor)
        queries, latents = self.compress(x).split(self._compressed_widths, dim=1)
        if self._query_norm:
            compressed = self._query_norm(queries.contiguous())
            queries = self._expand_queries(compressed)
        if self._indexer:
            selection = self._indexer(x, compressed, cache[:, 0, 0, self._slot_width :], batch)
        cache = cache[..., : self._slot_width]
        queries = queries.unflatten(1, (len(self._expansion), -1))  # [num_tokens, num_heads, plain_dim + head_dim]
        plain = queries[..., : self._plain_dim]
        rotary = queries[..., self._plain_dim :]
        latent_queries = self._kernels.cache_latent(
            rotary, latents, cache, self._cos_sin, batch, self._settings, self._latent_norm, _LATENT_EPS
        )
        if self._indexer:
            work = self._kernels.attention_work(len(self._expansion), cache, x.dtype)
            batch.memo[_SELECTED] = as_batch(selection, batch, work)
        seen = batch.memo[_SELECTED] if self._is_sparse else batch  # a layer without an indexer takes the last one's
        values = self._kernels.attend_latent(plain, latent_queries, cache, self._expansion, seen, self._settings)
        return self._ranks.sum(self.output(values.flatten(1)))


def _load_kv_expansion(loader: Loader, name: str, spec: DecoderSpec) -> Tensor:
    """Return the map from a latent to each head's key and value, [num_heads, plain_dim + value_dim, rank]."""
    assert spec.latent
    latent = spec.latent
    head_width = latent.plain_dim + latent.value_dim
    rows = loader.shard.share(spec.num_heads, head_width)
    weight = load_dense(loader, f"{name}.kv_b_proj", spec.num_heads * head_width, latent.rank, rows)
    return weight.view(-1, head_width, latent.rank)
