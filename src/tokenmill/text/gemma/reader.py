"""Reads Gemma 4's tool calls, whose arguments have bare keys and unescaped strings, and passes them on as JSON."""

import json
import re

from tokenmill.text.call_reader import CallReader
from tokenmill.text.cursor import Read
from tokenmill.text.parameter_types import ValueType
from tokenmill.text.spelt_markers import unmask

GEMMA_CALL = "<|tool_call>"
GEMMA_CALL_END = "<tool_call|>"
NAME_PREFIX = "call:"
QUOTE = '<|"|>'
KEY_CHARACTER = r"[^:,{}\[\]<]"  # of a bare key

_NAME = re.compile(r"[^{<\n]*")
_KEY = re.compile(f"{KEY_CHARACTER}*")
_GAP = re.compile(r"[\s,]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")  # of any size, as in JSON
_CLOSER_OF = {"{": "}", "[": "]"}
_CALL_ENDS = (GEMMA_CALL_END, GEMMA_CALL)
_BARE_VALUE = ValueType(frozenset({"string", "number", "integer", "boolean", "null"}))


def read_gemma_call(calls: CallReader) -> Read[None]:
    cursor = calls.cursor
    if not (yield from cursor.take(NAME_PREFIX)):
        return
    name = (yield from cursor.capture(cursor.span(_NAME))).strip()
    if not name or not (yield from cursor.sees("{", GEMMA_CALL_END)):
        return
    calls.open(name)
    if (yield from cursor.take("{")):
        yield from _Arguments(calls).read()
    calls.close()
    yield from calls.drop(GEMMA_CALL_END)


class _Arguments:
    """Whatever the model leaves out, the result is a JSON object. JSON itself may stand for any key or value."""

    def __init__(self, calls: CallReader) -> None:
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
            is_over = not (yield from cursor.peek()) or (yield from cursor.sees(*_CALL_ENDS))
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
        opening = yield from cursor.sees(QUOTE, '"', *_CLOSER_OF)
        if opening in _CLOSER_OF:
            yield from cursor.take(opening)
            self._open(opening)
        elif opening == QUOTE:
            yield from self._stream_string()
        elif opening:
            self._emit(json.dumps((yield from self._json_string()), ensure_ascii=False))
        else:
            text = (yield from self._text_before(",", "}", "]", *_CALL_ENDS)).strip()
            self._emit(text if _NUMBER.fullmatch(text) else _BARE_VALUE.json_of(text))

    def _key(self) -> Read[str]:
        cursor = self._cursor
        if (yield from cursor.sees('"')):
            return (yield from self._json_string())
        if (yield from cursor.take(QUOTE)):
            key = yield from self._text_before(QUOTE)
            yield from cursor.take(QUOTE)
            return key
        return (yield from cursor.capture(cursor.span(_KEY))).strip()

    def _stream_string(self) -> Read[None]:
        yield from self._cursor.take(QUOTE)
        self._emit('"')
        yield from self._cursor.until((QUOTE,), lambda text: self._emit(json.dumps(text, ensure_ascii=False)[1:-1]))
        yield from self._cursor.take(QUOTE)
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
