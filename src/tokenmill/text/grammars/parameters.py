"""The grammar of one tool's arguments, where each is bare text in tags of its own."""

import json
import re

from tokenmill.text.formats.layouts import LABEL, TaggedArguments
from tokenmill.text.formats.parameter_types import WORDS, branches, is_leaf, kind_of, kinds_of, listed_values
from tokenmill.text.grammars.argument_rules import (
    MAX_MIN_LENGTH,
    InexpressibleError,
    JsonValues,
    declared_members,
    has_only,
    literal,
    need,
)
from tokenmill.text.grammars.spellings import Spellings
from tokenmill.text.schemas import Schema

_PLAIN_KEYWORDS = {"type", "minLength"}


class TagRules:
    """Writes the rules of any number of tools, in one format's tags."""

    def __init__(self, tags: TaggedArguments, ends: tuple[str, ...], spellings: Spellings) -> None:
        self.tags = tags
        self.spellings = spellings
        # A value must hold nothing that the reader could take for its end.
        value_ends = [re.escape(tags.value_end), f"\\n{re.escape(tags.key_start)}"]
        if len(ends) > 1:
            value_ends.append(f"\\n{re.escape(ends[0])}[^<]*{re.escape(ends[1])}")
        self.value_end = "|".join(value_ends).replace("/", "\\/").replace("\\ ", " ")

    def shared(self) -> list[str]:
        rules = [self.bare_rule(), f"KEY: /{self.tags.key_character}+/"]
        if self.tags.type_tags:
            # Any name will do, since the reader lets none overrule the schema.
            start, end = map(self.spellings.of, self.tags.type_tags)
            rules.append(f"stated_type: {start} /{LABEL}+/ {end} GAP?")
        return rules

    def bare_rule(self) -> str:
        return f"BARE: /(?s:.*)/ & ~/(?s:.*)({self.value_end})(?s:.*)/"

    def writer(self, name: str, schema: Schema) -> "TagWriter":
        return TagWriter(name, schema, self)

    def of_tool(self, name: str, schema: Schema) -> tuple[list[str], dict[str, Schema]]:
        """Return the rules of `name` and the schemas that they refer to. Where tags will not do, it is JSON."""
        writer = self.writer(name, schema)
        try:
            return writer.rules(), writer.json_values.schemas
        except InexpressibleError:
            return [f"{name}: @{name}_json GAP?"], {f"{name}_json": schema}


def plain_words(schema: Schema, root: Schema) -> list[str]:
    """Return the ways to write true, false and null, as far as a schema allows them without conditions."""
    parts = branches(schema, root)
    if not all(is_leaf(part) or _merely_leads_on(part) for part in parts):
        return []
    return [word for part in parts if is_leaf(part) for word in _words(part)]


class TagWriter:
    """Writes the rules of one tool."""

    def __init__(self, name: str, root: Schema, shared: TagRules) -> None:
        self._name = name
        self._root = root
        self._tags = shared.tags
        self._spellings = shared.spellings
        self._value_end = shared.value_end
        self._padding = literal(shared.tags.padding)
        self._terminals: dict[str, str] = {}  # the name of each, by its body
        self.json_values = JsonValues(name, root)

    def rules(self) -> list[str]:
        leaves = self._leaves(self._root)
        need(len(leaves) == 1 and leaves[0].get("type") == "object")
        parameters = self._parameters(leaves[0])
        terminals = [f"{name}: {body}" for body, name in self._terminals.items()]
        return [f"{self._name}: {parameters or literal('')}", *terminals]

    def _parameters(self, arguments: Schema) -> str:
        tags = self._tags
        properties, required, others = declared_members(arguments)
        need(isinstance(others, bool))
        parameters = []
        for key, schema in properties.items():
            need(re.fullmatch(f"{tags.key_character}+", key) and isinstance(schema, dict))
            label = self._spellings.of(tags.key_start + key + tags.key_end)
            value = self._marked_value(schema) if tags.json_start else self._opened(self._value(schema))
            parameter = f"({label} ({value}) GAP?)"
            parameters.append(parameter if key in required else f"{parameter}?")
        if others:
            value = self._marked_value({}) if tags.json_start else self._opened(self._closed("BARE"))
            parameters.append(f"({self._other_label(list(properties))} ({value}) GAP?)*")
        return " ".join(parameters)

    def _other_label(self, declared: list[str]) -> str:
        tags = self._tags
        key = f"(KEY & ~({' | '.join(map(literal, declared))}))" if declared else "KEY"
        # Where it can be, the label is one terminal, as those of the declared keys are. Or theirs would always win.
        before, tail = self._spellings.after_tokens(tags.key_start)
        return f"{before} ({self._ended(f'{literal(tail)} {key}', tags.key_end)})"

    def _value(self, schema: Schema) -> str:
        """Return the ways to write a value and its closing tag."""
        if not self._may_be_string(schema):
            return " | ".join([self._json(schema), *self._one_of(plain_words(schema, self._root))])
        leaves = self._leaves(schema)
        open_strings = [leaf for leaf in leaves if "string" in kinds_of(leaf) and not listed_values(leaf)]
        if open_strings:
            return self._open_text(leaves, open_strings)
        texts = [text for leaf in leaves if "string" in kinds_of(leaf) for text in self._listed_texts(leaf)]
        others = [leaf for leaf in leaves if "string" not in kinds_of(leaf)]
        texts += [word for leaf in others for word in _words(leaf)]
        return " | ".join(self._one_of(texts) + ([self._json({"anyOf": others})] if others else []))

    def _marked_value(self, schema: Schema) -> str:
        """The same with its opening, in a format where that tells a string from any other value."""
        if not self._may_be_string(schema):
            return self._opened(self._json(schema), self._tags.json_start)
        strings = []
        others = []
        for leaf in self._leaves(schema):
            other_kinds = sorted(kinds_of(leaf) - {"string"})
            if "string" in kinds_of(leaf):
                strings.append(leaf | {"type": "string"})
            if other_kinds:
                need(not listed_values(leaf) or "string" not in kinds_of(leaf))
                others.append(leaf | {"type": other_kinds})
        ways = [self._opened(self._value({"anyOf": strings}))]
        if others:
            ways.append(self._opened(self._json({"anyOf": others}), self._tags.json_start))
        return " | ".join(ways)

    def _may_be_string(self, schema: Schema) -> bool:
        return any("string" in kinds_of(part) for part in branches(schema, self._root) if is_leaf(part))

    def _open_text(self, leaves: list[Schema], open_strings: list[Schema]) -> str:
        """Text that looks like another of the value's kinds is read as that, so any value of that kind must do."""
        texts = []
        for leaf in leaves:
            if listed_values(leaf):
                need(kinds_of(leaf) <= {"string", "null"})
                texts += self._listed_texts(leaf)
            else:
                need(has_only(leaf, _PLAIN_KEYWORDS))
                texts += _words(leaf)
        lengths = [leaf.get("minLength", 0) for leaf in open_strings]
        need(all(type(length) is int and 0 <= length <= MAX_MIN_LENGTH for length in lengths))
        if not min(lengths):
            return self._closed("BARE")
        alternatives = " | ".join([f"/(?s:.){{{min(lengths)},}}/", *map(literal, texts)])
        return self._closed(f"(({self._padding} ({alternatives}) {self._padding}) & BARE)")

    def _leaves(self, schema: Schema) -> list[Schema]:
        """Return schemas of which a value must fit just one."""
        parts = branches(schema, self._root)
        need(all(is_leaf(part) or _merely_leads_on(part) for part in parts))
        return list(filter(is_leaf, parts))

    def _json(self, schema: Schema) -> str:
        value = self.json_values.add(schema)
        if self._tags.padding:
            value = f"{self._padding} {value} {self._padding}"
        return f"{value} {self._spellings.of(self._tags.value_end)}"

    def _one_of(self, texts: list[str]) -> list[str]:
        """Return one way to write any of these texts, if there are any."""
        alternatives = " | ".join(map(literal, texts))
        return [self._closed(f"{self._padding} ({alternatives}) {self._padding}")] if texts else []

    def _listed_texts(self, leaf: Schema) -> list[str]:
        need(has_only(leaf, {"type", "enum"}) or has_only(leaf, {"type", "const"}))
        values = [value for value in listed_values(leaf) if kind_of(value) in kinds_of(leaf)]
        texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]
        need(texts and not any(re.search(self._value_end, f"\n{text}") for text in texts))
        return texts + ["None"] * (None in values)

    def _opened(self, value: str, start: str = "") -> str:
        start = start or self._tags.value_start
        stated_type = "stated_type? " if self._tags.type_tags else ""
        return f"GAP? {stated_type}{self._spellings.of(start)} ({value})" if start else value

    def _closed(self, text: str) -> str:
        return self._ended(text, self._tags.value_end)

    def _ended(self, text: str, end: str) -> str:
        ways = [self._terminal(f"{text} {literal(end)}")]
        if by_token := self._spellings.from_token(end):
            head, rest = by_token
            ways.append(f"{self._terminal(f'{text} {literal(head)}')} {rest}")
        return " | ".join(ways)

    def _terminal(self, body: str) -> str:
        if body not in self._terminals:
            self.json_values.spend(len(body))
            self._terminals[body] = f"{self._name.upper()}_{len(self._terminals)}"
        return self._terminals[body]


def _merely_leads_on(schema: Schema) -> bool:
    is_local_reference = has_only(schema, {"$ref"}) and str(schema.get("$ref")).startswith("#")
    return is_local_reference or has_only(schema, {"anyOf"}) or has_only(schema, {"oneOf"})


def _words(leaf: Schema) -> list[str]:
    """Return the ways to write true, false and null, for a schema that allows them without conditions."""
    kinds = kinds_of(leaf) if has_only(leaf, _PLAIN_KEYWORDS) else ()
    return [word for word, value in WORDS.items() if kind_of(value) in kinds]
