"""The one decoder. It takes embeddings, so it need not know where they came from."""

import math

import torch
from torch import Tensor

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import Weight
from tokenmill.models.cache_plan import LayerCache, plan_cache
from tokenmill.models.formats import is_quantized, load_weight
from tokenmill.models.layers.classifier import ClassifierHead
from tokenmill.models.layers.decoder_layer import load_layer
from tokenmill.models.layers.experts import Experts
from tokenmill.models.layers.linear import Linear
from tokenmill.models.layers.norm import Norm, Update, add_update
from tokenmill.models.layers.per_layer import PerLayerInputs
from tokenmill.models.loading.loader import Loader, Source
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import WeightSlice, slice_of
from tokenmill.models.sight import Sight
from tokenmill.models.spec import DecoderSpec

_VOCAB_ALIGNMENT = 16  # a rank's share of the vocabulary is a multiple of this


class Decoder:
    """With several stages, each takes and gives the residual stream, and only the last has the head."""

    sight: Sight | None = None

    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, rope: list[Tensor]) -> None:
        names = spec.names
        self._kernels = kernels
        self.spec = spec
        self.is_causal = not spec.is_encoder
        self.routing = spec.experts.routing if spec.experts else None
        self.shard = loader.shard
        self.weights = [loader.weights]
        self.num_heads = len(self.shard.share(spec.num_heads))
        self.can_be_captured = self.shard.tensor.can_be_captured and self.shard.lanes.can_be_captured
        self._taps: list[tuple[int, Tensor]] = []  # a layer's index, and where to leave its input

        embeddings = _load_embeddings(loader, spec)
        self.embeddings = embeddings.loaded
        embedding_slices = {f"{names.prefix}.{names.embeddings}": slice_of(spec.hidden_size, spec.vocab_size)}
        self._embedding_lora = LoraLayer(kernels, embedding_slices)
        self._embedding_scale = None
        if spec.embedding_scale:  # transformers rounds it to the model's dtype first
            self._embedding_scale = self.embeddings.new_tensor(spec.embedding_scale).item()
        self._positions = _load_positions(loader, spec)
        self.per_layer = PerLayerInputs(kernels, loader, spec, self.embeddings) if spec.per_layer else None

        self._vocab_shares = _split_vocabulary(spec.vocab_size, self.shard.tensor.size)
        head_slice = slice_of(spec.vocab_size, spec.hidden_size, rows=self._vocab_shares[self.shard.tensor.rank])
        head_weight = _load_head(loader, spec, embeddings, head_slice)
        head_lora = LoraLayer(kernels, {names.head: head_slice})
        self._head = None if head_weight is None else Linear(kernels, loader, [head_weight], lora_layer=head_lora)
        self.can_generate = self._head is not None
        # Every stage reads it, since it is small and no tensor may be left over.
        self.classifier = None
        if spec.classifier:
            self.classifier = ClassifierHead(loader, spec.classifier, spec.hidden_size, spec.norm_eps)

        self._layer_indices = self.shard.layers(spec)
        if names.embedding_norm and not self.shard.is_first:
            loader.skip_modules([f"{names.prefix}.{names.embedding_norm}"])
        loader.skip_modules(names.layer(index) for index in range(spec.num_layers) if index not in self._layer_indices)
        self.layers = [load_layer(kernels, loader, spec, index, rope) for index in self._layer_indices]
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

    def record_routes(self, max_step_tokens: int) -> Tensor:  # [max_step_tokens, num_layers * top_k], int32
        """Return a tensor in which every forward pass will leave each token's experts. A dense layer's stay 0."""
        assert self.routing
        shape = max_step_tokens, self.spec.num_layers, self.routing.top_k
        routes = self.embeddings.new_zeros(shape, dtype=torch.int32)
        for index, layer in zip(self._layer_indices, self.layers, strict=True):
            if isinstance(layer.mlp, Experts):
                layer.mlp.routes = routes[:, index]
        return routes.flatten(1)

    def embed(self, token_ids: Tensor) -> Tensor:  # [num_tokens] -> [num_tokens, hidden_size]
        embeds = self._embedding_lora.add_to_embeddings(token_ids, self._kernels.look_up(self.embeddings, token_ids))
        if self._embedding_scale:
            embeds.mul_(self._embedding_scale)
        return embeds

    def __call__(self, embeds: Tensor, caches: list[LayerCache], batch: Batch) -> Tensor:
        if batch.states:
            self._kernels.locate_states(batch)
        own_inputs = self.per_layer(batch.token_ids, embeds) if self.per_layer else None
        residual = embeds
        update: Update | None = None
        if self._positions is not None and self.shard.is_first:
            update = self._positions.index_select(0, batch.positions)
        plans = self.cache_plan.layers
        for index, layer, cache, plan in zip(self._layer_indices, self.layers, caches, plans, strict=True):
            for tapped_index, features in self._taps:
                if tapped_index == index:
                    features[: len(residual)] = add_update(self._kernels, residual, update, self.spec.norm_eps)
                    update = None
            attended = layer.attend(residual, update, cache, batch.of_layer(plan.group or 0, plan.kind))
            is_trimmed = batch.trims and index == self.spec.num_layers - 1  # only the tokens before a draw matter now
            kept = batch.draw_tokens if is_trimmed else slice(None)
            residual = residual[kept]
            update = layer.feed_forward(residual, attended[kept], batch)
            if layer.per_layer_block and own_inputs is not None:
                update = layer.per_layer_block(residual, update, own_inputs[kept, index])
            if batch.deepstack is not None and index < batch.deepstack.shape[1]:
                residual += batch.deepstack[kept, index]
        if self.shard.is_last:
            return self.norm(residual, update)
        return add_update(self._kernels, residual, update, self.spec.norm_eps)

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


def _load_embeddings(loader: Loader, spec: DecoderSpec) -> Source[Tensor]:  # [vocab_size, hidden_size]
    shape = (spec.vocab_size, spec.hidden_size)
    name = f"{spec.names.prefix}.{spec.names.embeddings}.weight"
    if not loader.shard.is_first and not loader.shard.is_last:  # a middle stage needs only their shape
        loader.skip(name)
        return loader.source(lambda: torch.zeros((), dtype=loader.dtype, device=loader.device).expand(shape))
    head_name = f"{spec.names.head}.weight"
    is_stored_as_head = spec.ties_embeddings and loader.has(head_name) and not loader.has(name)
    if is_stored_as_head:
        loader.alias(name, head_name)
    source = loader.source(lambda: loader.load(head_name if is_stored_as_head else name, *shape))
    loader.keep_parts([source], [source.loaded])
    return source


def _load_positions(loader: Loader, spec: DecoderSpec) -> Tensor | None:  # [max_positions, hidden_size]
    if not spec.names.positions:
        return None
    name = f"{spec.names.prefix}.{spec.names.positions}.weight"
    table = loader.load(name, spec.position_offset + spec.max_positions, spec.hidden_size)
    return table[spec.position_offset :]


def _load_head(
    loader: Loader, spec: DecoderSpec, embeddings: Source[Tensor], weight_slice: WeightSlice
) -> Source[Weight] | None:
    """Return this rank's rows of the head. A checkpoint made for embedding texts may have none."""
    name = spec.names.head
    if spec.is_encoder or spec.classifier or not loader.shard.is_last:
        loader.skip_modules([name])
        return None
    if is_quantized(loader, name):
        return loader.source(lambda: load_weight(loader, name, weight_slice))
    stored = None
    if loader.has(f"{name}.weight") or not (spec.ties_embeddings or loader.lacks_prefix):
        shape = spec.vocab_size, spec.hidden_size
        stored = loader.source(lambda: loader.load(f"{name}.weight", *shape, part=weight_slice.take))
    if not spec.ties_embeddings:
        return stored
    tied = weight_slice.take(embeddings.loaded)
    if stored and not stored.loaded.equal(tied):  # like transformers, believe it over a config that calls it tied
        return stored
    loader.skip(f"{name}.weight")
    if f"{name}.weight" not in embeddings.names:
        loader.weights.ties[f"{name}.weight"] = embeddings.loaded
    return Source(tied, embeddings.names, lambda: tied)  # an update has written the embeddings by then
