"""A helper process that renders the chat templates which requests bring.

Jinja's sandbox keeps a template away from the system, but only a process can be held to a time and to a memory size.
"""

import json
import resource
import signal
import sys
from typing import Any

import psutil

TIME_LIMIT_S = 5  # of the processor
MEMORY_LIMIT_MIB = 256  # beyond what the conversation itself takes
_MAX_GROWTH = 16  # from a request's size to its prompt's
_SPARE_CHARACTERS = 1 << 20


def apply_template(
    tokenizer: Any, conversation: list[dict[str, Any]], template: str | None, options: dict[str, Any]
) -> str:
    if all(message["content"] is not None for message in conversation):
        return tokenizer.apply_chat_template(conversation, chat_template=template, **options | {"tokenize": False})
    # apply_chat_template removes a null content, and DeepSeek-R1's templates show tool calls only beside one.
    from transformers.utils.chat_template_utils import render_jinja_template

    template = tokenizer.get_chat_template(template, options.get("tools"))
    variables = tokenizer.special_tokens_map | options
    texts, _ = render_jinja_template([conversation], chat_template=template, **variables)
    return texts[0]


def _render(tokenizer: Any, line: str) -> dict[str, str]:
    try:
        text = apply_template(tokenizer, *json.loads(line))
    except MemoryError:
        return {"excess": f"takes over {MEMORY_LIMIT_MIB} MiB of memory"}
    except Exception as error:
        return {"error": str(error)[:1000]}
    if len(text) > _MAX_GROWTH * len(line) + _SPARE_CHARACTERS:
        return {"excess": f"writes over {_MAX_GROWTH} times as much text as it is given"}
    return {"text": text}


def _limit_memory(num_bytes: int) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + num_bytes
    if hard_limit == resource.RLIM_INFINITY or limit < hard_limit:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would take seconds to import it
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    for line in sys.stdin:
        _limit_memory((MEMORY_LIMIT_MIB << 20) + _MAX_GROWTH * len(line))
        signal.setitimer(signal.ITIMER_PROF, TIME_LIMIT_S)
        answer = _render(tokenizer, line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        _limit_memory(1 << 40)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
