"""Tells where a reply's reasoning starts and ends."""

import enum
import re
from dataclasses import dataclass

from tokenmill.core.reasoning_meter import MAX_MARKER_CHARACTERS, ReasoningBounds
from tokenmill.text.tokens.tokenizer import Tokenizer

_NUM_TAIL_TOKENS = 48  # enough of a prompt's end to hold a marker
_MAX_NAME_CHARACTERS = 80
# What follows a call's marker, unless the reasoning merely mentions it: a bracket, perhaps after a tool's name.
_NAME = rf"[\w.:-]{{1,{_MAX_NAME_CHARACTERS}}}"
_NAMESPACE = r"\s{0,2}\]<\]"  # how each of MiniMax M3's tags begins
_CALL_OPENING = rf"(?:(?:\s{{0,2}}|{_NAME}\n?)[\[{{<]|{_NAME}\(|{_NAMESPACE})"


class ReasoningState(enum.Enum):
    OFF = enum.auto()  # all of the reply is content
    OPEN = enum.auto()  # the reply is reasoning until its end marker
    OPTIONAL = enum.auto()  # likewise, but only if it starts with its start marker


@dataclass(frozen=True)
class ReasoningTags:
    """Reasoning that stands between two markers, at the start of a reply."""

    start: str
    end: str
    label: str = ""  # a word after the start marker, which is no part of the reasoning
    is_reserved: bool = False  # the markers are never mere text, so they count anywhere in a reply
    stop_markers: tuple[str, ...] = ()  # tokens that end a reply, whether or not the checkpoint lists them
    other_starts: tuple[str, ...] = ()
    other_ends: tuple[str, ...] = ()
    other_pairs: tuple[tuple[str, str], ...] = ()  # a start and an end that a chat template may choose instead
    answer_markers: tuple[str, ...] = ()  # they stand around the answer, and are no part of it

    @property
    def pairs(self) -> tuple[tuple[str, str], ...]:
        """The markers that count in a prompt."""
        return ((self.start, self.end), *self.other_pairs)

    @property
    def starts(self) -> tuple[str, ...]:
        return (*(start for start, _ in self.pairs), *self.other_starts)

    @property
    def ends(self) -> tuple[str, ...]:
        return (*(end for _, end in self.pairs), *self.other_ends)

    @property
    def markers(self) -> tuple[str, ...]:
        return self.starts + self.ends + self.answer_markers

    def state_after(self, tokenizer: Tokenizer, token_ids: list[int], is_continued: bool) -> ReasoningState:
        """Return the state at a prompt's end. With `is_continued`, the prompt is known to end inside a reply."""
        state = reasoning_state(decode_prompt(tokenizer, token_ids[-_NUM_TAIL_TOKENS:]), self)
        if state is not ReasoningState.OPTIONAL:
            return state
        # The reply may have been begun. A marker that a user merely mentions must not count, so look at its turn alone.
        start = self._start_of_last_turn(tokenizer, token_ids)
        opening = decode_prompt(tokenizer, token_ids[start : start + _NUM_TAIL_TOKENS])
        any_start = "|".join(re.escape(marker) for marker, _ in self.pairs)
        opens_with_reasoning = re.match(rf"\w*\s*(?:{any_start})", opening)  # after the name of any role
        if not is_continued and not (start and opens_with_reasoning):
            return ReasoningState.OPTIONAL
        turn = decode_prompt(tokenizer, token_ids[start:])
        last_start = max(turn.rfind(marker) for marker, _ in self.pairs)
        last_end = max(turn.rfind(marker) for _, marker in self.pairs)
        if max(last_start, last_end) < 0:
            return ReasoningState.OPTIONAL
        return ReasoningState.OPEN if last_start > last_end else ReasoningState.OFF

    def answer_finder(self, state: ReasoningState, call_markers: tuple[str, ...]) -> "AnswerFinder":
        return AnswerFinder(state, self.starts, re.compile(self._end_pattern(call_markers)))

    def bounds(self, state: ReasoningState, call_markers: tuple[str, ...]) -> ReasoningBounds | None:
        if state is ReasoningState.OFF and not self.is_reserved:
            return None
        return ReasoningBounds(
            start="|".join(re.escape(start + self.label) for start in self.starts),
            end=self._end_pattern(call_markers),
            is_open=state is ReasoningState.OPEN,
            may_reopen=self.is_reserved,
        )

    def _end_pattern(self, call_markers: tuple[str, ...]) -> str:
        calls = [re.escape(marker) + _CALL_OPENING for marker in call_markers]
        return "|".join([*map(re.escape, self.ends), *calls])

    def _start_of_last_turn(self, tokenizer: Tokenizer, token_ids: list[int]) -> int:
        """Templates set turns apart with added tokens. Return 0 if there is none but a first one, such as a BOS."""
        for index in range(len(token_ids) - 1, 0, -1):
            text = tokenizer.added_tokens.get(token_ids[index], "")
            if text.strip() and text not in self.markers:
                return index + 1
        return 0


THINK = ReasoningTags("<think>", "</think>")
GEMMA_THOUGHT = ReasoningTags(
    "<|channel>", "<channel|>", label="thought", is_reserved=True, stop_markers=("<turn|>", "<|tool_response>")
)


def reasoning_state(prompt_tail: str, tags: ReasoningTags = THINK) -> ReasoningState:
    """Return the state in which a prompt leaves its reply, judging by its very end."""
    tail = prompt_tail.rstrip()
    if any(tail.endswith(start + tags.label) for start, _ in tags.pairs):
        return ReasoningState.OPEN
    if any(tail.endswith(end) for _, end in tags.pairs):
        return ReasoningState.OFF
    return ReasoningState.OPTIONAL


def decode_prompt(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    return tokenizer.decode_long([token for token in token_ids if token >= 0])  # the others stand for embeddings


class AnswerFinder:
    """Follows a reply as it arrives, to tell its answer from the reasoning before it."""

    def __init__(self, state: ReasoningState, starts: tuple[str, ...], end: re.Pattern[str]) -> None:
        self._state = state
        self._starts = starts
        self._end = end
        self._undecided = ""  # the start of a reply, for as long as it may become one of `starts`
        self._recent = ""  # the end of the reasoning so far
        self._skips_spaces = False

    def split(self, text: str) -> tuple[str, str]:
        """Return the part of the text that comes before the answer, and the part that belongs to it."""
        text = self._decide(text) if self._state is ReasoningState.OPTIONAL else self.flush() + text
        before = ""
        if self._state is ReasoningState.OPEN:
            cut = self._end_of_reasoning(text)
            before = text[:cut]
            text = text[cut:]
        answer = text.lstrip() if self._skips_spaces else text
        if answer:
            self._skips_spaces = False
        return before + text[: len(text) - len(answer)], answer

    def see_marker(self, marker: str) -> None:
        """Take note of a special token that is left out of the text."""
        if marker in self._starts and self._state is ReasoningState.OPTIONAL:
            self._state = ReasoningState.OPEN
        if self._state is ReasoningState.OPEN:
            self._end_of_reasoning(marker)

    def flush(self) -> str:
        """Return what `split` has held back."""
        held = self._undecided
        self._undecided = ""
        return held

    def _decide(self, text: str) -> str:
        self._undecided += text
        opening = self._undecided.lstrip()
        if opening.startswith(self._starts):
            self._state = ReasoningState.OPEN
        elif any(start.startswith(opening) for start in self._starts):
            return ""
        else:
            self._state = ReasoningState.OFF
        return self.flush()

    def _end_of_reasoning(self, text: str) -> int:
        seen = self._recent + text
        end = self._end.search(seen)
        if end is None:
            self._recent = seen[-MAX_MARKER_CHARACTERS:]
            return len(text)
        self._state = ReasoningState.OFF
        self._skips_spaces = True
        return end.end() - len(self._recent)
