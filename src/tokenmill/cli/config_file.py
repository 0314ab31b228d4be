"""Reads a YAML file of flags. A value is taken as it is written, and means what it would on the command line."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import yaml

from tokenmill.core.errors import ConfigError, suggestion

_MAX_BYTES = 1 << 20
_MAX_BRACKET_DEPTH = 32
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
        if self.flow_level > _MAX_BRACKET_DEPTH:  # the scanner's time grows with the square of the depth
            raise ValueError(f"it is nested more than {_MAX_BRACKET_DEPTH} deep")
        return super().fetch_more_tokens()


def read_config(path: Path, actions: dict[str, argparse.Action]) -> dict[str, Any]:
    """Return the value for each action's `dest` that the file sets."""
    settings = {}
    for key, node in _read_entries(path):
        flag = "--" + key.value.strip().lower().lstrip("-").replace("_", "-")
        where = f"On line {key.start_mark.line + 1} of {path}, {key.value[:100]}"
        if flag not in actions or flag in ("--config", "--help"):
            known_flags = [name for name in actions if "_" not in name]
            raise ConfigError(f"{where} is not a flag.{suggestion(flag, known_flags)}")
        if _is_null(node) and flag != "--api-key":  # a key that reads as null must not leave the server open
            continue
        action = actions[flag]
        try:
            settings[action.dest] = _convert(action, flag, node)
        except (ValueError, RecursionError, argparse.ArgumentTypeError) as error:
            shown = repr(node.value[:100]) if isinstance(node, yaml.ScalarNode) else f"this {node.id}"
            raise ConfigError(f"{where} cannot be {shown}: {error}") from None
    return settings


def _read_entries(path: Path) -> list[tuple[Any, Any]]:
    """Return the key and the value of each top-level entry, as YAML nodes."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
        root = yaml.compose(data, _Loader)  # given bytes, PyYAML tells UTF-8 from UTF-16
    except (OSError, ValueError, OverflowError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} is not readable YAML: {error}") from None
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise ConfigError(f"{path} must hold lines such as `max-model-len: 4096`.")
    return root.value


def _convert(action: argparse.Action, flag: str, node: yaml.Node) -> Any:
    if action.nargs == 0:
        word = str(node.value).strip().lower()
        if word not in _BOOLEANS:
            raise ValueError("write true or false")
        is_on = _BOOLEANS[word]
        return not is_on if flag.startswith("--no-") else is_on
    if action.nargs == "+" or isinstance(action, argparse._AppendAction):
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [_convert_item(action, item) for item in items]
    return _convert_item(action, node)


def _convert_item(action: argparse.Action, node: yaml.Node) -> Any:
    """Write the node as it would stand on the command line, and read that as argparse would."""
    takes_json = action.metavar == "JSON"
    if isinstance(node, yaml.ScalarNode):
        text = node.value
    elif takes_json or action.nargs is not None:
        text = json.dumps(_to_json(node, is_all_text=not takes_json))
    else:
        raise ValueError("it takes one value")
    if action.choices and text not in action.choices:
        raise ValueError(f"write one of {', '.join(action.choices)}")
    return action.type(text) if callable(action.type) else text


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
