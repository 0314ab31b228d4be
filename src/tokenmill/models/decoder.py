"""The one decoder. It takes embeddings, so it need not know where they came from."""

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import Weight
from tokenmill.models.formats import load_weight
from tokenmill.models.layers import Attention, Linear, Mlp, RmsNorm
from tokenmill.models.loader import Loader
from tokenmill.models.spec import DecoderSpec


@dataclass(frozen=True)
class Layer:
    attention_norm: RmsNorm
    attention: Attention
    mlp_norm: RmsNorm
    mlp: Mlp


class Decoder:
    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, cos_sin: Tensor) -> None:
        self.spec = spec
        names = spec.names
        self.embeddings, head = _load_ends(loader, spec)
        self.can_generate = head is not None
        self.head = Linear(kernels, [self.embeddings if head is None else head])
        self.layers = []
        for index, window in enumerate(spec.windows):
            name = f"model.layers.{index}"
            layer = Layer(
                RmsNorm(kernels, loader, f"{name}.{names.attention_norm}", spec),
                Attention(kernels, loader, f"{name}.{names.attention}", spec, window, cos_sin),
                RmsNorm(kernels, loader, f"{name}.{names.mlp_norm}", spec),
                Mlp(kernels, loader, f"{name}.{names.mlp}", spec),
            )
            self.layers.append(layer)
        self.norm = RmsNorm(kernels, loader, "model.norm", spec)
        loader.finish()

    def embed(self, token_ids: Tensor) -> Tensor:  # [num_tokens] -> [num_tokens, hidden_size]
        return self.embeddings.index_select(0, token_ids)

    def __call__(
        self,
        residual: Tensor,  # [num_tokens, hidden_size]: the input embeddings, which are overwritten
        caches: list[Tensor],  # one per layer
        batch: Batch,
    ) -> Tensor:  # [num_tokens, hidden_size]: what `head` turns into logits
        update = None
        for layer, cache in zip(self.layers, caches, strict=True):
            update = layer.attention(layer.attention_norm(residual, update), cache, batch)
            update = layer.mlp(layer.mlp_norm(residual, update))
        return self.norm(residual, update)


def _load_ends(loader: Loader, spec: DecoderSpec) -> tuple[Tensor, Weight | None]:
    """Return the embeddings and the head. A checkpoint made for embedding texts may have no head."""
    shape, head = (spec.vocab_size, spec.hidden_size), spec.names.head
    own_name, head_name = f"{spec.names.embeddings}.weight", f"{head}.weight"
    is_stored_as_head = spec.ties_embeddings and loader.has(head_name) and not loader.has(own_name)
    embeddings = loader.load(head_name if is_stored_as_head else own_name, *shape)
    if any(loader.has(f"{head}.{sign}") for sign in ("qweight", "weight_scale", "weight_scale_inv")):
        return embeddings, load_weight(loader, head, *shape)
    if not loader.has(head_name) and (spec.ties_embeddings or loader.lacks_prefix):
        return embeddings, embeddings if spec.ties_embeddings else None
    # Like transformers, believe a stored head over a config that calls it tied.
    stored = loader.load(head_name, *shape)
    return embeddings, embeddings if spec.ties_embeddings and stored.equal(embeddings) else stored
