"""The one decoder. It takes embeddings, so it need not know where they came from."""

import math

import torch
from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import Weight
from tokenmill.models.attention import Attention, LatentAttention
from tokenmill.models.cache_plan import LayerCache, plan_cache
from tokenmill.models.delta_net import DeltaNet
from tokenmill.models.experts import Experts
from tokenmill.models.formats import is_quantized, load_weight
from tokenmill.models.layers import Linear, Mlp, Norm
from tokenmill.models.loader import Loader
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import WeightSlice, slice_of
from tokenmill.models.spec import DecoderSpec

_VOCAB_ALIGNMENT = 16  # a rank's share of the vocabulary is a multiple of this


class Layer:
    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, index: int, rope: list[Tensor]) -> None:
        names = spec.names
        name = names.layer(index)
        self.attention_norm = Norm(kernels, loader, f"{name}.{names.attention_norm}", spec)
        self.attention = _load_attention(kernels, loader, spec, index, rope)
        self.mlp_norm = Norm(kernels, loader, f"{name}.{names.mlp_norm}", spec)
        self.mlp: Experts | Mlp
        if spec.experts and index in spec.experts.layers:
            self.mlp = Experts(kernels, loader, name, spec)
        else:
            self.mlp = Mlp(kernels, loader, name, spec)
        self._attention_output_norm = None
        self._mlp_output_norm = None
        if names.update_norms:
            after_attention, after_mlp = names.update_norms
            self._attention_output_norm = Norm(kernels, loader, f"{name}.{after_attention}", spec)
            self._mlp_output_norm = Norm(kernels, loader, f"{name}.{after_mlp}", spec)

    def __call__(self, residual: Tensor, update: Tensor | None, cache: LayerCache, batch: Batch) -> Tensor:
        """Return this layer's last update. The next norm adds it to `residual`, in the same kernel."""
        update = self.attend(residual, update, cache, batch)
        return self.feed_forward(residual, update, batch)

    def attend(self, residual: Tensor, update: Tensor | None, cache: LayerCache, batch: Batch) -> Tensor:
        return self.attention(self.attention_norm(residual, update), cache, batch)

    def feed_forward(self, residual: Tensor, update: Tensor, batch: Batch) -> Tensor:
        if self._attention_output_norm:
            update = self._attention_output_norm(update)
        update = self.mlp(self.mlp_norm(residual, update), batch)
        if self._mlp_output_norm:
            update = self._mlp_output_norm(update)
        return update


def _load_attention(
    kernels: Kernels, loader: Loader, spec: DecoderSpec, index: int, rope: list[Tensor]
) -> Attention | LatentAttention | DeltaNet:
    if spec.is_recurrent(index):
        return DeltaNet(kernels, loader, f"{spec.names.layer(index)}.linear_attn", spec)
    name = f"{spec.names.layer(index)}.{spec.names.attention}"
    if spec.latent:
        return LatentAttention(kernels, loader, name, spec, rope[0])
    window = spec.windows[index]
    cos_sin = None
    if rope:
        cos_sin = rope[-1] if window else rope[0]  # sliding layers may have a table of their own
    return Attention(kernels, loader, name, spec, window, cos_sin)


class Decoder:
    """With several stages, each takes and gives the residual stream, and only the last has the head."""

    is_causal = True

    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, rope: list[Tensor]) -> None:
        names = spec.names
        self._kernels = kernels
        self.spec = spec
        self.shard = loader.shard
        self.num_heads = len(self.shard.share(spec.num_heads))
        self.can_be_captured = self.shard.tensor.can_be_captured
        self._taps: list[tuple[int, Tensor]] = []  # a layer's index, and where to leave its input

        self.embeddings = _load_embeddings(loader, spec)
        embedding_slices = {f"{names.prefix}.{names.embeddings}": slice_of(spec.hidden_size, spec.vocab_size)}
        self._embedding_lora = LoraLayer(kernels, embedding_slices)
        self._embedding_scale = None
        if spec.embedding_scale:  # transformers rounds it to the model's dtype first
            self._embedding_scale = self.embeddings.new_tensor(spec.embedding_scale).item()
        self._positions = _load_positions(loader, spec)

        self._vocab_shares = _split_vocabulary(spec.vocab_size, self.shard.tensor.size)
        head_slice = slice_of(spec.vocab_size, spec.hidden_size, rows=self._vocab_shares[self.shard.tensor.rank])
        head_weight = _load_head(loader, spec, self.embeddings, head_slice)
        head_lora = LoraLayer(kernels, {names.head: head_slice})
        self._head = None if head_weight is None else Linear(kernels, [head_weight], lora_layer=head_lora)
        self.can_generate = self._head is not None

        self._layer_indices = self.shard.layers(spec.num_layers)
        loader.skip_modules(names.layer(index) for index in range(spec.num_layers) if index not in self._layer_indices)
        self.layers = [Layer(kernels, loader, spec, index, rope) for index in self._layer_indices]
        self.cache_plan = plan_cache(spec, self.shard, self._layer_indices)
        self.norm = Norm(kernels, loader, f"{names.prefix}.{names.norm}", spec)

        self.lora_layers = list(loader.lora_layers)
        if self.shard.is_first:
            self.lora_layers.append(self._embedding_lora)
        if self.can_generate:
            self.lora_layers.append(head_lora)

    def tap(self, layers: list[int], max_step_tokens: int) -> Tensor:  # [max_step_tokens, len(layers) * hidden_size]
        """Return a tensor in which every forward pass will leave the inputs of these layers, for a drafter."""
        features = self.embeddings.new_zeros(max_step_tokens, len(layers), self.spec.hidden_size)
        self._taps = list(zip(layers, features.unbind(1), strict=True))
        return features.flatten(1)

    def embed(self, token_ids: Tensor) -> Tensor:  # [num_tokens] -> [num_tokens, hidden_size]
        embeds = self._embedding_lora.add_to_embeddings(token_ids, self.embeddings[token_ids])
        if self._embedding_scale:
            embeds.mul_(self._embedding_scale)
        return embeds

    def __call__(self, embeds: Tensor, caches: list[LayerCache], batch: Batch) -> Tensor:
        if batch.states:
            self._kernels.locate_states(batch)
        residual = embeds
        update = None
        if self._positions is not None and self.shard.is_first:
            update = self._positions.index_select(0, batch.positions)
        groups = self.cache_plan.groups
        for index, layer, cache, group in zip(self._layer_indices, self.layers, caches, groups, strict=True):
            for tapped_index, features in self._taps:
                if tapped_index == index:
                    torch.add(residual, 0 if update is None else update, out=features[: len(residual)])
            update = layer.attend(residual, update, cache, batch.of_layer(group or 0, 0))
            if batch.trims and index == self.spec.num_layers - 1:  # only the tokens before a draw matter from here
                residual = residual.index_select(0, batch.draw_tokens)
                update = update.index_select(0, batch.draw_tokens)
            update = layer.feed_forward(residual, update, batch)
        assert update is not None
        if self.shard.is_last:
            return self.norm(residual, update)
        return update.add_(residual)

    def head(self, states: Tensor, out: Tensor) -> Tensor:  # out: [num_states, vocab_size], float32
        if self._head is None:
            return out.zero_()
        if self.shard.tensor.is_alone:
            self._head(states, out)
        else:
            rank_logits = self._head(states, out.new_empty(len(states), len(self._vocab_shares[0])))
            for share, logits in zip(self._vocab_shares, self.shard.tensor.gather(rank_logits), strict=True):
                out[:, share.start : share.stop] = logits
        if cap := self.spec.logit_cap:
            out.div_(cap).tanh_().mul_(cap)
        return out


def _split_vocabulary(vocab_size: int, num_ranks: int) -> list[range]:
    """Return each rank's tokens. A gather needs equally long shares, so the last overlaps its neighbour."""
    aligned_size = math.ceil(vocab_size / (num_ranks * _VOCAB_ALIGNMENT)) * _VOCAB_ALIGNMENT
    size = min(aligned_size, vocab_size)
    starts = [min(rank * size, vocab_size - size) for rank in range(num_ranks)]
    return [range(start, start + size) for start in starts]


def _load_embeddings(loader: Loader, spec: DecoderSpec) -> Tensor:  # [vocab_size, hidden_size]
    shape = (spec.vocab_size, spec.hidden_size)
    name = f"{spec.names.prefix}.{spec.names.embeddings}.weight"
    if not loader.shard.is_first and not loader.shard.is_last:  # a middle stage needs only their shape
        loader.skip(name)
        return torch.zeros((), dtype=loader.dtype, device=loader.device).expand(shape)
    head_name = f"{spec.names.head}.weight"
    is_stored_as_head = spec.ties_embeddings and loader.has(head_name) and not loader.has(name)
    return loader.load(head_name if is_stored_as_head else name, *shape)


def _load_positions(loader: Loader, spec: DecoderSpec) -> Tensor | None:  # [max_positions, hidden_size]
    if not spec.names.positions:
        return None
    name = f"{spec.names.prefix}.{spec.names.positions}.weight"
    table = loader.load(name, spec.position_offset + spec.max_positions, spec.hidden_size)
    return table[spec.position_offset :]


def _load_head(loader: Loader, spec: DecoderSpec, embeddings: Tensor, weight_slice: WeightSlice) -> Weight | None:
    """Return this rank's rows of the head. A checkpoint made for embedding texts may have none."""
    name = spec.names.head
    if spec.is_encoder or not loader.shard.is_last:
        loader.skip_modules([name])
        return None
    if is_quantized(loader, name):
        return load_weight(loader, name, weight_slice)
    tied = weight_slice.take(embeddings) if spec.ties_embeddings else None
    if not loader.has(f"{name}.weight") and (spec.ties_embeddings or loader.lacks_prefix):
        return tied
    # Like transformers, believe a stored head over a config that calls it tied.
    stored = loader.load(f"{name}.weight", spec.vocab_size, spec.hidden_size, part=weight_slice.take)
    if tied is not None and stored.equal(tied):
        return tied  # keeps one copy in memory
    return stored
