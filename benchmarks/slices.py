"""Times a decoding step of one rank of a large model, on one GPU, with the collectives left out.

    python benchmarks/slices.py MODEL RANKS CONTEXT REQUESTS... [--profile]

A few layers with random weights stand for all. MODEL is one of those in SHAPES, a colon, and one of FORMATS. The shapes
that end in -attention have next to no MLP, so that a layer's time is that of its attention.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tokenmill import EngineArgs
from tokenmill.core.messages import Sampling
from tokenmill.core.step import SAMPLE, RowStart, Step
from tokenmill.kernels.collectives import Group
from tokenmill.models.layers.experts import Experts
from tokenmill.models.sharding import Shard
from tokenmill.settings.translate import translate
from tokenmill.worker import start
from tokenmill.worker.runner import Runner

NUM_LAYERS = 4
# The H200's, as in docs/performance.md.
BYTES_PER_SECOND = 4.62e12
FLOPS = {"fp8": 1145e12, "fp8-block": 1145e12, "awq": 665e12, "bf16": 665e12}
WEIGHT_BYTES = {"fp8": 1, "fp8-block": 1, "awq": 0.5 + 2.5 / 128, "bf16": 2}
FORMATS = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "fp8-block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
}
LLAMA = {
    "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 80, "vocab_size": 128256, "hidden_size": 8192,
    "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8,
}  # fmt: skip
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 61, "vocab_size": 129280, "hidden_size": 7168,
    "intermediate_size": 18432, "num_attention_heads": 128, "moe_intermediate_size": 2048, "first_k_dense_replace": 0,
}  # fmt: skip
NO_MLP = {"first_k_dense_replace": 61, "intermediate_size": 1024}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-70b": LLAMA,
    "deepseek-v3": DEEPSEEK,
    "dense-attention": DEEPSEEK | NO_MLP,
    "sparse-attention": DEEPSEEK | NO_MLP | {"architectures": ["DeepseekV32ForCausalLM"]},
}


class FirstOf(Group):
    """The first of some ranks, which hears nothing from the others."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.is_alone = size == 1

    def sum(self, x: Tensor) -> Tensor:
        return x

    def gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape)


def start_rank(shape: dict[str, Any], weight_format: str, num_ranks: int, context: int, num_rows: int) -> Runner:
    config = shape | {"num_hidden_layers": NUM_LAYERS, "max_position_embeddings": context + 16}
    config |= {"quantization_config": FORMATS[weight_format], "dtype": "float16" if weight_format == "awq" else None}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(start, "Shard", lambda: Shard(FirstOf(num_ranks))):
        Path(folder, "config.json").write_text(json.dumps(config))
        sizes = {"max_num_seqs": num_rows, "max_num_batched_tokens": num_rows}
        num_blocks = num_rows * (context // 16 + 1)
        arguments = EngineArgs(
            folder, load_format="dummy", num_gpu_blocks_override=num_blocks, disable_custom_all_reduce=True, **sizes
        )
        runner = start.start_worker(translate(arguments).engine).runner
    runner.storage.caches[0].arena.slabs.normal_()
    runner.model.embeddings.normal_()  # so that the tokens differ, and spread over the experts
    return runner


def launch(runner: Runner, context: int, num_requests: int) -> None:
    """Leave the device ready to run a step of requests that have `context` tokens in the cache."""
    draw = random.Random(0)
    width = context // 16 + 1
    rows = list(range(num_requests))
    step = Step(rows=rows, counts=[1] * num_requests, actions=[SAMPLE] * num_requests, starts=[context] * num_requests)
    for row in rows:
        step.new_rows.append(
            RowStart(
                row=row,
                token_ids=[0] * context + [draw.randrange(100_000)],
                num_prompt_tokens=context + 1,
                num_computed=context,
                blocks=[list(range(row * width, (row + 1) * width))],
                sampling=Sampling(),
                embeds=None,
            )
        )
    runner.launch_forward(step)


def seconds(run: Callable[[], None], count: int = 30) -> float:
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    began.record()
    for _ in range(count):
        run()
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) / 1000 / count


def count_experts(runner: Runner) -> float:
    """Return how many experts a layer reads in this step."""
    counts = []
    run_and_mix = Experts._run_and_mix

    def counting(self: Experts, x: Tensor, assignment: Any, shared: Tensor | None) -> Tensor:
        counts.append(len(assignment.experts.unique()))
        return run_and_mix(self, x, assignment, shared)

    with mock.patch.object(Experts, "_run_and_mix", counting):
        runner.forward(runner.shape)
    return sum(counts) / NUM_LAYERS


def layer_limit(name: str, weight_format: str, num_ranks: int, context: int, count: int, num_experts: float) -> float:
    """A layer takes the longer of reading its weights and multiplying by them, and then reads its cache."""
    if name == "llama-70b":
        read = multiplied = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) / num_ranks
        plain = 0.0  # numbers that stay in 16 bits
        cache_bytes = 2 * 2 * 1024 / num_ranks
    else:
        expert = 3 * 7168 * 2048 / num_ranks
        attention = 7168 * (1536 + 576) + (1536 * 128 * 192 + 128 * 128 * 7168) / num_ranks
        read = attention + (1 + num_experts) * expert
        multiplied = attention + 9 * expert
        plain = 256 * 7168 + 512 * 128 * 256 / num_ranks
        cache_bytes = 2 * 576
    read_s = (read * WEIGHT_BYTES[weight_format] + 2 * plain) / BYTES_PER_SECOND
    multiply_s = 2 * count * (multiplied / FLOPS[weight_format] + plain / FLOPS["bf16"])
    return max(read_s, multiply_s) + count * context * cache_bytes / BYTES_PER_SECOND


def print_profile(run: Callable[[], None]) -> None:
    """Kernels overlap, so each is charged the time by which it ends after the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    kernels = sorted((each for each in profiler.events() if each.device_time), key=lambda each: each.time_range.end)
    ends = [kernels[0].time_range.start, *(each.time_range.end for each in kernels)]
    times = list(zip(kernels, ends, strict=False))
    layer = times[len(times) // 2 :][: len(times) // NUM_LAYERS]
    print("  " + ", ".join(f"{each.name[:24]} {each.time_range.end - before:.1f}" for each, before in layer))


@torch.inference_mode()
def measure(runner: Runner, model: str, num_ranks: int, context: int, count: int, profiles: bool) -> None:
    name, weight_format = model.split(":")
    shape = SHAPES[name]
    launch(runner, context, count)

    def forward() -> None:
        runner.graphs.run(runner.forward, runner.shape)

    layer_s = seconds(forward) / NUM_LAYERS
    line = f"{model}, 1 of {num_ranks} ranks, {count} x {context} tokens: a layer takes {1e6 * layer_s:.1f} µs"
    if not name.endswith("-attention"):
        num_experts = count_experts(runner)
        head_s = seconds(lambda: runner.graphs.run(runner.sampler.project, runner.draw_shape))
        step_s = shape["num_hidden_layers"] * layer_s + head_s
        head_size = shape["vocab_size"] * shape["hidden_size"] / num_ranks
        limit_s = shape["num_hidden_layers"] * layer_limit(name, weight_format, num_ranks, context, count, num_experts)
        limit_s += 2 * head_size * max(1 / BYTES_PER_SECOND, count / FLOPS["bf16"])
        line += f" with {num_experts:.0f} experts, and a step {1000 * step_s:.2f} ms: {count / step_s:.0f} tokens/s, "
        line += f"{limit_s / step_s:.0%} of the limit"
    print(line, flush=True)
    if profiles:
        print_profile(forward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("ranks", type=int)
    parser.add_argument("context", type=int)
    parser.add_argument("requests", type=int, nargs="+")
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    name, weight_format = args.model.split(":")
    runner = start_rank(SHAPES[name], weight_format, args.ranks, args.context, max(args.requests))
    for count in args.requests:
        measure(runner, args.model, args.ranks, args.context, count, args.profile)


if __name__ == "__main__":
    main()
