"""Loads the drafter that the configuration asks for."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from torch import Tensor

from tokenmill.core.config import EngineConfig, Parallelism, Speculation, Training
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.core.model_files import fetch, read_json
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.decoder import Decoder
from tokenmill.models.draft_heads import load_draft_head
from tokenmill.models.load import read_blueprint
from tokenmill.models.loading.hf_config import lift_text_config
from tokenmill.models.loading.weights import Weights
from tokenmill.models.sharding import Shard
from tokenmill.worker.drafters import Drafter, DrafterContext, HeadDrafter, ModelDrafter, NgramDrafter


@dataclass(frozen=True)
class DrafterChoice:
    make: Callable[[DrafterContext], Drafter]
    max_drafts: int = 0
    can_be_captured: bool = True
    max_length: int | None = None
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads
    weights: list[Weights] = dataclasses.field(default_factory=list)
    is_in_checkpoint: bool = False  # of the target, so that updates reach it too

    def tap(self, target: Model, max_step_tokens: int) -> Tensor | None:
        """Return where the target will leave the inputs of those layers, if there are any."""
        if not self.taps:
            return None
        assert isinstance(target, Decoder)
        return target.tap(list(self.taps), max_step_tokens)


_NO_DRAFTER = DrafterChoice(make=lambda _: Drafter())


def choose_drafter(
    config: EngineConfig, kernels: Kernels, target: Model, shard: Shard, length: int, check_fit: Callable[[int], None]
) -> DrafterChoice:
    """The last stage drafts. The others learn from it what they must make room for."""
    choice = _NO_DRAFTER
    if config.speculation and target.can_generate and shard.is_last:
        try:
            choice = _load(config, config.speculation, kernels, target, length, check_fit)
        except ConfigError as error:
            raise ConfigError(f"The drafter of speculative_config cannot be used. {error}") from error
    device = target.embeddings.device
    max_drafts, num_taps = shard.stages.exchange([choice.max_drafts, len(choice.taps)], device)[-1]
    taps = []
    if num_taps:
        taps = shard.stages.exchange(list(choice.taps) or [0] * num_taps, device)[-1]
    return dataclasses.replace(choice, max_drafts=max_drafts, taps=tuple(taps))


def _load(
    config: EngineConfig,
    speculation: Speculation,
    kernels: Kernels,
    target: Model,
    length: int,
    check_fit: Callable[[int], None],
) -> DrafterChoice:
    method = speculation.method or _infer_method(speculation, config)
    max_drafts = speculation.max_drafts
    if method is None:
        return _NO_DRAFTER
    if method == "ngram":
        return DrafterChoice(lambda context: NgramDrafter(context, speculation.max_ngram), max_drafts)

    drafters_config = _config_of_drafter(config, speculation, method, length)
    if method != "draft_model":
        head = load_draft_head(drafters_config, method, kernels, target, check_fit)
        return DrafterChoice(
            make=lambda context: HeadDrafter(context, head),
            max_drafts=max_drafts,
            taps=tuple(head.taps),
            weights=head.weights,
            is_in_checkpoint=method == "mtp" and speculation.source == config.source,
        )

    blueprint = read_blueprint(replace(drafters_config, parallelism=Parallelism()), Shard())  # each rank has all of it
    model = blueprint.build(kernels, target.embeddings.device, target.embeddings.dtype, check_fit)
    _check_vocabulary(model, target)
    max_length = blueprint.max_model_len
    return DrafterChoice(
        make=lambda context: ModelDrafter(context, model, max_length),
        max_drafts=max_drafts,
        can_be_captured=model.can_be_captured,
        max_length=max_length,
        weights=model.weights,
    )


def _config_of_drafter(config: EngineConfig, speculation: Speculation, method: str, length: int) -> EngineConfig:
    is_targets_checkpoint = speculation.source == config.source
    config = replace(config, training=Training())  # no draft changes a result
    config = replace(config, max_model_len=None if method == "draft_model" else length, max_images=0)
    if is_targets_checkpoint and method == "mtp":
        return config
    return replace(
        config,
        source=speculation.source,
        quantization=speculation.quantization,
        uses_transformers=None,
        hf_overrides=config.hf_overrides if is_targets_checkpoint else {},
    )


def _infer_method(speculation: Speculation, config: EngineConfig) -> str | None:
    source = speculation.source
    hf_config = read_json(fetch(source, ("config.json",)) / "config.json")
    kind = f"{hf_config.get('architectures')} {hf_config.get('model_type')}".lower()
    if "eagle3" in kind or "draft_vocab_size" in hf_config:
        return "eagle3"
    if hf_config.get("num_hidden_layers") == 1:  # EAGLE-1 poses as a Llama, and only its name gives it away
        kind += Path(source.name).name.lower()
    if any(word in kind for word in ("eagle", "medusa", "speculator")):
        logger.warning("%s is a kind of drafter that is not supported, so nothing is drafted.", source.name)
        return None
    text_config = lift_text_config(hf_config)
    has_mtp = text_config.get("num_nextn_predict_layers") or text_config.get("mtp_num_hidden_layers")
    return "mtp" if source == config.source and (has_mtp or "qwen3_next" in kind) else "draft_model"


def _check_vocabulary(model: Model, target: Model) -> None:
    size = len(model.embeddings)
    target_size = len(target.embeddings)
    if not model.can_generate:
        raise ConfigError("It has no output layer.")
    if abs(size - target_size) > 0.1 * target_size:  # the sizes of one family differ only by padding
        logger.warning(
            "The draft model has %d tokens and its target %d. If their tokenizers differ, no draft will be accepted.",
            size,
            target_size,
        )
