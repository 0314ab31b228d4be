"""Runs steps on one device."""

import time
from collections.abc import Callable, Collection

import torch

from tokenmill.core.config import BlockLayout, EngineConfig
from tokenmill.core.step import Step, StepResult
from tokenmill.kernels.batch import RowTables
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model, SlotShape
from tokenmill.models.decoder import Decoder
from tokenmill.models.sharding import Shard
from tokenmill.worker.block_moves import move_blocks
from tokenmill.worker.caches import Caches
from tokenmill.worker.drafters import DrafterContext
from tokenmill.worker.embeds import PromptEmbeds
from tokenmill.worker.graphs import MAX_MIXED_TOKENS, MIN_SHARING_ITEMS, Buckets, Graphs, Stage
from tokenmill.worker.hardware import StepLimits
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.loras import Loras
from tokenmill.worker.pipeline import Pipeline
from tokenmill.worker.pooling import Pooler
from tokenmill.worker.prefixes import Prefixes
from tokenmill.worker.rows import Rows
from tokenmill.worker.sampler import Sampler
from tokenmill.worker.speculation import DrafterChoice
from tokenmill.worker.transfer import download, mark


class Runner:
    def __init__(
        self, config: EngineConfig, kernels: Kernels, model: Model, shard: Shard, drafter: DrafterChoice,
        limits: StepLimits, uses_graphs: bool,
    ) -> None:  # fmt: skip
        self._config, self._kernels, self._model, self._limits = config, kernels, model, limits
        self._device, dtype = model.embeddings.device, model.embeddings.dtype
        vocab_size, hidden_size = model.embeddings.shape
        self._largest = Shape(limits.max_tokens, limits.max_draws, False)
        self._hidden = torch.zeros(limits.max_tokens, hidden_size, dtype=dtype, device=self._device)
        self._rows = Rows(limits.num_rows, limits.max_length, config.block_size, vocab_size, self._device)
        self._all_caches: list[Caches] = []
        self._caches, self._inputs = self._equip(model.num_heads, model.slot_shapes, self._rows.tables)
        self._embeds = PromptEmbeds(limits.max_tokens, hidden_size, dtype, self._device)
        self._graphs = Graphs(Buckets(limits.max_draws, limits.max_tokens) if uses_graphs else None)
        self.loras = Loras(kernels, model, config.max_loras, config.max_lora_rank, limits.max_tokens)
        self._sampler = Sampler(
            kernels, model, self.loras, self._rows, self._inputs, self._graphs, self._hidden, limits.max_draws,
            config.logprobs_mode,
        )  # fmt: skip
        self._prefixes = Prefixes(limits.num_rows, limits.max_length, config.block_size)
        self._pooler = Pooler(self._hidden)
        streams = [self._hidden]
        if drafter.taps and isinstance(model, Decoder):
            streams.append(model.tap(list(drafter.taps), limits.max_tokens))
        self._shard, self._pipeline = shard, Pipeline(shard, self._rows, streams)
        shared = self._rows.tables, self._inputs, self._embeds, streams[-1]
        self._drafter = drafter.make(DrafterContext(kernels, self._graphs, self._sampler, *shared), self._equip)
        self._step, self._shape, self._sampled_shape = Step(), self._largest, self._largest
        self._read_blocks: Callable[[], list[bytes]] = list
        self.read_drafts: Callable[[], list[list[int]]] = list

    @property
    def block_layout(self) -> BlockLayout:
        own, heads = self._caches, self._model.kv_heads
        drafter_bytes = sum(caches.block_bytes for caches in self._all_caches[1:])
        return BlockLayout(len(own), heads.start, heads.stop, own.block_bytes // len(own) // len(heads), drafter_bytes)

    def allocate_cache(self, num_blocks: int) -> None:
        for caches in self._all_caches:
            caches.allocate(num_blocks)
            for cache in caches if caches is not self._caches and self._device.type == "cuda" else ():
                cache.zero_()  # a drafter that has rested reads slots that it never wrote

    @torch.inference_mode()
    def launch_forward(self, step: Step) -> None:
        self._step, self._read_blocks = step, move_blocks(step, self._all_caches)
        if not step.rows:
            return
        num_tokens, num_draws = sum(step.counts), len(step.rows) + len(step.drafting) * step.num_drafts
        sharing = self._prefixes.find(step) if self._inputs.can_share else []
        shape = self._graphs.pad(Shape(num_tokens, num_draws, num_tokens == len(step.rows), shares=bool(sharing)))
        sampled = self._graphs.pad(Shape(num_draws, num_draws, True))
        shape = shape._replace(num_items=max(shape.num_items, sampled.num_items))
        self._rows.update(step)
        self._embeds.update(step)
        self._inputs.write(step, shape, sharing)
        self._drafter.propose(step, sampled)
        self._pipeline.pass_drafts(step)
        if step.drafting and step.awaits_masks:
            self.read_drafts = self._export_drafts(step)
        self.loras.update(step, shape)
        self._pipeline.receive(num_tokens)
        needs_all_states = step.scored_positions or step.poolings or step.lora_slots or self._drafter.reads_states
        trims = shape.num_tokens > max(MAX_MIXED_TOKENS, shape.num_items) and not needs_all_states
        self._graphs.run(self.forward, shape._replace(has_loras=bool(step.lora_slots), trims=trims))
        self._pipeline.send(num_tokens)
        self._shape, self._sampled_shape = shape, sampled

    @torch.inference_mode()
    def launch_sampling(self, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        """Queue the rest of the step whose forward pass is launched, and return the function that waits for it."""
        step, read_blocks, pooled, read = self._step, self._read_blocks, {}, None
        if step.rows and self._shard.is_last:
            pooled = self._pooler.launch(step) if step.poolings else {}
            read = self._sampler.launch(step, self._sampled_shape, masks)
            self._drafter.follow(step, self._shape)
        wait = mark(self._device)

        def wait_and_read() -> StepResult:
            wait()
            result = read() if read else StepResult([])
            result.blocks = read_blocks()
            result.pooled = {item: vector.numpy().tobytes() for item, vector in pooled.items()}
            return result

        return wait_and_read

    def forward(self, shape: Shape) -> None:
        batch = self._inputs.batch(shape)
        self._kernels.locate_tokens(batch)
        with self.loras.applied(self.loras.token_slots[: shape.num_tokens] if shape.has_loras else None):
            embeds = self._hidden[: shape.num_tokens]  # from the stage before
            if self._shard.is_first:
                embeds = self._embeds.fill_in(batch.token_ids, self._model.embed)
            states = self._model(embeds, self._caches, batch)
        self._hidden[batch.draw_tokens if len(states) < shape.num_tokens else slice(shape.num_tokens)] = states

    def drain(self) -> None:
        mark(self._device)()

    @torch.inference_mode()
    def rehearse(self) -> None:
        """Run steps of pure padding: that compiles every kernel, and takes as much memory as any step will."""
        self._inputs.write(Step(), self._largest._replace(shares=True))
        self._drafter.rehearse(self._largest._replace(shares=True))
        # The products have kernels for one, a few and many rows. Quantized weights and experts have more between.
        sizes, most = (1, 2, 9, 17, 65, 257, 1025, 4097, self._largest.num_tokens), self._largest
        decodes = {Shape(size, size, True) for size in (min(each, most.num_items) for each in sizes)}
        mixed = {
            Shape(size, min(size, most.num_items), False) for size in (min(each, most.num_tokens) for each in sizes)
        }
        for stage, shape in sorted(self._runs(decodes, mixed), key=lambda run: -run[1].num_tokens):
            stage(shape)
            if not shape.decodes_only and shape.num_tokens <= 2:
                stage(shape._replace(shares=True))
        self._pipeline.rehearse()
        if self._shard.is_last:
            self._sampler.rehearse()
        self.drain()

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        if buckets := self._graphs.buckets:
            self._graphs.capture(self._runs(buckets.decode_shapes(), buckets.mixed_shapes()))

    @torch.inference_mode()
    def time_drafter_upkeep(self) -> float:
        """Return how long the drafter takes to read a token, over how long the target does."""
        shape = Shape(1, 1, True)
        self._inputs.write(Step(), shape)
        self._drafter.rehearse(shape)

        def seconds(stage: Stage) -> float:
            self.drain()
            began = time.perf_counter()
            self._graphs.run(stage, shape)
            self.drain()
            return time.perf_counter() - began

        stages = self._drafter.stages()[1]
        return min(map(seconds, stages * 3)) / min(map(seconds, [self.forward] * 3)) if stages else 0.0

    def _runs(self, decodes: Collection[Shape], mixed: Collection[Shape]) -> list[tuple[Stage, Shape]]:
        """Pair each stage with the shapes that it runs in."""
        by_items, by_tokens = self._drafter.stages()
        by_items += [self._sampler.project, self._sampler.draw] if self._shard.is_last else []
        runs = [(stage, shape) for stage in by_items for shape in decodes]
        sharing = [shape._replace(shares=True) for shape in decodes if shape.num_items >= MIN_SHARING_ITEMS]
        runs += [(stage, shape) for stage in (self.forward, *by_tokens) for shape in (*decodes, *sharing, *mixed)]
        adapted = (self.forward, self._sampler.project) if self.loras.num_slots else ()
        return runs + [(stage, shape._replace(has_loras=True)) for stage, shape in runs if stage in adapted]

    def _equip(self, num_heads: int, slot_shapes: list[SlotShape], tables: RowTables) -> tuple[Caches, StepInputs]:
        config, dtype = self._config, self._hidden.dtype
        cache_dtype = getattr(torch, config.kv_cache_dtype) if config.kv_cache_dtype else dtype
        self._all_caches.append(caches := Caches(slot_shapes, cache_dtype, self._device, config.block_size))
        work = self._kernels.attention_work(num_heads, caches[0], dtype, 1 + self._limits.max_drafts)
        return caches, StepInputs(self._largest, tables, config.block_size, work)

    def _export_drafts(self, step: Step) -> Callable[[], list[list[int]]]:
        drafts, wait = download(self._rows.tables.token_ids[self._rows.draft_places(step)]), mark(self._device)

        def wait_and_read() -> list[list[int]]:
            wait()
            return drafts.tolist()

        return wait_and_read
