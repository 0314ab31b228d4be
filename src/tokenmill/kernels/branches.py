"""Lets two chains of kernels run at once, where neither could keep the card busy alone."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

_MAX_ROWS = 256

Side = TypeVar("Side")
Main = TypeVar("Main")


def can_branch(x: Tensor, max_rows: int = _MAX_ROWS) -> bool:
    """Only a graph branches: outside one, the host could not launch the kernels quickly enough to gain anything."""
    return x.is_cuda and len(x) <= max_rows and torch.cuda.is_current_stream_capturing()


def side_by_side(
    x: Tensor, side: Callable[[], Side], main: Callable[[], Main], max_rows: int = _MAX_ROWS
) -> tuple[Side, Main]:
    """Return both results, for a step with as many tokens as `x` has rows. `side` must not talk to other ranks."""
    if not can_branch(x, max_rows):
        return side(), main()
    stream = torch.cuda.current_stream()
    side_stream = _side_stream(x.device)
    side_stream.wait_stream(stream)
    main_result = main()  # what is captured first tends to start first
    with torch.cuda.stream(side_stream):
        side_result = side()
    stream.wait_stream(side_stream)
    return side_result, main_result


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
