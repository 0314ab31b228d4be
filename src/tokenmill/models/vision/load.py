"""Loads the tower of a built-in family."""

from dataclasses import replace

import torch

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.images.processors import has_processor
from tokenmill.kernels.interface import Kernels
from tokenmill.models.blueprint import CheckFit
from tokenmill.models.built_in import Description, loading_weights
from tokenmill.models.loading.checkpoint import StoredTensor, open_checkpoint
from tokenmill.models.loading.hf_config import refusing_wrong_values
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sharding import Shard
from tokenmill.models.sight import Sight, Tower, usual_name
from tokenmill.models.spec import Names, VisionSpec
from tokenmill.models.vision.qwen import QwenTower


def wants_tower(config: EngineConfig, description: Description) -> bool:
    return bool(config.max_images and description.spec.vision and has_processor(config.source))


def load_sight(
    config: EngineConfig,
    description: Description,
    kernels: Kernels,
    *,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard,
    check_fit: CheckFit,
) -> Sight | None:
    """Each rank of the first stage has the whole tower. A checkpoint that was stripped of it serves text."""
    vision = description.spec.vision
    if not vision or not config.max_images:
        return None
    is_dummy = config.load_format == "dummy"
    has_weights = is_dummy or _select(open_checkpoint(config.source, config.load_format), vision)
    if not has_weights or not wants_tower(config, description):
        missing = "preprocessor_config.json" if has_weights else "the weights of its vision tower"
        if shard.is_last and shard.tensor.rank == 0:
            logger.warning("%s lacks %s, so it serves text only.", config.source.name, missing)
        return None
    if not shard.is_first:
        return Sight(vision, None)
    quantization = description.quantization
    if is_dummy or (quantization and quantization.is_on_load):  # a tower computes in 16 bits anyway
        quantization = None
    own = replace(description, spec=replace(description.spec, names=Names()), quantization=quantization)
    loading = loading_weights(
        config, own, device=device, dtype=dtype, shard=Shard(), check_fit=check_fit,
        select=lambda stored: _select(stored, vision),
    )  # fmt: skip
    try:
        with refusing_wrong_values(), loading as loader:
            return Sight(vision, build_tower(config, description, kernels, loader), loader.weights)
    except ConfigError as error:
        raise ConfigError(f"The vision tower cannot be used. {error} language_model_only leaves it out.") from error


def build_tower(config: EngineConfig, description: Description, kernels: Kernels, loader: Loader) -> Tower:
    vision = description.spec.vision
    assert vision
    if vision.tower != "transformers":
        return QwenTower(kernels, loader, description.hf_config["vision_config"], has_windows=vision.tower == "qwen2.5")
    from tokenmill.models.vision.from_transformers import load_tower  # this import takes seconds

    return load_tower(config, description.folder, vision, loader)


def _select(stored: dict[str, StoredTensor], vision: VisionSpec) -> dict[str, StoredTensor]:
    renamed = {usual_name(name): tensor for name, tensor in stored.items()}
    return {name: tensor for name, tensor in renamed.items() if name.partition(".")[0] in vision.modules}
