"""The grammar of one tool's arguments as Python writes them. A value is JSON, or one of Python's three words."""

import re

from tokenmill.text.formats.layouts import PYTHON_KEYWORD
from tokenmill.text.grammars.argument_rules import (
    InexpressibleError,
    JsonValues,
    declared_members,
    in_order,
    json_rules,
    literal,
    need,
)
from tokenmill.text.grammars.parameters import plain_words
from tokenmill.text.schemas import Schema

PYTHON_RULES = ("KEYWORD: /[A-Za-z0-9_]+/",)


def python_rules(name: str, schema: Schema) -> tuple[list[str], dict[str, Schema]]:
    """Return the rules of `name` and the schemas that they refer to. Where keywords will not do, it is JSON."""
    json_values = JsonValues(name, schema)
    try:
        return _rules(name, schema, json_values), json_values.schemas
    except InexpressibleError:
        return json_rules(name, schema)


def _rules(name: str, root: Schema, json_values: JsonValues) -> list[str]:
    need(root.get("type") == "object")
    properties, required, others = declared_members(root)
    need(isinstance(others, bool))
    rules = []
    members = []
    for key, schema in properties.items():
        need(re.fullmatch(PYTHON_KEYWORD, key) and isinstance(schema, dict))
        values = [json_values.add(schema), *map(literal, plain_words(schema, root))]
        members.append(f"{literal(f'{key}=')} ({' | '.join(values)})")
    marks = ["" if key in required else "?" for key in properties]
    if others:
        other_key = f"(KEYWORD & ~({' | '.join(map(literal, properties))}))" if properties else "KEYWORD"
        rules.append(f'{name.upper()}_KEY: {other_key} "="')
        values = [json_values.add({}), *map(literal, plain_words({}, root))]
        members.append(f"{name.upper()}_KEY ({' | '.join(values)})")
        marks.append("*")
    body, member_rules = in_order(name, members, marks, separator='", "', closer='""')
    return [f"{name}: {body}", *member_rules, *rules]
