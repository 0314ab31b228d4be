"""Counts a reply's reasoning tokens. The caller's side does so for the usage, and the engine for a budget."""

import re

from msgspec import Struct

MAX_MARKER_CHARACTERS = 128  # of the text that shows where reasoning starts or ends


class ReasoningBounds(Struct, frozen=True):
    """Where the reasoning of one reply lies. Markers are found in text, since some have no token of their own."""

    start: str  # a regular expression
    end: str  # likewise
    is_open: bool  # the prompt has begun the reasoning
    may_reopen: bool = False  # otherwise reasoning can only begin the reply


class ReasoningMeter:
    """A shallow copy can go on apart from it."""

    def __init__(self, bounds: ReasoningBounds) -> None:
        self._bounds = bounds
        self._start = re.compile(bounds.start if bounds.may_reopen else rf"\A\s*(?:{bounds.start})")
        self._end = re.compile(bounds.end)
        self._recent = ""  # since the last marker
        self._is_over = False
        self.is_open = bounds.is_open
        self.num_tokens = 0

    def add(self, token_text: str) -> None:
        """The tokens that complete the two markers are not counted."""
        if self._is_over:
            return
        seen = self._recent + token_text
        # A filler stands for what is cut off, so that no marker seems to begin the reply.
        self._recent = seen if len(seen) <= MAX_MARKER_CHARACTERS else "-" + seen[-MAX_MARKER_CHARACTERS:]
        if not self.is_open:
            if self._start.search(seen):
                self.is_open = True
                self._recent = ""
            elif len(seen) > MAX_MARKER_CHARACTERS:
                self._is_over = not self._bounds.may_reopen
        elif self._end.search(seen):
            self.is_open = False
            self._recent = ""
            self._is_over = not self._bounds.may_reopen
        else:
            self.num_tokens += 1
