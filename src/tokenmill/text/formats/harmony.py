"""Harmony, the format of gpt-oss. A message's channel tells the reasoning from the answer.

A message is <|start|>HEADER<|message|>TEXT<|end|>. Its header names a role, and perhaps a channel and a tool.
"""

import re

from tokenmill.core.reasoning_meter import ReasoningBounds
from tokenmill.text.formats.reasoning import AnswerFinder, ReasoningState, decode_prompt
from tokenmill.text.tokens.tokenizer import Tokenizer

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"  # in a header, before the type of the text
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"  # in place of END, it ends a reply with a tool call
RETURN = "<|return|>"  # likewise, with an answer

ENDS = (END, CALL, RETURN)
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS)

ANALYSIS = "analysis"  # the channel of the reasoning
COMMENTARY = "commentary"  # of tool calls, and of the text that announces them
FINAL = "final"  # of the answer

ASSISTANT = "assistant"
RECIPIENT = " to="
FUNCTIONS = "functions."  # the namespace of a request's tools

# A prompt ends in the middle of a header, so a reply may open with any part of one.
HEADER_OPENINGS = (START, CHANNEL, CONSTRAIN, MESSAGE, RECIPIENT.lstrip())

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
