"""Reads a command line as vLLM does: with a YAML file of flags, and dotted keys for JSON flags."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, suggestion

_MAX_CONFIG_BYTES = 1 << 20


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML with flags; the command line overrides it")
    finder = argparse.ArgumentParser(parser.prog, parser.usage, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    if path := finder.parse_known_args(argv)[0].config:
        settings = _read_config(path, parser._option_string_actions)
        for action in parser._actions:
            action.required &= action.dest not in settings
        if "model" in settings:  # weaker than a model on the command line, in either form
            settings["configured_model"] = settings.pop("model")
        parser.set_defaults(**settings)

    argv, dotted = _take_dotted(argv)
    args, unknown = parser.parse_known_intermixed_args(argv)
    for flag, keys, value in dotted:
        target = parser._option_string_actions.get(flag)
        if target is None or target.metavar != "JSON":
            parser.error(f"{flag} takes no dotted keys.{suggestion(flag, parser._option_string_actions)}")
        setattr(args, target.dest, _with_value(getattr(args, target.dest), keys, value))
    if unknown:
        known = [flag for flag in parser._option_string_actions if "_" not in flag]
        parser.error(f"{unknown[0]} is not an argument.{suggestion(unknown[0].partition('=')[0], known)}")
    return args


def _take_dotted(argv: list[str]) -> tuple[list[str], list[tuple[str, list[str], Any]]]:
    """Split off each --flag.key.key VALUE. Also respell flags that mix dashes and underscores."""
    plain, dotted, words = [], [], iter(argv)
    for word in words:
        name, equals, value = word.partition("=")
        if word == "--":
            plain += [word, *words]
        elif re.fullmatch(r"-O\d?|-(O|cc)\..+|-cc", name):  # vLLM's short forms of its compiler's settings
            if not equals and not name[2:].isdigit():
                next(words, None)
            plain.append('--compilation-config={"given": true}')
        elif not name.startswith("--") or " " in name:
            plain.append(word)
        elif "." not in name:
            plain.append(name.replace("_", "-") + equals + value)
        else:
            flag, *keys = name.split(".")
            text = value if equals else next(words, "")
            try:
                dotted.append((flag.replace("_", "-"), keys, json.loads(text)))
            except (ValueError, RecursionError):
                dotted.append((flag.replace("_", "-"), keys, {"True": True, "False": False}.get(text, text)))
    return plain, dotted


def _with_value(node: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    node = node if isinstance(node, dict) else {}
    return node | {keys[0]: _with_value(node.get(keys[0]), keys[1:], value)}


def _read_config(path: Path, actions: dict[str, argparse.Action]) -> dict[str, Any]:
    import yaml

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {_MAX_CONFIG_BYTES} bytes")
        if any(isinstance(each, yaml.AliasEvent) for each in yaml.parse(data, yaml.SafeLoader)):
            raise ValueError("aliases are not supported")  # a few lines of them can expand to gigabytes
        content = yaml.safe_load(data) or {}
        as_written = yaml.load(data, yaml.BaseLoader)  # every value is text here, so a key such as 0123 stays itself
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} is not readable YAML: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold lines such as `max-model-len: 4096`.")

    settings = {}
    for key, value in content.items():
        flag = "--" + str(key).strip().lower().lstrip("-").replace("_", "-")
        if flag not in actions or flag in ("--config", "--help"):
            raise ConfigError(
                f"In {path}, {key} is not a flag.{suggestion(flag, (f for f in actions if '_' not in f))}"
            )
        try:
            if actions[flag].type is str and (value is not None or actions[flag].dest == "api_key"):
                value = as_written[key]
            if value is not None:
                settings[actions[flag].dest] = _convert(actions[flag], flag, value)
        except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
            raise ConfigError(f"In {path}, {key} cannot be {value!r}: {error}") from None
    return settings


def _convert(action: argparse.Action, flag: str, value: Any) -> Any:
    if action.nargs == 0:
        if (word := str(value).strip().lower()) not in ("true", "false"):
            raise ValueError("write true or false")
        return (word == "true") != flag.startswith("--no-")

    def one(item: Any) -> Any:
        if isinstance(item, dict | list) and action.metavar != "JSON" and action.nargs is None:
            raise ValueError("it takes one value")
        text = json.dumps(item) if isinstance(item, dict | list) else str(item)
        return action.type(text) if callable(action.type) else text

    if action.nargs == "+" or isinstance(action, argparse._AppendAction):
        return list(map(one, value if isinstance(value, list) else [value]))
    return one(value)
