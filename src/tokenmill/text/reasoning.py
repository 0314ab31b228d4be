"""Tells where a reply's reasoning starts and ends."""

import enum
import re

from tokenmill.text.tokenizer import Tokenizer

THINK_START = "<think>"
THINK_END = "</think>"
# vLLM's names for --reasoning-parser. They behave alike here, because the prompt shows how the reply starts.
REASONING_PARSERS = ("deepseek_r1", "qwen3")

_NUM_TAIL_TOKENS = 16  # enough of a prompt's end to hold a marker
_OPENS_WITH_REASONING = re.compile(rf"\w*\s*{THINK_START}")  # after the name of a role, if there is one
_MAX_NAME_CHARACTERS = 64
# What follows a call's marker, unless the reasoning merely mentions it: a bracket, perhaps after a tool's name.
_CALL_OPENING = rf"(?:\s\s?|[\w-]{{0,{_MAX_NAME_CHARACTERS}}})[\[{{<]"


class ReasoningState(enum.Enum):
    OFF = enum.auto()  # all of the reply is content
    OPEN = enum.auto()  # the reply is reasoning until THINK_END
    OPTIONAL = enum.auto()  # likewise, but only if it starts with THINK_START


def reasoning_state(prompt_tail: str) -> ReasoningState:
    """Return the state in which a prompt leaves its reply, judging by its very end."""
    tail = prompt_tail.rstrip()
    if tail.endswith(THINK_START):
        return ReasoningState.OPEN
    if tail.endswith(THINK_END):
        return ReasoningState.OFF
    return ReasoningState.OPTIONAL


def reasoning_after(tokenizer: Tokenizer, token_ids: list[int], is_continued: bool) -> ReasoningState:
    """Return the state at a prompt's end. With `is_continued`, the prompt is known to end inside a reply."""
    state = reasoning_state(_decode(tokenizer, token_ids[-_NUM_TAIL_TOKENS:]))
    if state is not ReasoningState.OPTIONAL:
        return state
    # The reply may have been begun. A marker that a user merely mentions must not count, so look at its turn alone.
    start = _start_of_last_turn(tokenizer, token_ids)
    opening = _decode(tokenizer, token_ids[start : start + _NUM_TAIL_TOKENS])
    if not is_continued and not (start and _OPENS_WITH_REASONING.match(opening)):
        return ReasoningState.OPTIONAL
    turn = _decode(tokenizer, token_ids[start:])
    if THINK_START not in turn and THINK_END not in turn:
        return ReasoningState.OPTIONAL
    return ReasoningState.OPEN if turn.rfind(THINK_START) > turn.rfind(THINK_END) else ReasoningState.OFF


def _start_of_last_turn(tokenizer: Tokenizer, token_ids: list[int]) -> int:
    """Templates set turns apart with added tokens. Return 0 if there is none but a first one, such as a BOS."""
    for index in range(len(token_ids) - 1, 0, -1):
        text = tokenizer.added_tokens.get(token_ids[index], "")
        if text.strip() and text not in (THINK_START, THINK_END):
            return index + 1
    return 0


def _decode(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    return tokenizer.decode_long([token for token in token_ids if token >= 0])  # the others stand for embeddings


class AnswerFinder:
    """Follows a reply as it arrives, to tell its answer from the reasoning before it."""

    def __init__(self, state: ReasoningState, call_markers: tuple[str, ...]) -> None:
        self._state = state
        self._ends = re.compile("|".join([THINK_END, *(re.escape(each) + _CALL_OPENING for each in call_markers)]))
        self._longest_end = max(map(len, (THINK_END, *call_markers))) + _MAX_NAME_CHARACTERS
        self._undecided = ""  # the start of a reply, for as long as THINK_START may follow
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
        if marker == THINK_START and self._state is ReasoningState.OPTIONAL:
            self._state = ReasoningState.OPEN
        elif marker == THINK_END and self._state is ReasoningState.OPEN:
            self._state = ReasoningState.OFF
            self._skips_spaces = True

    def flush(self) -> str:
        """Return what `split` has held back."""
        held = self._undecided
        self._undecided = ""
        return held

    def _decide(self, text: str) -> str:
        self._undecided += text
        opening = self._undecided.lstrip()
        if opening.startswith(THINK_START):
            self._state = ReasoningState.OPEN
        elif THINK_START.startswith(opening):
            return ""
        else:
            self._state = ReasoningState.OFF
        return self.flush()

    def _end_of_reasoning(self, text: str) -> int:
        seen = self._recent + text
        end = self._ends.search(seen)
        if end is None:
            self._recent = seen[-self._longest_end :]
            return len(text)
        self._state = ReasoningState.OFF
        self._skips_spaces = True
        return end.end() - len(self._recent)
