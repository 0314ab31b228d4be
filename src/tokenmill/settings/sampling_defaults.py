"""The sampling settings that a model's makers recommend."""

from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.core.log import logger
from tokenmill.core.model_files import fetch, read_json
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.settings.frontend_config import FrontendConfig

GENERATION_CONFIG = "generation_config.json"
_SAME_NAMES = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "skip_special_tokens",
)  # fmt: skip
_FIELD_OF_KEY = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens"}


def read_sampling_defaults(config: FrontendConfig, model_folder: Path) -> dict[str, Any]:
    """Return fields of SamplingParams, from generation_config.json and its overrides."""
    settings: dict[str, Any] = {}
    if config.generation_config == config.engine.source:
        if (model_folder / GENERATION_CONFIG).exists():
            settings = read_json(model_folder / GENERATION_CONFIG)
    elif config.generation_config:
        folder = fetch(config.generation_config, ("config.json", GENERATION_CONFIG))
        settings = read_json(folder / GENERATION_CONFIG)
    settings |= config.override_generation_config
    if unknown := sorted(map(str, config.override_generation_config.keys() - _FIELD_OF_KEY.keys())):
        logger.warning(
            "These keys of override_generation_config have no effect: %s. It takes %s.",
            ", ".join(unknown),
            ", ".join(_FIELD_OF_KEY),
        )
    defaults = {field: settings[key] for key, field in _FIELD_OF_KEY.items() if settings.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise ConfigError(
            f"In {GENERATION_CONFIG} or its overrides: {error} Or pass generation_config='vllm'."
        ) from None
    return defaults
