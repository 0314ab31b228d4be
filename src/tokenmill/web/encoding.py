"""Writes JSON in pieces, so that a large reply is never encoded, or held, in one."""

import base64
import itertools
import json
import secrets
from collections.abc import Iterable
from typing import Any

import msgspec

from tokenmill.core.threads import stop_if_abandoned

_PLACEHOLDER = secrets.token_hex()  # no client can know it
_ENCODED_PLACEHOLDER = msgspec.json.encode(_PLACEHOLDER)
_BASE64_RUN_BYTES = 3 << 18  # a multiple of 3, so that only the last run is padded


class _LongValue:
    """A value that is encoded already. It can stand anywhere in a reply, and in many places at the cost of one."""

    opening: bytes
    closing: bytes

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces  # all that stands between the opening and the closing


class LongString(_LongValue):
    opening = b'"'
    closing = b'"'

    @classmethod
    def of(cls, runs: Iterable[str]) -> "LongString":
        return cls([encode(run)[1:-1] for run in runs])

    @classmethod
    def in_base64(cls, data: bytes | memoryview) -> "LongString":
        runs = (data[start : start + _BASE64_RUN_BYTES] for start in range(0, len(data), _BASE64_RUN_BYTES))
        return cls([base64.b64encode(run) for run in runs])


class LongObject(_LongValue):
    opening = b"{"
    closing = b"}"

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "LongObject":
        return cls([encode(fields)[1:-1]])


class LongArray(_LongValue):
    opening = b"["
    closing = b"]"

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
    values: list[_LongValue] = []

    def set_aside(value: _LongValue) -> str:
        values.append(value)
        return _PLACEHOLDER

    try:
        data = msgspec.json.encode(content, enc_hook=set_aside)
    except (UnicodeEncodeError, OverflowError):  # a client's lone surrogate is echoed as the escape that it came in
        values.clear()
        data = json.dumps(content, default=set_aside).encode()
    if not values:
        return [data]
    first, *others = data.split(_ENCODED_PLACEHOLDER)
    pieces = [first]
    for value, after in zip(values, others, strict=True):
        pieces += [value.opening, *value.pieces, value.closing, after]
    return pieces
