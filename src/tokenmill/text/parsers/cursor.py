"""Reads text that is still arriving as if all of it were there."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

_T = TypeVar("_T")
# A read pauses whenever its result depends on text yet to come, so no result depends on how the text was cut.
Read = Generator[None, None, _T]
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")
_JSON_SCALAR = re.compile(r"[\w.+-]*")
_JSON_STRING_TEXT = re.compile(r'[^"\\]*')


class Cursor:
    """Only moves forward. What it passes goes to a sink or, if none is given, is held until `release`."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._held: list[str] = []

    def add(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    @property
    def unread(self) -> str:
        return self._text[self._position :]

    def release(self) -> str:
        held = "".join(self._held)
        self._held = []
        return held

    def peek(self) -> Read[str]:
        """Return the next character, or "" at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._ahead(1)

    def next_character(self) -> Read[str]:
        """Pass the next character and return it, or return "" at the end."""
        character = yield from self.peek()
        self._advance(1, None)
        return character

    def sees(self, *literals: str) -> Read[str]:
        """Return the first of the literals that comes next, or ""."""
        for literal in literals:
            ahead = self._ahead(len(literal))
            while ahead != literal and literal.startswith(ahead) and not self.ended:
                yield
                ahead = self._ahead(len(literal))
            if ahead == literal:
                return literal
        return ""

    def take(self, *literals: str) -> Read[bool]:
        """Pass any whitespace, then one of the literals if it comes next."""
        yield from self.spaces()
        literal = yield from self.sees(*literals)
        self._advance(len(literal), None)
        return bool(literal)

    def spaces(self) -> Read[None]:
        return self.span(_SPACES)

    def span(self, characters: re.Pattern[str], sink: Sink | None = None) -> Read[None]:
        """Pass a run of characters, given as a starred character class."""
        while (yield from self.peek()):
            match = characters.match(self._text, self._position)
            assert match
            self._advance(match.end() - self._position, sink)
            if self._position < len(self._text):
                return

    def until(self, literals: Sequence[str], sink: Sink | None) -> Read[str]:
        """Stop before the first of the literals and return it, or return "" at the end."""
        initials = re.escape("".join(literal[0] for literal in literals))
        others = re.compile(f"[^{initials}]*" if literals else "(?s).*")
        while True:
            yield from self.span(others, sink)
            literal = yield from self.sees(*literals)
            if literal or not self._ahead(1):
                return literal
            self._advance(1, sink)

    def capture(self, read: Read[None]) -> Read[str]:
        """Return the text that a read passes. It stays held as well."""
        start = len(self._held)
        yield from read
        return "".join(self._held[start:])

    def json_value(self, stops: Sequence[str] = (), sink: Sink | None = None) -> Read[None]:
        """Pass one value without validating it. Outside strings, any of `stops` ends one that was left open."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self.span(_JSON_SCALAR, sink)
            return
        depth = 0
        literals = (*stops, '"', "{", "}", "[", "]")
        while True:
            found = yield from self.until(literals, sink)
            if not found or found in stops:
                return
            self._advance(1, sink)
            if found == '"':
                yield from self._rest_of_string(sink)
            elif found in "{[":
                depth += 1
            else:
                depth -= 1
            if not depth:
                return

    def _rest_of_string(self, sink: Sink | None) -> Read[None]:
        while True:
            yield from self.span(_JSON_STRING_TEXT, sink)
            is_escape = self._ahead(1) == "\\"
            self._advance(1, sink)
            if not is_escape:
                return
            yield from self.peek()
            self._advance(1, sink)

    def _ahead(self, length: int) -> str:
        return self._text[self._position : self._position + length]

    def _advance(self, length: int, sink: Sink | None) -> None:
        text = self._ahead(length)
        if not text:
            return
        self._position += len(text)
        if sink:
            sink(text)
        else:
            self._held.append(text)
