"""Reads a call's arguments from nested elements, as MiniMax M3 writes them, and passes them on as JSON."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenmill.text.formats.layouts import LABEL, MAX_ELEMENT_DEPTH, ElementArguments
from tokenmill.text.formats.parameter_types import ParameterTypes, ValueType
from tokenmill.text.parsers.calls import CallReader
from tokenmill.text.parsers.cursor import Read, Sink

_KEY = re.compile(f"{LABEL}*")
_TEXT_KEY = "$text"  # for text that stands beside elements, as in vLLM
_EMPTY_VALUES = {"array": "[]", "object": "{}", "null": "null"}


@dataclass
class _Element:
    key: str
    texts: list[str] = field(default_factory=list)
    children: list["_Element"] = field(default_factory=list)


def read_elements(
    calls: CallReader, name: str, notation: ElementArguments, ends: tuple[str, ...], is_bound: bool
) -> Read[None]:
    """`ends` are the tags that show the call to be over. With `is_bound`, a grammar vouches for the elements."""
    return _Reader(calls, notation, ends, is_bound).read(ParameterTypes(calls.schema_of(name)))


class _Reader:
    def __init__(self, calls: CallReader, notation: ElementArguments, ends: tuple[str, ...], is_bound: bool) -> None:
        self._cursor = calls.cursor
        self._emit = calls.add_arguments
        self._notation = notation
        self._ends = ends
        self._is_bound = is_bound

    def read(self, types: ParameterTypes) -> Read[None]:
        """An argument that can only be a string is sent as it arrives, and any other when it is whole."""
        separator = "{"
        while key := (yield from self._next_argument()):
            self._emit(f"{separator}{_string(key)}: ")
            separator = ", "
            if types.schemas_of(key) and types.type_of(key).kinds == {"string"}:
                self._emit('"')
                yield from self._content((key,), lambda text: self._emit(_string(text)[1:-1]), children=None)
                self._emit('"')
            else:
                element = yield from self._element((key,))
                self._emit(self._member_json(element, types))
        if separator != "{":
            self._emit("}")

    def _next_argument(self) -> Read[str]:
        yield from self._cursor.spaces()
        if (yield from self._cursor.sees(self._notation.end_tag, *self._ends)):
            return ""
        return (yield from self._tag(self._notation.start_tag))

    def _tag(self, opening: str) -> Read[str]:
        """Pass a tag and return its key, or return "" if what comes next is no whole tag."""
        cursor = self._cursor
        if not (yield from cursor.take(opening)):
            return ""
        key = yield from cursor.capture(cursor.span(_KEY))
        if not key or not (yield from cursor.sees(">")):
            return ""
        yield from cursor.take(">")
        return key

    def _element(self, path: tuple[str, ...]) -> Read[_Element]:
        element = _Element(path[-1])
        yield from self._content(
            path, element.texts.append, element.children if len(path) < MAX_ELEMENT_DEPTH else None
        )
        return element

    def _content(self, path: tuple[str, ...], write: Sink, children: list[_Element] | None) -> Read[None]:
        """Read to the end of the element that the keys in `path` lead to. Without `children`, it holds only text."""
        cursor = self._cursor
        notation = self._notation
        cursor.release()
        while (yield from cursor.until((notation.start_tag,), write)):
            if (yield from self._was_left_open(path)):
                return
            # Any closing tag will do: a grammar cannot make it repeat a key that the model chose.
            if (yield from cursor.sees(notation.end_tag)):
                if (yield from self._tag(notation.end_tag)):
                    return
            elif (key := (yield from self._tag(notation.start_tag))) and children is not None:
                children.append((yield from self._element((*path, key))))
                cursor.release()
            write(cursor.release())

    def _was_left_open(self, path: tuple[str, ...]) -> Read[bool]:
        """Whether the next tag ends something around the element, and not the element itself."""
        if self._is_bound:
            return False
        own, *outer = map(self._notation.closing, reversed(path))
        found = yield from self._cursor.sees(own, *outer, *self._ends)
        return found not in ("", own)

    def _member_json(self, element: _Element, outer: ParameterTypes) -> str:
        return self._json(element, outer.type_of(element.key), outer.within(element.key))

    def _json(self, element: _Element, value_type: ValueType, inner: ParameterTypes) -> str:
        kinds = value_type.kinds
        text = "".join(element.texts)
        if not element.children:
            empty = [source for kind, source in _EMPTY_VALUES.items() if kind in kinds]
            is_empty = empty and "string" not in kinds and not text.strip()
            return empty[0] if is_empty else value_type.json_of(text)
        is_list = "array" in kinds
        if is_list == ("object" in kinds):  # the schema does not decide
            is_list = all(child.key == self._notation.item for child in element.children)
        if is_list:
            places = map(inner.of_item, range(len(element.children)))
            return _list(self._json(child, *place) for child, place in zip(element.children, places, strict=True))
        return self._object_json(element.children, text, inner)

    def _object_json(self, children: list[_Element], text: str, types: ParameterTypes) -> str:
        members: dict[str, list[str]] = {}
        for child in children:
            members.setdefault(child.key, []).append(self._member_json(child, types))
        if text.strip():
            members.setdefault(_TEXT_KEY, []).append(_string(text))
        # The values of a repeated key become a list, unless that could break a schema that was promised.
        pairs = [
            f"{_string(key)}: {values[-1] if len(values) == 1 or self._is_bound else _list(values)}"
            for key, values in members.items()
        ]
        return "{" + ", ".join(pairs) + "}"


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _list(sources: Iterable[str]) -> str:
    return "[" + ", ".join(sources) + "]"
