"""Puts each image's tokens in the place of its marker, and finds where its features go."""

import hashlib
import math

import numpy as np

from tokenmill.core.config import Capacity
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.images import Span
from tokenmill.images.processors import Picture, Processor
from tokenmill.text.tokens.tokenizer import Tokenizer


def expand_markers(
    token_ids: list[int], pictures: list[Picture], processor: Processor, tokenizer: Tokenizer | None
) -> list[int]:
    """A prompt that transformers' processor has expanded already stays as it is."""
    num_features = sum(picture.image.num_tokens for picture in pictures)
    num_markers = token_ids.count(processor.marker_id)
    if token_ids.count(processor.feature_id) == num_features != len(pictures):
        return token_ids
    if num_markers != len(pictures):
        marker = tokenizer.decode(processor.placeholder_ids) if tokenizer else processor.placeholder_ids
        raise InvalidRequestError(
            f"The prompt has {num_markers} placeholders for {len(pictures)} images. Write {marker} once for each.",
            "prompt",
        )
    expanded: list[int] = []
    start = 0
    for picture in pictures:
        end = token_ids.index(processor.marker_id, start)
        _extend(expanded, token_ids[start:end], tokenizer)
        _extend(expanded, picture.token_ids, tokenizer)
        start = end + 1
    _extend(expanded, token_ids[start:], tokenizer)
    return expanded


def find_spans(token_ids: list[int], pictures: list[Picture], feature_id: int, capacity: Capacity) -> list[Span]:
    positions = np.flatnonzero(np.array(token_ids) == feature_id)
    ends = np.cumsum([picture.image.num_tokens for picture in pictures])
    if len(positions) != ends[-1]:
        raise InvalidRequestError("The prompt has more image tokens than its images fill. Remove the others.", "prompt")
    spans = []
    for picture, own in zip(pictures, np.split(positions, ends[:-1]), strict=True):
        runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
        if picture.width and len(runs) > 1:
            raise InvalidRequestError("The prompt has other tokens among an image's. Keep those together.", "prompt")
        first_row = 0
        for run in runs:
            _check_fits_step(len(run), capacity)
            spans.append(Span(int(run[0]), int(run[-1]) + 1, picture.image.digest, first_row, picture.width))
            first_row += len(run)
    # A prompt's last token may be computed again by itself, so no earlier one may depend on it.
    if capacity.vision and capacity.vision.keeps_spans_whole and spans[-1].end == len(token_ids):
        raise InvalidRequestError("The prompt ends inside an image. Add the token that closes it.", "prompt")
    return spans


def add_to_digests(digests: list[bytes], spans: list[Span], num_tokens: int, block_size: int) -> list[bytes]:
    """Return the digests of a prompt's blocks, which may be none so far, so that they cover its images too."""
    digests = list(digests) or [b""] * math.ceil(num_tokens / block_size)
    for span in spans:
        described = span.digest + f"{span.start} {span.end} {span.first_row}".encode()
        for block in range(span.start // block_size, math.ceil(span.end / block_size)):
            digests[block] = hashlib.sha256(digests[block] + described).digest()
    return digests


def _extend(token_ids: list[int], more: list[int], tokenizer: Tokenizer | None) -> None:
    """Line breaks around an image and those of the text beside it may be one token, as they are in one text."""
    seam = token_ids[-1:] + more[:1]
    if tokenizer and len(seam) == 2 and min(seam) >= 0 and tokenizer.special_ids.isdisjoint(seam):
        joined = tokenizer.encode("".join(map(tokenizer.token_text, seam)))
        if len(joined) == 1:
            token_ids[-1:] = joined + more[1:]
            return
    token_ids += more


def _check_fits_step(length: int, capacity: Capacity) -> None:
    if capacity.vision and capacity.vision.keeps_spans_whole and length > capacity.max_step_tokens:
        raise InvalidRequestError(
            f"An image's {length} tokens must be computed in one step. Ask for fewer, or raise max_num_batched_tokens.",
            "mm_processor_kwargs",
        )
