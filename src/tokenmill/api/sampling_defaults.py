"""The sampling settings that a model's makers recommend."""

from typing import Any

from tokenmill.api.translate import FrontendConfig
from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.core.model_files import fetch, read_json
from tokenmill.core.sampling_params import SamplingParams

_FILE = "generation_config.json"
_FIELDS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_FIELDS["max_new_tokens"] = "max_tokens"


def read_sampling_defaults(config: FrontendConfig) -> dict[str, Any]:
    """Return fields of SamplingParams, from generation_config.json and its overrides."""
    settings: dict[str, Any] = {}
    if source := config.generation_config:
        path = fetch(source, ("config.json", _FILE)) / _FILE
        if path.exists() or source != config.engine.source:
            settings = read_json(path)
    settings |= config.override_generation_config
    defaults = {field: settings[key] for key, field in _FIELDS.items() if settings.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise ConfigError(f"In {_FILE} or its overrides: {error} Or pass generation_config='vllm'.") from None
    return defaults
