"""The grammar of a reply that may call tools in the model's own format, or answer instead."""

import json
from dataclasses import dataclass

from tokenmill.text.gemma.grammar import GEMMA_RULES, gemma_rules
from tokenmill.text.gemma.reader import QUOTE
from tokenmill.text.parameter_grammar import SHARED_RULES, parameter_rules
from tokenmill.text.schemas import Schema, rebased
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tool_formats import ARGUMENTS, GEMMA_ARGUMENTS, JSON_CALL, NAME, PARAMETERS, ToolFormat

ANSWER = "answer"  # the name of the grammar for a reply without calls
_CALLS = "calls"
_CALL_KEYS = '"(name|type|id|arguments|parameters)"'
_SHARED_RULES = {ARGUMENTS: (), PARAMETERS: SHARED_RULES, GEMMA_ARGUMENTS: GEMMA_RULES}  # by the kind of arguments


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
        self._parameter_rules: list[str] = []
        self.schemas: dict[str, Schema] = {}

    def call_rules(self) -> list[str]:
        """Return the rules of `group`, which is all that follows one start marker."""
        groups = []
        rules = ["GAP: /[ \\n]{1,2}/", "marker: " + " | ".join(map(self._piece, self._format.start_markers))]
        for index, layout in enumerate(self._format.layouts):
            call = f"call{index}"
            rules.append(f"{call}: {self._call(layout.call, layout.arguments_key)}")
            has_more = self._calls.allows_several and layout.between is not None
            more = f"({self._pieces(layout.between or ())} {call})*" if has_more else ""
            groups.append(f"{self._pieces(layout.opening)} {call} {more} {self._pieces(layout.closing)}")
        return [*rules, *self._parameter_rules, "group: " + " | ".join(groups)]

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
        # A reply that opens like a call must be one. Any other JSON is text.
        return [
            *rules,
            "PROSE: /\\s*([^{\\s](?s:.*))?/",
            f"NO_CALL: TEXT & ~/\\s*{_CALL_KEYS}(?s:.*)/",
            *self._lead_rules("first_lead", "PROSE"),
            'start: PROSE | first_lead group rest | group rest | "{" NO_CALL',
        ]

    def _lead_rules(self, name: str, text: str) -> list[str]:
        """Text up to a start marker, which a model may write as its token or, unless it is reserved, spell out."""
        marker_ids = [self._marker_ids[each] for each in self._format.start_markers if each in self._marker_ids]
        alternatives = [f"{text} <[{token_id}]>" for token_id in marker_ids]
        if not (self._format.is_reserved and marker_ids):
            alternatives.insert(0, f"spelt_{name}")
        return [f"spelt_{name}[lazy]: {text} SPELT", f"{name}: " + " | ".join(alternatives)]

    def _call(self, pieces: tuple[str, ...], arguments_key: str) -> str:
        if JSON_CALL in pieces:
            self.schemas[_CALLS] = call_schema(self._calls.arguments, arguments_key)
            return self._pieces(pieces, {JSON_CALL: f"@{_CALLS}"})
        [kind] = [piece for piece in pieces if piece in _SHARED_RULES]
        self._parameter_rules += _SHARED_RULES[kind]
        alternatives = []
        for index, (name, schema) in enumerate(self._calls.arguments.items()):
            arguments = self._arguments(kind, f"tool{index}", schema)
            alternatives.append(self._pieces(pieces, {NAME: json.dumps(name), kind: arguments}))
        return " | ".join(alternatives)

    def _arguments(self, kind: str, tool: str, schema: Schema) -> str:
        if kind == ARGUMENTS:
            self.schemas[tool] = schema
            return f"@{tool}"
        if kind == PARAMETERS:
            rules, schemas = parameter_rules(tool, schema)
        else:
            rules, schemas = gemma_rules(tool, schema, self._marker_ids.get(QUOTE))
        self._parameter_rules += rules
        self.schemas |= schemas
        return tool

    def _pieces(self, pieces: tuple[str, ...], fillings: dict[str, str] | None = None) -> str:
        return " ".join((fillings or {}).get(piece) or self._piece(piece) for piece in pieces)

    def _piece(self, piece: str) -> str:
        if piece.isspace():
            return "GAP?"
        if piece not in self._marker_ids:
            return json.dumps(piece)
        token = f"<[{self._marker_ids[piece]}]>"
        return token if self._format.is_reserved else f"({json.dumps(piece)} | {token})"
