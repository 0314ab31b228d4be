"""The one decoder. It takes embeddings, so it need not know where they came from."""

import torch
from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import Weight
from tokenmill.models.attention import Attention, LatentAttention
from tokenmill.models.experts import Experts
from tokenmill.models.formats import is_quantized, load_weight
from tokenmill.models.layers import Linear, Mlp, Norm
from tokenmill.models.loader import Loader
from tokenmill.models.lora import Site
from tokenmill.models.spec import DecoderSpec


class Layer:
    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, index: int, rope: list[Tensor]) -> None:
        names, window = spec.names, spec.windows[index]
        name = f"{names.prefix}.{names.layers}.{index}"
        self.attention_norm = Norm(kernels, loader, f"{name}.{names.attention_norm}", spec)
        attention, cos_sin = f"{name}.{names.attention}", rope[-1 if window else 0] if rope else None
        self.attention = (
            LatentAttention(kernels, loader, attention, spec, rope[0])
            if spec.latent
            else Attention(kernels, loader, attention, spec, window, cos_sin)
        )
        self.mlp_norm = Norm(kernels, loader, f"{name}.{names.mlp_norm}", spec)
        self.mlp = (Experts if spec.experts and index in spec.experts.layers else Mlp)(kernels, loader, name, spec)
        self.update_norms = [Norm(kernels, loader, f"{name}.{norm}", spec) for norm in names.update_norms or ()]

    def __call__(self, residual: Tensor, update: Tensor | None, cache: Tensor, batch: Batch) -> Tensor:
        """Return this layer's last update. The next norm adds it to `residual`, in the same kernel."""
        update = self.attention(self.attention_norm(residual, update), cache, batch)
        update = self.update_norms[0](update) if self.update_norms else update
        update = self.mlp(self.mlp_norm(residual, update), batch)
        return self.update_norms[1](update) if self.update_norms else update


class Decoder:
    can_be_captured, is_causal = True, True

    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, rope: list[Tensor]) -> None:
        self.spec, self.num_heads, names = spec, spec.num_heads, spec.names
        self.embeddings, head = _load_ends(loader, spec)
        self.can_generate = head is not None
        self._embedding_site = Site(kernels, {f"{names.prefix}.{names.embeddings}": spec.hidden_size}, spec.vocab_size)
        head_site = None if head is None else Site(kernels, {names.head: spec.vocab_size}, spec.hidden_size)
        self._head = Linear(kernels, [self.embeddings[:1] if head is None else head], site=head_site)
        self._positions = None
        if names.positions:
            size = spec.max_positions + spec.position_offset, spec.hidden_size
            self._positions = loader.load(f"{names.prefix}.{names.positions}.weight", *size)[spec.position_offset :]
        # transformers rounds the scale to the model's dtype first.
        self._embedding_scale = spec.embedding_scale and self.embeddings.new_tensor(spec.embedding_scale).item()
        self.layers = [Layer(kernels, loader, spec, index, rope) for index in range(spec.num_layers)]
        self.norm = Norm(kernels, loader, f"{names.prefix}.{names.norm}", spec)
        self.taps: list[tuple[int, Tensor]] = []  # a layer, and where to leave a copy of its input for a drafter
        self.sites = [*loader.sites, self._embedding_site, *filter(None, [head_site])]
        self.slot_shapes = [layer.attention.slot_shape for layer in self.layers]

    def embed(self, token_ids: Tensor) -> Tensor:  # [num_tokens] -> [num_tokens, hidden_size]
        embeds = self._embedding_site.add_to_embeddings(token_ids, self.embeddings.index_select(0, token_ids))
        return embeds.mul_(self._embedding_scale) if self._embedding_scale else embeds

    def __call__(self, embeds: Tensor, caches: list[Tensor], batch: Batch) -> Tensor:
        residual = embeds
        update = None if self._positions is None else self._positions.index_select(0, batch.positions)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            for copy in (copy for tapped, copy in self.taps if tapped == index):
                torch.add(residual, 0 if update is None else update, out=copy[: len(residual)])
            update = layer(residual, update, cache, batch)
        return self.norm(residual, update)

    def head(self, states: Tensor, out: Tensor) -> Tensor:  # out: [num_states, vocab_size], float32
        logits, cap = self._head(states, out), self.spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _load_ends(loader: Loader, spec: DecoderSpec) -> tuple[Tensor, Weight | None]:
    """Return the embeddings and the head. A checkpoint made for embedding texts may have no head."""
    shape, head = (spec.vocab_size, spec.hidden_size), spec.names.head
    own_name, head_name = f"{spec.names.prefix}.{spec.names.embeddings}.weight", f"{head}.weight"
    is_stored_as_head = spec.ties_embeddings and loader.has(head_name) and not loader.has(own_name)
    embeddings = loader.load(head_name if is_stored_as_head else own_name, *shape)
    if spec.is_encoder:
        return embeddings, None
    if is_quantized(loader, head):
        return embeddings, load_weight(loader, head, *shape)
    if not loader.has(head_name) and (spec.ties_embeddings or loader.lacks_prefix):
        return embeddings, embeddings if spec.ties_embeddings else None
    # Like transformers, believe a stored head over a config that calls it tied.
    stored = loader.load(head_name, *shape)
    return embeddings, embeddings if spec.ties_embeddings and stored.equal(embeddings) else stored
