"""Drafters write guesses after a row's last token. The step then treats them like any other tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.core.step import SAMPLE, Step
from tokenmill.kernels.batch import Batch, RowTables
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model, SlotShape
from tokenmill.models.draft_heads import DraftHead
from tokenmill.worker.caches import Caches
from tokenmill.worker.embeds import PromptEmbeds
from tokenmill.worker.graphs import Graphs, Stage
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.sampler import Sampler


@dataclass(frozen=True)
class DrafterContext:
    """What a drafter shares with its target."""

    kernels: Kernels
    graphs: Graphs
    sampler: Sampler
    tables: RowTables
    inputs: StepInputs
    embeds: PromptEmbeds
    features: Tensor  # [max_step_tokens, width]: what the target's forward pass leaves for a head


Equip = Callable[[int, list[SlotShape], RowTables], tuple[Caches, StepInputs]]  # a model, given its number of heads


class Drafter:
    """This one drafts nothing."""

    reads_states = False  # the target's, at every token

    def stages(self) -> tuple[list[Stage], list[Stage]]:
        """Return the stages that get a graph for each number of requests, and those that get one for every shape."""
        return [], []

    def propose(self, step: Step, shape: Shape) -> None:
        """Before the forward pass, write the drafts of the step's drafting items. `shape` covers its items."""

    def follow(self, step: Step, shape: Shape) -> None:
        """After the draw, read the step's tokens."""

    def rehearse(self, shape: Shape) -> None:
        """Get ready for the stages to run on pure padding."""


MakeDrafter = Callable[[DrafterContext, Equip], Drafter]


class NgramDrafter(Drafter):
    def __init__(self, bench: DrafterContext, max_ngram: int) -> None:
        self._bench, self._max_ngram = bench, max_ngram

    def propose(self, step: Step, shape: Shape) -> None:
        if step.drafting:
            self._bench.graphs.run(self.look_up, shape)

    def look_up(self, shape: Shape) -> None:
        self._bench.kernels.look_up_drafts(self._bench.inputs.batch(shape), self._max_ngram)

    def stages(self) -> tuple[list[Stage], list[Stage]]:
        return [self.look_up], []


class _DrafterWithCache(Drafter):
    """Drafts by ordinary decoding steps, on the same rows and blocks but with lengths of its own."""

    def __init__(self, bench: DrafterContext, equip: Equip, num_heads: int, slot_shapes: list[SlotShape]) -> None:
        self._bench, self._kernels = bench, bench.kernels
        self._lengths = bench.tables.length.clone()
        self._caches, self._inputs = equip(num_heads, slot_shapes, replace(bench.tables, length=self._lengths))

    def propose(self, step: Step, shape: Shape) -> None:
        if count := len(step.drafting):
            rows, starts = ([values[item] for item in step.drafting] for values in (step.rows, step.starts))
            shape = self._bench.graphs.pad(Shape(count, count, True))
            self._inputs.write(Step(rows, [1] * count, [SAMPLE] * count, starts), shape)
            self._lengths.copy_(self._bench.tables.length)
            first, last = self.stages()[0][0], self.stages()[0][-1]
            for stage in [first] * (step.num_drafts - 1) + [last]:
                self._bench.graphs.run(stage, shape)
        self._lengths.copy_(self._bench.tables.length)

    def follow(self, step: Step, shape: Shape) -> None:
        if not step.drafter_rests:
            self._inputs.write(step, shape)
            self._bench.graphs.run(self.stages()[1][0], shape)

    def rehearse(self, shape: Shape) -> None:
        self._inputs.write(Step(), shape)

    def _project(self, head: Callable[[Tensor, Tensor], Tensor], states: Tensor, size: int, ids: Tensor | None) -> None:
        """Leave logits over the target's vocabulary with the sampler. `ids` are the head's, if they differ."""
        logits = self._bench.sampler.logits[: len(states)]
        if ids is None:
            head(states, logits)
        else:
            logits.fill_(-torch.inf).index_copy_(
                1, ids, head(states, logits.new_empty(len(states), size))[:, : len(ids)]
            )


class ModelDrafter(_DrafterWithCache):
    def __init__(self, bench: DrafterContext, equip: Equip, model: Model, max_length: int) -> None:
        super().__init__(bench, equip, model.num_heads, model.slot_shapes)
        self._max_length = max_length
        self._model, self._size, target_size = model, len(model.embeddings), bench.sampler.logits.shape[1]
        self._ids = (
            None if self._size == target_size else torch.arange(min(self._size, target_size)).to(bench.features.device)
        )

    def stages(self) -> tuple[list[Stage], list[Stage]]:
        return [self.draft], [self.read]

    def draft(self, shape: Shape) -> None:
        batch = self._inputs.batch(shape)
        self._project(self._model.head, self._run(batch), self._size, self._ids)
        self._kernels.advance_rows(batch, self._bench.sampler.draw_from_logits(batch))

    def read(self, shape: Shape) -> None:
        self._run(self._inputs.batch(shape))

    def _run(self, batch: Batch) -> Tensor:
        self._kernels.locate_tokens(batch)
        batch.positions.clamp_(max=self._max_length - 1)  # it reads longer sequences too, but drafts nothing for them
        embeds = self._bench.embeds.fill_in(batch.token_ids.clamp(max=self._size - 1), self._model.embed)
        return self._model(embeds, self._caches, batch)


class HeadDrafter(_DrafterWithCache):
    """A layer that reads, at each position, the target's state there and the token after it."""

    reads_states = True

    def __init__(self, bench: DrafterContext, equip: Equip, head: DraftHead) -> None:
        super().__init__(bench, equip, head.num_heads, [head.slot_shape])
        self._head, hidden = head, bench.embeds.supplied
        self._next_embeds = PromptEmbeds(len(hidden), hidden.shape[1], hidden.dtype, hidden.device, shift=1)
        self._states = hidden.new_zeros(len(self._lengths) + 1, head.hidden_size)  # by row; the last is for padding

    def stages(self) -> tuple[list[Stage], list[Stage]]:
        return [self.draft, self.draft_last], [self.read]

    def follow(self, step: Step, shape: Shape) -> None:
        self._next_embeds.update(step)
        super().follow(step, shape)

    def draft(self, shape: Shape, is_last: bool = False) -> None:
        batch, head = self._inputs.batch(shape), self._head
        self._kernels.locate_tokens(batch)
        states = self._states[batch.rows]
        self._project(head.head, states, head.vocab_size, head.target_ids)
        drawn = self._bench.sampler.draw_from_logits(batch)
        if not is_last:
            self._states[batch.rows] = head(head.embed(drawn.clamp(min=0)), states, self._caches[0], batch)
        self._kernels.advance_rows(batch, drawn)

    def draft_last(self, shape: Shape) -> None:
        self.draft(shape, is_last=True)

    def read(self, shape: Shape) -> None:
        batch, head = self._inputs.batch(shape), self._head
        self._kernels.locate_tokens(
            replace(batch, tables=replace(batch.tables, token_ids=batch.tables.token_ids[:, 1:]))
        )
        embeds = self._next_embeds.fill_in(batch.token_ids, head.embed)
        states = head(embeds, head.fuse(self._bench.features[: shape.num_tokens]), self._caches[0], batch)
        # Drafting goes on from each item's last token that was not rejected.
        kept_ends = functional.pad(batch.ends[:-1], (1, 0)) + (self._bench.tables.length - self._lengths)[batch.rows]
        self._states[batch.rows] = states[(kept_ends - 1).clamp_(0, len(states) - 1)]
