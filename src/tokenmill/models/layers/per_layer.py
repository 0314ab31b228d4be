"""Per-layer embeddings: each layer of Gemma 4's small models reads an input that depends on the token alone."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.twins.layers import NormedUpdate
from tokenmill.models.layers.linear import Linear
from tokenmill.models.layers.norm import Update, add_update, load_norm_weight
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sharding import slice_of
from tokenmill.models.spec import DecoderSpec

PADDING_TOKEN = 0
_SEARCHED_AT_ONCE = 64  # embeddings; each takes a row of scores as long as the vocabulary
_NUM_CANDIDATES = 4  # a product in 16 bits cannot order the nearest tokens
_MAX_DISTANCE = 0.02  # from a token's embedding, over its length; rounding to 16 bits moves it by 0.005 at most


class PerLayerInputs:
    """The first stage computes all layers' inputs, and they travel beside the residual stream."""

    def __init__(self, kernels: Kernels, loader: Loader, spec: DecoderSpec, embeddings: Tensor) -> None:
        assert spec.per_layer
        self._spec = spec
        self._embeddings = embeddings
        self._shape = (spec.per_layer.num_layers, spec.per_layer.width)
        self._is_first = loader.shard.is_first
        self._carried: Tensor | None = None
        table, projection, norm = (
            f"{spec.names.prefix}.{name}"
            for name in ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")
        )
        if not self._is_first:
            loader.skip_modules([table, projection, norm])
            return
        total_width = spec.per_layer.num_layers * spec.per_layer.width
        self._table = loader.load(f"{table}.weight", spec.per_layer.vocab_size, total_width)
        self._project = Linear.load(kernels, loader, spec, {projection: slice_of(total_width, spec.hidden_size)})
        self._gain = load_norm_weight(loader, norm, spec.per_layer.width, spec)

    def carry(self, max_step_tokens: int) -> Tensor:
        """Return the tensor in which the inputs pass from stage to stage."""
        self._carried = self._embeddings.new_zeros(max_step_tokens, *self._shape)
        return self._carried.flatten(1)

    def __call__(self, token_ids: Tensor, embeds: Tensor) -> Tensor:  # -> [num_tokens, num_layers, width]
        if not self._is_first:
            assert self._carried is not None
            return self._carried[: len(embeds)]
        width = self._shape[1]
        projected = self._project(embeds).mul_(self._spec.hidden_size**-0.5).unflatten(1, self._shape)
        inputs = functional.rms_norm(projected, (width,), self._gain, self._spec.norm_eps)
        has_row = (token_ids >= 0) & (token_ids < len(self._table))
        looked_up = self._table[token_ids.where(has_row, PADDING_TOKEN)].unflatten(1, self._shape)
        inputs.add_(looked_up, alpha=width**0.5).mul_(2**-0.5)
        if self._carried is not None:
            self._carried[: len(inputs)] = inputs
        return inputs

    def find_tokens(self, embeds: Tensor) -> Tensor:
        """Return the token of each embedding. One that is no token's counts as padding, as an image's does."""
        assert self._spec.embedding_scale
        lengths = self._embeddings.norm(dim=1).clamp(min=1e-4)
        found = []
        for part in embeds.split(_SEARCHED_AT_ONCE):
            unscaled = part.float() / self._spec.embedding_scale
            alignments = unscaled.to(embeds.dtype) @ self._embeddings.T / lengths
            candidates = alignments.topk(_NUM_CANDIDATES).indices
            distance, nearest = (self._embeddings[candidates] - unscaled[:, None]).norm(dim=2).min(1)
            token_ids = candidates.gather(1, nearest[:, None])[:, 0]
            found.append(token_ids.where(distance <= _MAX_DISTANCE * unscaled.norm(dim=1), PADDING_TOKEN))
        return torch.cat(found)


class PerLayerBlock:
    """A layer's third block: a narrow MLP, in which the layer's own input takes the place of the up projection."""

    def __init__(self, kernels: Kernels, loader: Loader, layer: str, spec: DecoderSpec) -> None:
        assert spec.per_layer
        width = spec.per_layer.width
        self._kernels = kernels
        self._spec = spec
        self._gate = Linear.load(
            kernels, loader, spec, {f"{layer}.per_layer_input_gate": slice_of(width, spec.hidden_size)}
        )
        self._down = Linear.load(
            kernels, loader, spec, {f"{layer}.per_layer_projection": slice_of(spec.hidden_size, width)}
        )
        self._gain = load_norm_weight(loader, f"{layer}.post_per_layer_input_norm", spec.hidden_size, spec)

    def __call__(self, residual: Tensor, update: Update, inputs: Tensor) -> NormedUpdate:
        """The stream is scaled after the layer's last block, so this one takes that over from the MLP."""
        assert isinstance(update, NormedUpdate)
        add_update(self._kernels, residual, update._replace(scale=None), self._spec.norm_eps)
        gates = self._kernels.activate(self._gate(residual), self._spec.activation, is_gated=False)
        return NormedUpdate(self._down(gates.mul_(inputs)), self._gain, update.scale)
