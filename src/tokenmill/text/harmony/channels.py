"""Tells harmony's reasoning from its answer, by the channel that a message is on."""

import re

from tokenmill.core.reasoning_meter import ReasoningBounds
from tokenmill.text.harmony.markers import (
    ANALYSIS,
    ASSISTANT,
    CALL,
    CHANNEL,
    END,
    ENDS,
    FINAL,
    HEADER_OPENINGS,
    MARKERS,
    MESSAGE,
    RETURN,
    START,
)
from tokenmill.text.reasoning import AnswerFinder, ReasoningState, decode_prompt
from tokenmill.text.tokenizer import Tokenizer

_MAX_HEADER_TOKENS = 64
_ANSWER_HEADER = re.compile(f"{re.escape(CHANNEL + FINAL)}.{{0,32}}?{re.escape(MESSAGE)}")


class Harmony:
    """OPTIONAL stands for a prompt that ends between messages, OPEN for one that ends inside the analysis."""

    end = END
    markers = MARKERS
    is_reserved = True
    stop_markers = (RETURN, CALL)

    def state_after(self, tokenizer: Tokenizer, token_ids: list[int], is_continued: bool) -> ReasoningState:
        start = _start_of_last_message(tokenizer, token_ids)
        if start is None:
            return ReasoningState.OFF
        opening = decode_prompt(tokenizer, token_ids[start : start + _MAX_HEADER_TOKENS])
        if opening == START + ASSISTANT or tokenizer.added_tokens.get(token_ids[-1]) in ENDS:
            return ReasoningState.OPTIONAL
        is_in_analysis = opening.startswith(START + ASSISTANT + CHANNEL + ANALYSIS + MESSAGE)
        return ReasoningState.OPEN if is_in_analysis else ReasoningState.OFF

    def answer_finder(self, state: ReasoningState, call_markers: tuple[str, ...]) -> AnswerFinder:
        return AnswerFinder(state, HEADER_OPENINGS, _ANSWER_HEADER)

    def bounds(self, state: ReasoningState, call_markers: tuple[str, ...]) -> ReasoningBounds:
        """A message on the analysis channel whose header names a recipient is a call."""
        return ReasoningBounds(
            start=rf"(?:\A|{re.escape(START + ASSISTANT)}){re.escape(CHANNEL + ANALYSIS + MESSAGE)}",
            end="|".join(map(re.escape, ENDS)),
            is_open=state is ReasoningState.OPEN,
            may_reopen=True,
        )


def _start_of_last_message(tokenizer: Tokenizer, token_ids: list[int]) -> int | None:
    start_id = tokenizer.added_ids[START]
    indices = reversed(range(len(token_ids)))
    return next((index for index in indices if token_ids[index] == start_id), None)
