"""CUDA graphs, as a cache: a step is padded to a captured shape if there is one, and otherwise runs eagerly."""

import bisect
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from tokenmill.worker.inputs import Shape

# A part of a step that reads and writes only tensors at fixed addresses, so that a graph can stand for it.
Stage = Callable[[Shape], None]

# Up to here, launching a mixed step's kernels one by one can take longer than running them.
_MAX_MIXED_TOKENS = 2048
_MAX_MIXED_TOKENS_WITH_EXPERTS = 8192  # such a layer has twice the kernels, and a fraction of the arithmetic
# Shared prefixes need one more kernel a layer. Decoding has graphs with and without it; large mixed steps, only with.
MIN_SHARING_ITEMS = 8
_MIN_SHARING_TOKENS = 128
# Attention launches programs for every item that a graph has room for, so the usual mixed steps have a second graph.
_FEW_ITEMS = 64
_SIZES_WITH_FEW_ITEMS = range(256, 1025)


class Run(NamedTuple):
    stage: Stage
    shape: Shape


class Buckets:
    """The shapes that get graphs. They are finer where padding costs more."""

    def __init__(self, num_rows: int, max_step_tokens: int, has_experts: bool = False) -> None:
        self.max_tokens = _MAX_MIXED_TOKENS_WITH_EXPERTS if has_experts else _MAX_MIXED_TOKENS
        self._max_items = min(num_rows, max_step_tokens)
        items = [1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 512, 32), *range(512, 1025, 64)]
        tokens = [16, 32, 64, *range(128, 2048, 128), *range(2048, self.max_tokens + 1, 512)]
        self._items = sorted({min(size, self._max_items) for size in items})
        self._tokens = sorted({min(size, max_step_tokens) for size in tokens})

    def decode_shapes(self) -> list[Shape]:
        return [Shape(size, size, decodes_only=True) for size in self._items]

    def mixed_shapes(self) -> list[Shape]:
        exact = [Shape(size, num_items, decodes_only=False) for size in self._tokens for num_items in (1, size)]
        return sorted(set(map(self.pad, exact)))

    def pad(self, shape: Shape) -> Shape:
        if shape.decodes_only:
            size = _round_up(shape.num_items, self._items)
            return Shape(size, size, decodes_only=True, shares=shape.shares and size >= MIN_SHARING_ITEMS)
        if shape.num_tokens > self._tokens[-1]:
            return shape._replace(num_items=_round_up(shape.num_items, self._items))
        size = _round_up(shape.num_tokens, self._tokens)
        has_few = shape.num_items <= _FEW_ITEMS and size in _SIZES_WITH_FEW_ITEMS
        num_items = min(_FEW_ITEMS if has_few else size, self._max_items)
        return Shape(size, num_items, decodes_only=False, shares=size >= _MIN_SHARING_TOKENS)


def _round_up(size: int, buckets: list[int]) -> int:
    return buckets[bisect.bisect_left(buckets, size)] if size <= buckets[-1] else size


class Graphs:
    """Runs stages. Until some are captured, nothing is padded and everything runs eagerly."""

    def __init__(self, buckets: Buckets) -> None:
        self.buckets = buckets
        self._graphs: dict[tuple[str, Shape], torch.cuda.CUDAGraph] = {}

    @property
    def are_captured(self) -> bool:
        return bool(self._graphs)

    def drop(self) -> None:
        self._graphs = {}

    def pad(self, shape: Shape) -> Shape:
        return self.buckets.pad(shape) if self._graphs else shape

    def is_small(self, shape: Shape) -> bool:
        """Whether a step has a graph or, without graphs, takes longer to launch than to run."""
        return shape.num_tokens <= (self.buckets.max_tokens if self._graphs else _MAX_MIXED_TOKENS)

    def run(self, stage: Stage, shape: Shape) -> None:
        if graph := self._graphs.get((stage.__name__, shape)):
            graph.replay()
        else:
            stage(shape)

    def capture(self, runs: Iterable[Run]) -> None:
        """Capture these runs, whose kernels must be compiled already."""
        # Stages never overlap and keep nothing, so they share one pool, which the largest sizes.
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        graphs = {}
        with torch.cuda.stream(self._stream):
            for stage, shape in sorted(runs, key=lambda run: run.shape.num_tokens, reverse=True):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, "thread_local")  # the caller's threads may use the GPU meanwhile
                stage(shape)
                graph.capture_end()
                graphs[stage.__name__, shape] = graph
        torch.cuda.synchronize()
        self._graphs = graphs

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """It is the same after each sleep, since cuBLAS keeps a workspace for every stream that it has met."""
        return torch.cuda.Stream()
