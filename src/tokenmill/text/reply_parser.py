"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from collections.abc import Callable, Collection

from tokenmill.text.call_reader import CallReader
from tokenmill.text.cursor import Cursor, Read
from tokenmill.text.reasoning import THINK_END, THINK_START, ReasoningState
from tokenmill.text.reply_parts import Content, Part, Reasoning, ToolArguments, ToolCall, merge_parts
from tokenmill.text.tool_formats import ToolFormat

__all__ = ["Content", "Part", "Reasoning", "ReplyParser", "ToolArguments", "ToolCall", "merge_parts"]


class ReplyParser:
    """Parses one reply. The merged parts are the same however its text is cut into pieces."""

    def __init__(self, reasoning: ReasoningState, tools: ToolFormat | None, tool_names: Collection[str] = ()) -> None:
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._content = _Prose(Content, self._parts.append)
        self._reading = self._read(reasoning, tools, tool_names)

    def feed(self, text: str) -> list[Part]:
        """Return the parts that this text makes certain."""
        self._cursor.add(text)
        next(self._reading, None)
        parts = merge_parts(self._parts)
        self._parts.clear()
        return parts

    def finish(self) -> list[Part]:
        """Return what was held back, now that no more text will come."""
        self._cursor.ended = True
        return self.feed("")

    def _read(self, reasoning: ReasoningState, tools: ToolFormat | None, tool_names: Collection[str]) -> Read[None]:
        cursor = self._cursor
        if reasoning is not ReasoningState.OFF and (
            (yield from cursor.take(THINK_START)) or reasoning is ReasoningState.OPEN
        ):
            yield from cursor.spaces()
            if not (yield from cursor.until((THINK_END,), _Prose(Reasoning, self._parts.append).write)):
                return
            yield from cursor.take(THINK_END)
            yield from cursor.spaces()
            cursor.release()
        if tools is not None:
            yield from self._read_with_tools(tools, tool_names)
            return
        if indent := cursor.release():
            self._parts.append(Content(indent))
        yield from cursor.until((), lambda text: self._parts.append(Content(text)))

    def _read_with_tools(self, tools: ToolFormat, tool_names: Collection[str]) -> Read[None]:
        cursor, content = self._cursor, self._content
        calls = CallReader(cursor, self._add_call_part, tools.markers, tool_names)
        if tools.may_start_bare:
            yield from tools.read(calls)
        content.write(cursor.release())
        while marker := (yield from cursor.until(tools.start_markers, content.write)):
            yield from cursor.take(marker)
            yield from tools.read(calls)
            content.write(cursor.release())
        content.finish()

    def _add_call_part(self, part: Part) -> None:
        if isinstance(part, ToolCall):
            self._content.interrupt()
        self._parts.append(part)


class _Prose:
    """Holds back trailing whitespace, which is dropped if only a marker or a call follows it."""

    def __init__(self, kind: type[Reasoning | Content], emit: Callable[[Part], None]) -> None:
        self._kind, self._emit = kind, emit
        self._gap: list[str] = []
        self._has_text = self._follows_call = self._skips_spaces = False

    def write(self, text: str) -> None:
        if self._skips_spaces:
            text = text.lstrip()
        if words := text.rstrip():
            self._emit(self._kind("".join(self._gap) + words))
            self._gap.clear()
            self._has_text, self._follows_call, self._skips_spaces = True, False, False
        if spaces := text[len(words) :]:
            self._gap.append(spaces)

    def interrupt(self) -> None:
        """Note a call. One gap survives between the texts on its two sides, or their words would run together."""
        if not self._has_text:
            self._gap.clear()
        self._follows_call = True
        self._skips_spaces = bool(self._gap) or not self._has_text

    def finish(self) -> None:
        if self._gap and not self._follows_call:
            self._emit(self._kind("".join(self._gap)))
