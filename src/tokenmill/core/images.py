"""Images, as the engine and the workers know them."""

import bisect
from collections.abc import Sequence

from msgspec import Struct

MAX_IMAGE_TOKENS = 16384  # as many as Qwen's largest picture has


class ImageLimits(Struct, frozen=True, kw_only=True):
    """Which pictures a request may bring, and from where."""

    max_bytes: int
    max_pixels: int
    fetch_timeout_s: float
    max_redirects: int
    domains: frozenset[str]  # if any are given, only these are fetched from, even at private addresses
    local_folder: str | None  # with its links resolved
    background: tuple[int, int, int]  # shows through transparent pixels


class Array(Struct, frozen=True):
    dtype: str  # as numpy calls it
    shape: tuple[int, ...]
    data: memoryview


class Image(Struct, frozen=True, tag=True):
    """A tower's input. It comes before the first request that names it."""

    digest: bytes  # a hash of the inputs
    inputs: dict[str, Array]
    num_tokens: int  # the tower gives a row of features for each
    cost: int  # encoding it takes about as long as computing this many tokens of a prompt


class ForgetImage(Struct, frozen=True, tag=True):
    digest: bytes


class Span(Struct, frozen=True, array_like=True):
    """Neighbouring tokens of a prompt whose embeddings are rows of an image's features. An image may have several."""

    start: int
    end: int
    digest: bytes
    first_row: int
    width: int  # of the grid that its tokens form, if the model's positions follow that; otherwise 0


def spans_within(spans: Sequence[Span], start: int, end: int) -> Sequence[Span]:
    """Return those that have any token in this range of positions."""
    first = bisect.bisect_right(spans, start, key=lambda span: span.end)
    return spans[first : bisect.bisect_left(spans, end, key=lambda span: span.start)]
