"""The grammar of one tool's arguments, where each is bare text in tags of its own."""

import json
import re

from tokenmill.text.argument_rules import (
    MAX_MIN_LENGTH,
    MAX_PARAMETERS,
    OBJECT_KEYWORDS,
    InexpressibleError,
    JsonValues,
    has_only,
    literal,
    need,
)
from tokenmill.text.parameter_reader import CALL_END, FUNCTION_END, LABEL_CHARACTER, PARAMETER, PARAMETER_END
from tokenmill.text.parameter_types import WORDS, branches, is_leaf, kind_of, kinds_of, listed_values
from tokenmill.text.schemas import Schema

# A value must hold nothing that the reader could take for its end.
_VALUE_END = f"{PARAMETER_END}|\\n{PARAMETER}|\\n{FUNCTION_END}[^<]*{CALL_END}".replace("/", "\\/")
SHARED_RULES = (f"BARE: /(?s:.*)/ & ~/(?s:.*)({_VALUE_END})(?s:.*)/", f"KEY: /{LABEL_CHARACTER}+/")

_END = json.dumps(PARAMETER_END)
_PLAIN_KEYWORDS = {"type", "minLength"}


def parameter_rules(name: str, schema: Schema) -> tuple[list[str], dict[str, Schema]]:
    """Return the rules of `name` and the schemas that they refer to. Where tags will not do, it is a JSON object."""
    writer = _Writer(name, schema)
    try:
        return writer.rules(), writer.json_values.schemas
    except InexpressibleError:
        return [f"{name}: @{name}_json GAP?"], {f"{name}_json": schema}


class _Writer:
    def __init__(self, name: str, root: Schema) -> None:
        self._name = name
        self._root = root
        self._terminals: list[str] = []
        self.json_values = JsonValues(name, root)

    def rules(self) -> list[str]:
        leaves = self._leaves(self._root)
        need(len(leaves) == 1 and has_only(leaves[0], OBJECT_KEYWORDS) and leaves[0].get("type") == "object")
        properties = leaves[0].get("properties", {})
        required = leaves[0].get("required", [])
        others = leaves[0].get("additionalProperties", True)
        need(isinstance(properties, dict) and len(properties) <= MAX_PARAMETERS and isinstance(others, bool))
        need(isinstance(required, list) and all(isinstance(key, str) and key in properties for key in required))
        parameters = []
        for key, schema in properties.items():
            need(re.fullmatch(f"{LABEL_CHARACTER}+", key) and isinstance(schema, dict))
            parameter = f"({literal(f'{PARAMETER}{key}>')} ({self._value(schema)}) GAP?)"
            parameters.append(parameter if key in required else f"{parameter}?")
        if others:
            key = f"(KEY & ~({' | '.join(map(literal, properties))}))" if properties else "KEY"
            opening = self._terminal(f'{literal(PARAMETER)} {key} ">"')
            parameters.append(f"({opening} {self._terminal(f'BARE {_END}')} GAP?)*")
        return [f"{self._name}: {' '.join(parameters) or literal('')}", *self._terminals]

    def _value(self, schema: Schema) -> str:
        """Return the ways to write a value and its closing tag."""
        parts = branches(schema, self._root)
        if not any("string" in kinds_of(part) for part in parts if is_leaf(part)):
            is_plain = all(map(_merely_leads_on, (part for part in parts if not is_leaf(part))))
            words = [word for part in parts if is_plain and is_leaf(part) for word in _words(part)]
            return " | ".join([self._json(schema), *self._one_of(words)])
        leaves = self._leaves(schema)
        open_strings = [leaf for leaf in leaves if "string" in kinds_of(leaf) and not listed_values(leaf)]
        if open_strings:
            return self._open_text(leaves, open_strings)
        texts = [text for leaf in leaves if "string" in kinds_of(leaf) for text in _listed_texts(leaf)]
        others = [leaf for leaf in leaves if "string" not in kinds_of(leaf)]
        texts += [word for leaf in others for word in _words(leaf)]
        return " | ".join(self._one_of(texts) + ([self._json({"anyOf": others})] if others else []))

    def _open_text(self, leaves: list[Schema], open_strings: list[Schema]) -> str:
        """Text that looks like another of the value's kinds is read as that, so any value of that kind must do."""
        texts = []
        for leaf in leaves:
            if listed_values(leaf):
                need(kinds_of(leaf) <= {"string", "null"})
                texts += _listed_texts(leaf)
            else:
                need(has_only(leaf, _PLAIN_KEYWORDS))
                texts += _words(leaf)
        lengths = [leaf.get("minLength", 0) for leaf in open_strings]
        need(all(type(length) is int and 0 <= length <= MAX_MIN_LENGTH for length in lengths))
        if not min(lengths):
            return self._terminal(f"BARE {_END}")
        alternatives = " | ".join([f"/(?s:.){{{min(lengths)},}}/", *map(literal, texts)])
        return self._terminal(f'(("\\n" ({alternatives}) "\\n") & BARE) {_END}')

    def _leaves(self, schema: Schema) -> list[Schema]:
        """Return schemas of which a value must fit just one."""
        parts = branches(schema, self._root)
        need(all(is_leaf(part) or _merely_leads_on(part) for part in parts))
        return list(filter(is_leaf, parts))

    def _json(self, schema: Schema) -> str:
        return f'"\\n" {self.json_values.add(schema)} "\\n" {_END}'

    def _one_of(self, texts: list[str]) -> list[str]:
        """Return one terminal for all these texts, if there are any."""
        alternatives = " | ".join(map(literal, texts))
        return [self._terminal(f'"\\n" ({alternatives}) "\\n" {_END}')] if texts else []

    def _terminal(self, body: str) -> str:
        self.json_values.spend(len(body))
        name = f"{self._name.upper()}_{len(self._terminals)}"
        self._terminals.append(f"{name}: {body}")
        return name


def _merely_leads_on(schema: Schema) -> bool:
    is_local_reference = has_only(schema, {"$ref"}) and str(schema.get("$ref")).startswith("#")
    return is_local_reference or has_only(schema, {"anyOf"}) or has_only(schema, {"oneOf"})


def _words(leaf: Schema) -> list[str]:
    """Return the ways to write true, false and null, for a schema that allows them without conditions."""
    kinds = kinds_of(leaf) if has_only(leaf, _PLAIN_KEYWORDS) else ()
    return [word for word, value in WORDS.items() if kind_of(value) in kinds]


def _listed_texts(leaf: Schema) -> list[str]:
    need(has_only(leaf, {"type", "enum"}) or has_only(leaf, {"type", "const"}))
    values = [value for value in listed_values(leaf) if kind_of(value) in kinds_of(leaf)]
    texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]
    need(texts and not any(re.search(_VALUE_END, f"\n{text}") for text in texts))
    return texts + ["None"] * (None in values)
