"""Reads pooler_config."""

import dataclasses
from dataclasses import dataclass

from tokenmill.core.config import Pooling
from tokenmill.core.errors import ConfigError
from tokenmill.core.pooling import PoolerConfig, PoolingParams
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.values import read_choice, read_json_object, without_none

_POOLINGS = {"auto": None, "last": "last", "cls": "first", "mean": "mean", "max": "max", "all": "all", "step": "all"}
_TYPE_KEYS = ("pooling_type", "seq_pooling_type", "tok_pooling_type")


@dataclass(frozen=True)
class PoolerDefaults:
    pooling: Pooling | None  # of a whole prompt
    is_by_token: bool
    params: PoolingParams


def read_pooler_defaults(args: EngineArgs) -> PoolerDefaults:
    given = without_none(read_json_object("pooler_config", args.pooler_config or args.override_pooler_config))
    known = [field.name for field in dataclasses.fields(PoolerConfig)]
    if unknown := given.keys() - known:
        raise ConfigError(f"pooler_config has no key {min(unknown)!r} here. These are supported: {', '.join(known)}.")
    either, of_prompt, _ = (read_choice(key, given.pop(key, None), _POOLINGS) for key in _TYPE_KEYS)
    pooling = of_prompt or either
    is_by_token = pooling == "all"
    return PoolerDefaults(None if is_by_token else pooling, is_by_token, PoolingParams(**given))
