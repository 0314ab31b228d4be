"""What the grammars share that bind a tool's arguments in a notation other than JSON."""

import json
from typing import Any

from tokenmill.text.schemas import Schema, rebased

MAX_MIN_LENGTH = 16  # counting more characters of bare text would exhaust llguidance

_MAX_PARAMETERS = 128
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"}
_MAX_GROWTH = 16  # each parameter with a reference needs a copy of the tool's schema


class InexpressibleError(Exception):
    """The schema asks for something that a grammar of bare text would not enforce."""


class JsonValues:
    """The schemas of those values of one tool that are written as JSON."""

    def __init__(self, name: str, root: Schema) -> None:
        self._name = name
        self._root = root
        self._root_size = len(json.dumps(root))
        self._num_spare_characters = _MAX_GROWTH * self._root_size
        self.schemas: dict[str, Schema] = {}

    def add(self, schema: Schema) -> str:
        """Return how a grammar refers to such a value."""
        name = f"{self._name}_json{len(self.schemas)}"
        source = json.dumps(schema)
        has_reference = '"$ref"' in source
        self.spend(len(source) + has_reference * self._root_size)
        if has_reference:
            schema = rebased(schema, "#/$defs/tool") | {"$defs": {"tool": rebased(self._root, "#/$defs/tool")}}
        self.schemas[name] = schema
        return f"@{name}"

    def spend(self, num_characters: int) -> None:
        """Keep the tool's grammar in proportion to its schema."""
        self._num_spare_characters -= num_characters
        need(self._num_spare_characters >= 0)


def json_rules(name: str, schema: Schema) -> tuple[list[str], dict[str, Schema]]:
    """Return the rules of a tool whose arguments are all one JSON value."""
    return [f"{name}: @{name}_json"], {f"{name}_json": schema}


def declared_members(schema: Schema) -> tuple[dict[str, Any], list[str], Any]:
    """Return an object's properties, the keys that it requires, and what it says of other keys."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    need(has_only(schema, _OBJECT_KEYWORDS) and isinstance(properties, dict) and len(properties) <= _MAX_PARAMETERS)
    need(isinstance(required, list) and all(isinstance(key, str) and key in properties for key in required))
    return properties, required, schema.get("additionalProperties", True)


def in_order(rule: str, members: list[str], marks: list[str], separator: str, closer: str) -> tuple[str, list[str]]:
    """Return the body of a rule for separated members, and the rules that it needs. Each mark is "", "?" or "*".

    Any member up to the first required one may come first. A separator comes before each that follows it.
    """
    rules = []
    openings = []
    for index, (member, mark) in enumerate(zip(members, marks, strict=True)):
        rules.append(f"{rule}_from{index}: ({separator} {member}){mark} {rule}_from{index + 1}")
        if "" not in marks[:index]:
            openings.append(f"{member} {rule}_from{index if mark == '*' else index + 1}")
    rules.append(f"{rule}_from{len(members)}: {closer}")
    if "" not in marks:
        openings.append(closer)
    return " | ".join(openings), rules


def need(condition: Any) -> None:
    if not condition:
        raise InexpressibleError


def has_only(schema: Schema, keywords: set[str]) -> bool:
    return schema.keys() - _NOTES <= keywords


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
