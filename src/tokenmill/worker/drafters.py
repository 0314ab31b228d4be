"""Drafters write guesses after a row's last token. The step then treats them like any other tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.core.step import SAMPLE, Step
from tokenmill.kernels.batch import Batch, RowTables
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.cache_plan import CachePlan
from tokenmill.models.draft_heads import DraftHead
from tokenmill.worker.cache.storage import ModelCache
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
    # Makes the cache and the step inputs of a model, given its number of heads, what it keeps and its rows.
    add_model: Callable[[int, CachePlan, RowTables], tuple[ModelCache, StepInputs]]


class DrafterStages(NamedTuple):
    draft: Stage | None = None  # has a graph for each number of requests
    draft_last: Stage | None = None  # likewise; for a run's last draft, if that needs less work
    read: Stage | None = None  # takes in a step's tokens, and has a graph for every shape


class Drafter:
    """This one drafts nothing."""

    reads_states = False  # the target's, at every token
    stages = DrafterStages()

    def propose(self, step: Step, shape: Shape) -> None:
        """Before the forward pass, write the drafts of the step's drafting items. `shape` covers its items."""

    def follow(self, step: Step, shape: Shape) -> None:
        """After the draw, read the step's tokens."""

    def write_padding(self, shape: Shape) -> None:
        """Get the stages ready to run without any request."""


class NgramDrafter(Drafter):
    def __init__(self, context: DrafterContext, max_ngram: int) -> None:
        self._context = context
        self._max_ngram = max_ngram
        self.stages = DrafterStages(draft=self.look_up)

    def propose(self, step: Step, shape: Shape) -> None:
        if step.drafting:
            self._context.graphs.run(self.look_up, shape)

    def look_up(self, shape: Shape) -> None:
        self._context.kernels.look_up_drafts(self._context.inputs.batch(shape), self._max_ngram)


class _DrafterWithCache(Drafter):
    """Drafts by ordinary decoding steps, on the same rows and blocks but with lengths of its own."""

    def __init__(self, context: DrafterContext, num_heads: int, plan: CachePlan) -> None:
        self._context = context
        self._kernels = context.kernels
        self._lengths = context.tables.length.clone()
        tables = replace(context.tables, length=self._lengths)
        self._cache, self._inputs = context.add_model(num_heads, plan, tables)

    def propose(self, step: Step, shape: Shape) -> None:
        if num_items := step.joint.num_drafting if step.joint else len(step.drafting):
            self._draft_runs(step, num_items)
        self._lengths.copy_(self._context.tables.length)

    def follow(self, step: Step, shape: Shape) -> None:
        assert self.stages.read
        if not step.drafter_rests:
            self._inputs.write(step, shape)
            self._context.graphs.run(self.stages.read, shape)

    def write_padding(self, shape: Shape) -> None:
        self._inputs.write(Step(), shape)

    def _draft_runs(self, step: Step, num_items: int) -> None:
        assert self.stages.draft
        graphs = self._context.graphs
        decoding = Step(
            rows=[step.rows[item] for item in step.drafting],
            counts=[1] * len(step.drafting),
            actions=[SAMPLE] * len(step.drafting),
            starts=[step.starts[item] for item in step.drafting],
        )
        shape = graphs.pad(Shape(num_items, num_items, decodes_only=True))
        self._inputs.write(decoding, shape)
        self._lengths.copy_(self._context.tables.length)
        for _ in range(step.num_drafts - 1):
            graphs.run(self.stages.draft, shape)
        graphs.run(self.stages.draft_last or self.stages.draft, shape)

    def _project(
        self, head: Callable[[Tensor, Tensor], Tensor], states: Tensor, vocab_size: int, target_ids: Tensor | None
    ) -> None:
        """Leave logits over the target's vocabulary with the sampler. `target_ids` map the head's, if it differs."""
        logits = self._context.sampler.logits[: len(states)]
        if target_ids is None:
            head(states, logits)
            return
        logits.fill_(-torch.inf)
        heads_logits = head(states, logits.new_empty(len(states), vocab_size))
        logits.index_copy_(1, target_ids, heads_logits[:, : len(target_ids)])


class ModelDrafter(_DrafterWithCache):
    def __init__(self, context: DrafterContext, model: Model, max_length: int) -> None:
        super().__init__(context, model.num_heads, model.cache_plan)
        self.stages = DrafterStages(draft=self.draft, read=self.read)
        self._model = model
        self._max_length = max_length
        self._vocab_size = len(model.embeddings)
        self._target_ids = None
        targets_size = context.sampler.logits.shape[1]
        if self._vocab_size != targets_size:
            self._target_ids = torch.arange(min(self._vocab_size, targets_size), device=context.features.device)

    def draft(self, shape: Shape) -> None:
        batch = self._inputs.batch(shape)
        states = self._run(batch)
        self._project(self._model.head, states, self._vocab_size, self._target_ids)
        drawn = self._context.sampler.draw_from_logits(batch)
        self._kernels.advance_rows(batch, drawn)

    def read(self, shape: Shape) -> None:
        self._run(self._inputs.batch(shape))

    def _run(self, batch: Batch) -> Tensor:
        self._kernels.locate_tokens(batch)
        batch.positions.clamp_(max=self._max_length - 1)  # it reads longer sequences too, but drafts nothing for them
        embeds = self._context.embeds.fill_in(batch.token_ids.clamp(max=self._vocab_size - 1), self._model.embed)
        return self._model(embeds, self._cache.layers, batch)


class HeadDrafter(_DrafterWithCache):
    """A layer that reads, at each position, the target's state there and the token after it."""

    reads_states = True

    def __init__(self, context: DrafterContext, head: DraftHead) -> None:
        super().__init__(context, head.num_heads, head.cache_plan)
        self.stages = DrafterStages(self.draft, self.draft_last, self.read)
        self._head = head
        supplied = context.embeds.supplied
        self._next_embeds = PromptEmbeds(supplied, shift=1)
        self._states = supplied.new_zeros(len(self._lengths) + 1, head.hidden_size)  # by row; the last is for padding

    def follow(self, step: Step, shape: Shape) -> None:
        self._next_embeds.update(step)
        super().follow(step, shape)

    def draft(self, shape: Shape, is_last: bool = False) -> None:
        head = self._head
        batch = self._inputs.batch(shape)
        self._kernels.locate_tokens(batch)
        states = self._states[batch.rows]
        self._project(head.head, states, head.vocab_size, head.target_ids)
        drawn = self._context.sampler.draw_from_logits(batch)
        if not is_last:
            self._states[batch.rows] = head(head.embed(drawn.clamp(min=0)), states, self._cache.layers[0], batch)
        self._kernels.advance_rows(batch, drawn)

    def draft_last(self, shape: Shape) -> None:
        self.draft(shape, is_last=True)

    def read(self, shape: Shape) -> None:
        head = self._head
        batch = self._inputs.batch(shape)
        next_tokens = replace(batch.tables, token_ids=batch.tables.token_ids[:, 1:])
        self._kernels.locate_tokens(replace(batch, tables=next_tokens))
        embeds = self._next_embeds.fill_in(batch.token_ids, head.embed)
        features = head.fuse(self._context.features[: shape.num_tokens])
        states = head(embeds, features, self._cache.layers[0], batch)
        # Drafting goes on from each item's last token that was not rejected.
        first_tokens = functional.pad(batch.ends[:-1], (1, 0))
        num_kept = (self._context.tables.length - self._lengths)[batch.rows]
        last_kept = (first_tokens + num_kept - 1).clamp_(0, len(states) - 1)
        self._states[batch.rows] = states[last_kept]
