"""Reads the pieces that every tool format builds its calls from."""

import json
from collections.abc import Callable, Mapping, Sequence

from tokenmill.text.parsers.cursor import Cursor, Read
from tokenmill.text.parsers.parts import Part, ToolArguments, ToolCall
from tokenmill.text.schemas import Schema

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


class CallReader:
    """Drops the text that proves to be a call's syntax. What the cursor still holds afterwards is content."""

    def __init__(
        self,
        cursor: Cursor,
        emit: Callable[[Part], None],
        start_markers: Sequence[str],
        markers: Sequence[str],
        schemas: Mapping[str, Schema],
    ) -> None:
        self.cursor = cursor
        self._emit = emit
        self.start_markers = start_markers
        self.markers = markers  # with the start markers
        self._schemas = schemas  # of each tool's arguments, by its name
        self._index = -1  # of the latest call
        self._has_arguments = False

    def knows(self, name: str) -> bool:
        return name in self._schemas

    def schema_of(self, name: str) -> Schema:
        return self._schemas.get(name, {})

    def open(self, name: str) -> None:
        self._index += 1
        self._has_arguments = False
        self._emit(ToolCall(self._index, name))

    def add_arguments(self, text: str) -> None:
        if text:
            self._has_arguments = True
            self._emit(ToolArguments(self._index, text))

    def close(self) -> None:
        if not self._has_arguments:
            self.add_arguments("{}")
        self.cursor.release()

    def drop(self, *literals: str) -> Read[bool]:
        """Discard one of the literals that may follow a call, if it comes next."""
        found = yield from self.cursor.take(*literals)
        if found:
            self.cursor.release()
        return found

    def only_arguments(self, name: str) -> Read[None]:
        """Read all the rest as the arguments of a call to this tool."""
        yield from self.cursor.spaces()
        self.open(name)
        yield from self.cursor.until((), self.add_arguments)
        self.close()

    def json_call(self, known_only: bool = False) -> Read[bool]:
        """Read {"name": ..., "arguments": ...} in any order, and return whether it was a call."""
        cursor = self.cursor
        name = ""
        early_arguments = ""  # those that came before the name
        goes_on = yield from cursor.take("{")
        while goes_on:
            key = yield from self._key()
            if not key:
                break
            yield from cursor.spaces()
            if key == "name" and not name:
                name = yield from self._string()
                if not name or (known_only and not self.knows(name)):
                    return False
                self.open(name)
                self.add_arguments(early_arguments)
            elif key in _ARGUMENT_KEYS and not name:
                early_arguments = yield from cursor.capture(cursor.json_value(self.markers))
            elif key in _ARGUMENT_KEYS and not self._has_arguments:
                yield from cursor.json_value(self.markers, self.add_arguments)
            elif known_only and not name and key not in _CALL_KEYS:
                return False  # giving up early lets an ordinary JSON reply stream
            else:
                yield from cursor.json_value(self.markers)
            goes_on = yield from cursor.take(",")
        if name:
            yield from cursor.take("}")
            self.close()
        return bool(name)

    def _key(self) -> Read[str]:
        """Pass a key and its colon. Return the key, or "" if either is missing."""
        key = yield from self._string()
        if not key:
            return ""
        has_colon = yield from self.cursor.take(":")
        return key if has_colon else ""

    def _string(self) -> Read[str]:
        """Return the key or name that comes next, or "" if it is not a whole, printable JSON string."""
        yield from self.cursor.spaces()
        if not (yield from self.cursor.sees('"')):
            return ""
        source = yield from self.cursor.capture(self.cursor.json_value())
        try:
            text = json.loads(source)
        except ValueError:
            return ""
        return text if text.isprintable() else ""
