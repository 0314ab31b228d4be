"""The grammar of one tool's arguments, where they are nested elements."""

import re
from typing import Any

from tokenmill.text.formats.layouts import MAX_ELEMENT_DEPTH, ElementArguments, TaggedArguments
from tokenmill.text.formats.parameter_types import kinds_of
from tokenmill.text.grammars.argument_rules import declared_members, has_only, literal, need
from tokenmill.text.grammars.parameters import TagRules, TagWriter
from tokenmill.text.grammars.spellings import Spellings
from tokenmill.text.schemas import Schema

_MAX_FREE_DEPTH = 8  # of the elements in a value that may be anything
_MAX_DECLARED_DEPTH = MAX_ELEMENT_DEPTH // 4  # a schema that refers to itself would never end
_MAX_COUNTED_ITEMS = 256
_KEY = r"[^<>\n \/][^<>\n ]*"  # with a slash or a space, it could pass for a tag of the call itself
_CONTAINERS = {"array", "object"}


class ElementRules(TagRules):
    """Bare text ends at the namespace, and the rest of its closing tag follows."""

    def __init__(self, notation: ElementArguments, spellings: Spellings) -> None:
        super().__init__(TaggedArguments(notation.start_tag, ">", value_end=notation.namespace), (), spellings)
        self.notation = notation

    def shared(self) -> list[str]:
        namespace = self.spellings.of(self.notation.namespace)
        texts = ["SPELT_TEXT"]
        if by_token := self.spellings.from_token(self.notation.namespace):
            texts.append(f"BARE {by_token[1]}")
        rules = [
            self.bare_rule(),
            f"KEY: /{_KEY}/",
            f"SPELT_TEXT: BARE {literal(self.notation.namespace)}",
            'ANY_START: "<" KEY ">"',
            'ANY_END: "</" KEY ">"',
            f"free0: {' | '.join(texts)}",
        ]
        for depth in range(_MAX_FREE_DEPTH):
            rules.append(f"free{depth + 1}: free0 (ANY_START free{depth} ANY_END GAP? {namespace})*")
        return rules

    def writer(self, name: str, schema: Schema) -> TagWriter:
        return _Writer(name, schema, self)


class _Writer(TagWriter):
    def __init__(self, name: str, root: Schema, shared: ElementRules) -> None:
        super().__init__(name, root, shared)
        self._notation = shared.notation

    def _parameters(self, schema: Schema) -> str:
        return self._members(schema, depth=0)

    def _members(self, schema: Schema, depth: int) -> str:
        properties, required, others = declared_members(schema)
        members = [
            self._element(key, value, depth) + ("" if key in required else "?") for key, value in properties.items()
        ]
        if others is not False:
            label = self._other_label(list(properties))
            members.append(f"({label} {self._content(others, None, depth)} GAP?)*")
        return " ".join(members)

    def _element(self, key: str, schema: Any, depth: int) -> str:
        need(re.fullmatch(_KEY, key))
        label = self._spellings.of(f"{self._notation.start_tag}{key}>")
        self.json_values.spend(len(label))  # references can multiply the elements
        return f"({label} {self._content(schema, key, depth)} GAP?)"

    def _content(self, schema: Any, key: str | None, depth: int) -> str:
        """Return the ways to write a value and its closing tag. Without `key`, the model has chosen one."""
        end = literal(f"</{key}>") if key else "ANY_END"
        if schema is True or (isinstance(schema, dict) and has_only(schema, set())):
            return f"free{_MAX_FREE_DEPTH} {end}"
        need(isinstance(schema, dict) and depth < _MAX_DECLARED_DEPTH)
        leaves = self._leaves(schema)
        containers = [(leaf, kind) for leaf in leaves for kind in kinds_of(leaf) & _CONTAINERS]
        if not containers:
            return f"({self._value(schema)}) {end}"
        # An empty element could be any of these, so the reader must have no choice.
        need(len(containers) == 1 and not self._may_be_string(schema))
        [(leaf, kind)] = containers
        inner = self._items(leaf, depth + 1) if kind == "array" else self._members(leaf, depth + 1)
        ways = [f"{inner} {self._closing(key)}"]
        scalars = [each for each in leaves if each is not leaf]
        if other_kinds := sorted(kinds_of(leaf) - _CONTAINERS):
            scalars.append({"type": other_kinds})
        if scalars:
            ways.append(f"({self._value({'anyOf': scalars})}) {end}")
        return f"({' | '.join(ways)})"

    def _items(self, schema: Schema, depth: int) -> str:
        need(has_only(schema, {"type", "items", "minItems", "maxItems"}))
        least = schema.get("minItems", 0)
        most = schema.get("maxItems", _MAX_COUNTED_ITEMS)
        need(type(least) is int and type(most) is int and 0 <= least <= most <= _MAX_COUNTED_ITEMS and most)
        item = self._element(self._notation.item, schema.get("items", True), depth)
        return f"{item}{{{least},{most if 'maxItems' in schema else ''}}}"

    def _closing(self, key: str | None) -> str:
        """The lexer is greedy, so a closing tag is cut into terminals just as the opening ones beside it are."""
        if key:
            return self._spellings.of(self._notation.closing(key))
        before, tail = self._spellings.after_tokens(self._notation.end_tag)
        return f"{before} ({self._ended(f'{literal(tail)} KEY', '>')})"
