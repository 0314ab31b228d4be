"""What a worker needs from a model."""

from typing import Protocol

from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.routing import Routing
from tokenmill.models.cache_plan import CachePlan, LayerCache
from tokenmill.models.layers.classifier import ClassifierHead
from tokenmill.models.layers.per_layer import PerLayerInputs
from tokenmill.models.loading.weights import Weights
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sight import Sight


class Model(Protocol):
    embeddings: Tensor  # [vocab_size, hidden_size], on the model's device and in its dtype
    weights: list[Weights]  # its own, and its tower's
    num_heads: int
    cache_plan: CachePlan
    lora_layers: list[LoraLayer]
    can_generate: bool  # it has an output layer
    can_be_captured: bool  # in CUDA graphs
    is_causal: bool  # if not, a prompt runs in one piece and shares nothing
    classifier: ClassifierHead | None
    sight: Sight | None  # if it takes images
    routing: Routing | None  # if its experts run through our kernels
    per_layer: PerLayerInputs | None  # if its layers look up the token ids

    def embed(self, token_ids: Tensor) -> Tensor:  # [num_tokens] -> [num_tokens, hidden_size]
        ...

    def __call__(self, embeds: Tensor, caches: list[LayerCache], batch: Batch) -> Tensor:
        """Return the states that `head` turns into logits, one for each token. `embeds` may be overwritten.

        If `batch.trims`, a model may return only the states of `batch.draw_tokens`.
        """

    def head(self, states: Tensor, out: Tensor) -> Tensor:  # out: [num_states, vocab_size], float32
        ...
