"""The grammar of one tool's arguments as Gemma 4 writes them: keys in order and bare, and strings between markers."""

import json
import re
from typing import Any

from tokenmill.text.formats.layouts import GEMMA_KEY_CHARACTER
from tokenmill.text.formats.parameter_types import listed_values
from tokenmill.text.grammars.argument_rules import (
    MAX_MIN_LENGTH,
    InexpressibleError,
    JsonValues,
    declared_members,
    has_only,
    in_order,
    json_rules,
    literal,
    need,
)
from tokenmill.text.schemas import Schema, as_list, referent

_KEY = rf'[^\s"]({GEMMA_KEY_CHARACTER}*\S)?'  # the reader would strip spaces, and take a quote for JSON
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_ANY_KIND = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_MAX_RULES = 512
_MAX_DEPTH = 32
_MAX_ITEMS = 256


def shared_gemma_rules(quote: str) -> list[str]:
    return [
        f"UNQUOTED: /(?s:.*)/ & ~/(?s:.*){re.escape(quote)}(?s:.*)/",
        f"BARE_KEY: /{_KEY}/ & /{GEMMA_KEY_CHARACTER}+/",
    ]


def gemma_rules(name: str, schema: Schema, quote: str, quote_id: int | None) -> tuple[list[str], dict[str, Schema]]:
    """Return the rules of `name` and the schemas that they refer to. A value that they cannot bind is plain JSON."""
    writer = _Writer(name, schema, quote, quote_id)
    try:
        start = writer.value(schema)
    except InexpressibleError:
        return json_rules(name, schema)
    return [f"{name}: {start}", *writer.rules], writer.json_values.schemas


class _Writer:
    def __init__(self, name: str, root: Schema, quote: str, quote_id: int | None) -> None:
        self._name = name
        self._root = root
        self._quote = quote
        self._quote_id = quote_id
        self._rule_of: dict[str, str] = {}  # by the schema's text, since references may go in circles
        self._depth = 0
        self.json_values = JsonValues(name, root)
        self.rules: list[str] = []

    def value(self, schema: Any) -> str:
        """Return the name of the rule for values that fit the schema."""
        need(isinstance(schema, dict) or schema is True)
        schema = _ANY_KIND if schema is True or has_only(schema, set()) else schema
        source = json.dumps(schema)
        if source not in self._rule_of:
            need(len(self._rule_of) < _MAX_RULES and self._depth < _MAX_DEPTH)
            rule = f"{self._name}_value{len(self._rule_of)}"
            self._rule_of[source] = rule
            self._depth += 1
            try:
                body = self._body(schema, rule)
            except InexpressibleError:
                body = self.json_values.add(schema)
            self._depth -= 1
            self.rules.append(f"{rule}: {body}")
        return self._rule_of[source]

    def _body(self, schema: Schema, rule: str) -> str:
        kind = schema.get("type")
        if has_only(schema, {"$ref"}):
            target = referent(self._root, str(schema["$ref"]))
            need(target)
            return self.value(target)
        if has_only(schema, {"anyOf"}):
            return self._any_of(as_list(schema["anyOf"]))
        if listed_values(schema):
            return self._listed_string(schema)
        if isinstance(kind, list):
            return self._any_of([schema | {"type": each} for each in kind])
        if kind == "string":
            return self._string(schema)
        if kind == "array":
            return self._array(schema)
        need(kind == "object")  # numbers, booleans and null are written as in JSON
        return self._object(schema, rule)

    def _any_of(self, schemas: list[Any]) -> str:
        need(schemas)
        return " | ".join(map(self.value, schemas))

    def _listed_string(self, schema: Schema) -> str:
        need(has_only(schema, {"type", "enum"}) or has_only(schema, {"type", "const"}))
        kinds = as_list(schema.get("type")) or [schema.get("type")]
        values = listed_values(schema)
        texts = [value for value in values if isinstance(value, str)]
        others = [value for value in values if not isinstance(value, str)]
        need(texts and ("string" in kinds or "type" not in schema) and not any(self._quote in text for text in texts))
        need(not others or (others == [None] and ("null" in kinds or "type" not in schema)))
        return self._quoted(" | ".join(map(literal, texts))) + (' | "null"' if others else "")

    def _string(self, schema: Schema) -> str:
        least = schema.get("minLength", 0)
        need(has_only(schema, {"type", "minLength"}) and type(least) is int and 0 <= least <= MAX_MIN_LENGTH)
        return self._quoted(f"UNQUOTED & /(?s:.){{{least},}}/" if least else "UNQUOTED")

    def _quoted(self, text: str) -> str:
        if self._quote_id is None:
            return self._terminal(f"{literal(self._quote)} ({text}) {literal(self._quote)}")
        return f"<[{self._quote_id}]> {self._terminal(text)} <[{self._quote_id}]>"

    def _array(self, schema: Schema) -> str:
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        counts = [least] if most is None else [least, most]
        need(has_only(schema, _ARRAY_KEYWORDS))
        need(all(type(count) is int and 0 <= count <= _MAX_ITEMS for count in counts))
        need(most is None or most >= max(least, 1))
        item = self.value(schema.get("items", True))
        least_more = max(least - 1, 0)
        most_more = "" if most is None else most - 1
        more = "" if most == 1 else f'("," {item}){{{least_more},{most_more}}}'
        mark = "" if least else "?"
        return f'"[" ({item} {more}){mark} "]"'

    def _object(self, schema: Schema, rule: str) -> str:
        properties, required, others = declared_members(schema)
        need(all(re.fullmatch(_KEY, key) and re.fullmatch(f"{GEMMA_KEY_CHARACTER}+", key) for key in properties))
        # The chat template sorts keys in this way, so it is the order that the model has learnt.
        keys = sorted(properties, key=str.lower)
        members = [f"{literal(f'{key}:')} {self.value(properties[key])}" for key in keys]
        marks = ["" if key in required else "?" for key in keys]  # how often each member may stand
        if others is not False:
            other_key = f"(BARE_KEY & ~({' | '.join(map(literal, keys))}))" if keys else "BARE_KEY"
            label = self._terminal(f'{other_key} ":"')
            members.append(f"{label} {self.value(others)}")
            marks.append("*")
        body, rules = in_order(rule, members, marks, separator='","', closer='"}"')
        self.rules += rules
        return f'"{{" ({body})'

    def _terminal(self, body: str) -> str:
        name = f"{self._name.upper()}_TEXT{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name
