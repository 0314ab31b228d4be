"""Reads and checks the values of arguments, for the engine and the server alike."""

import dataclasses
import fnmatch
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from tokenmill.core import checks
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger

# Turning one of these on asks for what happens anyway, so it is not named as having no effect.
_ALWAYS_ON = (
    "enable_server_load_tracking",
    "enable_chunked_prefill",
    "enable_prompt_embeds",
    "enable_auto_tool_choice",
    "enable_reasoning",
    "enable_prompt_adapter",
    "enable_sleep_mode",
)
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)([kmgKMG]?)")
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def check_unused(args: Any) -> None:
    """Refuse the fields of a dataclass that ask for what tokenmill cannot do, and name those without effect."""
    inert = []
    for field in dataclasses.fields(args):
        value = getattr(args, field.name)
        if "only" in field.metadata and value not in field.metadata["only"]:
            refusal = f"{field.name}={value!r} is not supported. Leave it at its default, {field.default!r}."
            instead = field.metadata["instead"]
            raise ConfigError(f"{refusal} {instead}." if instead else refusal)
        is_always_on = field.name in _ALWAYS_ON and value
        if field.metadata.get("inert") and value not in (None, field.default) and not is_always_on:
            inert.append(field.name)
    if inert:
        logger.info("These arguments have no effect here: %s.", ", ".join(inert))


def read_choice(name: str, value: Any, meanings: Mapping[str, Any]) -> Any:
    """Look a value up, in any case. None reads as "auto", and a torch dtype as its name."""
    key = "auto" if value is None else str(value).lower().removeprefix("torch.")
    if key not in meanings:
        raise checks.refuse(name, f"one of {', '.join(meanings)}", value)
    return meanings[key]


def unchanged(*names: str) -> dict[str, Any]:
    """Return the meanings, for `read_choice`, of names that stand for themselves."""
    return {name: name for name in names}


def read_size(name: str, value: Any, low: int = 1) -> int | None:
    """Read a count, where 1k is 1,000 and 1K is 1,024."""
    if value is None:
        return None
    match = _SIZE.fullmatch(value.strip()) if isinstance(value, str) else None
    if match:
        number, unit = match.groups()
        value = round(float(number) * _UNITS[unit]) if unit else float(number)
    return checks.integer(name, value, low, 1 << 50)


def read_json_object(name: str, value: Any) -> dict[str, Any]:
    """Return a new dict of JSON values, given a dict, a dataclass, JSON text or None."""
    try:
        if dataclasses.is_dataclass(value):
            value = vars(value)
        text = value if isinstance(value, str) else json.dumps(value or {}, default=os.fspath)
        parsed = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise checks.refuse(name, "a dict of JSON values", value)
    return parsed


def read_known_keys(name: str, given: Any, supported_keys: tuple[str, ...]) -> dict[str, Any]:
    """Read a JSON object, and refuse any key that is set and matches none of these patterns."""
    config = read_json_object(name, given)
    for key, value in config.items():
        if value and not any(fnmatch.fnmatchcase(key, pattern) for pattern in supported_keys):
            raise ConfigError(f"{key} in {name} is not supported.")
    return config


def without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def is_host(text: str) -> bool:
    """Whether it has the form of a name or an address. For any other, sockets raise more than OSError."""
    try:
        return bool(re.fullmatch(rb"[\w.:%-]+", text.strip("[]").encode("idna")))
    except UnicodeError:
        return False
