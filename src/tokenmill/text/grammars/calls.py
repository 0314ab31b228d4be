"""The grammar of a reply that may call tools in the model's own format, or answer instead."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenmill.text.formats.layouts import (
    CallId,
    ElementArguments,
    GemmaArguments,
    Layout,
    Lenient,
    Piece,
    Slot,
    TaggedArguments,
)
from tokenmill.text.formats.tool_formats import ToolFormat
from tokenmill.text.grammars.argument_rules import json_rules
from tokenmill.text.grammars.elements import ElementRules
from tokenmill.text.grammars.gemma import gemma_rules, shared_gemma_rules
from tokenmill.text.grammars.parameters import TagRules
from tokenmill.text.grammars.python import PYTHON_RULES, python_rules
from tokenmill.text.grammars.spellings import Spellings
from tokenmill.text.schemas import Schema, rebased
from tokenmill.text.tokens.tokenizer import Tokenizer

ANSWER = "answer"  # the name of the grammar for a reply without calls
_CALLS = "calls"
_CALL_KEYS = '"(name|type|id|arguments|parameters)"'

# Given a name and a schema, it returns the rules of that name, and the schemas that they refer to.
WriteRules = Callable[[str, Schema], tuple[list[str], dict[str, Schema]]]


@dataclass(frozen=True)
class OptionalCalls:
    format: ToolFormat
    arguments: dict[str, Schema]  # by the tool's name. Without any, calls are ruled out
    allows_several: bool
    is_forced: bool = False  # in harmony only. Elsewhere, bare JSON takes the place of the answer


def call_schema(arguments: dict[str, Schema], arguments_key: str) -> Schema:
    """Return the schema of one call that is written as a JSON object."""
    calls = []
    definitions = {}
    for index, (name, schema) in enumerate(arguments.items()):
        reference = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = rebased(schema, reference)
        properties = {"name": {"const": name}, arguments_key: {"$ref": reference}}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    return {"anyOf": calls, "$defs": definitions}


def call_grammar(calls: OptionalCalls, tokenizer: Tokenizer, has_answer: bool) -> tuple[str, dict[str, Schema]]:
    """Return a grammar in Lark, and the schemas that it refers to. Without an answer's grammar, text is free."""
    if not calls.arguments:  # free text rules out calls too, since no regular expression matches their token
        reply = f"@{ANSWER}" if has_answer else "/(?s:.*)/"
        return f"start: {reply}", {}
    writer = _Writer(calls, tokenizer)
    rules = writer.call_rules() + (writer.answer_or_calls() if has_answer else writer.text_and_calls())
    return "\n".join(rules), writer.schemas


class _Writer:
    def __init__(self, calls: OptionalCalls, tokenizer: Tokenizer) -> None:
        self._calls = calls
        self._format = calls.format
        markers = calls.format.markers
        self._marker_ids = {text: tokenizer.added_ids[text] for text in markers if text in tokenizer.added_ids}
        self._spellings = Spellings(self._marker_ids, calls.format.is_reserved)
        self._argument_rules: dict[str, None] = {}  # as an ordered set, since layouts share them
        self.schemas: dict[str, Schema] = {}

    def call_rules(self) -> list[str]:
        """Return the rules of `group`, which is all that follows one start marker."""
        groups = []
        rules = ["GAP: /[ \\n]{1,2}/", "marker: " + " | ".join(map(self._piece, self._format.start_markers))]
        for index, layout in enumerate(self._format.layouts):
            call = f"call{index}"
            rules.append(f"{call}: {self._call(layout)}")
            has_more = self._calls.allows_several and layout.between is not None
            more = f"({self._pieces(layout.between or ())} {call})*" if has_more else ""
            groups.append(f"{self._pieces(layout.opening)} {call} {more} {self._pieces(layout.closing)}")
        return [*rules, *self._argument_rules, "group: " + " | ".join(groups)]

    def answer_or_calls(self) -> list[str]:
        first = "marker? group" if self._format.may_start_bare else "marker group"
        more = "(GAP? marker group)*" if self._calls.allows_several else ""
        return [f"start: @{ANSWER} | {first} {more}"]

    def text_and_calls(self) -> list[str]:
        markers = self._format.start_markers
        rules = ["TEXT: /(?s:.*)/", "SPELT: " + " | ".join(map(json.dumps, markers))]
        # Where calls need no marker, the parser would take text after one for the next.
        more = "(GAP? marker group)*" if self._format.may_start_bare else "(lead group)* TEXT"
        more = more if self._calls.allows_several else ""
        rules += [f"rest: {more}", *self._lead_rules("lead", "TEXT")]
        if not self._format.may_start_bare:
            return [*rules, "start: TEXT | lead group rest"]
        rules += self._lead_rules("first_lead", "PROSE")
        return [*rules, *self._bare_rules(), "start: PROSE | first_lead group rest | bare_group rest | look_alike"]

    def _bare_rules(self) -> list[str]:
        """A reply that opens like a call must be one. Any other JSON is text, and so is any other list."""
        layout = self._format.layouts[0]
        if layout.arguments is Slot.JSON_CALL:
            call_opening = _CALL_KEYS
            look_alike = '"[" GAP? "{" NO_CALL | "[" NO_OBJECT' if layout.opening else '"{" NO_CALL'
        else:
            names = "|".join(re.sub(r"\W", ".", name) for name in self._calls.arguments)
            call_opening = f"({names})\\s*\\("
            look_alike = '"[" NO_CALL'
        bracket = "\\[" if layout.opening else "{"
        gap = "GAP?" if layout.opening else ""
        return [
            f"PROSE: /\\s*([^{bracket}\\s](?s:.*))?/",
            "NO_OBJECT: /\\s*([^{\\s](?s:.*))?/",
            f"NO_CALL: TEXT & ~/\\s*{call_opening}(?s:.*)/",
            f"bare_group: {gap} group",
            f"look_alike: {gap} ({look_alike})",
        ]

    def _lead_rules(self, name: str, text: str) -> list[str]:
        """Text up to a start marker, which a model may write as its token or, unless it is reserved, spell out."""
        rules = [f"spelt_{name}[lazy]: {text} SPELT"]
        alternatives: list[str] = []
        for head, rest in filter(None, map(self._spellings.from_token, self._format.start_markers)):
            terminal = f"{name.upper()}{len(alternatives)}"
            rules.append(f"{terminal}: {text} {json.dumps(head)}")
            alternatives.append(f"{terminal} {rest}")
        if not (self._format.is_reserved and alternatives):
            alternatives.insert(0, f"spelt_{name}")
        return [*rules, f"{name}: " + " | ".join(alternatives)]

    def _call(self, layout: Layout) -> str:
        if layout.arguments is Slot.JSON_CALL:
            return self._json_call(layout.call, layout.arguments_key)
        shared_rules, write_rules = self._notation(layout)
        self._argument_rules |= dict.fromkeys(shared_rules)
        alternatives = []
        for index, (name, schema) in enumerate(self._calls.arguments.items()):
            tool = f"tool{index}"
            rules, schemas = write_rules(tool, schema)
            self._argument_rules |= dict.fromkeys(rules)
            self.schemas |= schemas
            alternatives.append(self._pieces(layout.call, {Slot.NAME: json.dumps(name), layout.arguments: tool}))
        if layout.may_be_json:
            pieces = (*layout.before_name, Slot.JSON_CALL, *layout.after_arguments)
            alternatives.append(self._json_call(pieces, layout.arguments_key))
        return " | ".join(alternatives)

    def _json_call(self, pieces: tuple[Piece, ...], arguments_key: str) -> str:
        self.schemas[_CALLS] = call_schema(self._calls.arguments, arguments_key)
        return self._pieces(pieces, {Slot.JSON_CALL: f"@{_CALLS}"})

    def _notation(self, layout: Layout) -> tuple[list[str], WriteRules]:
        """Return the rules that all tools share, and what writes those of one."""
        arguments = layout.arguments
        if isinstance(arguments, TaggedArguments):
            tag_rules = TagRules(arguments, layout.ends, self._spellings)
            return tag_rules.shared(), tag_rules.of_tool
        if isinstance(arguments, ElementArguments):
            element_rules = ElementRules(arguments, self._spellings)
            return element_rules.shared(), element_rules.of_tool
        if isinstance(arguments, GemmaArguments):
            quote = arguments.quote
            return shared_gemma_rules(quote), partial(gemma_rules, quote=quote, quote_id=self._marker_ids.get(quote))
        if arguments is Slot.PYTHON_ARGUMENTS:
            return list(PYTHON_RULES), python_rules
        return [], json_rules

    def _pieces(self, pieces: tuple[Piece, ...], fillings: dict[Piece, str] | None = None) -> str:
        return " ".join((fillings or {}).get(piece) or self._piece(piece) for piece in pieces)

    def _piece(self, piece: Piece) -> str:
        if isinstance(piece, CallId):
            return f"{self._spellings.of(piece.marker)} /[0-9]{{1,4}}/" if piece.is_usual else ""
        text = piece.usual if isinstance(piece, Lenient) else piece
        assert isinstance(text, str)
        if text.isspace():
            return "GAP?"
        return self._spellings.of(text) if text else ""
