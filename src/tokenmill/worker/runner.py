"""Runs steps on one device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tokenmill.core.config import EngineConfig
from tokenmill.core.step import Step, StepResult
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.worker.embeds import PromptEmbeds
from tokenmill.worker.graphs import Buckets, Graphs, Stage
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.pooling import Pooler
from tokenmill.worker.rows import Rows
from tokenmill.worker.sampler import Sampler


class Runner:
    def __init__(
        self, config: EngineConfig, kernels: Kernels, model: Model, num_rows: int, max_step_tokens: int, length: int
    ) -> None:
        self._kernels, self._model, self._block_size = kernels, model, config.block_size
        self._device, dtype = model.embeddings.device, model.embeddings.dtype
        vocab_size, hidden_size = model.embeddings.shape
        self._cache_dtype: torch.dtype = getattr(torch, config.kv_cache_dtype) if config.kv_cache_dtype else dtype
        self._largest = Shape(max_step_tokens, min(num_rows, max_step_tokens), False)
        self._hidden = torch.zeros(max_step_tokens, hidden_size, dtype=dtype, device=self._device)
        self._caches: list[Tensor] = []
        self.allocate_cache(num_blocks=1)

        self._rows = Rows(num_rows, length, config.block_size, vocab_size, self._device)
        work = kernels.attention_work(model.num_heads, self._caches[0], dtype)
        self._inputs = StepInputs(self._largest, self._rows.tables, config.block_size, work)
        self._embeds = PromptEmbeds(max_step_tokens, hidden_size, dtype, self._device)
        self._graphs = Graphs()
        self._uses_graphs = (
            kernels.can_be_captured
            and model.can_be_captured
            and self._device.type == "cuda"
            and not config.enforce_eager
        )
        self._buckets = Buckets(num_rows, max_step_tokens)
        self._sampler = Sampler(
            kernels, model, self._rows, self._inputs, self._graphs, self._hidden, config.logprobs_mode
        )
        self._pooler = Pooler(self._hidden)
        self._step, self._sampled_shape = Step(), self._largest

    @property
    def block_bytes(self) -> int:
        return sum(map(math.prod, self._model.slot_shapes)) * self._block_size * self._cache_dtype.itemsize

    def allocate_cache(self, num_blocks: int) -> None:
        # Left uninitialised: no kernel reads a slot before it is written, and a CPU commits pages on first use.
        num_slots = num_blocks * self._block_size
        self._caches = [
            self._hidden.new_empty(num_slots, *shape, dtype=self._cache_dtype) for shape in self._model.slot_shapes
        ]

    @torch.inference_mode()
    def launch_forward(self, step: Step) -> None:
        num_items, num_tokens = len(step.rows), sum(step.counts)
        shape, sampled = Shape(num_tokens, num_items, num_tokens == num_items), Shape(num_items, num_items, True)
        if self._uses_graphs:
            shape, sampled = self._buckets.pad(shape), self._buckets.pad(sampled)
            shape = shape._replace(num_items=max(shape.num_items, sampled.num_items))
        self._rows.update(step)
        self._embeds.update(step)
        self._inputs.write(step, shape)
        self._graphs.run(self.forward, shape)
        self._step, self._sampled_shape = step, sampled

    @torch.inference_mode()
    def launch_sampling(self, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        """Queue the rest of the step whose forward pass is launched, and return the function that waits for it."""
        step = self._step
        self._rows.restrict({step.rows[item]: mask for item, mask in masks.items()})
        pooled = self._pooler.launch(step) if step.poolings else {}
        read = self._sampler.launch(step, self._sampled_shape)
        done = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None

        def wait_and_read() -> StepResult:
            if done:
                done.synchronize()
            result = read()
            result.pooled = {item: vector.numpy().tobytes() for item, vector in pooled.items()}
            return result

        return wait_and_read

    def forward(self, shape: Shape) -> None:
        batch = self._inputs.batch(shape)
        self._kernels.locate_tokens(batch)
        looked_up = self._model.embed(batch.token_ids.clamp(min=0))
        embeds = torch.where(batch.token_ids[:, None] < 0, self._embeds.supplied[: shape.num_tokens], looked_up)
        self._hidden[: shape.num_tokens] = self._model(embeds, self._caches, batch)

    def drain(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    @torch.inference_mode()
    def rehearse(self) -> None:
        """Run steps of pure padding: that compiles every kernel, and takes as much memory as any step will."""
        self._inputs.write(Step(), self._largest)
        self.forward(self._largest)
        most = self._largest.num_items
        for size in sorted({1, min(2, most), most}):  # the products have kernels for one, a few and many rows
            for stage in self._stages():
                stage(Shape(size, size, True))
        for size in (2, 5, 17, 65, 257, 1025, 4097):  # quantized weights and experts have more for sizes between
            self.forward(Shape(min(size, self._largest.num_tokens), 1, False))
        self._sampler.rehearse_scores()
        self.drain()

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        if self._uses_graphs:
            runs = [(stage, shape) for shape in self._buckets.decode_shapes() for stage in self._stages()]
            self._graphs.capture(runs + [(self.forward, shape) for shape in self._buckets.mixed_shapes()])

    def _stages(self) -> tuple[Stage, ...]:
        return self.forward, self._sampler.project, self._sampler.draw
