"""What a worker does before it serves: compile every kernel, find out what memory steps take, and capture graphs.

All of it runs steps of pure padding, which touch no row and no cache block.
"""

import time

import torch

from tokenmill.kernels.interface import Kernels
from tokenmill.models.sharding import Shard
from tokenmill.worker.graphs import Stage
from tokenmill.worker.inputs import Shape
from tokenmill.worker.runner import Runner

# Products choose their kernels by the number of rows. Each kernel serves a range that holds one of these.
REHEARSED_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, *range(256, 1025, 128), 1536, 2048, 4096, 8192)


@torch.inference_mode()
def rehearse(runner: Runner, kernels: Kernels, shard: Shard, device: torch.device) -> int:
    """Compile every kernel, and take as much memory as any step will. Return the bytes that graphs will hold."""
    graph_bytes = 0

    def run_stages() -> None:
        nonlocal graph_bytes
        graph_bytes = _rehearse_largest_graphs(runner, device)
        _rehearse_all_sizes(runner)

    while True:
        usable_before = kernels.usable()
        [all_compiled] = shard.least([int(kernels.compile_kernels_of(run_stages))], device)
        if not all_compiled:  # a kernel gives way when it is launched
            run_stages()
        runner.rehearse_eager_work()
        runner.drain()
        # Every rank draws its own tokens, so all must compute alike: a kernel that one gives up, all do.
        kernels.keep_only(shard.least(kernels.usable(), device))
        if kernels.usable() == usable_before:  # otherwise, the replacements have yet to meet every size
            kernels.stop_giving_way()
            return graph_bytes


@torch.inference_mode()
def capture_graphs(runner: Runner) -> None:
    buckets = runner.graphs.buckets
    runner.write_padding(runner.largest_shape._replace(shares=True))
    runner.graphs.capture(runner.stages_in(buckets.decode_shapes(), buckets.mixed_shapes()))


@torch.inference_mode()
def time_drafter_upkeep(runner: Runner) -> float:
    """Return how long the drafter takes to read a token, over how long the target does."""
    read = runner.drafter.stages.read
    if read is None:
        return 0.0
    shape = Shape(num_tokens=1, num_items=1, decodes_only=True)
    runner.write_padding(shape)

    def best_seconds(stage: Stage) -> float:
        times = []
        for _ in range(3):
            runner.drain()
            began = time.perf_counter()
            runner.graphs.run(stage, shape)
            runner.drain()
            times.append(time.perf_counter() - began)
        return min(times)

    return best_seconds(read) / best_seconds(runner.forward)


def _rehearse_largest_graphs(runner: Runner, device: torch.device) -> int:
    """Graphs keep their intermediate tensors in a pool of their own, beside what larger, eager steps take."""
    buckets = runner.graphs.buckets
    runner.write_padding(runner.largest_shape._replace(shares=True))
    torch.cuda.reset_peak_memory_stats(device)
    for stage, shape in runner.stages_in(buckets.decode_shapes()[-1:], buckets.mixed_shapes()[-1:]):
        stage(shape)
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def _rehearse_all_sizes(runner: Runner) -> None:
    largest = runner.largest_shape
    decodes = set()
    mixed = {largest}
    for size in (*REHEARSED_TOKENS, largest.num_tokens):
        num_tokens = min(size, largest.num_tokens)
        num_items = min(size, largest.num_items)
        decodes.add(Shape(num_items, num_items, decodes_only=True))
        if size <= 2 or size > largest.num_items:  # between these, decoding meets the same products
            mixed.add(Shape(num_tokens, num_items, decodes_only=False))
    for stage, shape in sorted(runner.stages_in(decodes, mixed), key=lambda run: run.shape.num_tokens, reverse=True):
        stage(shape)
        if not shape.decodes_only and shape.num_tokens <= 2:
            stage(shape._replace(shares=True))
