"""A helper process that turns constraints into an llguidance grammar, and tries it.

It is a process because a deep grammar overflows llguidance's stack, and a slow one can only be stopped by a kill.
"""

import json
import signal
import sys
import threading
from typing import Any

TIME_LIMIT_S = 30
_STACK_BYTES = 2 << 20  # well under a normal thread's, so that a grammar which passes here is safe in the engine


def _to_grammar(name: str, kind: Any, constraint: Any) -> dict[str, Any]:
    import llguidance

    if kind == "json":
        return {"name": name, "json_schema": constraint}
    if kind == "choice":  # as one terminal, since the parser can follow only some 2,000 rules at once
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in constraint if choice)
        optional = "?" if "" in constraint else ""
        text = f"start: CHOICE{optional}\nCHOICE: {choices}" if choices else 'start: ""'
    else:
        text = llguidance.grammar_from(kind, constraint)
    if not text.lstrip().startswith("{"):
        return {"name": name, "lark_grammar": text}
    [grammar] = json.loads(text)["grammars"]
    return grammar | {"name": name}


def _compile(parts: list[tuple[str, str, Any]]) -> dict[str, str]:
    """The first part is the start, and may refer to the others by their names."""
    import llguidance

    try:
        grammar = json.dumps({"grammars": [_to_grammar(*part) for part in parts]})
        is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    except Exception as error:
        return {"error": str(error)}
    return {"error": messages[0]} if is_error else {"grammar": grammar}


def _serve() -> None:
    for line in sys.stdin:
        signal.alarm(TIME_LIMIT_S)
        answer = _compile(json.loads(line))
        print(json.dumps(answer), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
