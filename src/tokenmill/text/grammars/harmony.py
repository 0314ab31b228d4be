"""The grammar of a whole reply in harmony. Its reasoning is free, and its answer and arguments are bound."""

import json

from tokenmill.text.formats.harmony import (
    ANALYSIS,
    ASSISTANT,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END,
    FINAL,
    FUNCTIONS,
    MESSAGE,
    RECIPIENT,
    START,
)
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.grammars.calls import ANSWER, OptionalCalls
from tokenmill.text.schemas import Schema
from tokenmill.text.tokens.tokenizer import Tokenizer

_GRAMMAR_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)  # each has a rule, such as start_token


def reply_grammar(
    state: ReasoningState, calls: OptionalCalls | None, tokenizer: Tokenizer, has_answer: bool
) -> tuple[str, dict[str, Schema]]:
    """Return a grammar in Lark, and the schemas that it refers to. Without an answer's grammar, text is free."""
    tokens = [f"{marker.strip('<|>')}_token: <[{tokenizer.added_ids[marker]}]>" for marker in _GRAMMAR_MARKERS]
    arguments = calls.arguments if calls else {}
    is_forced = bool(calls and calls.is_forced)
    answer = f"@{ANSWER}" if has_answer else "TEXT"
    rules = [
        *tokens,
        "TEXT: /(?s:.*)/",
        f'opening: start_token "{ASSISTANT}"',
        "next: end_token opening",
        'json_type: " "? constrain_token / ?json/ | " json"',
        f'thought: channel_token "{ANALYSIS}" message_token TEXT next',
        f'preamble: channel_token "{COMMENTARY}" message_token TEXT next',
        f'final: channel_token "{FINAL}" json_type? message_token {answer}',
        *_call_rules(list(arguments)),
    ]
    endings = [] if is_forced else ["final"]
    if arguments:
        endings.append("call")
    rules.append(f"ending: {' | '.join(endings)}")
    # A preamble would join the answer's text. And a model that may think again could put off a forced call for ever.
    is_bound = has_answer or is_forced
    first_steps = "thought?" if is_bound else "(thought | preamble)*"
    later_steps = "" if is_bound else first_steps
    if state is ReasoningState.OPTIONAL:
        start = f"opening? {first_steps} ending"
    elif state is ReasoningState.OPEN:
        start = f"TEXT next {later_steps} ending"
    else:  # the prompt has begun the answer
        start = "next call" if is_forced else answer
    schemas = {f"tool{index}": schema for index, schema in enumerate(arguments.values())}
    return "\n".join([f"start: {start}", *rules]), schemas


def _call_rules(names: list[str]) -> list[str]:
    """The recipient may stand before the channel or after it. A call's last token is one that ends the reply."""
    if not names:
        return []
    calls = []
    for index, name in enumerate(names):
        recipient = json.dumps(RECIPIENT + FUNCTIONS + name)
        calls.append(f"({recipient} call_channel | call_channel {recipient}) json_type? message_token @tool{index}")
    return [f'call_channel: channel_token ("{COMMENTARY}" | "{ANALYSIS}")', f"call: {' | '.join(calls)}"]
