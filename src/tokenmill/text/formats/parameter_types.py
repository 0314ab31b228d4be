"""Finds the types of a tool's parameters in its schema, for formats that write values as bare text."""

import json
import math
from dataclasses import dataclass
from typing import Any

from tokenmill.text.schemas import Schema, as_dict, as_list, referent

# Chat templates print a value as Python does, so models write these in both ways.
WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
JSON_SPACES = " \t\r\n"

_KINDS = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null",
}  # fmt: skip
ALL_KINDS = frozenset(_KINDS.values())
_PYTHON_NAMES = {kind.__name__: name for kind, name in _KINDS.items()}  # tools made from signatures have them
_TYPING_KEYWORDS = {"type", "enum", "const"}
_LEADING_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf"}


@dataclass(frozen=True)
class ValueType:
    kinds: frozenset[str] = frozenset({"string"})
    listed_strings: frozenset[str] = frozenset()  # they are strings even if they look like something else

    def json_of(self, text: str) -> str:
        """Return the JSON that a value's text stands for. What fits no other kind is a string."""
        source = None if text in self.listed_strings else self._json_of_other(text.strip(JSON_SPACES))
        return source or json.dumps(text, ensure_ascii=False)

    def _json_of_other(self, source: str) -> str | None:
        if source in WORDS:
            source = json.dumps(WORDS[source])
        try:
            value = json.loads(source, parse_float=_finite, parse_constant=_finite)
        except (ValueError, RecursionError):
            return None
        kind = kind_of(value)
        if kind == "number" and kind not in self.kinds:
            return str(int(value)) if value.is_integer() and "integer" in self.kinds else None
        return source if kind != "string" and kind in self.kinds else None


class ParameterTypes:
    """A malformed schema is no error here. It merely says less."""

    def __init__(self, schema: Schema, root: Schema | None = None) -> None:
        """`root` is the tool's schema, if `schema` is only a part of it."""
        self._root = root or schema
        self._parts = _reachable(schema, self._root, stops_at_types=False)
        self._declared: dict[str, list[Any]] = {}
        self._of_others: list[Any] = []
        for part in self._parts:
            for key, declared in as_dict(part.get("properties")).items():
                self._declared.setdefault(key, []).append(declared)
            others = [part.get("additionalProperties"), *as_dict(part.get("patternProperties")).values()]
            self._of_others += [each for each in others if isinstance(each, dict)]

    @property
    def keys(self) -> list[str]:
        return list(self._declared)

    def schemas_of(self, key: str) -> list[Any]:
        return self._declared.get(key) or self._of_others

    def within(self, key: str) -> "ParameterTypes":
        """Return the types of what a parameter holds."""
        return ParameterTypes({"anyOf": self.schemas_of(key)}, self._root)

    def of_item(self, index: int) -> tuple[ValueType, "ParameterTypes"]:
        """For the schema of a list, return the type of one item and the types of what that holds."""
        schemas = []
        for part in self._parts:
            leading = as_list(part.get("prefixItems")) or as_list(part.get("items"))
            schema = leading[index] if index < len(leading) else part.get("items")
            if isinstance(schema, dict):
                schemas.append(schema)
        return self._type_among(schemas), ParameterTypes({"anyOf": schemas}, self._root)

    def type_of(self, key: str, stated: str = "") -> ValueType:
        """`stated` is the type that the model names. It counts only where the schema leaves the choice open."""
        return self._type_among(self.schemas_of(key), stated)

    def _type_among(self, schemas: list[Any], stated: str = "") -> ValueType:
        if not schemas:
            return ValueType(kinds_of({"type": stated})) if stated else ValueType()
        leaves = list(filter(is_leaf, branches({"anyOf": schemas}, self._root)))
        if stated and kinds_of({"type": stated}) == {"string"} and any(map(_takes_short_strings, leaves)):
            return ValueType()
        kinds = frozenset(kind for leaf in leaves for kind in kinds_of(leaf))
        strings = frozenset(value for leaf in leaves for value in listed_values(leaf) if isinstance(value, str))
        return ValueType(kinds, strings)


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Return a schema and those that its references and unions lead to, as far as the first that name a type."""
    return _reachable(schema, root, stops_at_types=True)


def is_leaf(schema: Schema) -> bool:
    return bool(schema.keys() & _TYPING_KEYWORDS) or not schema.keys() & _LEADING_KEYWORDS


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]


def kinds_of(leaf: Schema) -> frozenset[str]:
    names = [name for name in as_list(leaf.get("type")) or [leaf.get("type")] if isinstance(name, str)]
    kinds = {_PYTHON_NAMES.get(name, name) for name in names} or set(map(kind_of, listed_values(leaf)))
    if not kinds:
        return ALL_KINDS
    if "number" in kinds:
        kinds.add("integer")
    if leaf.get("nullable") is True:
        kinds.add("null")
    return frozenset(kinds)


def listed_values(leaf: Schema) -> list[Any]:
    return [leaf["const"]] if "const" in leaf else as_list(leaf.get("enum"))


def _takes_short_strings(leaf: Schema) -> bool:
    """Whether a text such as 7 or null can be meant as a string."""
    return "string" in kinds_of(leaf) and not listed_values(leaf) and not leaf.get("minLength")


def _reachable(schema: Any, root: Schema, stops_at_types: bool) -> list[Schema]:
    found: dict[int, Schema] = {}  # by identity, since references may go in circles
    waiting = [schema]
    while waiting:
        part = as_dict(waiting.pop())
        if id(part) in found:
            continue
        found[id(part)] = part
        if stops_at_types and is_leaf(part):
            continue
        waiting += as_list(part.get("anyOf")) + as_list(part.get("oneOf"))
        for condition in map(as_dict, as_list(part.get("allOf"))):
            # One that names no type does not allow every type, since the others hold as well.
            if not stops_at_types or condition.keys() & (_TYPING_KEYWORDS | _LEADING_KEYWORDS):
                waiting.append(condition)
        if isinstance(part.get("$ref"), str):
            waiting.append(referent(root, part["$ref"]))
    return list(found.values())


def _finite(source: str) -> float:
    number = float(source)
    if not math.isfinite(number):
        raise ValueError("JSON has no such number")
    return number
