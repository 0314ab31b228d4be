"""Reads a command line as vLLM does: with a YAML file of flags, and dotted keys for JSON flags."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.cli.config_file import read_config
from tokenmill.core.errors import ConfigError, suggestion

_MAX_KEYS = 32


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML with flags; the command line overrides it")
    finder = argparse.ArgumentParser(parser.prog, parser.usage, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    if path := finder.parse_known_args(argv)[0].config:
        settings = read_config(path, parser._option_string_actions)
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
        if value == "" or not all(keys) or len(keys) > _MAX_KEYS:
            parser.error(f"{flag} needs keys and a value, as in {flag}.key VALUE.")
        setattr(args, target.dest, _with_value(getattr(args, target.dest), keys, value))
    if unknown:
        known = [flag for flag in parser._option_string_actions if "_" not in flag]
        parser.error(f"{unknown[0]} is not an argument.{suggestion(unknown[0].partition('=')[0], known)}")
    _check_portable(args)
    return args


def _check_portable(args: argparse.Namespace) -> None:
    """Settings travel to the engine as msgpack, and to clients as UTF-8."""
    for name, value in vars(args).items():
        try:
            msgspec.msgpack.encode(value if isinstance(value, str | list | dict) else None)
        except UnicodeEncodeError:
            raise ConfigError(f"{name} is not UTF-8 text. Check the encoding of the terminal or the file.") from None
        except (OverflowError, RecursionError):
            raise ConfigError(f"{name} is nested too deeply, or has an integer beyond 64 bits.") from None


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
