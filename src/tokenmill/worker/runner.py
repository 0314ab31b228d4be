"""Runs steps on one device."""

from collections.abc import Callable, Collection

import torch

from tokenmill.core.config import EngineConfig
from tokenmill.core.step import Step, StepResult
from tokenmill.kernels.attention_work import Sharing
from tokenmill.kernels.batch import Batch, RowTables
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.recurrence import StateTables
from tokenmill.kernels.transfer import download, mark
from tokenmill.models.base import Model
from tokenmill.models.cache_plan import CachePlan
from tokenmill.models.sharding import Shard
from tokenmill.worker.cache.moves import Mover
from tokenmill.worker.cache.storage import ModelCache, Storage
from tokenmill.worker.drafters import DrafterContext
from tokenmill.worker.embeds import PromptEmbeds
from tokenmill.worker.graphs import MIN_SHARING_ITEMS, Buckets, Graphs, Run
from tokenmill.worker.hardware import StepLimits
from tokenmill.worker.images import Images
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.loras import Loras
from tokenmill.worker.pipeline import Pipeline
from tokenmill.worker.pooling import Pooler
from tokenmill.worker.prefixes import Prefixes
from tokenmill.worker.routes import RouteRecorder
from tokenmill.worker.rows import Rows
from tokenmill.worker.sampler import Sampler
from tokenmill.worker.speculation import DrafterChoice


class Runner:
    def __init__(
        self,
        config: EngineConfig,
        kernels: Kernels,
        model: Model,
        shard: Shard,
        drafter: DrafterChoice,
        limits: StepLimits,
    ) -> None:
        self.model = model
        self._block_size = config.block_size
        self._kernels = kernels
        self._shard = shard
        self._device = model.embeddings.device
        vocab_size, hidden_size = model.embeddings.shape
        num_rows, max_step_tokens, max_draws, self._max_drafts, max_model_len = limits
        windows = model.cache_plan.windows

        # What the requests keep on the device.
        self._rows = Rows(num_rows, max_model_len, config.block_size, vocab_size, self._device, len(windows))
        self.storage = Storage(config, model.embeddings.dtype, self._device, num_rows, self._max_drafts)
        self.mover = Mover(self.storage)
        self.loras = Loras(kernels, model, config.max_loras, config.max_lora_rank, max_step_tokens)

        # What goes into a forward pass.
        self.largest_shape = Shape(max_step_tokens, max_draws, decodes_only=False)
        self.graphs = Graphs(Buckets(max_draws, max_step_tokens, has_experts=model.routing is not None))
        self._hidden = model.embeddings.new_zeros(max_step_tokens, hidden_size)
        self._cache, self._inputs = self._add_model(model.num_heads, model.cache_plan, self._rows.tables)
        can_share = self._inputs.can_share and windows[0] is None
        self._prefixes = Prefixes(num_rows, max_model_len, config.block_size) if can_share else None
        find_tokens = model.per_layer.find_tokens if model.per_layer and shard.is_first else None
        self._embeds = PromptEmbeds(self._hidden, find_tokens=find_tokens)
        self.images = None
        if model.sight:
            self.images = Images(model.sight, self._hidden, max_model_len, encodes_apart=kernels.is_invariant)

        # What comes out of it.
        self.sampler = Sampler(
            config, kernels, model, self.loras, self._rows, self._inputs, self.graphs, self._hidden, max_draws
        )
        self._pooler = Pooler(self._hidden, model.classifier, self.sampler.logits)
        self.routes = RouteRecorder(model, max_step_tokens) if config.training.returns_routes else None
        tapped = drafter.tap(model, max_step_tokens)
        self._pipeline = Pipeline(shard, self._rows, self._list_streams(tapped))
        self.drafter = drafter.make(self._drafter_context(features=self._hidden if tapped is None else tapped))

        # Of the step whose forward pass was launched last.
        self._step = Step()
        self.shape = self.largest_shape
        self.draw_shape = self.largest_shape
        self.read_drafts: Callable[[], list[list[int]]] = list

    @property
    def has_gpu(self) -> bool:
        return self._device.type == "cuda"

    @torch.inference_mode()
    def launch_forward(self, step: Step) -> None:
        self._step = step
        self.mover.before_step(step)
        if not step.rows and not step.joint:
            return
        sharing = self._prefixes.find(step) if self._prefixes and step.rows else []
        self.shape = self._pad(step, shares=bool(sharing))
        self.draw_shape = self.graphs.pad(Shape(step.num_draws, step.num_draws, decodes_only=True))
        self._write_inputs(step, sharing)
        self._write_drafts(step)
        shape = self.shape._replace(has_loras=step.joint.has_loras if step.joint else bool(step.lora_slots))
        self.loras.update(step, shape)
        self._run_forward(step, shape)

    @torch.inference_mode()
    def launch_sampling(self, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        """Queue the rest of the step whose forward pass is launched, and return the function that waits for it."""
        step = self._step
        read_pooled: Callable[[], dict[int, bytes]] = dict
        read_draws = None
        read_routes: Callable[[], bytes] = bytes
        if step.rows and self._shard.is_last:
            if self.model.is_causal:  # an encoder draws nothing, and its rows never go on
                read_draws = self.sampler.launch(step, self.draw_shape, masks)
            if step.pools:
                read_pooled = self._pooler.launch(step)
            if self.routes:
                read_routes = self.routes.launch(step)
        if (step.rows or step.joint) and self._shard.is_last:
            self.drafter.follow(step, self.shape)
        self.storage.save_snapshots(step)
        wait = mark(self._device)
        read_moves = self.mover.after_step(step)

        def wait_and_read() -> StepResult:
            wait()
            result = read_draws() if read_draws else StepResult(token_ids=[])
            result.for_peers, result.finished_move = read_moves()
            result.pooled = read_pooled()
            result.routes = read_routes()
            return result

        return wait_and_read

    def forward(self, shape: Shape) -> None:
        batch = self._inputs.batch(shape)
        for group in (batch, *batch.later_groups):
            self._kernels.locate_tokens(group)
        if self.images:
            batch = self.images.describe(batch)
        lora_slots = self.loras.token_slots[: shape.num_tokens] if shape.has_loras else None
        with self.loras.applied(lora_slots):
            if self._shard.is_first:
                embeds, batch = self._embed(batch)
            else:
                embeds = self._hidden[: shape.num_tokens]  # from the stage before
            states = self.model(embeds, self._cache.layers, batch)
        if len(states) < shape.num_tokens:  # the model has trimmed them
            self._hidden[batch.draw_tokens] = states
        else:
            self._hidden[: shape.num_tokens] = states

    def drain(self) -> None:
        wait = mark(self._device)
        wait()
        self.mover.drain()

    def write_padding(self, shape: Shape) -> None:
        """Get the stages ready to run without any request."""
        self._inputs.write(Step(), shape)
        self.drafter.write_padding(shape)

    def stages_in(self, decodes: Collection[Shape], mixed: Collection[Shape]) -> list[Run]:
        """Pair each stage with those of these shapes that it runs in."""
        drafter = self.drafter.stages
        by_items = [drafter.draft, drafter.draft_last]
        if self._shard.is_last:
            by_items += [self.sampler.project, self.sampler.draw]
        runs = [Run(stage, shape) for stage in by_items if stage for shape in decodes]
        sharing = [shape._replace(shares=True) for shape in decodes if shape.num_items >= MIN_SHARING_ITEMS]
        by_tokens = [self.forward, drafter.read]
        runs += [Run(stage, shape) for stage in by_tokens if stage for shape in (*decodes, *sharing, *mixed)]
        if self.loras.num_slots:
            adapted = (self.forward, self.sampler.project)
            runs += [Run(stage, shape._replace(has_loras=True)) for stage, shape in runs if stage in adapted]
        return runs

    def rehearse_eager_work(self) -> None:
        """Run what a step may do outside its stages."""
        if self._inputs.expansions.plan_largest(self.largest_shape.num_tokens):
            self.forward(self.largest_shape._replace(expands=True))
        if self.images:
            self.images.rehearse()
        self._pipeline.rehearse()
        if self._shard.is_last:
            self.sampler.rehearse()

    def _write_inputs(self, step: Step, sharing: Sharing) -> None:
        self._rows.update(step)
        self.storage.start_rows(step)
        self._embeds.update(step)
        if self.images:
            self.images.update(step)
        self._inputs.write(step, self.shape, sharing)

    def _write_drafts(self, step: Step) -> None:
        self.drafter.propose(step, self.draw_shape)
        self._pipeline.pass_drafts(step)
        if step.drafting and step.awaits_masks:
            self.read_drafts = self._export_drafts(step)

    def _run_forward(self, step: Step, shape: Shape) -> None:
        num_tokens = sum(step.counts)
        is_small = self.graphs.is_small(shape)
        expansions = self._inputs.expansions
        expands = expansions.are_wanted(step.counts, step.starts, is_small)
        if expands:
            expansions.plan(step)
        # A trimmed step's draws take the places of its first tokens, so none of those may be padding.
        trims = (expands or not is_small) and num_tokens > shape.num_items and not self._needs_all_states(step)
        shape = shape._replace(trims=trims, expands=expands)
        self._pipeline.receive(num_tokens)
        if step.joint and any(expansions.are_wanted(*items, is_small) for items in step.joint.long_items):
            self.forward(shape)  # a collective must be in a graph on all ranks, or on none
        else:
            self.graphs.run(self.forward, shape)
        self._pipeline.send(num_tokens)

    def _pad(self, step: Step, shares: bool) -> Shape:
        if joint := step.joint:
            exact = Shape(joint.num_tokens, joint.num_draws, joint.decodes_only, shares=self._prefixes is not None)
        else:
            num_tokens = sum(step.counts)
            exact = Shape(num_tokens, step.num_draws, decodes_only=num_tokens == len(step.rows), shares=shares)
        shape = self.graphs.pad(exact)
        draw_shape = self.graphs.pad(Shape(exact.num_items, exact.num_items, decodes_only=True))
        return shape._replace(num_items=max(shape.num_items, draw_shape.num_items))

    def _needs_all_states(self, step: Step) -> bool:
        by_request = step.scored_positions or step.pools or step.lora_slots
        return bool(by_request or step.joint or self.drafter.reads_states or self.routes)

    def _embed(self, batch: Batch) -> tuple[torch.Tensor, Batch]:
        embeds = self._embeds.fill_in(batch.token_ids, self.model.embed)
        batch = self._embeds.with_found_tokens(batch)
        if not self.images:
            return embeds, batch
        return self.images.fill_in(embeds), self.images.with_padding_tokens(batch) if self.model.per_layer else batch

    def _add_model(self, num_heads: int, plan: CachePlan, tables: RowTables) -> tuple[ModelCache, StepInputs]:
        is_drafter = tables is not self._rows.tables
        cache = self.storage.add(plan)
        max_short = 1 + self._max_drafts
        works = []
        for kind in plan.kinds:
            empty_cache = cache.arena.slabs.new_empty(0, *kind.shape)
            work = self._kernels.attention_work(num_heads, empty_cache, self._hidden.dtype, max_short)
            works.append(None if kind.is_sparse else work)
        state_tables = None
        if cache.states:
            state_tables = StateTables(cache.state_lengths, self._rows.tables.length if is_drafter else None, max_short)
        later_groups = [] if is_drafter else self._rows.later_groups
        return cache, StepInputs(self.largest_shape, tables, self._block_size, works, later_groups, state_tables)

    def _list_streams(self, tapped: torch.Tensor | None) -> list[torch.Tensor]:
        """Return what a forward pass leaves for the pipeline's next stage."""
        streams = [self._hidden] if tapped is None else [self._hidden, tapped]
        if self.model.per_layer and not self._shard.stages.is_alone:
            streams.append(self.model.per_layer.carry(len(self._hidden)))
        if self.images and self.images.deepstack.numel():
            streams.append(self.images.deepstack)
        if self.routes:
            streams.append(self.routes.recorded)
        return streams

    def _drafter_context(self, features: torch.Tensor) -> DrafterContext:
        return DrafterContext(
            kernels=self._kernels,
            graphs=self.graphs,
            sampler=self.sampler,
            tables=self._rows.tables,
            inputs=self._inputs,
            embeds=self._embeds,
            features=features,
            add_model=self._add_model,
        )

    def _export_drafts(self, step: Step) -> Callable[[], list[list[int]]]:
        drafts = download(self._rows.tables.token_ids[self._rows.draft_places(step)])
        wait = mark(self._device)

        def wait_and_read() -> list[list[int]]:
            wait()
            return drafts.tolist()

        return wait_and_read
