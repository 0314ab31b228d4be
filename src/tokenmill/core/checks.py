"""Checks on the numbers that callers pass."""

import math
import numbers
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

from tokenmill.core.errors import InvalidRequestError

_RUN_LENGTH = 1 << 16


def refuse(name: str, rule: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {rule}, got {reprlib.repr(value)}.", name)


def _range(low: float, high: float, above: bool) -> str:
    if high < math.inf:
        return f" in {'(' if above else '['}{low}, {high}]"
    if low > -math.inf:
        return f" {'above' if above else 'of at least'} {low}"
    return ""


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    is_whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or not low <= int(value) <= high:
        raise refuse(name, f"an integer{_range(low, high, above=False)}", value)
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> float:
    """Return `value` as a finite float from `low` (or, with `above`, past it) to `high`."""
    is_real: bool = isinstance(value, numbers.Real)
    is_finite = is_real and abs(value) < 1e300  # math.isfinite would raise for a huge integer
    if not is_finite or not low <= value <= high or (above and value == low):
        raise refuse(name, f"a number{_range(low, high, above)}", value)
    return float(value)


def items(name: str, value: Any, kind: str) -> list[Any]:
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        raise refuse(name, f"a list of {kind}", value)
    return list(value)


def token_ids(name: str, value: Any, vocab_size: float = math.inf) -> list[int]:
    """Return a new list of ids within the vocabulary, from a list, an array or a tensor."""
    if not isinstance(value, list):
        value = items(name, value.tolist() if hasattr(value, "tolist") else value, "token ids")
    ids = []
    for run in in_runs(value):
        ids += _run_of_token_ids(name, run, vocab_size)
    return ids


def in_runs(values: list[Any]) -> Iterator[list[Any]]:
    """Cut a long list, so that other threads get their turns while it is checked."""
    return (values[start : start + _RUN_LENGTH] for start in range(0, len(values), _RUN_LENGTH))


def _run_of_token_ids(name: str, ids: list[Any], vocab_size: float) -> list[int]:
    if not set(map(type, ids)) <= {int}:
        if not all(isinstance(token, numbers.Integral) for token in ids):
            raise refuse(name, "a flat list of integer token ids", ids)
        ids = [int(token) for token in ids]
    if not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong = min(ids) if min(ids) < 0 else max(ids)
        raise refuse(name, f"token ids{_range(0, vocab_size - 1, above=False)} (the vocabulary)", wrong)
    return ids
