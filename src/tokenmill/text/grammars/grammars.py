"""Checks structured-output constraints, and turns them into the grammars that the engine follows."""

import functools
import json
import re
from typing import Any

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log import warn_once
from tokenmill.core.structured_outputs import StructuredOutputsParams
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.grammars import compiler
from tokenmill.text.grammars.calls import ANSWER, OptionalCalls, call_grammar
from tokenmill.text.grammars.enforceable import enforceable
from tokenmill.text.grammars.harmony import reply_grammar
from tokenmill.text.grammars.structural_tags import Part, tag_grammar
from tokenmill.text.helper_processes import HelperLostError, HelperProcesses
from tokenmill.text.schemas import Schema
from tokenmill.text.tokens.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20
_PARAM = "structured_outputs"
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMPACT_OR_TIGHT = _COMPACT | {"item_separator": ", ?", "key_separator": ": ?"}  # gpt-oss writes no spaces

GivenPart = tuple[str, str, Any, Any]  # a Part before its schema is rewritten, with the options for its JSON

# llguidance words its errors for its own users. The first of these that matches says it for ours.
_PLAIN_ERRORS = [
    (r"(?s).*regex parse error:.*\nerror: ([^\n]*).*", r"a regular expression has this fault: \1"),
    (r"(?s).*lookarounds not supported.*", "a regular expression has an anchor or a word boundary in its middle"),
    (r"(?s).*Resource '(.*)' is not present.*", r"it refers to \1, but only references within the schema work"),
    (r"(?s).*Failed to convert the grammar from GBNF to Lark: (.*)", r"it is neither Lark nor GBNF: \1"),
    (r"(?s).*(fuel|too (large|big|many)|limit).*", "it is too large to follow"),
    (r"(?s).*circular references with sibling keys.*", "a $ref that leads back to itself has other keywords beside it"),
    (r"(?s).*(guidance|lenient|lexe[mr]|earley|serde|panic|Some\().*", "it uses something that no grammar can express"),
]


class Grammars:
    """Any number of threads may compile at once."""

    def __init__(self, compact_json: bool) -> None:
        self._compact_json = compact_json
        self._compilers = HelperProcesses(compiler.__file__)
        self._compile_cached = functools.lru_cache(maxsize=128)(self._compile_line)

    def compile(self, params: StructuredOutputsParams | None, calls: OptionalCalls | None, tokenizer: Tokenizer) -> str:
        """With `calls`, the reply is either tool calls or what `params` describe."""
        if calls is None:
            return self._compile_parts([], params, tokenizer)
        text, call_schemas = call_grammar(calls, tokenizer, has_answer=params is not None)
        return self._compile_parts(_reply_parts(text, call_schemas, _COMPACT), params, tokenizer)

    def compile_harmony(
        self,
        params: StructuredOutputsParams | None,
        calls: OptionalCalls | None,
        tokenizer: Tokenizer,
        state: ReasoningState,
    ) -> str:
        """The same for a reply in harmony, with its reasoning, after a prompt that ends in this state."""
        text, call_schemas = reply_grammar(state, calls, tokenizer, has_answer=params is not None)
        return self._compile_parts(_reply_parts(text, call_schemas, _COMPACT_OR_TIGHT), params, tokenizer)

    def close(self) -> None:
        self._compilers.close()

    def _compile_parts(
        self, parts: list[GivenPart], params: StructuredOutputsParams | None, tokenizer: Tokenizer
    ) -> str:
        if params and params.structural_tag is not None:
            text, tagged = tag_grammar(_checked_tag(params.structural_tag), tokenizer)
            options = _json_options(params, self._compact_json)
            parts += [(ANSWER, "lark", text, None), *((*part, options) for part in tagged)]
        elif params:
            parts.append((ANSWER, *_checked_constraint(params), _json_options(params, self._compact_json)))
        try:
            line = json.dumps(parts)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"The schema is not plain JSON: {error}", _PARAM) from None
        if len(line) > MAX_GRAMMAR_CHARACTERS:
            raise checks.refuse(_PARAM, f"at most {MAX_GRAMMAR_CHARACTERS} characters long", len(line))
        return self._compile_cached(line)

    def _compile_line(self, line: str) -> str:
        parts: list[Part] = [
            (name, kind, _for_compiler(constraint, options) if kind == "json" else constraint)
            for name, kind, constraint, options in json.loads(line)
        ]
        try:
            result = self._compilers.ask(json.dumps(parts))
        except HelperLostError as lost:
            is_slow = lost.ran_out_of_time
            cause = f"takes over {compiler.TIME_LIMIT_S} s to compile" if is_slow else "is too deep to compile"
            raise InvalidRequestError(f"The grammar {cause}. Simplify it.", _PARAM) from None
        if "error" in result:
            raise _not_valid(_in_plain_words(result["error"][:2000]))
        return result["grammar"]


def _reply_parts(text: str, call_schemas: dict[str, Schema], options: dict[str, Any]) -> list[GivenPart]:
    return [("reply", "lark", text, None), *((name, "json", schema, options) for name, schema in call_schemas.items())]


def _checked_tag(tag: Any) -> str:
    if not isinstance(tag, str):
        raise checks.refuse("structural_tag", "JSON text", tag)
    if len(tag) > MAX_GRAMMAR_CHARACTERS:
        raise checks.refuse("structural_tag", f"at most {MAX_GRAMMAR_CHARACTERS} characters long", len(tag))
    return tag


def _checked_constraint(params: StructuredOutputsParams) -> tuple[str, Any]:
    """Return the kind of constraint and its value, as the compiler takes them."""
    kind, constraint = params.constraint()
    if kind == "json_object":
        return "json", {"type": "object"}
    if kind == "json":
        if hasattr(constraint, "model_json_schema"):
            constraint = constraint.model_json_schema()
        if not isinstance(constraint, dict | str):
            raise checks.refuse("json", "a JSON schema, as a dict, as text or as a pydantic model", constraint)
    elif kind == "choice":
        constraint = checks.items("choice", constraint, "strings")
        if not constraint or not all(isinstance(choice, str) for choice in constraint):
            raise checks.refuse("choice", "a list of at least one string", constraint)
    elif not isinstance(constraint, str) or not constraint:
        raise checks.refuse(kind, "a string that is not empty", constraint)
    return kind, constraint


def _json_options(params: StructuredOutputsParams, compact_json: bool) -> dict[str, Any]:
    if params.whitespace_pattern:
        return {"whitespace_pattern": params.whitespace_pattern}
    if compact_json or params.disable_any_whitespace or params.whitespace_pattern == "":
        return _COMPACT
    return {}


def _for_compiler(given: Schema | str, options: dict[str, Any]) -> Schema:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
        if not isinstance(schema, dict):
            raise ValueError("it must be a JSON object")
        schema, unenforced = enforceable(schema)
    except ValueError as error:
        raise _not_valid(str(error)) from None
    except RecursionError:
        raise _not_valid("it is nested too deeply") from None
    for keyword in sorted(unenforced):
        warn_once(f"A schema uses {keyword} in a way that a grammar cannot enforce, so replies may not satisfy it.")
    own_options = schema.get("x-guidance")
    return schema | {"x-guidance": options | (own_options if isinstance(own_options, dict) else {})}


def _in_plain_words(error: str) -> str:
    for pattern, replacement in _PLAIN_ERRORS:
        if found := re.fullmatch(pattern, error):
            return found.expand(replacement)
    first_line = error.partition("\n")[0]
    return re.sub(r"^at (\d+)\((\d+)\)", r"at line \1, column \2", first_line)


def _not_valid(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"The schema or grammar is not valid: {reason[:500].rstrip('.')}.", _PARAM)
