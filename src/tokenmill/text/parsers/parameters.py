"""Reads a call's arguments from tags around bare text, as Qwen and GLM write them, and passes them on as JSON."""

import json
import re

from tokenmill.text.formats.layouts import LABEL, TaggedArguments
from tokenmill.text.formats.parameter_types import ALL_KINDS, WORDS, ParameterTypes, ValueType
from tokenmill.text.parsers.calls import CallReader
from tokenmill.text.parsers.cursor import Cursor, Read, Sink

_NUM_HEAD_CHARACTERS = 32  # enough of a value to tell whether it can be anything but a string
_NUMBER_HEAD = re.compile(r"[\d.eE+-]*")
_TYPE_NAME = re.compile(f"{LABEL}*")
_OPENING_KINDS = {"[": "array", "{": "object"}


def read_parameters(calls: CallReader, name: str, tags: TaggedArguments, ends: tuple[str, ...]) -> Read[None]:
    """`ends` are the tags that follow the last argument, in order."""
    cursor = calls.cursor
    types = ParameterTypes(calls.schema_of(name))
    key_characters = re.compile(f"{tags.key_character}*")
    unused_keys = set(types.keys)
    separator = "{"
    while (yield from cursor.take(tags.key_start)):
        key = yield from cursor.capture(cursor.span(key_characters))
        if not (yield from cursor.take(tags.key_end)) or not key:
            break
        unused_keys.discard(key)
        calls.add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        separator = ", "
        stated = yield from _stated_type(cursor, tags)
        value_type = yield from _open_value(cursor, tags, types.type_of(key, stated))
        value = _Value(value_type, tags.padding, calls.add_arguments)
        yield from _read_value(calls, value, tags, ends, unused_keys)
        value.finish()
    if separator != "{":
        calls.add_arguments("}")


def _stated_type(cursor: Cursor, tags: TaggedArguments) -> Read[str]:
    """Pass the tags that name a value's type, if any do. Return the name, without the [...] that describes items."""
    if not tags.type_tags or not (yield from cursor.take(tags.type_tags[0])):
        return ""
    name = yield from cursor.capture(cursor.span(_TYPE_NAME))
    yield from cursor.take(tags.type_tags[1])
    return name.partition("[")[0].strip().lower()


def _open_value(cursor: Cursor, tags: TaggedArguments, declared: ValueType) -> Read[ValueType]:
    """Pass what stands between a key and its value. Return the value's type, of which that may say something."""
    if tags.json_start and (yield from cursor.take(tags.json_start)):
        return ValueType(ALL_KINDS)
    if tags.value_start and not (yield from cursor.take(tags.value_start)):
        yield from cursor.take(">")
        return declared
    return ValueType() if tags.json_start and "string" in declared.kinds else declared


def _read_value(
    calls: CallReader, value: "_Value", tags: TaggedArguments, ends: tuple[str, ...], unused_keys: set[str]
) -> Read[None]:
    """Nothing in a value is escaped, and models forget closing tags. So what follows a tag shows whether it is one."""
    cursor = calls.cursor
    cursor.release()
    while tag := (yield from cursor.until((tags.value_end, ends[0], tags.key_start), value.write)):
        may_be_unclosed = value.is_at_line_start
        next_keys = (f"{tag}{key}{tags.key_end}" for key in unused_keys)
        if tag == tags.key_start and may_be_unclosed and (yield from cursor.sees(*next_keys)):
            return
        yield from cursor.take(tag)
        if tag == tags.value_end and (yield from _ends_or_sees(cursor, tags.key_start, *ends, *calls.start_markers)):
            return
        if tag == ends[0] and may_be_unclosed and (yield from _ends_or_sees(cursor, *ends[1:2])):
            return
        value.write(cursor.release())


def _ends_or_sees(cursor: Cursor, *literals: str) -> Read[bool]:
    yield from cursor.spaces()
    if not (yield from cursor.peek()):
        return True
    return bool((yield from cursor.sees(*literals)))


class _Value:
    """Drops the padding at each end. A string is sent as it arrives, and any other value once it is known to fit."""

    def __init__(self, value_type: ValueType, padding: str, emit: Sink) -> None:
        self._padding = padding
        self._type = value_type
        self._emit = emit
        self._held: list[str] = []
        self._length = 0
        self._is_streaming = False
        self._has_begun = False
        self._holds_padding = False
        self.is_at_line_start = False
        if value_type.kinds <= {"string"}:
            self._start_string()

    def write(self, text: str) -> None:
        self.is_at_line_start = text.endswith("\n")
        if not self._has_begun:
            self._has_begun = True
            text = text.removeprefix(self._padding)
        if self._holds_padding:
            text = self._padding + text
        self._holds_padding = text.endswith(self._padding)
        self._add(text.removesuffix(self._padding))

    def finish(self) -> None:
        self._emit('"' if self._is_streaming else self._type.json_of("".join(self._held)))

    def _add(self, text: str) -> None:
        if self._is_streaming:
            self._emit(json.dumps(text, ensure_ascii=False)[1:-1])
            return
        self._held.append(text)
        completes_head = self._length < _NUM_HEAD_CHARACTERS <= self._length + len(text)
        self._length += len(text)
        if completes_head and self._can_only_be_string("".join(self._held)[:_NUM_HEAD_CHARACTERS]):
            self._start_string()

    def _can_only_be_string(self, head: str) -> bool:
        head = head.strip()
        may_be_scalar = _NUMBER_HEAD.fullmatch(head) or any(word.startswith(head) for word in WORDS)
        return not may_be_scalar and _OPENING_KINDS.get(head[0]) not in self._type.kinds

    def _start_string(self) -> None:
        self._is_streaming = True
        self._emit('"')
        self._add("".join(self._held))
