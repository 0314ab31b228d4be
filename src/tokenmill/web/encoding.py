"""Writes JSON in pieces, so that a large reply is never encoded, or held, in one."""

import itertools
import json
import secrets
from collections.abc import Iterable
from typing import Any

import msgspec

from tokenmill.core.threads import stop_if_abandoned

_PLACEHOLDER = secrets.token_hex()  # no client can know it
_ENCODED_PLACEHOLDER = msgspec.json.encode(_PLACEHOLDER)


class LongArray:
    """An array that is encoded already. It can stand anywhere in a reply, and in many places at the cost of one."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces  # the items and their commas, without the brackets

    @classmethod
    def of(cls, items: Iterable[Any], run_length: int = 256) -> "LongArray":
        """Encode the items a run at a time. Other threads get their turns in between."""
        remaining = iter(items)
        runs = []
        while run := list(itertools.islice(remaining, run_length)):
            stop_if_abandoned()
            pieces = encode_in_pieces(run)
            pieces[0] = pieces[0].removeprefix(b"[")
            pieces[-1] = pieces[-1].removesuffix(b"]")
            runs.append(cls(pieces))
        return cls.joined(runs)

    @classmethod
    def joined(cls, arrays: Iterable["LongArray"]) -> "LongArray":
        pieces: list[bytes] = []
        for array in arrays:
            if pieces and array.pieces:
                pieces.append(b",")
            pieces += array.pieces
        return cls(pieces)


def encode(content: object) -> bytes:
    return b"".join(encode_in_pieces(content))


def encode_in_pieces(content: object) -> list[bytes]:
    arrays: list[LongArray] = []

    def set_aside(array: LongArray) -> str:
        arrays.append(array)
        return _PLACEHOLDER

    try:
        data = msgspec.json.encode(content, enc_hook=set_aside)
    except (UnicodeEncodeError, OverflowError):  # a client's lone surrogate is echoed as the escape that it came in
        arrays.clear()
        data = json.dumps(content, default=set_aside).encode()
    if not arrays:
        return [data]
    first, *others = data.split(_ENCODED_PLACEHOLDER)
    pieces = [first]
    for array, after in zip(arrays, others, strict=True):
        pieces += [b"[", *array.pieces, b"]", after]
    return pieces
