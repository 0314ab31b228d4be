"""What the parsers of replies share: text goes in as it arrives, and parts come out as they become certain."""

from dataclasses import replace

from tokenmill.text.parsers.cursor import Cursor, Read
from tokenmill.text.parsers.parts import Part, ToolCall, merge_parts
from tokenmill.text.parsers.spelt_markers import unmask


class StreamParser:
    """Parses one reply. The merged parts are the same however its text is cut into pieces."""

    def __init__(self, reading: Read[None]) -> None:
        """`reading` moves the cursor through the whole reply, and adds to the parts."""
        self._reading = reading
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._is_in_markup = False  # of a call that is not over

    def feed(self, text: str) -> list[Part]:
        """Return the parts that this text makes certain."""
        self._cursor.add(text)
        next(self._reading, None)
        parts = list(map(_unmasked, merge_parts(self._parts)))
        self._parts.clear()
        return parts

    def finish(self) -> list[Part]:
        """Return what was held back, now that the model has ended its reply.

        For a reply that was cut off, do not call this. What is held back then may be the start of markup.
        """
        self._cursor.ended = True
        return self.feed("")

    def would_be_in_markup(self, following: str) -> bool:
        """Whether a reply that is cut here, before this text, is cut inside a call or its marker."""
        return self._is_in_markup


def _unmasked(part: Part) -> Part:
    if isinstance(part, ToolCall):
        return replace(part, name=unmask(part.name))
    text = unmask(part.text)
    return part if text == part.text else replace(part, text=text)
