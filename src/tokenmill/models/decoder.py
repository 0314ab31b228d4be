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
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import WeightSlice, cut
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
        return self.feed_forward(residual, self.attention(self.attention_norm(residual, update), cache, batch), batch)

    def feed_forward(self, residual: Tensor, update: Tensor, batch: Batch) -> Tensor:
        update = self.update_norms[0](update) if self.update_norms else update
        update = self.mlp(self.mlp_norm(residual, update), batch)
        return self.update_norms[1](update) if self.update_norms else update


class Decoder:
    """With several stages, each takes and gives the residual stream, and only the last has the head."""

    is_causal = True

    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, rope: list[Tensor]) -> None:
        self.spec, self.shard, names = spec, loader.shard, spec.names
        self.num_heads, self.can_be_captured = len(self.shard.share(spec.num_heads)), self.shard.tensor.can_be_captured
        self.kv_heads = range(1) if spec.latent else self.shard.share(spec.num_kv_heads)
        # Every rank's share of the vocabulary is equally long, so the last overlaps its neighbour's.
        size = min(-(-spec.vocab_size // (16 * self.shard.tensor.size)) * 16, spec.vocab_size)
        self._vocabularies = [min(rank * size, spec.vocab_size - size) for rank in range(self.shard.tensor.size)]
        first = self._vocabularies[self.shard.tensor.rank]
        own = cut(spec.vocab_size, spec.hidden_size, range(first, first + size))
        self.embeddings, head = _load_ends(loader, spec, own)
        self.can_generate, self._num_logits = head is not None, size
        self._embedding_site = LoraLayer(
            kernels, {f"{names.prefix}.{names.embeddings}": cut(spec.hidden_size, spec.vocab_size)}
        )
        head_site = None if head is None else LoraLayer(kernels, {names.head: own})
        self._head = None if head is None else Linear(kernels, [head], site=head_site)
        self._positions = None
        if names.positions:
            shape = spec.max_positions + spec.position_offset, spec.hidden_size
            self._positions = loader.load(f"{names.prefix}.{names.positions}.weight", *shape)[spec.position_offset :]
        # transformers rounds the scale to the model's dtype first.
        self._embedding_scale = spec.embedding_scale and self.embeddings.new_tensor(spec.embedding_scale).item()
        self._held = self.shard.layers(spec.num_layers)
        loader.skip_modules(f"{names.prefix}.{names.layers}.{n}" for n in range(spec.num_layers) if n not in self._held)
        self.layers = [Layer(kernels, loader, spec, index, rope) for index in self._held]
        self.norm = Norm(kernels, loader, f"{names.prefix}.{names.norm}", spec)
        self._taps: list[tuple[int, Tensor]] = []
        self.lora_layers = [
            *loader.lora_layers,
            *filter(None, [self._embedding_site if self.shard.is_first else None, head_site]),
        ]
        self.slot_shapes = [layer.attention.slot_shape for layer in self.layers]

    def tap(self, layers: list[int], max_tokens: int) -> Tensor:  # [max_tokens, len(layers) * hidden_size]
        """Return a tensor in which every forward pass will leave the inputs of these layers, for a drafter."""
        features = self.embeddings.new_zeros(max_tokens, len(layers), self.spec.hidden_size)
        self._taps = list(zip(layers, features.unbind(1), strict=True))
        return features.flatten(1)

    def embed(self, token_ids: Tensor) -> Tensor:  # [num_tokens] -> [num_tokens, hidden_size]
        embeds = self._embedding_site.add_to_embeddings(token_ids, self.embeddings[token_ids])
        return embeds.mul_(self._embedding_scale) if self._embedding_scale else embeds

    def __call__(self, embeds: Tensor, caches: list[Tensor], batch: Batch) -> Tensor:
        residual, update = embeds, None
        if self._positions is not None and self.shard.is_first:
            update = self._positions.index_select(0, batch.positions)
        for index, layer, cache in zip(self._held, self.layers, caches, strict=True):
            for copy in (copy for tapped, copy in self._taps if tapped == index):
                torch.add(residual, 0 if update is None else update, out=copy[: len(residual)])
            update = layer.attention(layer.attention_norm(residual, update), cache, batch)
            if batch.trims and index == self.spec.num_layers - 1:
                residual, update = (each.index_select(0, batch.draw_tokens) for each in (residual, update))
            update = layer.feed_forward(residual, update, batch)
        assert update is not None
        return self.norm(residual, update) if self.shard.is_last else update.add_(residual)

    def head(self, states: Tensor, out: Tensor) -> Tensor:  # out: [num_states, vocab_size], float32
        if self._head is None:
            return out.zero_()
        if self.shard.tensor.is_alone:
            self._head(states, out)
        else:
            parts = self.shard.tensor.gather(self._head(states, out.new_empty(len(states), self._num_logits)))
            for first, part in zip(self._vocabularies, parts, strict=True):
                out[:, first : first + self._num_logits] = part
        return out.div_(cap).tanh_().mul_(cap) if (cap := self.spec.logit_cap) else out


def _load_ends(loader: Loader, spec: DecoderSpec, own: WeightSlice) -> tuple[Tensor, Weight | None]:
    """Return all embeddings, and this rank's rows of the head. A checkpoint made for embedding texts may have none."""
    shape, head, shard = (spec.vocab_size, spec.hidden_size), spec.names.head, loader.shard
    own_name, head_name = f"{spec.names.prefix}.{spec.names.embeddings}.weight", f"{head}.weight"
    if shard.is_first or shard.is_last:
        is_stored_as_head = spec.ties_embeddings and loader.has(head_name) and not loader.has(own_name)
        embeddings = loader.load(head_name if is_stored_as_head else own_name, *shape)
    else:  # only their shape is needed
        embeddings = torch.zeros((), dtype=loader.dtype, device=loader.device).expand(shape)
    if spec.is_encoder or not shard.is_last:
        loader.skip(own_name)
        loader.skip_modules([head])
        return embeddings, None
    if is_quantized(loader, head):
        return embeddings, load_weight(loader, head, own)
    tied = own.of(embeddings) if spec.ties_embeddings else None
    if not loader.has(head_name) and (spec.ties_embeddings or loader.lacks_prefix):
        return embeddings, tied
    # Like transformers, believe a stored head over a config that calls it tied.
    stored = loader.load(head_name, *shape, part=own.of)
    return embeddings, tied if tied is not None and stored.equal(tied) else stored
