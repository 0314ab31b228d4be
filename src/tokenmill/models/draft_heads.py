"""Single layers that guess a token further than their target: EAGLE-3's, and DeepSeek's multi-token prediction."""

import abc
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.decoder import Decoder, Layer
from tokenmill.models.families import describe, llama
from tokenmill.models.formats import load_weight
from tokenmill.models.hf_config import HfConfig, modern, read_hf_config, refusing_wrong_values
from tokenmill.models.layers import Linear, Norm
from tokenmill.models.loader import Loader
from tokenmill.models.quantization import SIDE_FILES, read_quantization
from tokenmill.models.rope import rope_tables
from tokenmill.models.sharding import cut
from tokenmill.models.spec import DecoderSpec, Names


class DraftHead(abc.ABC):
    """What a checkpoint leaves out of the embeddings and the output layer is the target's."""

    def __init__(
        self, kernels: Kernels, loader: Loader, spec: DecoderSpec, target: Decoder, layer: Layer, names: Names
    ) -> None:
        self._layer, self.slot_shape = layer, layer.attention.slot_shape
        self.hidden_size, self.vocab_size = spec.hidden_size, spec.vocab_size
        self.num_heads = len(loader.shard.share(spec.num_heads))
        # The target's layers whose inputs `fuse` takes; without any, it takes the last states.
        self.taps: list[int] = []
        self.target_ids: Tensor | None = None  # of its logits, if it has a vocabulary of its own
        self._norm = Norm(kernels, loader, names.norm, spec)
        self.embed: Callable[[Tensor], Tensor] = target.embed
        self._project: Callable[[Tensor, Tensor], Tensor] = target.head
        target_size, is_alike = len(target.embeddings), spec.hidden_size == target.spec.hidden_size
        if loader.has(f"{names.embeddings}.weight") or not is_alike:
            table = loader.load(f"{names.embeddings}.weight", target_size, spec.hidden_size)
            self.embed = lambda token_ids: table.index_select(0, token_ids)
        if loader.has(f"{names.head}.weight") or not is_alike or spec.vocab_size != target_size:
            self._project = Linear(kernels, [load_weight(loader, names.head, cut(spec.vocab_size, spec.hidden_size))])

    def head(self, states: Tensor, out: Tensor) -> Tensor:
        return self._project(self._norm(states), out)

    def fuse(self, features: Tensor) -> Tensor:
        return features

    @abc.abstractmethod
    def __call__(self, embeds: Tensor, states: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """From each position's state and next token, return the next position's state. `states` may be overwritten."""


class _Eagle3(DraftHead):
    def __init__(
        self, kernels: Kernels, loader: Loader, spec: DecoderSpec, target: Decoder, rope: list[Tensor], config: HfConfig
    ) -> None:
        layer = Layer(kernels, loader, replace(spec, attention_inputs=2 * spec.hidden_size), 0, rope)
        super().__init__(
            kernels,
            loader,
            spec,
            target,
            layer,
            Names(embeddings="model.embed_tokens", norm="model.norm", head="model.lm_head"),
        )
        depth, key = target.spec.num_layers, "eagle_aux_hidden_state_layer_ids"
        self.taps = config.get(key) or (config.get("eagle_config") or {}).get(key) or [2, depth // 2, depth - 3]
        if not all(isinstance(index, int) and 0 <= index < depth for index in self.taps):
            raise ConfigError(f"It reads the layers {self.taps}, but the model has {depth}.")
        width = len(self.taps) * target.spec.hidden_size
        self._fuse = Linear(kernels, [load_weight(loader, "model.fc", cut(spec.hidden_size, width))])
        self._state_norm = Norm(kernels, loader, "model.layers.0.hidden_norm", spec)
        self._keeps_norm = bool(config.get("norm_before_residual"))
        if loader.has("model.d2t") or spec.vocab_size != len(target.embeddings):
            self.target_ids = torch.arange(spec.vocab_size, device=loader.device)
            if not loader.is_dummy:
                self.target_ids += loader.read("model.d2t", torch.int64, spec.vocab_size)
            if not 0 <= self.target_ids.min() <= self.target_ids.max() < len(target.embeddings):
                raise ConfigError("Its d2t names tokens that the model lacks. It was made for another model.")
        loader.skip("model.t2d")

    def fuse(self, features: Tensor) -> Tensor:
        return self._fuse(features)

    def __call__(self, embeds: Tensor, states: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        layer, normed = self._layer, self._state_norm(states)
        update = layer.attention(torch.cat([layer.attention_norm(embeds), normed], dim=1), cache, batch)
        residual = normed if self._keeps_norm else states
        return layer.mlp(layer.mlp_norm(residual, update), batch).add_(residual)


class _Mtp(DraftHead):
    def __init__(
        self, kernels: Kernels, loader: Loader, spec: DecoderSpec, target: Decoder, rope: list[Tensor]
    ) -> None:
        name = f"model.layers.{spec.num_layers}"
        names = Names(
            embeddings=f"{name}.embed_tokens", norm=f"{name}.shared_head.norm", head=f"{name}.shared_head.head"
        )
        layer = Layer(kernels, loader, replace(spec, windows=(*spec.windows, None)), spec.num_layers, rope)
        super().__init__(kernels, loader, spec, target, layer, names)
        self._embed_norm, self._state_norm = (Norm(kernels, loader, f"{name}.{kind}norm", spec) for kind in "eh")
        self._merge = Linear(
            kernels, [load_weight(loader, f"{name}.eh_proj", cut(spec.hidden_size, 2 * spec.hidden_size))]
        )

    def __call__(self, embeds: Tensor, states: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        embeds = embeds.masked_fill_(batch.positions[:, None] == 0, 0)
        residual = self._merge(torch.cat([self._embed_norm(embeds), self._state_norm(states)], dim=1))
        return self._layer(residual, None, cache, batch).add_(residual)


def load_draft_head(
    config: EngineConfig, method: str, kernels: Kernels, target: Model, check_fit: Callable[[int], None]
) -> DraftHead:
    assert config.max_model_len
    if not isinstance(target, Decoder):
        raise ConfigError(f"{method} needs a model of a built-in family. Use ngram or a draft model.")
    folder, device = fetch(config.source, ("config.json", *SIDE_FILES)), target.embeddings.device
    with refusing_wrong_values():
        hf_config = read_hf_config(folder, config.hf_overrides)
        spec = describe(hf_config) if method == "mtp" else _eagle3_spec(hf_config)
        quantization = read_quantization(folder, hf_config, config.quantization)
        rope = [table.to(device) for table in rope_tables(spec, config.max_model_len)]
    if method == "mtp" and not (spec.latent and hf_config.get("num_nextn_predict_layers")):
        raise ConfigError(f"{config.source.name} has none of DeepSeek's MTP layers. Use another method.")
    if method == "mtp" and spec.hidden_size != target.spec.hidden_size:
        raise ConfigError("Its hidden size is not the model's. It was made for another model.")

    stored = None if config.load_format == "dummy" else open_checkpoint(config.source, config.load_format)
    if stored and method == "mtp":
        stored = {name: each for name, each in stored.items() if name.startswith(f"model.layers.{spec.num_layers}.")}
    elif stored:
        stored = {f"model.{n.removeprefix('model.').replace('midlayer', 'layers.0')}": stored[n] for n in stored}
    shard = replace(target.shard, stages=Group()) if method == "mtp" else None  # EAGLE's is small: each rank has it all
    loader = Loader(stored, Names(), device, target.embeddings.dtype, quantization, config.show_progress, shard=shard)
    check_fit(loader.bytes_needed())
    parts = kernels, loader, spec, target, rope
    head = _Mtp(*parts) if method == "mtp" else _Eagle3(*parts, hf_config)
    loader.finish()
    return head


def _eagle3_spec(config: HfConfig) -> DecoderSpec:
    layer = modern(config["transformer_layer_config"]) if "transformer_layer_config" in config else config
    spec = llama(layer | {"num_hidden_layers": 1, "vocab_size": config.get("draft_vocab_size") or layer["vocab_size"]})
    return replace(spec, head_norms=layer.get("model_type") == "qwen3" and layer is not config)
