"""Splits one choice of a conversation's reply into the parts that its request wants, and says how it ended."""

import json
from dataclasses import dataclass

from tokenmill.frontend.sample import SampleDelta
from tokenmill.text.parsers.parts import Part, Reasoning, ToolArguments, ToolCall
from tokenmill.text.parsers.stream import StreamParser


@dataclass(frozen=True)
class Wanted:
    echo: list[Part]  # the parts that come before the reply's own
    includes_reasoning: bool
    allows_several_calls: bool
    is_named_call: bool
    stop_token_ids: list[int]


class ChoiceParser:
    def __init__(self, parser: StreamParser, wanted: Wanted) -> None:
        self._parser = parser
        self._wanted = wanted
        self._last_arguments: list[str] | None = None
        self.echo = wanted.echo
        self.finish_reason: str | None = None
        self.has_unfinished_call = False  # the reply was cut off in its last call

    def feed(self, text: str) -> list[Part]:
        return self._keep_wanted(self._parser.feed(text))

    def finish(self, new: SampleDelta) -> list[Part]:
        """Return the last parts. A reply that was cut off has none: what the parser holds back may be markup."""
        is_cut_off = new.finish_reason != "stop" or self._is_stopped_in_markup(new.stop_reason)
        parts = [] if is_cut_off else self._keep_wanted(self._parser.finish())
        self.finish_reason = new.finish_reason
        if self._last_arguments is not None:
            self.has_unfinished_call = is_cut_off and parse_arguments("".join(self._last_arguments)) is None
            # As in OpenAI's protocol, a call to the function that tool_choice names ends with "stop".
            if new.finish_reason == "stop" and not self.has_unfinished_call and not self._wanted.is_named_call:
                self.finish_reason = "tool_calls"
        return parts

    def _is_stopped_in_markup(self, stop_reason: int | str | None) -> bool:
        if isinstance(stop_reason, str):
            return self._parser.would_be_in_markup(stop_reason)
        return stop_reason in self._wanted.stop_token_ids and self._parser.would_be_in_markup("")

    def _keep_wanted(self, parts: list[Part]) -> list[Part]:
        kept = [part for part in parts if self._is_wanted(part)]
        for part in kept:
            if isinstance(part, ToolCall):
                self._last_arguments = []
            elif isinstance(part, ToolArguments) and self._last_arguments is not None:
                self._last_arguments.append(part.text)
        return kept

    def _is_wanted(self, part: Part) -> bool:
        if isinstance(part, ToolCall | ToolArguments):
            return part.index == 0 or self._wanted.allows_several_calls
        return self._wanted.includes_reasoning or not isinstance(part, Reasoning)


def parse_arguments(text: str) -> dict[str, object] | None:
    """Return None unless the text is a whole JSON object."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None
