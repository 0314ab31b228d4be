"""Lets two chains of kernels run at once, where neither could keep the card busy alone."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

_MAX_ROWS = 256

Side = TypeVar("Side")
Main = TypeVar("Main")


def can_branch(x: Tensor) -> bool:
    """Whether `side_by_side` would run two chains at once."""
    return len(x) <= _MAX_ROWS and _is_capturing(x.device)


def side_by_side(x: Tensor, side: Callable[[], Side], main: Callable[[], Main]) -> tuple[Side, Main]:
    """For two chains of products, in a step with as many tokens as `x` has rows. With many, each fills the card."""
    return at_once(x.device, side, main) if can_branch(x) else (side(), main())


def at_once(device: torch.device, side: Callable[[], Side], main: Callable[[], Main]) -> tuple[Side, Main]:
    """Return both results. `side` must not talk to other ranks."""
    if not _is_capturing(device):
        return side(), main()
    stream = torch.cuda.current_stream()
    side_stream = _side_stream(device)
    side_stream.wait_stream(stream)
    main_result = main()  # what is captured first tends to start first
    with torch.cuda.stream(side_stream):
        side_result = side()
    stream.wait_stream(side_stream)
    return side_result, main_result


def _is_capturing(device: torch.device) -> bool:
    """Only a graph branches: outside one, the host could not launch the kernels quickly enough to gain anything."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
