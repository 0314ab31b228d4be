"""Tells from a prompt whether its reply starts with reasoning."""

import enum

THINK_START = "<think>"
THINK_END = "</think>"
# vLLM's names for --reasoning-parser. They behave alike here, because the prompt shows how the reply starts.
REASONING_PARSERS = ("deepseek_r1", "qwen3")


class ReasoningState(enum.Enum):
    OFF = enum.auto()  # all of the reply is content
    OPEN = enum.auto()  # the reply is reasoning until THINK_END
    OPTIONAL = enum.auto()  # likewise, but only if it starts with THINK_START


def reasoning_state(prompt_tail: str) -> ReasoningState:
    """Return the state in which a rendered prompt leaves its reply."""
    tail = prompt_tail.rstrip()
    if tail.endswith(THINK_START):
        return ReasoningState.OPEN
    if tail.endswith(THINK_END):
        return ReasoningState.OFF
    return ReasoningState.OPTIONAL
