"""Tokenizes a long text in windows, since a tokenizer takes some 150 bytes of memory for each byte that it is given.

A token depends only on the text near it. So the last tokens of a window are left to the next one, which starts a little
earlier, at a place from which it cuts their text into the same tokens.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.threads import stop_if_abandoned

WINDOW_CHARACTERS = 1 << 15
_MAX_WINDOW_CHARACTERS = 1 << 20
_SEAM_TOKENS = 64  # the last tokens of a window, which the text after it may still change
_MAX_SHIFTS = 128  # the cuts in a run of one character repeat with the length of its longest token

RUN_TOKENS = 1 << 14
_MAX_CHARACTER_BYTES = 4

Encode = Callable[[str], list[int]]
Decode = Callable[[list[int]], str]


class _Start(NamedTuple):
    """Where a window starts."""

    position: int
    num_known: int  # of its first tokens, which the window before it has given


def encode_in_runs(encode: Encode, text: str) -> Iterator[list[int]]:
    """Yield the tokens that `encode` would give for the whole text."""
    start = _Start(position=0, num_known=0)
    size = WINDOW_CHARACTERS
    while start.position + size < len(text):
        stop_if_abandoned()
        window = text[start.position : start.position + size]
        token_ids = encode(window)
        overlap = _find_overlap(encode, window, token_ids[start.num_known :])
        if overlap:
            yield token_ids[start.num_known : -_SEAM_TOKENS]
            start = _Start(position=start.position + overlap.position, num_known=overlap.num_known)
            size = WINDOW_CHARACTERS
        elif size < _MAX_WINDOW_CHARACTERS:
            size *= 2
        else:
            raise InvalidRequestError(
                f"The text has a stretch of over {_MAX_WINDOW_CHARACTERS} characters that the tokenizer cannot take "
                "apart, such as a single word. Remove it.",
                "prompt",
            )
    yield encode(text[start.position :])[start.num_known :]


def decode_in_runs(decode: Decode, token_ids: list[int], lead_in: list[int]) -> Iterator[str]:
    """Yield the text that `decode` would give for all the tokens. After `lead_in`, a run keeps its first space."""
    start = 0
    while start < len(token_ids):
        stop_if_abandoned()
        before = lead_in if start else []
        for end in range(start + RUN_TOKENS, start + RUN_TOKENS + _MAX_CHARACTER_BYTES):
            text = decode(before + token_ids[start:end])
            if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # or the run may end inside a character
                break
        yield text.removeprefix(decode(before))
        start = end


def _find_overlap(encode: Encode, window: str, token_ids: list[int]) -> _Start | None:
    """Return a place in the window from which its text ends in the same tokens."""
    if len(token_ids) < 8 * _SEAM_TOKENS:
        return None
    seam = token_ids[-_SEAM_TOKENS:]
    length = 4 * _SEAM_TOKENS * len(window) // len(token_ids)
    while length <= len(window) // 2 and len(encode(window[-length:])) < 2 * _SEAM_TOKENS:
        length *= 2
    if length > len(window) // 2:
        return None
    for shift in range(_MAX_SHIFTS):
        stop_if_abandoned()
        position = len(window) - length - shift
        tail = encode(window[position:])
        if tail[-_SEAM_TOKENS:] == seam:
            return _Start(position=position, num_known=len(tail) - _SEAM_TOKENS)
    return None
