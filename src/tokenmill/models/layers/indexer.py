"""Sparse attention's indexer: a light attention without values, whose scores say which tokens the real one sees."""

from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.selection import KeyNorm, Selection
from tokenmill.models.layers.linear import Linear
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sharding import slice_of
from tokenmill.models.spec import DecoderSpec

_KEY_EPS = 1e-6


class Indexer:
    """Each rank has all of it, and so makes the same choice. Factors that all scores share are left out."""

    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, cos_sin: Tensor) -> None:
        assert spec.indexer and spec.latent and spec.latent.query_rank
        self._kernels = kernels
        self._cos_sin = cos_sin
        self._spec = spec.indexer
        num_heads = spec.indexer.num_heads
        head_dim = spec.indexer.head_dim
        queries = {f"{name}.wq_b": slice_of(num_heads * head_dim, spec.latent.query_rank)}
        self._queries = Linear.load(kernels, loader, spec, queries)
        key_and_weights = {
            f"{name}.wk": slice_of(head_dim, spec.hidden_size),
            f"{name}.weights_proj": slice_of(num_heads, spec.hidden_size),
        }
        self._key_and_weights = Linear.load(kernels, loader, spec, key_and_weights)
        gain = loader.load(f"{name}.k_norm.weight", head_dim)
        self._key_norm = KeyNorm(gain, loader.load(f"{name}.k_norm.bias", head_dim), _KEY_EPS)

    def __call__(self, x: Tensor, compressed_queries: Tensor, cache: Tensor, batch: Batch) -> Selection:
        spec = self._spec
        queries = self._queries(compressed_queries).unflatten(1, (spec.num_heads, spec.head_dim))
        keys, weights = self._key_and_weights(x).split([spec.head_dim, spec.num_heads], dim=1)
        queries = self._kernels.cache_index_keys(
            queries, keys, cache, self._cos_sin, batch, self._key_norm, spec.rotates_neighbours
        )
        return self._kernels.select_keys(queries, weights, cache, batch, spec.top_k)
