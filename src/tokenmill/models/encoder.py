"""BERT's kind of encoder: the decoder's parts, in another order."""

from torch import Tensor

from tokenmill.core.messages import SECOND_SEGMENT
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.models.cache_plan import LayerCache
from tokenmill.models.decoder import Decoder
from tokenmill.models.loading.loader import Loader
from tokenmill.models.spec import DecoderSpec


class Encoder(Decoder):
    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec) -> None:
        super().__init__(kernels, loader, spec, rope=[])
        assert self._positions is not None
        self._token_types = None
        if spec.num_token_types:
            name = f"{spec.names.prefix}.embeddings.token_type_embeddings.weight"
            self._token_types = loader.load(name, spec.num_token_types, spec.hidden_size)

    def embed(self, token_ids: Tensor) -> Tensor:
        """Every position gets the first token type later, so the second adds only the difference."""
        if self._token_types is None or len(self._token_types) == 1:
            return super().embed(token_ids)
        embeds = super().embed(token_ids % SECOND_SEGMENT)
        return embeds.addcmul_(token_ids[:, None] // SECOND_SEGMENT, self._token_types[1] - self._token_types[0])

    def __call__(self, embeds: Tensor, caches: list[LayerCache], batch: Batch) -> Tensor:
        assert self._positions is not None
        x = embeds
        if self.shard.is_first:
            positions = self._positions.index_select(0, batch.positions)
            if self._token_types is not None:
                positions += self._token_types[0]
            x = self.norm(x, positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.attention_norm(x, layer.attention(x, cache, batch))
            x = layer.mlp_norm(x, layer.mlp(x, batch))
        return x
