"""Reads a command line as vLLM does: with a YAML file of flags, abbreviations, and dotted keys for JSON flags."""

import argparse
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokenmill.cli.config_file import read_config
from tokenmill.core.errors import ConfigError, suggestion

_MAX_KEYS = 32
_MAX_SHOWN_FLAGS = 8
_COMPILER_FLAG = re.compile(r"-O\d?|-(O|cc)\..+|-cc")  # vLLM's short forms of --compilation-config


class _DottedFlag(NamedTuple):
    """One `--flag.key.key VALUE`."""

    flag: str
    keys: list[str]
    value: Any


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML with flags; the command line overrides it")
    argv, dotted_flags = _split_off_dotted(parser, argv)
    _set_defaults_from_config(parser, argv)
    args, unknown = parser.parse_known_intermixed_args(argv)
    for dotted in dotted_flags:
        _apply_dotted(parser, args, dotted)
    if unknown:
        name, _, _ = unknown[0].partition("=")
        known_flags = [flag for flag in parser._option_string_actions if "_" not in flag]
        parser.error(f"{unknown[0]} is not an argument.{suggestion(name, known_flags)}")
    _check_portable(args)
    return args


def _set_defaults_from_config(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    finder = argparse.ArgumentParser(parser.prog, parser.usage, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    found, _ = finder.parse_known_args(argv)
    if not found.config:
        return
    settings = read_config(found.config, parser._option_string_actions)
    for action in parser._actions:
        if action.dest in settings:
            action.required = False
    if "model" in settings:  # kept apart, so that both MODEL and --model on the command line override it
        settings["configured_model"] = settings.pop("model")
    parser.set_defaults(**settings)


def _apply_dotted(parser: argparse.ArgumentParser, args: argparse.Namespace, dotted: _DottedFlag) -> None:
    flag, keys, value = dotted
    action = parser._option_string_actions.get(flag)
    if action is None or action.metavar != "JSON":
        parser.error(f"{flag} takes no dotted keys.{suggestion(flag, parser._option_string_actions)}")
    if value == "" or not all(keys) or len(keys) > _MAX_KEYS:
        parser.error(f"{flag} needs keys and a value, as in {flag}.key VALUE.")
    current = getattr(args, action.dest)
    setattr(args, action.dest, _with_value(current, keys, value))


def _check_portable(args: argparse.Namespace) -> None:
    """Settings travel to the engine as msgpack, and to clients as UTF-8."""
    for name, value in vars(args).items():
        if not isinstance(value, str | list | dict):
            continue
        try:
            msgspec.msgpack.encode(value)
        except UnicodeEncodeError:
            raise ConfigError(f"{name} is not UTF-8 text. Check the encoding of the terminal or the file.") from None
        except (OverflowError, RecursionError):
            raise ConfigError(f"{name} is nested too deeply, or has an integer beyond 64 bits.") from None


def _split_off_dotted(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[list[str], list[_DottedFlag]]:
    """Return the arguments that argparse can read, with their flags spelt out, and the dotted ones."""
    plain = []
    dotted = []
    remaining = iter(argv)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        flag, *keys = name.split(".")
        if argument == "--":
            plain += [argument, *remaining]
        elif _COMPILER_FLAG.fullmatch(name):
            includes_value = bool(equals) or name[2:].isdigit()  # as in -O=3 and -O3
            if not includes_value:
                next(remaining, None)
            plain.append('--compilation-config={"given": true}')  # it has no effect, so its value can be dropped
        elif not (name.startswith("--") or flag in parser._option_string_actions) or " " in name:
            plain.append(argument)
        elif not keys:
            plain.append(_spell_out(parser, flag) + equals + value)
        else:
            if not equals:
                value = next(remaining, "")
            dotted.append(_DottedFlag(flag=_spell_out(parser, flag), keys=keys, value=_json_or_text(value)))
    return plain, dotted


def _spell_out(parser: argparse.ArgumentParser, given: str) -> str:
    """argparse's own abbreviations would count a flag's spellings with dashes and with underscores as two."""
    flag = given.replace("_", "-")
    if flag in parser._option_string_actions or flag == "--":
        return flag
    actions = {name: action for name, action in parser._option_string_actions.items() if "_" not in name}
    matches = sorted(name for name in actions if name.startswith(flag))
    if len({(actions[name].dest, name.startswith("--no-")) for name in matches}) > 1:
        parser.error(f"{given} could mean {', '.join(matches[:_MAX_SHOWN_FLAGS])}. Write more of it.")
    return matches[0] if matches else flag


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return {"True": True, "False": False}.get(text, text)


def _with_value(node: Any, keys: list[str], value: Any) -> Any:
    """Return a copy of nested dicts, with `value` at the path `keys`."""
    if not keys:
        return value
    if not isinstance(node, dict):
        node = {}
    key, *inner_keys = keys
    return node | {key: _with_value(node.get(key), inner_keys, value)}
