"""The one decoder. It takes embeddings, so it need not know where they came from."""

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.models.layers import Attention, Linear, Mlp, RmsNorm
from tokenmill.models.loader import Loader
from tokenmill.models.spec import DecoderSpec

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    attention_norm: RmsNorm
    attention: Attention
    mlp_norm: RmsNorm
    mlp: Mlp


class Decoder:
    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, cos_sin: Tensor) -> None:
        self.spec = spec
        is_bare = loader.lacks_prefix and not loader.has(_HEAD)
        is_stored_as_head = spec.ties_embeddings and loader.has(_HEAD) and not loader.has(_EMBEDDINGS)
        self.embeddings = loader.load(_HEAD if is_stored_as_head else _EMBEDDINGS, spec.vocab_size, spec.hidden_size)
        self.layers = []
        for index, window in enumerate(spec.windows):
            name = f"model.layers.{index}"
            layer = Layer(
                RmsNorm(kernels, loader, f"{name}.input_layernorm", spec),
                Attention(kernels, loader, f"{name}.self_attn", spec, window, cos_sin),
                RmsNorm(kernels, loader, f"{name}.post_attention_layernorm", spec),
                Mlp(kernels, loader, f"{name}.mlp", spec),
            )
            self.layers.append(layer)
        self.norm = RmsNorm(kernels, loader, "model.norm", spec)
        head, self.can_generate = self.embeddings, spec.ties_embeddings or not is_bare
        if loader.has(_HEAD) or not (spec.ties_embeddings or is_bare):
            head = loader.load(_HEAD, *self.embeddings.shape)
            # Like transformers, believe a stored head over a config that calls it tied.
            head = self.embeddings if spec.ties_embeddings and head.equal(self.embeddings) else head
        self.head = Linear(kernels, head)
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
