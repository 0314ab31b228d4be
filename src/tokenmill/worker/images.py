"""Encodes images, keeps their features, and tells the forward pass about the tokens that stand for them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.core.config import Vision
from tokenmill.core.images import MAX_IMAGE_TOKENS, Span, spans_within
from tokenmill.core.step import Step
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.transfer import upload
from tokenmill.models.layers.per_layer import PADDING_TOKEN
from tokenmill.models.sight import Sight

# A token has five marks.
_IS_IMAGE = 0
_NUM_AHEAD = 1
_ROPE_SHIFTS = slice(2, 5)
_NUM_MARKS = 5


class _Prompt(NamedTuple):
    spans: list[Span]
    marks: NDArray[np.int32]  # [_NUM_MARKS, length], up to the first token after the spans, which all later ones share


class Images:
    def __init__(self, sight: Sight, hidden: Tensor, max_model_len: int, encodes_apart: bool) -> None:
        self._encodes_apart = encodes_apart  # so that no image's features depend on the others
        max_step_tokens, hidden_size = hidden.shape
        self._spec = sight.spec
        self._tower = sight.tower
        keeps_spans_whole = sight.spec.attends_both_ways != "never"
        self.vision = Vision(max_tokens=min(max_model_len, MAX_IMAGE_TOKENS), keeps_spans_whole=keeps_spans_whole)
        self._prompts: dict[int, _Prompt] = {}  # by row
        self._held: dict[bytes, Tensor] = {}
        if self._tower and hidden.is_cuda:  # so that the cache is not given their memory
            self._held[b""] = hidden.new_empty(self.vision.max_tokens, 1 + self._spec.num_deepstack, hidden_size)

        # For the step's tokens. Only those of the first `_num_written` may differ from those of text.
        self._marks = torch.zeros(_NUM_MARKS, max_step_tokens, dtype=torch.int32, device=hidden.device)
        self._features = torch.zeros_like(hidden) if self._tower else hidden[:0]
        self.deepstack = hidden.new_zeros(max_step_tokens, self._spec.num_deepstack, hidden_size)
        self._num_written = 0

    def update(self, step: Step) -> None:
        for start in step.new_rows:
            self._prompts.pop(start.row, None)
            if start.spans:
                self._prompts[start.row] = _Prompt(start.spans, _mark_tokens(start.spans))
        if step.new_images and self._tower:
            self._held = {digest: self._held[digest] for digest in step.held_images if digest in self._held}
            batches = [[image] for image in step.new_images] if self._encodes_apart else [step.new_images]
            encoded = [features for images in batches for features in self._tower.encode(images)]
            self._held.update(zip([image.digest for image in step.new_images], encoded, strict=True))
        if self._num_written or not self._prompts.keys().isdisjoint(step.rows):
            self._write(step)

    def fill_in(self, embeds: Tensor) -> Tensor:
        return torch.where(self._marks[_IS_IMAGE, : len(embeds), None] > 0, self._features[: len(embeds)], embeds)

    def with_padding_tokens(self, batch: Batch) -> Batch:
        """For a model whose layers look up the token ids."""
        is_image = self._marks[_IS_IMAGE, : len(batch.token_ids)] > 0
        return batch.in_all_groups(token_ids=batch.token_ids.masked_fill(is_image, PADDING_TOKEN))

    def describe(self, batch: Batch) -> Batch:
        num_tokens = len(batch.token_ids)
        return batch.in_all_groups(
            rope_shifts=self._marks[_ROPE_SHIFTS, :num_tokens] if self._spec.rope_axes else None,
            num_ahead=self._marks[_NUM_AHEAD, :num_tokens] if self.vision.keeps_spans_whole else None,
            deepstack=self.deepstack[:num_tokens] if self._spec.num_deepstack else None,
        )

    def rehearse(self) -> None:
        if self._tower:
            self._tower.rehearse(self.vision.max_tokens)

    def _write(self, step: Step) -> None:
        marks = np.zeros((_NUM_MARKS, max(sum(step.counts), self._num_written)), np.int32)
        self.deepstack[: self._num_written].zero_()
        self._num_written = 0
        first = 0
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            if prompt := self._prompts.get(row):
                self._num_written = first + count
                if start >= prompt.spans[-1].end:  # only there can drafts make `start` uncertain
                    marks[:, first : first + count] = prompt.marks[:, -1:]
                else:
                    marks[:, first : first + count] = prompt.marks.take(range(start, start + count), 1, mode="clip")
                    self._copy_features(prompt.spans, start, start + count, first)
            first += count
        self._marks[:, : marks.shape[1]] = upload(marks, self._marks.device)

    def _copy_features(self, spans: list[Span], start: int, end: int, first_token: int) -> None:
        for span in spans_within(spans, start, end) if self._tower else ():
            position = max(span.start, start)
            count = min(span.end, end) - position
            features = self._held[span.digest].narrow(0, span.first_row + position - span.start, count)
            token = first_token + position - start
            self._features[token : token + count] = features[:, 0]
            self.deepstack[token : token + count] = features[:, 1:]


def _mark_tokens(spans: list[Span]) -> NDArray[np.int32]:
    """A grid's tokens take the position of its start, plus their row or column. Text goes on after the largest."""
    marks = np.zeros((_NUM_MARKS, spans[-1].end + 1), np.int32)
    shift = 0
    last_end = 0
    for span in spans:
        index = np.arange(span.end - span.start)
        marks[_ROPE_SHIFTS, last_end : span.end] = shift
        marks[_IS_IMAGE, span.start : span.end] = 1
        marks[_NUM_AHEAD, span.start : span.end] = index[::-1]
        if span.width:
            marks[_ROPE_SHIFTS, span.start : span.end] += np.stack([0 * index, *divmod(index, span.width)]) - index
            shift += max(span.width, len(index) // span.width) - len(index)
        last_end = span.end
    marks[_ROPE_SHIFTS, -1] = shift
    return marks
