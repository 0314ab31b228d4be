"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from collections.abc import Callable, Mapping

from tokenmill.text.formats.reasoning import THINK, ReasoningState, ReasoningTags
from tokenmill.text.formats.tool_formats import OnlyArguments, ToolFormat
from tokenmill.text.parsers.calls import CallReader
from tokenmill.text.parsers.cursor import Read, Sink
from tokenmill.text.parsers.layouts import read_calls
from tokenmill.text.parsers.parts import Content, Part, Reasoning, ToolCall
from tokenmill.text.parsers.stream import StreamParser
from tokenmill.text.schemas import Schema


class ReplyParser(StreamParser):
    """Parses a reply in which markers set the reasoning and the calls apart from the content."""

    def __init__(
        self,
        reasoning: ReasoningState,
        tools: ToolFormat | None,
        schemas: Mapping[str, Schema] | None = None,
        tags: ReasoningTags = THINK,
    ) -> None:
        """`schemas` describe the arguments of each tool, by its name."""
        super().__init__(self._read(reasoning))
        self._tags = tags
        self._content = _Prose(Content, self._parts.append)
        self._tools = tools
        self._call_markers = tools.start_markers if tools else ()
        markers = tools.markers if tools else ()
        self._calls = CallReader(self._cursor, self._add_call_part, self._call_markers, markers, schemas or {})
        self._num_calls = 0

    def would_be_in_markup(self, following: str) -> bool:
        held = self._cursor.unread
        markers = self._call_markers if held else ()
        return self._is_in_markup or any(marker.startswith((held + following)[: len(marker)]) for marker in markers)

    def _read(self, reasoning: ReasoningState) -> Read[None]:
        if reasoning is not ReasoningState.OFF:
            has_start_marker = yield from self._cursor.take(*self._tags.starts)
            if has_start_marker or reasoning is ReasoningState.OPEN:
                has_ended = yield from self._read_reasoning(has_start_marker)
                if not has_ended:
                    return
        if self._tools is None:
            yield from self._read_content(self._write_exactly)
            return
        may_be_bare = self._tools.may_start_bare and not self._num_calls
        if may_be_bare and not (yield from self._cursor.sees(*self._call_markers)):
            yield from self._read_calls(is_bare=True)
        yield from self._read_content(self._content.write)
        self._content.finish()

    def _read_reasoning(self, has_start_marker: bool) -> Read[bool]:
        """Return whether the reasoning ended before the reply did. A tool call ends it, as its end marker does."""
        cursor = self._cursor
        ends = self._tags.ends
        reasoning = _Prose(Reasoning, self._parts.append)
        num_earlier_calls = self._num_calls
        if has_start_marker and self._tags.label:
            yield from cursor.take(self._tags.label)
        yield from cursor.spaces()
        cursor.release()
        while True:
            marker = yield from cursor.until((*ends, *self._call_markers), reasoning.write)
            if not marker:
                return False
            yield from cursor.take(marker)
            if marker in ends:
                yield from cursor.spaces()
                cursor.release()
                return True
            yield from self._read_calls()
            if self._num_calls > num_earlier_calls:
                yield from self._calls.drop(*ends)  # a model may write it after the call
                return True
            reasoning.write(cursor.release())

    def _read_calls(self, is_bare: bool = False) -> Read[None]:
        assert self._tools
        self._is_in_markup = True
        forced_form = self._tools.forced_form if is_bare else None
        if isinstance(forced_form, OnlyArguments):
            yield from self._calls.only_arguments(forced_form.name)
        elif forced_form:
            yield from read_calls(self._calls, [forced_form])
        else:
            yield from read_calls(self._calls, self._tools.layouts, self._tools.is_bound)
        self._is_in_markup = False

    def _read_content(self, write: Sink) -> Read[None]:
        cursor = self._cursor
        reasoning_markers = self._tags.markers if self._tags.is_reserved else ()
        write(cursor.release())  # what was passed in the search for reasoning or a call
        markers = self._call_markers + reasoning_markers + self._tags.answer_markers
        while marker := (yield from cursor.until(markers, write)):
            yield from cursor.take(marker.strip())
            if marker == self._tags.start:
                yield from self._read_reasoning(has_start_marker=True)
            elif marker == self._tags.end:
                cursor.release()
            elif marker in self._tags.answer_markers:
                yield from cursor.spaces()
                cursor.release()
            else:
                yield from self._read_calls()
            write(cursor.release())

    def _write_exactly(self, text: str) -> None:
        if text:
            self._parts.append(Content(text))

    def _add_call_part(self, part: Part) -> None:
        if isinstance(part, ToolCall):
            self._num_calls += 1
            self._content.interrupt()
        self._parts.append(part)


class _Prose:
    """Holds back trailing whitespace, which is dropped if only a marker or a call follows it."""

    def __init__(self, kind: type[Reasoning | Content], emit: Callable[[Part], None]) -> None:
        self._kind = kind
        self._emit = emit
        self._gap: list[str] = []  # the whitespace that is held back
        self._has_text = False
        self._follows_call = False
        self._skips_spaces = False

    def write(self, text: str) -> None:
        if self._skips_spaces:
            text = text.lstrip()
        body = text.rstrip()
        trailing_spaces = text[len(body) :]
        if body:
            self._emit(self._kind("".join(self._gap) + body))
            self._gap.clear()
            self._has_text = True
            self._follows_call = False
            self._skips_spaces = False
        if trailing_spaces:
            self._gap.append(trailing_spaces)

    def interrupt(self) -> None:
        """Note a call. One gap survives between the texts on its two sides, or their words would run together."""
        if not self._has_text:
            self._gap.clear()
        self._follows_call = True
        self._skips_spaces = bool(self._gap) or not self._has_text

    def finish(self) -> None:
        if self._gap and not self._follows_call:
            self._emit(self._kind("".join(self._gap)))
