"""Tokenizes a prompt's text, and cuts or pads it to the length that the caller asks for."""

import sys
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.core import checks
from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import InvalidRequestError, PromptTooLongError
from tokenmill.text.tokens.tokenizer import Tokenizer

_MAX_CHARACTERS_PER_TOKEN = 64  # on average; prose has about four
_MIN_TAIL_CHARACTERS = 1 << 20
_SPARE_TOKENS = 256  # those at the start of a text's tail may differ from the whole text's


class Truncation(NamedTuple):
    limit: int
    side: str  # the one that is cut

    def kept(self) -> slice:
        return slice(-self.limit, None) if self.side == "left" else slice(self.limit)


class Tokenized(NamedTuple):
    token_ids: list[int]
    written: slice  # all but the tokens that the tokenizer added
    is_truncated: bool


def read_truncation(tokenization: Mapping[str, Any], max_length: int, info: EngineInfo) -> Truncation | None:
    limit = tokenization.get("truncate_prompt_tokens")
    default_side = "right" if info.is_encoder else "left"
    if limit is None and tokenization.get("truncation"):  # transformers' spelling, which keeps the start
        limit = tokenization.get("max_length") or -1
        default_side = "right"
    if limit is None:
        return None
    limit = max_length if limit == -1 else checks.integer("truncate_prompt_tokens", limit, 1)
    side = tokenization.get("truncation_side") or default_side
    if side not in ("left", "right"):
        raise checks.refuse("truncation_side", "left or right", side)
    return Truncation(min(limit, sys.maxsize), side)


def padding_for(
    length: int, tokenization: Mapping[str, Any], max_length: int, tokenizer: Tokenizer | None
) -> list[int]:
    """Return the tokens to append. The model attends to them, as it does in vLLM."""
    padding = tokenization.get("padding")
    if padding in (None, False, "do_not_pad"):
        return []
    if padding != "max_length":
        raise checks.refuse("padding", "max_length or do_not_pad", padding)
    if tokenizer is None or tokenizer.hf.pad_token_id is None:
        raise InvalidRequestError("padding needs a tokenizer with a padding token. Leave it out.", "padding")
    padded_length = checks.integer("max_length", tokenization.get("max_length") or max_length, 1, max_length)
    return [tokenizer.hf.pad_token_id] * (padded_length - length)


def tokenize(
    text: str, tokenizer: Tokenizer, add_special_tokens: bool, truncation: Truncation | None, info: EngineInfo
) -> Tokenized:
    """A model was trained with the tokens that its tokenizer adds, so truncation keeps them if they fit."""
    before, after = tokenizer.added_around if add_special_tokens else ([], [])
    if truncation is None:
        body = _whole(text, tokenizer, len(before) + len(after), info)
        is_truncated = False
    else:
        if truncation.limit < len(before) + len(after):
            before = []
            after = []
        room = truncation.limit - len(before) - len(after)
        cut = _end if truncation.side == "left" else _start
        body, is_truncated = cut(text, tokenizer, room)
    return Tokenized([*before, *body, *after], slice(len(before), len(before) + len(body)), is_truncated)


def check_length(info: EngineInfo, *, num_tokens: int = 0, text: str = "", num_reserved: int = 0) -> None:
    """Refuse a prompt past the context. Overlong text is refused before it takes seconds to tokenize."""
    fits = num_tokens + num_reserved <= info.max_model_len
    if fits and len(text) <= info.max_model_len * _MAX_CHARACTERS_PER_TOKEN:
        return
    size = f"{len(text)} characters" if fits else f"{num_tokens} tokens"
    fix = "Shorten it, set truncate_prompt_tokens, or raise max_model_len."
    detail = f"output included, but the prompt has {size}. {fix}"
    raise PromptTooLongError(detail, info.max_model_len, None if fits else num_tokens)


def _whole(text: str, tokenizer: Tokenizer, num_added: int, info: EngineInfo) -> list[int]:
    check_length(info, text=text)
    token_ids: list[int] = []
    num_tokens = num_added
    for run in tokenizer.encode_in_runs(text):
        num_tokens += len(run)
        if num_tokens <= info.max_model_len:  # the others are only counted, for the error
            token_ids += run
    check_length(info, num_tokens=num_tokens)
    return token_ids


def _start(text: str, tokenizer: Tokenizer, count: int) -> tuple[list[int], bool]:
    """Return a text's first tokens, and whether it has more."""
    token_ids: list[int] = []
    for run in tokenizer.encode_in_runs(text):
        token_ids += run
        if len(token_ids) > count:
            return token_ids[:count], True
    return token_ids, False


def _end(text: str, tokenizer: Tokenizer, count: int) -> tuple[list[int], bool]:
    """Return a text's last tokens, and whether it has more. Of a very long text, only the tail is tokenized."""
    num_characters = _MIN_TAIL_CHARACTERS
    while True:
        token_ids: deque[int] = deque(maxlen=count)
        num_tokens = 0
        for run in tokenizer.encode_in_runs(text[-num_characters:]):
            token_ids += run
            num_tokens += len(run)
        if num_characters >= len(text) or num_tokens > count + _SPARE_TOKENS:
            return list(token_ids), num_tokens > count
        num_characters *= 4
