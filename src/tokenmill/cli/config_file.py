"""Reads a YAML file of flags. A value is taken as it is written, and means what it would on the command line."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import yaml

from tokenmill.core.errors import ConfigError, suggestion

_MAX_BYTES = 1 << 20
_MAX_BRACKETS = 32
_BOOLEANS = yaml.SafeLoader.bool_values
# YAML 1.1, which PyYAML follows, would take 1e6 for text, 010 for 8 and 1:30 for 90.
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few lines of them can expand to gigabytes
            raise ValueError("aliases are not supported, so put a text that starts with * in quotes")
        return super().compose_node(parent, index)

    def fetch_more_tokens(self) -> Any:
        if self.flow_level > _MAX_BRACKETS:  # the scanner's time grows with the square of it
            raise ValueError(f"it is nested more than {_MAX_BRACKETS} deep")
        return super().fetch_more_tokens()


def read_config(path: Path, actions: dict[str, argparse.Action]) -> dict[str, Any]:
    """Return the value for each action's `dest` that the file sets."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
        root = yaml.compose(data, _Loader)
    except (OSError, ValueError, OverflowError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} is not readable YAML: {error}") from None
    if root is None or _is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise ConfigError(f"{path} must hold lines such as `max-model-len: 4096`.")

    settings = {}
    for key, node in root.value:
        flag = "--" + key.value.strip().lower().lstrip("-").replace("_", "-")
        where = f"On line {key.start_mark.line + 1} of {path}, {key.value[:100]}"
        if flag not in actions or flag in ("--config", "--help"):
            raise ConfigError(f"{where} is not a flag.{suggestion(flag, (f for f in actions if '_' not in f))}")
        try:
            if not _is_null(node) or flag == "--api-key":  # a key that reads as null must not open the server
                settings[actions[flag].dest] = _convert(actions[flag], flag, node)
        except (ValueError, RecursionError, argparse.ArgumentTypeError) as error:
            shown = repr(node.value[:100]) if isinstance(node, yaml.ScalarNode) else f"this {node.id}"
            raise ConfigError(f"{where} cannot be {shown}: {error}") from None
    return settings


def _convert(action: argparse.Action, flag: str, node: yaml.Node) -> Any:
    if action.nargs == 0:
        if (word := str(node.value).strip().lower()) not in _BOOLEANS:
            raise ValueError("write true or false")
        return _BOOLEANS[word] != flag.startswith("--no-")

    def one(item: yaml.Node) -> Any:
        if not isinstance(item, yaml.ScalarNode) and action.metavar != "JSON" and action.nargs is None:
            raise ValueError("it takes one value")
        text = item.value if isinstance(item, yaml.ScalarNode) else json.dumps(_to_json(item, action.metavar != "JSON"))
        if action.choices and text not in action.choices:
            raise ValueError(f"write one of {', '.join(action.choices)}")
        return action.type(text) if callable(action.type) else text

    if action.nargs == "+" or isinstance(action, argparse._AppendAction):
        return list(map(one, node.value if isinstance(node, yaml.SequenceNode) else [node]))
    return one(node)


def _to_json(node: Any, is_all_text: bool) -> Any:
    if isinstance(node, yaml.MappingNode):
        if not all(isinstance(key, yaml.ScalarNode) and key.value != "<<" for key, _ in node.value):
            raise ValueError("its keys must be plain names")
        return {key.value: _to_json(value, is_all_text) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_to_json(item, is_all_text) for item in node.value]
    if _is_null(node):
        return None
    if node.style or is_all_text:  # a style is quotes, | or >
        return node.value
    if _FLOAT.fullmatch(node.value):
        return int(node.value) if _INTEGER.fullmatch(node.value) else float(node.value)
    return _BOOLEANS.get(node.value.lower(), node.value)


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
