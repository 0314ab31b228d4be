"""Time the Triton kernels with candidate tiles, on this GPU. The rules in kernels/gpu come from its output.

python benchmarks/tiles.py [vector few_rows decode prefill sample int4_stream int4_rows fp8_stream fp8_rows]
"""

import contextlib
import itertools
import multiprocessing
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from tokenmill.core.messages import Sampling
from tokenmill.core.step import SAMPLE, RowStart, Step
from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu import attention, linear, logit_edits, quantized, quantized_stream, rows, sampling
from tokenmill.kernels.weights import QuantizedWeight
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.rows import Rows

DEVICE = torch.device("cuda", 0)
COLD_BYTES = 300 << 20  # inputs rotate through this much, several times the L2 cache
WEIGHTS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]  # Llama 8B
WEIGHTS += [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072), (151936, 1024)]  # Qwen3 0.6B
QWEN_7B_WEIGHTS = [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)]
Calls = list[Callable[[], Any]]
Trial = tuple[str, str, dict[str, Any], Callable[[], Calls]]  # case, candidate, what to patch, the calls to time


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def make_batch(items: list[tuple[int, int]], settings: Sampling) -> tuple[Batch, int]:
    """Return a batch of (past, count) items with Llama 8B's heads, and the number of slots that it uses."""
    sizes = [-(-(past + count) // 16) for past, count in items]
    blocks, step = iter(random.Random(0).sample(range(sum(sizes)), sum(sizes))), Step()
    for row, ((past, count), size) in enumerate(zip(items, sizes, strict=True)):
        fields = {"token_ids": list(range(past + count)), "blocks": list(itertools.islice(blocks, size))}
        fields |= {"num_prompt_tokens": past // 2, "num_computed": past, "sampling": settings, "embeds": None}
        step.new_rows.append(RowStart(row=row, **fields))
        step.rows, step.counts, step.starts = [*step.rows, row], [*step.counts, count], [*step.starts, past]
    step.actions = [SAMPLE] * len(items)
    state = Rows(len(items), max(sizes) * 16 + 1, 16, 128256, DEVICE)
    state.update(step)
    shape = Shape(sum(step.counts), len(items), max(step.counts) == 1)
    inputs = StepInputs(shape, state.tables, 16, attention.attention_work(32, randn(1, 2, 8, 128), torch.bfloat16))
    inputs.write(step, shape)
    rows.locate_tokens(batch := inputs.batch(shape))
    return batch, sum(sizes) * 16


def products(num_rows: int, rule: str, candidates: list[tuple[int, ...]]) -> Iterator[Trial]:
    for shape in WEIGHTS:

        def calls(product: Callable[..., Any] = linear.linear, shape: tuple[int, int] = shape) -> Calls:
            x, weights = randn(num_rows, shape[1]), randn(COLD_BYTES // 2 // shape[0] // shape[1] + 2, *shape)
            return [lambda weight=weight: product(x, weight) for weight in weights]

        case = f"{num_rows} x {shape}"
        yield case, "cuBLAS", {}, lambda calls=calls: calls(torch.nn.functional.linear)
        yield case, "current", {}, calls
        for tiles in candidates:
            if tiles[1] <= shape[1]:
                yield case, str(tiles), {f"{linear.__name__}.{rule}": lambda *_, tiles=tiles: tiles}, calls


def quantized_products(kind: str, num_rows: int, rule: str, candidates: list[tuple[int, ...]]) -> Iterator[Trial]:
    for shape in QWEN_7B_WEIGHTS if kind == "int4" else WEIGHTS[:4]:

        def weight(shape: tuple[int, int] = shape) -> QuantizedWeight:
            if kind == "fp8":
                return QuantizedWeight(
                    randn(*shape).to(torch.float8_e4m3fn), randn(shape[0], 1).float(), None, 8, None, True
                )
            scales = randn(shape[0], shape[1] // 128)
            return QuantizedWeight(randn(shape[0], shape[1] // 4).view(torch.int32), scales, scales.clone(), 4)

        def calls(shape: tuple[int, int] = shape, weight: Callable[[], QuantizedWeight] = weight) -> Calls:
            x, weights = randn(num_rows, shape[1]), [weight() for _ in range(COLD_BYTES // shape[0] // shape[1] + 2)]
            return [lambda each=each: quantized.quantized_linear(x, each) for each in weights]

        case, module = f"{kind} {num_rows} x {shape}", quantized.__name__
        yield case, "cuBLAS", {f"{module}._MAX_FUSED_ROWS": 0, f"{module}._MAX_FUSED_FP8_ROWS": 0}, calls
        yield case, "current", {}, calls
        for tiles in candidates:
            chosen = quantized._Tiles(*tiles) if rule.endswith("rows_tiles") else tiles
            yield case, str(tiles), {rule: lambda *_, chosen=chosen: chosen}, calls


def attentions(
    cases: dict[str, list[tuple[int, int]]], rule: str, candidates: list[tuple[int, ...]]
) -> Iterator[Trial]:
    for case, items in cases.items():

        def calls(items: list[tuple[int, int]] = items) -> Calls:
            batch, num_slots = make_batch(items, Sampling())
            queries = randn(len(batch.slots), 48, 128)[:, :32]
            caches = randn(min(COLD_BYTES // 4096 // num_slots + 2, 64), num_slots, 2, 8, 128)
            return [
                lambda cache=cache: attention.attend(queries, cache, batch, AttentionSettings(0.088))
                for cache in caches
            ]

        case += f" ({sum(map(sum, items)) * 4096 / 1e6:.1f} MB of cache)"
        yield case, "current", {}, calls
        for *tiles, num_programs in candidates:
            patches = {rule: lambda *_, tiles=tiles: attention._Tiles(*tiles)}
            patches["attention_hopper.can_prefill"] = lambda *_: False
            patches["_DECODE_PROGRAMS_PER_MULTIPROCESSOR"] = num_programs
            yield case, f"{tiles} x{num_programs}", {f"{attention.__name__}.{k}": v for k, v in patches.items()}, calls


def draws() -> Iterator[Trial]:
    options = {"greedy": {"temperature": 0}, "plain": {}, "top_p": {"top_p": 0.95}}
    options |= {"top_k+top_p": {"top_k": 20, "top_p": 0.95}, "penalty": {"temperature": 0, "repetition_penalty": 1.1}}
    for size, name in itertools.product((1, 256), options):

        def calls(size: int = size, name: str = name) -> Calls:
            batch, _ = make_batch(
                [(1000 + row, 1) for row in range(size)], Sampling(**{"temperature": 0.8} | options[name])
            )
            inputs = randn(size, 128256).float() * 4, batch.rows, batch.next_positions, batch.tables
            return [lambda: (logit_edits.edit_logits(*inputs), sampling.sample(*inputs, batch.slots))] * 4

        yield f"sample {size}", name, {}, calls


def trials(names: list[str]) -> list[Trial]:
    lengths = random.Random(0)
    decodes = {"decode 1": [(400, 1)], "decode 1 long": [(32000, 1)], "decode 16": [(640, 1)] * 16}
    decodes["decode 200"] = [(lengths.randint(200, 1600), 1) for _ in range(200)]
    prefills = {"prefill 2 x 4096 (275 GFLOP)": [(0, 4096)] * 2, "prefill 16 x 512": [(0, 512)] * 16}
    vector = [(2, 1024, 4), (2, 2048, 4), (2, 4096, 8), (4, 512, 2), (4, 1024, 4), (4, 2048, 8), (8, 512, 4)]
    vector += [(8, 1024, 4), (8, 1024, 8), (16, 512, 8), (1, 1024, 2), (1, 2048, 4), (4, 2048, 4), (16, 1024, 8)]
    few = [(16, 256, 2, 5), (16, 512, 2, 4), (32, 128, 4, 6), (32, 256, 2, 4), (32, 256, 4, 6), (32, 512, 4, 4)]
    few += [(64, 128, 4, 4), (64, 256, 4, 3), (64, 256, 4, 5), (16, 1024, 2, 3), (128, 128, 4, 3)]
    decode = [
        (16, *tiles, n)
        for tiles in [(32, 2, 3), (32, 2, 4), (64, 4, 2), (64, 4, 3), (64, 4, 4), (64, 2, 3), (128, 4, 2), (32, 1, 3)]
        for n in (2, 4, 8)
    ]
    prefill = [
        (128, 64, 8, 4),
        (128, 128, 8, 3),
        (128, 128, 8, 2),
        (64, 64, 4, 3),
        (64, 64, 4, 2),
        (128, 64, 4, 2),
        (64, 128, 4, 3),
        (128, 32, 4, 4),
        (256, 64, 16, 3),
    ]
    streams = [(4, 2), (8, 2), (4, 4), (8, 4), (16, 4), (4, 8), (8, 8), (16, 8)]
    thin = [(16, 64, 512, 4, 3, 3), (16, 64, 256, 4, 4, 4), (16, 64, 128, 4, 6, 5)]
    wide = [(64, 128, 128, 8, 4, 2), (64, 64, 128, 4, 4, 3), (128, 128, 128, 8, 4, 1), (128, 64, 64, 4, 4, 3)]
    wide += [(256, 128, 64, 8, 5, 1), (128, 128, 64, 8, 5, 2)]
    stream_rule, rows_rule = f"{quantized_stream.__name__}._stream_tiles", f"{quantized.__name__}._rows_tiles"
    suites = {
        "int4_stream": quantized_products("int4", 1, stream_rule, streams),
        "fp8_stream": quantized_products("fp8", 1, stream_rule, streams),
        "int4_rows": itertools.chain(
            *(quantized_products("int4", n, rows_rule, wide if n > 16 else thin) for n in (16, 64, 128, 256))
        ),
        "fp8_rows": quantized_products("fp8", 16, rows_rule, thin),
        "vector": products(1, "_vector_tiles", vector),
        "few_rows": products(16, "_few_rows_tiles", few),
        "decode": attentions(decodes, "_decode_tiles", decode),
        "prefill": attentions(prefills, "_prefill_tiles", [(*tiles, 4) for tiles in prefill]),
        "sample": draws(),
    }
    return [trial for name in names or suites for trial in suites[name]]


def time_us(trial: Trial, only_compile: bool = False) -> float:
    with contextlib.ExitStack() as stack:
        for target, value in trial[2].items():
            stack.enter_context(mock.patch(target, value))
        calls = trial[3]()
        try:
            calls[0]()
        except Exception as error:  # such as tiles too large for shared memory
            print(trial[:2], repr(error)[:120], file=sys.stderr)
            return torch.inf
        if only_compile:
            return 0
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for call in calls * -(-16 // len(calls)):
                call()
            graph.capture_end()
    torch.cuda.synchronize()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    num_calls = len(calls) * -(-16 // len(calls))
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1000 / num_calls


def compile_share(share: int, num_shares: int) -> None:
    for trial in trials(sys.argv[1:])[share::num_shares]:
        time_us(trial, only_compile=True)


if __name__ == "__main__":
    count = min(multiprocessing.cpu_count(), 16)
    with multiprocessing.get_context("spawn").Pool(count) as pool:
        pool.starmap(compile_share, [(share, count) for share in range(count)])
    for case, its_trials in itertools.groupby(trials(sys.argv[1:]), lambda trial: trial[0]):
        times = {trial[1]: time_us(trial) for trial in its_trials}
        print(f"{case}:", ", ".join(f"{name} {times[name]:.1f}" for name in sorted(times, key=times.__getitem__)))
