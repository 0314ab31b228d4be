"""Reads JSON from a client: first measured against the limits, then parsed in a way that lets other threads run."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenmill.core.threads import stop_if_abandoned
from tokenmill.settings.server import ServerArgs
from tokenmill.web.wire import HttpError

_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_SLICE_CHARACTERS = 1 << 20
_MAX_UNBROKEN_CHARACTERS = 1 << 20  # the parser takes up to 20 ms for these


def checked_text(data: bytes, limits: ServerArgs) -> str:
    """Decode JSON and check its size. Parse the text that is returned, so that the parser sees what the check saw."""
    text = data.decode(json.detect_encoding(data))
    _check_structure(text, limits)
    return text


def parse(text: str) -> Any:
    if len(text) <= _MAX_UNBROKEN_CHARACTERS:
        return json.loads(text)
    return json.loads(text, parse_int=_to_int, parse_float=_to_float)


# The parser lets no other thread run, except while it is in a Python function such as these.
def _to_int(text: str) -> int:
    return int(text)


def _to_float(text: str) -> float:
    return float(text)


def _check_structure(text: str, limits: ServerArgs) -> None:
    """Count without parsing. Parsed, a value takes up to 30 times its size, and blocks the server as it is checked."""
    depth = 0
    num_values = 0
    num_quotes = 0
    num_containers = 0
    for marks, num_escapes in _marks(text):
        is_quote = marks == ord('"')
        is_outside_strings = np.cumsum(is_quote, dtype=np.uint8) % 2 == num_quotes % 2
        marks = marks[is_outside_strings & ~is_quote]
        brackets = marks[marks != ord(",")]
        is_opening = (brackets == ord("[")) | (brackets == ord("{"))
        depths = depth + np.cumsum(np.where(is_opening, np.int8(1), np.int8(-1)), dtype=np.int32)
        if depths.max(initial=0) > limits.max_json_depth:
            raise HttpError(
                400,
                f"The JSON is nested more than {limits.max_json_depth} deep. Flatten it, or raise --max-json-depth.",
            )
        depth = int(depths[-1]) if len(depths) else depth
        num_values += len(marks) - len(brackets) + num_escapes
        num_quotes += int(np.count_nonzero(is_quote))
        num_containers += int(np.count_nonzero(is_opening))
        if num_values > limits.max_json_values:
            raise _too_many(limits.max_json_values, "values and escapes", "--max-json-values")
        if num_quotes // 2 + num_containers > limits.max_json_objects:
            raise _too_many(limits.max_json_objects, "objects, arrays and strings", "--max-json-objects")


def _marks(text: str) -> Iterator[tuple[np.ndarray[Any, np.dtype[np.uint8]], int]]:
    """For each slice of the text, yield its brackets, commas and unescaped quotes, and how many escapes it has."""
    open_escape = b""
    for start in range(0, len(text), _SLICE_CHARACTERS):
        stop_if_abandoned()
        data = open_escape + text[start : start + _SLICE_CHARACTERS].encode()
        unpaired = data.replace(b"\\\\", b"")
        num_escapes = (len(data) - len(unpaired)) // 2 + unpaired.count(b"\\")
        open_escape = b"\\" if unpaired.endswith(b"\\") else b""
        marks = unpaired.replace(b'\\"', b"").translate(None, _ALL_BUT_MARKS)
        yield np.frombuffer(marks, np.uint8), num_escapes


def _too_many(limit: int, what: str, flag: str) -> HttpError:
    return HttpError(413, f"The JSON has more than {limit} {what}. Send less, or raise {flag}.")
