"""What Kimi K2's chat template needs of the messages that it is given."""

import itertools

from tokenmill.text.chat.messages import Turn
from tokenmill.text.schemas import as_dict


def with_kimi_call_ids(turns: list[Turn]) -> list[Turn]:
    """The template writes a call's id and not its name. The model's own ids hold the name, and a running number."""
    numbers = itertools.count()
    new_ids: dict[str, str] = {}
    renamed = []
    for turn in turns:
        turn = dict(turn)
        if "tool_calls" in turn:
            turn["tool_calls"] = [dict(as_dict(call)) for call in turn["tool_calls"]]
        for call in turn.get("tool_calls", ()):
            new_id = f"functions.{as_dict(call.get('function')).get('name')}:{next(numbers)}"
            new_ids[str(call.get("id"))] = new_id
            call["id"] = new_id
        if "tool_call_id" in turn:
            turn["tool_call_id"] = new_ids.get(str(turn["tool_call_id"]), turn["tool_call_id"])
        renamed.append(turn)
    return renamed
