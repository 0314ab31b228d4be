"""A process that turns constraints into llguidance grammars, and tries them: a JSON line in, a JSON line out.

It is a process because a deep grammar overflows llguidance's stack, and a slow one can only be stopped by a kill.
"""

import json
import signal
import sys
import threading
from typing import Any

TIME_LIMIT_S = 30
_STACK_BYTES = 2 << 20  # well under a normal thread's, so that a grammar which passes here is safe in the engine


def _compile(kind: str, constraint: Any, json_options: Any) -> dict[str, str]:
    import llguidance

    try:
        if kind == "json":
            grammar = llguidance.LLMatcher.grammar_from_json_schema(constraint, defaults=json_options)
        elif kind == "choice":
            grammar = "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in constraint)
        else:
            grammar = llguidance.grammar_from("regex" if kind == "regex" else "grammar", constraint)
        is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    except Exception as error:
        return {"error": str(error)}
    return {"error": messages[0]} if is_error else {"grammar": grammar}


def _serve() -> None:
    for line in sys.stdin:
        signal.alarm(TIME_LIMIT_S)
        kind, constraint, json_options = json.loads(line)
        answer = _compile(kind, constraint, json_options)
        print(json.dumps(answer), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
