"""What Gemma 4's chat template needs of the messages that it is given."""

from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.chat.messages import SYSTEM_ROLES, Turn
from tokenmill.text.formats.reasoning import GEMMA_THOUGHT

_THINK = "<|think|>"  # in a system message, it turns thinking on


def meant_tokens(turn: Turn) -> tuple[str, ...]:
    """Return the special tokens that a message's content stands for when it spells them."""
    if turn["role"] in SYSTEM_ROLES:
        return (_THINK,)
    is_unparsed_reply = turn["role"] == "assistant" and "".join(turn["content"]).startswith(GEMMA_THOUGHT.start)
    return GEMMA_THOUGHT.markers if is_unparsed_reply else ()  # the template cuts its thought out


def check_results_follow_calls(turns: list[Turn]) -> None:
    """The template writes results inside the turn that called for them, and would drop any other without a word."""
    follows_calls = False
    for turn in turns:
        if turn["role"] != "tool":
            follows_calls = "tool_calls" in turn
        elif not follows_calls:
            message = "Gemma 4 reads a tool's result only after its call. Put it right after the message with the call."
            raise InvalidRequestError(message, "messages")
