"""Splits a reply in harmony into reasoning, content and tool calls as its text arrives."""

import re
from collections.abc import Collection

from tokenmill.text.formats.harmony import ANALYSIS, CHANNEL, ENDS, FUNCTIONS, HEADER_OPENINGS, MESSAGE, START
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.parsers.cursor import Read
from tokenmill.text.parsers.parts import Content, Reasoning, ToolArguments, ToolCall
from tokenmill.text.parsers.stream import StreamParser

_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_FIELDS = re.compile(r"(?:\s*(?:<\|\w+\|>\w*|to=[^\s<]*))*\s*")
_MESSAGE_ENDS = (*ENDS, START)  # a model may start a message without ending the last


class HarmonyParser(StreamParser):
    """Without `tool_names`, the reply has no calls."""

    def __init__(self, reasoning: ReasoningState, tool_names: Collection[str]) -> None:
        super().__init__(self._read(reasoning))
        self._tool_names = tool_names
        self._kinds_written: set[type] = set()
        self._num_calls = 0

    def _read(self, reasoning: ReasoningState) -> Read[None]:
        cursor = self._cursor
        if reasoning is not ReasoningState.OPTIONAL:  # the prompt has the first header
            yield from self._read_text(Reasoning if reasoning is ReasoningState.OPEN else Content)
        while (yield from cursor.peek()):
            yield from cursor.spaces()
            if (yield from cursor.sees(*HEADER_OPENINGS)):
                yield from self._read_message()
            elif (yield from cursor.peek()):
                yield from self._read_text(Content, lead=cursor.release())

    def _read_message(self) -> Read[None]:
        cursor = self._cursor
        self._is_in_markup = True
        ending = yield from cursor.until((MESSAGE, *ENDS), None)
        header = cursor.release()
        lead = ""
        if ending == MESSAGE:
            yield from cursor.take(MESSAGE)
            cursor.release()
        else:  # the model forgot the marker, so its text has run into the header
            lead = _HEADER_FIELDS.sub("", header, count=1)
            header = header.removesuffix(lead)
        recipient = _find(_RECIPIENT, header)
        if name := self._tool_name(recipient):
            yield from self._read_call(name, lead)
        else:
            # A message to a tool that the request lacks is no answer, and nothing that the caller could run.
            is_private = recipient or _find(_CHANNEL, header) == ANALYSIS
            yield from self._read_text(Reasoning if is_private else Content, lead)

    def _tool_name(self, recipient: str) -> str:
        """Return "" unless the recipient is a function. Models sometimes leave out its namespace."""
        if self._tool_names and recipient.startswith(FUNCTIONS):
            return recipient.removeprefix(FUNCTIONS)
        return recipient if recipient in self._tool_names else ""

    def _read_call(self, name: str, lead: str) -> Read[None]:
        index = self._num_calls
        self._num_calls += 1
        self._parts.append(ToolCall(index, name))
        yield from self._cursor.spaces()
        self._cursor.release()
        is_empty = yield from self._is_at_end()
        if lead or is_empty:
            self._parts.append(ToolArguments(index, lead or "{}"))
        yield from self._cursor.until(_MESSAGE_ENDS, lambda text: self._parts.append(ToolArguments(index, text)))
        yield from self._pass_end()
        self._is_in_markup = False

    def _read_text(self, kind: type[Reasoning | Content], lead: str = "") -> Read[None]:
        self._is_in_markup = False
        is_empty = yield from self._is_at_end()
        if lead or not is_empty:
            separator = "\n" if kind in self._kinds_written else ""  # between two messages
            self._kinds_written.add(kind)
            if separator or lead:
                self._parts.append(kind(separator + lead))
        yield from self._cursor.until(_MESSAGE_ENDS, lambda text: self._parts.append(kind(text)))
        yield from self._pass_end()

    def _is_at_end(self) -> Read[bool]:
        if not (yield from self._cursor.peek()):
            return True
        return bool((yield from self._cursor.sees(*_MESSAGE_ENDS)))

    def _pass_end(self) -> Read[None]:
        yield from self._cursor.take(*ENDS)
        self._cursor.release()


def _find(field: re.Pattern[str], header: str) -> str:
    found = field.search(header)
    return found[1] if found else ""
