"""Random weights and a timer for the benchmarks of single kernels."""

import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch

from tokenmill.kernels.weights import FP8_BLOCK, Fp4Weight, Fp8Weight, IntegerWeight, Weight

DEVICE = torch.device("cuda", 0)
COLD_BYTES = 300 << 20  # inputs rotate through this much, several times the L2 cache
MIN_CALLS = 8  # in a timed graph
BYTES_PER_WEIGHT = {
    "bf16": 2,
    "fp8": 1,
    "fp8-block": 1,
    "int8": 1 + 4 / 128,
    "int4": 0.5 + 4 / 128,
    "nvfp4": 0.5 + 1 / 16,
    "mxfp4": 0.5 + 1 / 32,
}

Calls = list[Callable[[], Any]]


def dtype_of(kind: str) -> torch.dtype:
    """Integer checkpoints are published in float16."""
    return torch.float16 if kind.startswith("int") else torch.bfloat16


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def num_cold_copies(num_bytes: float) -> int:
    return math.ceil(COLD_BYTES / num_bytes)


def random_weight(kind: str, num_outputs: int, num_inputs: int) -> Weight:
    size = num_inputs**-0.5
    if kind == "bf16":
        return randn(num_outputs, num_inputs).mul_(size)
    if kind.startswith("fp8"):
        codes = randn(num_outputs, num_inputs).mul_(50).to(torch.float8_e4m3fn)
        height = FP8_BLOCK if kind == "fp8-block" else 1
        num_groups = num_inputs // FP8_BLOCK if kind == "fp8-block" else 1
        scales = torch.full((math.ceil(num_outputs / height), num_groups), size / 50, device=DEVICE)
        return Fp8Weight(codes, scales, True, height)
    bits = int(kind[-1])
    codes = torch.randint(-(2**31), 2**31, (num_outputs, num_inputs * bits // 32), dtype=torch.int32, device=DEVICE)
    if kind.endswith("fp4"):
        group_size = 16 if kind == "nvfp4" else 32
        words = codes.new_full((num_outputs, math.ceil(num_inputs / group_size / 4)), -0x1F1F1F20)  # four scales of 1/2
        return Fp4Weight(codes, words, torch.full((num_outputs,), size, device=DEVICE), group_size)
    scales = randn(num_outputs, num_inputs // math.gcd(num_inputs, 128), dtype=torch.float16) * size * 3 / 2**bits
    return IntegerWeight(codes, scales, torch.full_like(scales, 2 ** (bits - 1)), bits)


def time_us(calls: Calls) -> float:
    """Return the median time of a call, within a CUDA graph."""
    calls[0]()  # compiles
    repeated = calls * math.ceil(MIN_CALLS / len(calls))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for call in repeated:
            call()
        graph.capture_end()
    torch.cuda.synchronize()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    replay_ms = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return replay_ms * 1000 / len(repeated)
