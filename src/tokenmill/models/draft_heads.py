"""Single layers that guess a token further than their target: EAGLE-3's, and those for multi-token prediction (MTP)."""

import abc
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.blueprint import CheckFit
from tokenmill.models.built_in import loading_weights, read_description
from tokenmill.models.cache_plan import LayerCache, plan_cache
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import describe
from tokenmill.models.families.llama_like import llama
from tokenmill.models.formats import load_weight
from tokenmill.models.layers.decoder_layer import Layer
from tokenmill.models.layers.linear import Linear
from tokenmill.models.layers.norm import Norm
from tokenmill.models.loading.checkpoint import StoredTensor
from tokenmill.models.loading.hf_config import HfConfig, modernize, refusing_wrong_values
from tokenmill.models.loading.loader import Loader
from tokenmill.models.rope import rope_tables
from tokenmill.models.sharding import Shard, slice_of
from tokenmill.models.spec import DecoderSpec, Names


class DraftHead(abc.ABC):
    """If its checkpoint has no embeddings or no output layer, it uses the target's."""

    def __init__(
        self, kernels: Kernels, loader: Loader, spec: DecoderSpec, target: Decoder, layer: Layer, names: Names
    ) -> None:
        self._layer = layer
        self.weights = [loader.weights]
        self.cache_plan = plan_cache(replace(spec, windows=(None,), delta_net=None), loader.shard, range(1))
        self.hidden_size = spec.hidden_size
        self.vocab_size = spec.vocab_size
        self.num_heads = len(loader.shard.share(spec.num_heads))
        self.taps: list[int] = []  # the target's layers whose inputs `fuse` takes; without any, its last states
        self.target_ids: Tensor | None = None  # the target's token for each logit, if the vocabularies differ
        self._norm = Norm(kernels, loader, names.norm, spec)

        target_vocab_size = len(target.embeddings)
        has_other_width = spec.hidden_size != target.spec.hidden_size
        self.embed: Callable[[Tensor], Tensor] = target.embed
        if loader.has(f"{names.embeddings}.weight") or has_other_width:
            embeddings = loader.load(f"{names.embeddings}.weight", target_vocab_size, spec.hidden_size)
            self.embed = lambda token_ids: kernels.look_up(embeddings, token_ids)
        self._project: Callable[[Tensor, Tensor], Tensor] = target.head
        if loader.has(f"{names.head}.weight") or has_other_width or spec.vocab_size != target_vocab_size:
            self._project = _load_linear(kernels, loader, names.head, spec.vocab_size, spec.hidden_size)
        loader.skip(f"{names.embeddings}.weight", f"{names.head}.weight")  # an update may have copies of the target's

    def head(self, states: Tensor, out: Tensor) -> Tensor:
        return self._project(self._norm(states), out)

    def fuse(self, features: Tensor) -> Tensor:
        """Turn what it reads from the target into its first states."""
        return features

    @abc.abstractmethod
    def __call__(self, embeds: Tensor, states: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        """From each position's state and next token, return the next position's state. `states` may be overwritten."""


class _Eagle3(DraftHead):
    def __init__(
        self,
        kernels: Kernels,
        loader: Loader,
        spec: DecoderSpec,
        target: Decoder,
        rope: list[Tensor],
        taps: list[int],
        norm_before_residual: bool,
    ) -> None:
        layer_spec = replace(spec, attention_inputs=2 * spec.hidden_size)  # a token's embedding, and a state
        layer = Layer(kernels, loader, layer_spec, 0, rope)
        names = Names(embeddings="model.embed_tokens", norm="model.norm", head="model.lm_head")
        super().__init__(kernels, loader, spec, target, layer, names)
        self.taps = taps
        self._norm_before_residual = norm_before_residual
        self._fuse = _load_linear(kernels, loader, "model.fc", spec.hidden_size, len(taps) * target.spec.hidden_size)
        self._state_norm = Norm(kernels, loader, "model.layers.0.hidden_norm", spec)
        if loader.has("model.d2t") or spec.vocab_size != len(target.embeddings):
            self.target_ids = _load_target_ids(loader, spec.vocab_size, len(target.embeddings))
        loader.skip("model.t2d")

    def fuse(self, features: Tensor) -> Tensor:
        return self._fuse(features)

    def __call__(self, embeds: Tensor, states: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        layer = self._layer
        normed_states = self._state_norm(states)
        inputs = torch.cat([layer.attention_norm(embeds), normed_states], dim=1)
        attended = layer.attention(inputs, cache, batch)
        residual = normed_states if self._norm_before_residual else states
        update = layer.feed_forward(residual, attended, batch)
        assert isinstance(update, Tensor)
        return update.add_(residual)


class _Mtp(DraftHead):
    """It reads the target's states after their last norm, and so passes its own on after its own."""

    _embed_norm: Norm
    _state_norm: Norm
    _merge: Linear

    def head(self, states: Tensor, out: Tensor) -> Tensor:
        return self._project(states, out)

    def __call__(self, embeds: Tensor, states: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        residual = self._merge(torch.cat([self._embed_norm(embeds), self._state_norm(states)], dim=1))
        attended = self._layer.attend(residual, None, cache, batch)
        return self._norm(residual, self._layer.feed_forward(residual, attended, batch))


class _DeepseekMtp(_Mtp):
    """GLM's is the same, around a layer of its own kind."""

    def __init__(
        self, kernels: Kernels, loader: Loader, spec: DecoderSpec, target: Decoder, rope: list[Tensor]
    ) -> None:
        index = spec.num_layers  # it is stored as the layer after the last
        name = spec.names.layer(index)
        layer = Layer(kernels, loader, replace(spec, windows=(*spec.windows, None)).of_layer(index), index, rope)
        names = Names(
            embeddings=f"{name}.embed_tokens",
            norm=f"{name}.shared_head.norm",
            head=f"{name}.shared_head.head",
        )
        super().__init__(kernels, loader, spec, target, layer, names)
        self._embed_norm = Norm(kernels, loader, f"{name}.enorm", spec)
        self._state_norm = Norm(kernels, loader, f"{name}.hnorm", spec)
        self._merge = _load_linear(kernels, loader, f"{name}.eh_proj", spec.hidden_size, 2 * spec.hidden_size)

    def __call__(self, embeds: Tensor, states: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        embeds.masked_fill_(batch.positions[:, None] == 0, 0)
        return super().__call__(embeds, states, cache, batch)


class _QwenMtp(_Mtp):
    def __init__(
        self, kernels: Kernels, loader: Loader, spec: DecoderSpec, target: Decoder, rope: list[Tensor]
    ) -> None:
        layer_spec = replace(spec, names=Names(prefix="mtp"), windows=(None,), delta_net=None)
        if spec.experts:
            layer_spec = replace(layer_spec, experts=replace(spec.experts, layers=frozenset([0])))
        layer = Layer(kernels, loader, layer_spec, 0, rope)
        names = Names(embeddings="mtp.embed_tokens", norm="mtp.norm", head="mtp.lm_head")
        super().__init__(kernels, loader, spec, target, layer, names)
        self._embed_norm = Norm(kernels, loader, "mtp.pre_fc_norm_embedding", spec)
        self._state_norm = Norm(kernels, loader, "mtp.pre_fc_norm_hidden", spec)
        self._merge = _load_linear(kernels, loader, "mtp.fc", spec.hidden_size, 2 * spec.hidden_size)


def load_draft_head(
    config: EngineConfig, method: str, kernels: Kernels, target: Model, check_fit: CheckFit
) -> DraftHead:
    if not isinstance(target, Decoder):
        raise ConfigError(f"{method} needs a model of a built-in family. Use ngram or a draft model.")
    if method == "mtp":
        return _load_mtp(config, kernels, target, check_fit)
    return _load_eagle3(config, kernels, target, check_fit)


def _load_mtp(config: EngineConfig, kernels: Kernels, target: Decoder, check_fit: CheckFit) -> DraftHead:
    description = read_description(config, _describe_mtp)
    spec = description.spec
    lacks_layers = ConfigError(f"{config.source.name} has no MTP layers. Use another method.")
    if not spec.delta_net and not spec.has_mtp_layer:
        raise lacks_layers
    if spec.hidden_size != target.spec.hidden_size:
        raise ConfigError("Its hidden size is not the model's. It was made for another model.")
    rope = _rope_tables(config, spec, target)
    prefix = "mtp." if spec.delta_net else f"{spec.names.layer(spec.num_layers)}."
    with loading_weights(
        config,
        description,
        device=target.embeddings.device,
        dtype=target.embeddings.dtype,
        shard=replace(target.shard, stages=Group()),  # split like a layer of the target
        check_fit=check_fit,
        select=lambda stored: {name: tensor for name, tensor in stored.items() if name.startswith(prefix)},
    ) as loader:
        kind, norm = (_QwenMtp, "norm") if spec.delta_net else (_DeepseekMtp, "enorm")
        if not loader.is_dummy and not loader.has(f"{prefix}{norm}.weight"):  # a fine-tuned copy often lacks the head
            raise lacks_layers
        return kind(kernels, loader, spec, target, rope)


def _describe_mtp(config: HfConfig) -> DecoderSpec:
    spec = describe(config)
    return replace(spec, names=replace(spec.names, unused=()))  # its layer is among what the target leaves unused


def _load_eagle3(config: EngineConfig, kernels: Kernels, target: Decoder, check_fit: CheckFit) -> DraftHead:
    description = read_description(config, _describe_eagle3)
    with refusing_wrong_values():
        taps = _read_taps(description.hf_config, target.spec.num_layers)
    norm_before_residual = bool(description.hf_config.get("norm_before_residual"))
    rope = _rope_tables(config, description.spec, target)
    with loading_weights(
        config,
        description,
        device=target.embeddings.device,
        dtype=target.embeddings.dtype,
        shard=Shard(),  # it is small, so each rank has all of it
        check_fit=check_fit,
        select=_with_llama_names,
    ) as loader:
        return _Eagle3(kernels, loader, description.spec, target, rope, taps, norm_before_residual)


def _describe_eagle3(config: HfConfig) -> DecoderSpec:
    is_nested = "transformer_layer_config" in config  # as the speculators library saves it
    layer_config = modernize(config["transformer_layer_config"]) if is_nested else config
    vocab_size = config.get("draft_vocab_size") or layer_config["vocab_size"]
    spec = llama(layer_config | {"num_hidden_layers": 1, "vocab_size": vocab_size})
    return replace(spec, head_norms=is_nested and layer_config.get("model_type") == "qwen3")


def _read_taps(config: HfConfig, num_layers: int) -> list[int]:
    """Return the layers of the target whose inputs an EAGLE-3 head reads."""
    key = "eagle_aux_hidden_state_layer_ids"
    eagle_config = config.get("eagle_config") or {}
    taps = config.get(key) or eagle_config.get(key) or [2, num_layers // 2, num_layers - 3]
    if not all(isinstance(index, int) and 0 <= index < num_layers for index in taps):
        raise ConfigError(f"It reads the layers {taps}, but the model has {num_layers}.")
    return taps


def _with_llama_names(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """EAGLE-3 checkpoints come with or without the prefix, and may call their one layer midlayer."""
    renamed = {}
    for name, tensor in stored.items():
        bare_name = name.removeprefix("model.").replace("midlayer", "layers.0")
        renamed[f"model.{bare_name}"] = tensor
    return renamed


def _load_target_ids(loader: Loader, vocab_size: int, target_vocab_size: int) -> Tensor:
    """Return the target's id for each token of the draft vocabulary. d2t stores the differences."""
    target_ids = torch.arange(vocab_size, device=loader.device)
    if not loader.is_dummy:
        target_ids += loader.read("model.d2t", torch.int64, vocab_size)
    if target_ids.min() < 0 or target_ids.max() >= target_vocab_size:
        raise ConfigError("Its d2t names tokens that the model lacks. It was made for another model.")
    return target_ids


def _load_linear(kernels: Kernels, loader: Loader, name: str, num_outputs: int, num_inputs: int) -> Linear:
    """Load a projection that each rank holds whole."""
    weight = loader.source(lambda: load_weight(loader, name, slice_of(num_outputs, num_inputs)))
    return Linear(kernels, loader, [weight])


def _rope_tables(config: EngineConfig, spec: DecoderSpec, target: Decoder) -> list[Tensor]:
    assert config.max_model_len
    with refusing_wrong_values():
        return [table.to(target.embeddings.device) for table in rope_tables(spec, config.max_model_len)]
