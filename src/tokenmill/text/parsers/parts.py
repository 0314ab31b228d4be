"""The parts that a reply is split into."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCall:
    index: int
    name: str


@dataclass(frozen=True)
class ToolArguments:
    index: int
    text: str


Part = Reasoning | Content | ToolCall | ToolArguments


def merge_parts(parts: Iterable[Part]) -> list[Part]:
    """Join the neighbours that continue one text."""
    merged: list[Part] = []
    for _, group in groupby(parts, type):
        run = list(group)
        texts = [part for part in run if not isinstance(part, ToolCall)]
        if texts:
            joined = "".join(part.text for part in texts)
            merged.append(replace(texts[0], text=joined))
        else:
            merged += run
    return merged
