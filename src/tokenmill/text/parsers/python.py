"""Reads a call's arguments as Python writes them, and passes them on as JSON."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from tokenmill.text.formats.layouts import PYTHON_KEYWORD
from tokenmill.text.formats.parameter_types import WORDS, ParameterTypes, ValueType
from tokenmill.text.parsers.calls import CallReader
from tokenmill.text.parsers.cursor import Cursor, Read

_KEYWORD_ARGUMENT = re.compile(rf"({PYTHON_KEYWORD})\s*=(.*)", re.DOTALL)
_QUOTES = ('"""', "'''", '"', "'")
_OPENERS = ("(", "[", "{")
_CLOSERS = (")", "]", "}")
_FILE_NAME = "tool_argument"

# Python's parser warns of unknown escapes, such as those of a regular expression, which are the model's business.
warnings.filterwarnings("ignore", module=_FILE_NAME)


def read_python_arguments(calls: CallReader, name: str) -> Read[None]:
    """Each value is sent once it is whole. One without a keyword takes that of its place in the tool's schema."""
    cursor = calls.cursor
    types = ParameterTypes(calls.schema_of(name))
    declared = types.keys
    num_arguments = 0
    goes_on = True
    while goes_on:
        source = (yield from cursor.capture(_pass_argument(cursor, calls.markers))).strip()
        if source:
            key = declared[num_arguments] if num_arguments < len(declared) else str(num_arguments)
            if found := _KEYWORD_ARGUMENT.fullmatch(source):
                key, source = found.groups()
            separator = ", " if num_arguments else "{"
            value = _json_of(source.strip(), types.type_of(key))
            calls.add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: {value}")
            num_arguments += 1
        goes_on = yield from cursor.take(",")
    if num_arguments:
        calls.add_arguments("}")


def _pass_argument(cursor: Cursor, markers: Sequence[str]) -> Read[None]:
    depth = 0
    while found := (yield from cursor.until((*markers, *_QUOTES, *_OPENERS, *_CLOSERS, ","), None)):
        if found in markers or (not depth and found in (*_CLOSERS, ",")):
            return
        yield from cursor.take(found)
        if found in _QUOTES:
            yield from _pass_string(cursor, found)
        elif found in _OPENERS:
            depth += 1
        elif found in _CLOSERS:
            depth -= 1


def _pass_string(cursor: Cursor, quote: str) -> Read[None]:
    while found := (yield from cursor.until(("\\\\", "\\" + quote[0], quote), None)):
        yield from cursor.take(found)
        if found == quote:
            return


def _json_of(source: str, declared: ValueType) -> str:
    """What is no literal, or has no counterpart in JSON, is a string."""
    try:
        value = _value_of(source)
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        if isinstance(value, str) and "string" not in declared.kinds:  # some templates quote every value
            text = declared.json_of(value)
        text.encode()  # an escape may stand for half a character
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
        is_quoted = source.startswith(_QUOTES) and source.endswith(source[0])
        return json.dumps(source[1:-1] if is_quoted else source, ensure_ascii=False)
    return text


def _value_of(source: str) -> Any:
    try:
        return json.loads(source, strict=False)
    except ValueError:
        return ast.literal_eval(_JsonWords().visit(ast.parse(source, _FILE_NAME, mode="eval")))


class _JsonWords(ast.NodeTransformer):
    """Models mix true, false and null into Python's literals."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(WORDS[node.id]) if node.id in WORDS else node
