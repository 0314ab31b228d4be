"""Lets two chains of short kernels run at once, where neither could fill the card alone."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

_MAX_ROWS = 256


def can_branch(x: Tensor) -> bool:
    """Only a graph branches: outside one, the host could not launch the kernels quickly enough to gain anything."""
    return x.is_cuda and len(x) <= _MAX_ROWS and torch.cuda.is_current_stream_capturing()


def side_by_side(x: Tensor, side: Callable[[], Tensor], main: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """Return both results, for a step with as many tokens as `x` has rows. `side` must not talk to other ranks."""
    if not can_branch(x):
        return side(), main()
    stream = torch.cuda.current_stream()
    side_stream = _side_stream(x.device)
    side_stream.wait_stream(stream)
    with torch.cuda.stream(side_stream):
        side_result = side()
    main_result = main()
    stream.wait_stream(side_stream)
    return side_result, main_result


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
