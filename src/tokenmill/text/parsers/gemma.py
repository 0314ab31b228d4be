"""Reads the arguments of Gemma's tool calls, which have bare keys and unescaped strings, and passes them on as JSON."""

import json
import re

from tokenmill.text.formats.layouts import GEMMA_KEY_CHARACTER
from tokenmill.text.formats.parameter_types import ValueType
from tokenmill.text.parsers.calls import CallReader
from tokenmill.text.parsers.cursor import Read
from tokenmill.text.parsers.spelt_markers import unmask

_KEY = re.compile(f"{GEMMA_KEY_CHARACTER}*")
_GAP = re.compile(r"[\s,]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")  # of any size, as in JSON
_CLOSER_OF = {"{": "}", "[": "]"}
_BARE_VALUE = ValueType(frozenset({"string", "number", "integer", "boolean", "null"}))


def read_gemma_arguments(calls: CallReader, quote: str, ends: tuple[str, ...]) -> Read[None]:
    """Any of `ends` closes what the model has left open."""
    if (yield from calls.cursor.take("{")):
        yield from _Arguments(calls, quote, ends).read()


class _Arguments:
    """Whatever the model leaves out, the result is a JSON object. JSON itself may stand for any key or value."""

    def __init__(self, calls: CallReader, quote: str, ends: tuple[str, ...]) -> None:
        self._quote = quote
        self._ends = ends
        self._cursor = calls.cursor
        self._emit = calls.add_arguments
        self._closers: list[str] = []  # of the objects and arrays that are open
        self._separator = ""  # before the next member

    def read(self) -> Read[None]:
        cursor = self._cursor
        self._open("{")
        while self._closers:
            yield from cursor.span(_GAP)
            cursor.release()
            is_over = not (yield from cursor.peek()) or (yield from cursor.sees(*self._ends))
            if is_over or (yield from cursor.take("}", "]")):
                self._emit(self._closers.pop())
                self._separator = ", "
            else:
                yield from self._member()

    def _open(self, bracket: str) -> None:
        self._emit(bracket)
        self._closers.append(_CLOSER_OF[bracket])
        self._separator = ""

    def _member(self) -> Read[None]:
        cursor = self._cursor
        self._emit(self._separator)
        self._separator = ", "
        if self._closers[-1] == "}":
            key = yield from self._key()
            self._emit(f"{json.dumps(key, ensure_ascii=False)}: ")
            yield from cursor.take(":")
            yield from cursor.spaces()
        opening = yield from cursor.sees(self._quote, '"', *_CLOSER_OF)
        if opening in _CLOSER_OF:
            yield from cursor.take(opening)
            self._open(opening)
        elif opening == self._quote:
            yield from self._stream_string()
        elif opening:
            self._emit(json.dumps((yield from self._json_string()), ensure_ascii=False))
        else:
            text = (yield from self._text_before(",", "}", "]", *self._ends)).strip()
            self._emit(text if _NUMBER.fullmatch(text) else _BARE_VALUE.json_of(text))

    def _key(self) -> Read[str]:
        cursor = self._cursor
        if (yield from cursor.sees('"')):
            return (yield from self._json_string())
        if (yield from cursor.take(self._quote)):
            key = yield from self._text_before(self._quote)
            yield from cursor.take(self._quote)
            return key
        return (yield from cursor.capture(cursor.span(_KEY))).strip()

    def _stream_string(self) -> Read[None]:
        yield from self._cursor.take(self._quote)
        self._emit('"')
        yield from self._cursor.until(
            (self._quote,), lambda text: self._emit(json.dumps(text, ensure_ascii=False)[1:-1])
        )
        yield from self._cursor.take(self._quote)
        self._emit('"')

    def _json_string(self) -> Read[str]:
        source = yield from self._cursor.capture(self._cursor.json_value())
        try:
            text = json.loads(unmask(source), strict=False)
            text.encode()  # an escape may stand for half a character
        except ValueError:
            return source.strip('"')
        return text

    def _text_before(self, *literals: str) -> Read[str]:
        pieces: list[str] = []
        yield from self._cursor.until(literals, pieces.append)
        return "".join(pieces)
