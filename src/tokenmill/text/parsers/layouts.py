"""Reads tool calls as their layout describes them. It is the one parser of all formats that have a start marker."""

import re
from collections.abc import Sequence

from tokenmill.text.formats.layouts import (
    WORD,
    CallId,
    ElementArguments,
    Fixed,
    GemmaArguments,
    Layout,
    Piece,
    Slot,
    TaggedArguments,
)
from tokenmill.text.parsers.calls import CallReader
from tokenmill.text.parsers.cursor import Read
from tokenmill.text.parsers.elements import read_elements
from tokenmill.text.parsers.gemma import read_gemma_arguments
from tokenmill.text.parsers.parameters import read_parameters
from tokenmill.text.parsers.python import read_python_arguments

_SPARE_BRACES = re.compile(r"[\s}]*")
_ID = re.compile(f"{WORD}*")


def read_calls(calls: CallReader, layouts: Sequence[Layout], is_bound: bool = False) -> Read[None]:
    """Read what follows a start marker. With `is_bound`, a grammar vouches for the calls."""
    yield from calls.cursor.spaces()
    *others, last = [_Reader(calls, layout, is_bound) for layout in layouts]
    for reader in others:
        if (yield from calls.cursor.sees(*reader.first_texts())):
            yield from reader.read()
            return
    yield from last.read()


class _Reader:
    """Up to its name, a call must be as described, or it is content. After that, whatever is missing is forgiven."""

    def __init__(self, calls: CallReader, layout: Layout, is_bound: bool) -> None:
        self._calls = calls
        self._cursor = calls.cursor
        self._layout = layout
        self._is_bound = is_bound

    def first_texts(self) -> list[str]:
        """Return the texts that this layout can begin with."""
        texts: list[str] = []
        for piece in self._layout.opening + self._layout.call:
            if not isinstance(piece, Fixed):
                return [*texts, "{"] if piece is Slot.JSON_CALL else texts
            spellings = self._spellings(piece)
            texts += filter(None, spellings)
            if "" not in spellings:
                break
        return texts

    def read(self) -> Read[None]:
        layout = self._layout
        if (yield from self._pass(layout.opening)) is None:
            return
        # A call that begins with a tag of its own is plain to see, even if the model left out its start marker.
        may_repeat = layout.between is not None or str(layout.call[0]).startswith("<")
        # So is one to a known tool that needs no opening, even after the closing.
        outlasts_closing = layout.needs_known_name and not layout.opening
        while (yield from self._call()):
            yield from self._drop(layout.between or ())
            is_closed = yield from self._drop(layout.closing)
            if (is_closed and not outlasts_closing) or not may_repeat:
                return

    def _call(self) -> Read[bool]:
        layout = self._layout
        if layout.arguments is Slot.JSON_CALL:
            is_call = yield from self._calls.json_call(layout.needs_known_name)
            if is_call and layout.between is None:
                yield from self._cursor.span(_SPARE_BRACES)  # small models miscount them
            return is_call
        if (yield from self._pass(layout.before_name)) is None:
            return False
        yield from self._cursor.spaces()
        if layout.may_be_json and (yield from self._cursor.sees("{")):
            is_call = yield from self._calls.json_call(layout.needs_known_name)
        else:
            is_call = yield from self._named_call()
        if is_call:
            yield from self._drop(layout.after_arguments)
        return is_call

    def _named_call(self) -> Read[bool]:
        name = yield from self._name()
        if not name:
            return False
        self._calls.open(name)
        yield from self._cursor.spaces()
        yield from self._arguments(name)
        self._calls.close()
        return True

    def _name(self) -> Read[str]:
        """Pass the name and what joins it to the arguments. Return the name, or "" if this is no call."""
        cursor = self._cursor
        layout = self._layout
        place = layout.call.index(Slot.NAME)
        name = (yield from cursor.capture(cursor.span(re.compile(f"{layout.name_character}*")))).strip()
        if not name or (layout.needs_known_name and not self._calls.knows(name)):
            return ""
        # Only what follows a name shows that it is whole, and that it is not prose.
        joint = yield from self._pass(layout.call[place + 1 : layout.call.index(layout.arguments)])
        if joint is None:
            return ""
        if joint:
            return name
        yield from cursor.spaces()
        return name if (yield from cursor.sees(*self._texts_after_name())) else ""

    def _texts_after_name(self) -> list[str]:
        arguments = self._layout.arguments
        texts = [end for end in self._layout.ends if end in self._calls.markers][:1]
        if isinstance(arguments, TaggedArguments):
            texts.append(arguments.key_start)
        if self._is_bound or not isinstance(arguments, TaggedArguments):
            texts.append("{")
        return texts

    def _arguments(self, name: str) -> Read[None]:
        calls = self._calls
        arguments = self._layout.arguments
        ends = self._layout.ends
        if isinstance(arguments, GemmaArguments):
            yield from read_gemma_arguments(calls, arguments.quote, (*ends, *calls.start_markers))
        elif arguments is Slot.JSON_ARGUMENTS:
            if (yield from self._cursor.sees("{")):
                yield from self._cursor.json_value((*calls.markers, "```"), calls.add_arguments)
        elif self._is_bound and (yield from self._cursor.sees("{")):  # for a schema that the notation cannot enforce
            yield from self._cursor.json_value(ends[:1], calls.add_arguments)
        elif isinstance(arguments, TaggedArguments):
            yield from read_parameters(calls, name, arguments, ends)
        elif isinstance(arguments, ElementArguments):
            next_call = str(self._layout.call[0])
            yield from read_elements(calls, name, arguments, (*ends, next_call), self._is_bound)
        else:
            yield from read_python_arguments(calls, name)

    def _pass(self, pieces: Sequence[Piece]) -> Read[str | None]:
        """Return the fixed text that was passed, or None if some that is needed is not there."""
        passed = ""
        for piece in pieces:
            if isinstance(piece, CallId):
                if (yield from self._cursor.take(piece.marker)):
                    yield from self._cursor.spaces()
                    yield from self._cursor.span(_ID)
                continue
            assert isinstance(piece, Fixed)
            spellings = self._spellings(piece)
            yield from self._cursor.spaces()
            found = yield from self._cursor.sees(*filter(None, spellings))
            if not found and "" not in spellings:
                return None
            yield from self._cursor.take(found)
            passed += found
        return passed

    def _drop(self, pieces: Sequence[Piece]) -> Read[bool]:
        """Discard those of the pieces that come next, and return whether any did."""
        has_dropped = False
        for piece in pieces:
            assert isinstance(piece, Fixed)
            spellings = list(filter(None, self._spellings(piece)))
            if spellings and (yield from self._calls.drop(*spellings)):
                has_dropped = True
        return has_dropped

    def _spellings(self, piece: Fixed) -> list[str]:
        if isinstance(piece, str):
            return [piece.strip()]
        others = () if self._is_bound else piece.others
        return [piece.usual.strip(), *others]
