"""`truncation: "auto"`: leaves out a conversation's oldest messages, so that the others fit the context."""

import bisect
import functools

from tokenmill.admission.truncation import Truncation, tokenize
from tokenmill.core.errors import PromptTooLongError
from tokenmill.core.threads import stop_if_abandoned
from tokenmill.server.conversation import ChatRequest
from tokenmill.server.service import Service
from tokenmill.text.chat.messages import SYSTEM_ROLES
from tokenmill.web.wire import Json

_REPLY_SHARE = 8  # a reply with no limit of its own is left one part in this many of the context


async def fit_to_context(service: Service, chat: ChatRequest) -> None:
    """Shorten `chat.messages`. The system messages at the start and the latest question always stay."""
    max_tokens = chat.max_completion_tokens or chat.max_tokens or service.frontend.info.max_model_len // _REPLY_SHARE
    _, prompt_adapter = service.adapters_of(chat.model)
    room = service.prompt_room(prompt_adapter, max_tokens)
    await service.on_thread(functools.partial(_fit, service, chat, room), chat.prompts(service).lane())


def _fit(service: Service, chat: ChatRequest, room: int) -> None:
    messages = chat.messages
    if _fits(service, chat, messages, room):
        return
    shortener = _Shortener(messages)
    starts = shortener.starts()
    index = bisect.bisect_left(starts, True, key=lambda start: _fits(service, chat, shortener.kept(start), room))
    if starts:
        chat.messages = shortener.kept(starts[min(index, len(starts) - 1)])
    if index == len(starts) and chat.truncate_prompt_tokens is None:  # what must stay may be too long by itself
        chat.truncate_prompt_tokens = -1


class _Shortener:
    def __init__(self, messages: list[Json]) -> None:
        self._messages = messages
        self._roles = [message["role"] for message in messages]
        others = (index for index, role in enumerate(self._roles) if role not in SYSTEM_ROLES)
        self._num_leading = next(others, len(messages))
        self._question = max((index for index, role in enumerate(self._roles) if role == "user"), default=-1)

    def starts(self) -> list[int]:
        """Return where the kept messages may start: at a question, or at a step of the work on the latest one.

        So a tool's result is never parted from its call, and the user still has the first word.
        """
        return [
            index
            for index, role in enumerate(self._roles)
            if role == "user" or (role == "assistant" and index > self._question)
        ]

    def kept(self, start: int) -> list[Json]:
        question = [self._messages[self._question]] if 0 <= self._question < start else []
        return self._messages[: self._num_leading] + question + self._messages[start:]


def _fits(service: Service, chat: ChatRequest, messages: list[Json], room: int) -> bool:
    stop_if_abandoned()
    try:
        [prompt] = chat.model_copy(update={"messages": messages}).prompts(service).read()
    except PromptTooLongError:
        return False
    if "prompt_token_ids" in prompt:
        return len(prompt["prompt_token_ids"]) <= room
    frontend = service.frontend
    first_tokens = Truncation(room, "right")  # the rest of a long text is never tokenized
    tokens = tokenize(
        prompt["prompt"], frontend.require_tokenizer(), chat.add_special_tokens, first_tokens, frontend.info
    )
    return not tokens.is_truncated
