"""What every family needs to read config.json."""

from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, Names, NotBuiltInError

FULL = "full_attention"
SLIDING = "sliding_attention"


def read_size(config: HfConfig, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"config.json must give {key} as a positive integer, got {value!r}.")
    return value


def read_windows(config: HfConfig, window: int | None, first_sliding: int) -> tuple[int | None, ...]:
    """Return each layer's window. Unless `config` has layer_types, the layers from `first_sliding` on slide."""
    layers = range(read_size(config, "num_hidden_layers"))
    if layer_types := config.get("layer_types"):
        return tuple(window if layer_types[layer] == SLIDING else None for layer in layers)
    return tuple(window if layer >= first_sliding else None for layer in layers)


def read_rotary_dim(spec: DecoderSpec, default_factor: float) -> int:
    rotary_dim = int(spec.head_dim * spec.rope.get("partial_rotary_factor", default_factor))
    if rotary_dim % 2 or not 0 < rotary_dim <= spec.head_dim:
        raise ConfigError("In config.json, partial_rotary_factor must give an even part of head_dim.")
    return rotary_dim


def mtp_layers_of(spec: DecoderSpec, config: HfConfig, key: str) -> range:
    """A checkpoint stores its layers for multi-token prediction after the others. Only a drafter reads them."""
    return range(spec.num_layers, spec.num_layers + (config.get(key) or 0))


def names_without(spec: DecoderSpec, layers: range) -> Names:
    return replace(spec.names, unused=tuple(f"{spec.names.layer(index)}." for index in layers))


def require(config: HfConfig, **values: object) -> None:
    """Leave the model to transformers' modules if `config` gives another value for one of these keys."""
    for key, value in values.items():
        if config.get(key) not in (None, value):
            raise NotBuiltInError(f"{key}={config[key]!r} in config.json is not supported.")
