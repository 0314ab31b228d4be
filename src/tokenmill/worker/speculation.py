"""Loads the drafter that the configuration asks for."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tokenmill.core.config import EngineConfig, Parallelism, Speculation
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.core.model_files import fetch, read_json
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.draft_heads import load_draft_head
from tokenmill.models.load import read_blueprint
from tokenmill.models.sharding import Shard
from tokenmill.worker.drafters import Drafter, HeadDrafter, MakeDrafter, ModelDrafter, NgramDrafter


@dataclass(frozen=True)
class DrafterChoice:
    make: MakeDrafter
    max_drafts: int = 0
    can_be_captured: bool = True
    max_length: int | None = None
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads


def choose_drafter(
    config: EngineConfig, kernels: Kernels, target: Model, shard: Shard, length: int, check_fit: Callable[[int], None]
) -> DrafterChoice:
    """The last stage drafts. The others learn from it what they must make room for."""
    choice = _load(config, kernels, target, length, check_fit) if shard.is_last else DrafterChoice(lambda *_: Drafter())
    device = target.embeddings.device
    max_drafts, num_taps = shard.stages.exchange([choice.max_drafts, len(choice.taps)], device)[-1]
    taps = shard.stages.exchange(list(choice.taps) or [0] * num_taps, device)[-1] if num_taps else []
    return dataclasses.replace(choice, max_drafts=max_drafts, taps=tuple(taps))


def _load(
    config: EngineConfig, kernels: Kernels, target: Model, length: int, check_fit: Callable[[int], None]
) -> DrafterChoice:
    asked = config.speculation
    try:
        method = _method(asked, config) if asked and target.can_generate else None
        if asked is None or method is None:
            return DrafterChoice(lambda *_: Drafter())
        if method == "ngram":
            return DrafterChoice(lambda bench, _: NgramDrafter(bench, asked.max_ngram), asked.max_drafts)
        own = replace(config, max_model_len=None if method == "draft_model" else length)
        if asked.source != config.source or method != "mtp":
            own = replace(own, source=asked.source, quantization=asked.quantization, uses_transformers=None)
            own = own if asked.source == config.source else replace(own, hf_overrides={})
        if method != "draft_model":
            head = load_draft_head(own, method, kernels, target, check_fit)
            return DrafterChoice(
                lambda bench, equip: HeadDrafter(bench, equip, head), asked.max_drafts, taps=tuple(head.taps)
            )
        blueprint = read_blueprint(replace(own, parallelism=Parallelism()), Shard())  # each rank has all of it
        model = blueprint.build(kernels, target.embeddings.device, target.embeddings.dtype, check_fit)
        _check_vocabulary(model, target)
        longest = blueprint.max_model_len
    except ConfigError as error:
        raise ConfigError(f"The drafter of speculative_config cannot be used. {error}") from error
    return DrafterChoice(
        lambda bench, equip: ModelDrafter(bench, equip, model, longest),
        asked.max_drafts,
        model.can_be_captured,
        longest,
    )


def _method(asked: Speculation, config: EngineConfig) -> str | None:
    if asked.method:
        return asked.method
    hf_config = read_json(fetch(asked.source, ("config.json",)) / "config.json")
    kind = f"{hf_config.get('architectures')} {hf_config.get('model_type')}".lower()
    if "eagle3" in kind or "draft_vocab_size" in hf_config:
        return "eagle3"
    kind += Path(asked.source.name).name.lower() * (hf_config.get("num_hidden_layers") == 1)  # EAGLE-1 poses as a Llama
    if any(word in kind for word in ("eagle", "medusa", "speculator")):
        logger.warning("%s is a kind of drafter that is not supported, so nothing is drafted.", asked.source.name)
        return None
    return "mtp" if asked.source == config.source and hf_config.get("num_nextn_predict_layers") else "draft_model"


def _check_vocabulary(model: Model, target: Model) -> None:
    size, target_size = len(model.embeddings), len(target.embeddings)
    if not model.can_generate:
        raise ConfigError("It has no output layer.")
    if abs(size - target_size) > 0.1 * target_size:  # the sizes of one family differ only by padding
        logger.warning(
            "The draft model has %d tokens and its target %d. If their tokenizers differ, no draft will be accepted.",
            size, target_size,
        )  # fmt: skip
