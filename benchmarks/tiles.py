"""Time the Triton kernels with candidate tiles, on this GPU. The rules in kernels/gpu come from its output.

python benchmarks/tiles.py [vector few_rows stream narrow slim unpacking tiles experts choice decode prefill sample]
"""

import contextlib
import itertools
import math
import multiprocessing
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from timing import BYTES_PER_WEIGHT, DEVICE, Calls, dtype_of, num_cold_copies, randn, random_weight, time_us

from tokenmill.core.messages import Sampling
from tokenmill.core.step import SAMPLE, RowStart, Step
from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu import (
    attention,
    attention_gluon,
    decode,
    few_rows,
    linear,
    logit_edits,
    narrow,
    products_gluon,
    quantized,
    router,
    rows,
    sampling,
    slim_hopper,
    stream,
    unpacking_hopper,
)
from tokenmill.kernels.gpu.choice import Product
from tokenmill.kernels.routing import Routing
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.rows import Rows

BLOCK_SIZE = 16
VOCAB_SIZE = 128256
SLOT_BYTES = 4096  # of one layer of Llama 8B

# Weights, as (outputs, inputs).
LLAMA_8B_LAYER = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
QWEN3_06B_LAYER = [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)]
QWEN_7B_LAYER = [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)]
DENSE_WEIGHTS = [*LLAMA_8B_LAYER, (VOCAB_SIZE, 4096), *QWEN3_06B_LAYER, (151936, 1024)]
QUANTIZED_WEIGHTS = {"fp8": LLAMA_8B_LAYER, "fp8-block": [(5120, 2048), (2048, 4096)], "int4": QWEN_7B_LAYER}
QWEN3_ROUTING = Routing(num_experts=128, top_k=8)
QWEN3_EXPERT = [(1536, 2048), (2048, 768)]

# The candidates, each in the form that its rule returns.
VECTOR_TILES = [
    (1, 1024, 2), (1, 2048, 4), (2, 1024, 4), (2, 2048, 4), (2, 4096, 8), (4, 512, 2), (4, 1024, 4), (4, 2048, 4),
    (4, 2048, 8), (8, 512, 4), (8, 1024, 4), (8, 1024, 8), (16, 512, 8), (16, 1024, 8),
]  # fmt: skip
FEW_ROWS_TILES = [
    (16, 1024, 2, 4), (32, 512, 4, 4), (32, 512, 4, 8), (64, 256, 4, 3), (64, 256, 4, 4), (64, 256, 4, 6),
    (64, 256, 4, 8), (64, 256, 4, 6, 2), (64, 512, 4, 4), (128, 256, 4, 4),
]  # fmt: skip
DECODE_TILES = [
    (16, 32, 1, 3), (16, 32, 2, 3), (16, 32, 2, 4), (16, 64, 2, 3), (16, 64, 4, 2), (16, 64, 4, 3), (16, 64, 4, 4),
    (16, 128, 4, 2),
]  # fmt: skip
PREFILL_TILES = [
    (64, 64, 4, 2), (64, 64, 4, 3), (64, 128, 4, 3), (128, 32, 4, 4), (128, 64, 4, 2), (128, 64, 8, 4),
    (128, 128, 8, 2), (128, 128, 8, 3), (256, 64, 16, 3),
]  # fmt: skip
PLAIN_STREAM_TILES = [(16, 1, runs, num_warps) for runs in (4, 8, 16) for num_warps in (2, 4, 8)]
FOLDED_STREAM_TILES = [(32 // folds, folds, 4, num_warps) for folds in (2, 4, 8) for num_warps in (1, 2, 4, 8)]
THIN_TILES = [(16, 64, 512, 4, 3, 3), (16, 64, 256, 4, 4, 4), (16, 64, 128, 4, 6, 5)]
WIDE_TILES = [
    (64, 64, 128, 4, 4, 3), (64, 128, 128, 8, 4, 2), (128, 64, 64, 4, 4, 3), (128, 128, 64, 8, 5, 2),
    (128, 128, 128, 8, 4, 1), (256, 128, 64, 8, 5, 1),
]  # fmt: skip
NARROW_TILES = [
    (16, 128, 1, 4, 4), (32, 128, 2, 4, 3), (64, 128, 2, 4, 3), (64, 128, 4, 1, 4), (128, 256, 4, 1, 2),
    (64, 128, 4, 1, 4, 4), (128, 128, 4, 1, 4, 8),
]  # fmt: skip
EXPERT_TILES = [(32, 128, 1, 2, 4), (64, 128, 2, 1, 4), (64, 256, 4, 1, 3), (128, 128, 4, 1, 2), (128, 128, 4, 1, 3)]
SLIM_TILES = [(16, 64, 4, 5, 4), (32, 64, 4, 4, 4), (32, 64, 2, 4, 4, 2), (64, 64, 2, 6, 4), (64, 128, 2, 4, 8)]
UNPACKING_TILES = [(64, 128, 3, 1, 2), (64, 128, 3, 2), (64, 128, 3, 4), (128, 128, 3), (128, 128, 3, 4)]
GLUON_DECODE_TILES = [(2, 16, 3), (4, 16, 2), (4, 16, 3)]

Tiles = tuple[int, ...]
Items = list[tuple[int, int]]  # for each row, its cached tokens and its new ones


@dataclass
class Trial:
    case: str
    candidate: str
    make_calls: Callable[[], Calls]
    patches: dict[str, Any] = field(default_factory=dict)  # by dotted name


def always(rule: Callable[..., Any], tiles: Any) -> dict[str, Any]:
    """Return the patch that makes a rule choose these tiles."""
    return {f"{rule.__module__}.{rule.__name__}": lambda *_: tiles}


def always_by(product: Product) -> dict[str, Any]:
    return {f"{products_gluon.__name__}.choose_product": lambda *_, **__: product}


def make_batch(items: Items, settings: Sampling) -> tuple[Batch, int]:
    """Return a batch with Llama 8B's heads, and the number of slots that it uses."""
    sizes = [math.ceil((past + count) / BLOCK_SIZE) for past, count in items]
    blocks = iter(random.Random(0).sample(range(sum(sizes)), sum(sizes)))
    step = Step()
    for row, (past, count) in enumerate(items):
        start = RowStart(
            row=row,
            token_ids=list(range(past + count)),
            blocks=[list(itertools.islice(blocks, sizes[row]))],
            num_prompt_tokens=past // 2,
            num_computed=past,
            sampling=settings,
            embeds=None,
        )
        step.new_rows.append(start)
        step.rows.append(row)
        step.counts.append(count)
        step.starts.append(past)
        step.actions.append(SAMPLE)
    state = Rows(len(items), max(sizes) * BLOCK_SIZE + 1, BLOCK_SIZE, VOCAB_SIZE, DEVICE)
    state.update(step)
    shape = Shape(sum(step.counts), len(items), max(step.counts) == 1)
    work = attention.attention_work(32, randn(1, 2, 8, 128), torch.bfloat16)
    inputs = StepInputs(shape, state.tables, BLOCK_SIZE, [work])
    inputs.write(step, shape)
    batch = inputs.batch(shape)
    rows.locate_tokens(batch)
    return batch, sum(sizes) * BLOCK_SIZE


def dense_calls(num_rows: int, shape: tuple[int, int], product: Callable[..., Any] = linear.linear) -> Calls:
    x = randn(num_rows, shape[1])
    weights = randn(num_cold_copies(2 * math.prod(shape)), *shape)
    return [partial(product, x, weight) for weight in weights]


def dense_trials(num_rows: int, rule: Callable[..., Any], candidates: list[Tiles]) -> Iterator[Trial]:
    for shape in DENSE_WEIGHTS:
        case = f"{num_rows} x {shape}"
        calls = partial(dense_calls, num_rows, shape)
        yield Trial(case, "cuBLAS", partial(calls, torch.nn.functional.linear))
        yield Trial(case, "current", calls)
        for tiles in candidates:
            if tiles[1] <= shape[1]:
                yield Trial(case, str(tiles), calls, always(rule, tiles))


def quantized_calls(kind: str, num_rows: int, shape: tuple[int, int]) -> Calls:
    x = randn(num_rows, shape[1], dtype=dtype_of(kind))
    num_copies = num_cold_copies(math.prod(shape) * BYTES_PER_WEIGHT[kind])
    return [partial(products_gluon.quantized_linear, x, random_weight(kind, *shape)) for _ in range(num_copies)]


def quantized_trials(
    row_counts: list[int], candidates: dict[str, dict[str, Any]], kinds: Iterable[str] = QUANTIZED_WEIGHTS
) -> Iterator[Trial]:
    for kind in kinds:
        for shape, num_rows in itertools.product(QUANTIZED_WEIGHTS[kind], row_counts):
            for name, patches in ({"current": {}} | candidates).items():
                yield Trial(
                    f"{kind} {num_rows} x {shape}", name, partial(quantized_calls, kind, num_rows, shape), patches
                )


def by_tiles(product: Product, rule: Callable[..., Any], candidates: list[Any]) -> dict[str, dict[str, Any]]:
    return {str(tuple(tiles)): always_by(product) | always(rule, tiles) for tiles in candidates}


def by_products(*products: Product) -> dict[str, dict[str, Any]]:
    return {product.name: always_by(product) for product in products}


def expert_calls(kind: str, num_tokens: int) -> Calls:
    num_experts = QWEN3_ROUTING.num_experts
    slots = torch.zeros(num_tokens, dtype=torch.int32, device=DEVICE)
    assignment = router.route(randn(num_tokens, num_experts).float(), None, slots, QWEN3_ROUTING, range(num_experts))
    up, down = (random_weight(kind, num_experts * outputs, inputs) for outputs, inputs in QWEN3_EXPERT)
    x = randn(num_tokens, up.shape[1], dtype=dtype_of(kind))
    return [partial(products_gluon.expert_mlp, x, up, down, "silu", assignment, None)]


def expert_trials(token_counts: list[int], candidates: dict[str, dict[str, Any]]) -> Iterator[Trial]:
    for kind, num_tokens in itertools.product(("bf16", "fp8-block", "int4"), token_counts):
        for name, patches in ({"current": {}} | candidates).items():
            yield Trial(f"{kind} experts, {num_tokens} tokens", name, partial(expert_calls, kind, num_tokens), patches)


def attention_calls(items: Items, attend: Callable[..., Any] = attention.attend) -> Calls:
    batch, num_slots = make_batch(items, Sampling())
    queries = randn(len(batch.slots), 48, 128)[:, :32]
    caches = randn(min(num_cold_copies(SLOT_BYTES * num_slots), 64), num_slots, 2, 8, 128)
    return [partial(attend, queries, cache, batch, AttentionSettings(0.088)) for cache in caches]


def attention_trials(
    cases: dict[str, Items], candidates: dict[str, dict[str, Any]], program_counts: list[int]
) -> Iterator[Trial]:
    for name, items in cases.items():
        num_tokens = sum(past + count for past, count in items)
        case = f"{name} ({num_tokens * SLOT_BYTES / 1e6:.1f} MB of cache)"
        calls = partial(attention_calls, items)
        yield Trial(case, "current", partial(calls, attention_gluon.attend))
        for (candidate, patches), count in itertools.product(candidates.items(), program_counts):
            attend = attention_gluon.attend if candidate.startswith("Gluon") else attention.attend
            programs = {f"{attention.__name__}._DECODE_PROGRAMS_PER_MULTIPROCESSOR": count}
            yield Trial(case, f"{candidate} x{count}", partial(calls, attend), patches | programs)


def by_attention_tiles(rule: Callable[..., Any], candidates: list[Tiles]) -> dict[str, dict[str, Any]]:
    return {str(tiles): always(rule, attention.Tiles(*tiles)) for tiles in candidates}


def sampling_calls(num_rows: int, settings: Sampling) -> Calls:
    batch, _ = make_batch([(1000 + row, 1) for row in range(num_rows)], settings)
    logits = randn(num_rows, VOCAB_SIZE).float() * 4

    def edit_and_sample() -> None:
        logit_edits.edit_logits(logits, batch.rows, batch.next_positions, batch.tables)
        sampling.sample(logits, batch.rows, batch.next_positions, batch.tables, batch.slots)

    return [edit_and_sample]


def sampling_trials() -> Iterator[Trial]:
    settings = {
        "greedy": Sampling(temperature=0),
        "plain": Sampling(temperature=0.8),
        "top_p": Sampling(temperature=0.8, top_p=0.95),
        "top_k+top_p": Sampling(temperature=0.8, top_k=20, top_p=0.95),
        "penalty": Sampling(temperature=0, repetition_penalty=1.1),
    }
    for num_rows, name in itertools.product((1, 256), settings):
        yield Trial(f"sample {num_rows}", name, partial(sampling_calls, num_rows, settings[name]))


def trials(names: list[str]) -> list[Trial]:
    lengths = random.Random(0)
    decodes = {
        "decode 1": [(400, 1)],
        "decode 1 long": [(32000, 1)],
        "decode 16": [(640, 1)] * 16,
        "decode 200": [(lengths.randint(200, 1600), 1) for _ in range(200)],
    }
    prefills = {"prefill 2 x 4096 (275 GFLOP)": [(0, 4096)] * 2, "prefill 16 x 512": [(0, 512)] * 16}
    narrow_tiles = [narrow._Tiles(*tiles) for tiles in NARROW_TILES]
    expert_tiles = [narrow._Tiles(*tiles) for tiles in EXPERT_TILES]
    slim_tiles = by_tiles(Product.SLIM, slim_hopper._dense_tiles, [slim_hopper._Tiles(*tiles) for tiles in SLIM_TILES])
    unpacking_tiles = [unpacking_hopper._Tiles(*tiles) for tiles in UNPACKING_TILES]
    portable_tiles = [quantized._Tiles(*tiles) for tiles in (*THIN_TILES, *WIDE_TILES)]
    decode_tiles = by_attention_tiles(attention._decode_tiles, DECODE_TILES)
    decode_tiles |= {f"Gluon {tiles}": always(decode._tiles, tiles) for tiles in GLUON_DECODE_TILES}
    plain_tiles = [stream._Tiles(*tiles) for tiles in PLAIN_STREAM_TILES]
    folded_tiles = [stream._Tiles(*tiles) for tiles in FOLDED_STREAM_TILES]
    suites = {
        "stream": itertools.chain(
            quantized_trials([1], by_tiles(Product.STREAM, stream._folded_tiles, folded_tiles)),
            quantized_trials([4], by_tiles(Product.STREAM, stream._plain_tiles, plain_tiles)),
        ),
        "narrow": quantized_trials([16], by_tiles(Product.NARROW, narrow._dense_tiles, narrow_tiles)),
        "slim": quantized_trials([16, 64, 160], slim_tiles, kinds=("fp8", "fp8-block")),
        "unpacking": quantized_trials(
            [64, 128, 256], by_tiles(Product.UNPACKING, unpacking_hopper._dense_tiles, unpacking_tiles)
        ),
        "tiles": quantized_trials([16, 128], by_tiles(Product.TILES, quantized._rows_tiles, portable_tiles)),
        "experts": expert_trials([16, 160], by_tiles(Product.NARROW, narrow._expert_tiles, expert_tiles)),
        "choice": itertools.chain(
            quantized_trials([8, 32, 64], by_products(Product.NARROW, Product.UNPACKING, Product.TILES)),
            quantized_trials([128, 256, 512, 2048], by_products(Product.UNPACKING, Product.CUBLAS, Product.CUBLAS_FP8)),
            expert_trials(
                [200, 512, 2048], by_products(Product.NARROW, Product.UNPACKING, Product.WIDE, Product.TILES)
            ),
        ),
        "vector": dense_trials(1, linear._vector_tiles, VECTOR_TILES),
        "few_rows": dense_trials(16, few_rows._tiles, [few_rows._Tiles(*tiles) for tiles in FEW_ROWS_TILES]),
        "decode": attention_trials(decodes, decode_tiles, [2, 4, 8]),
        "prefill": attention_trials(prefills, by_attention_tiles(attention.prefill_tiles, PREFILL_TILES), [4]),
        "sample": sampling_trials(),
    }
    return [trial for name in names or suites for trial in suites[name]]


@contextlib.contextmanager
def compiled(trial: Trial) -> Iterator[Calls]:
    """Yield the trial's calls with its patches in force, or no calls if it cannot run."""
    with contextlib.ExitStack() as stack:
        for target, value in trial.patches.items():
            stack.enter_context(mock.patch(target, value))
        calls = trial.make_calls()
        try:
            calls[0]()
        except Exception as error:  # such as tiles too large for shared memory
            print(trial.case, trial.candidate, repr(error)[:120], file=sys.stderr)
            calls = []
        yield calls


def time_trial(trial: Trial) -> float:
    with compiled(trial) as calls:
        return time_us(calls) if calls else math.inf


def compile_share(share: int, num_shares: int) -> None:
    for trial in trials(sys.argv[1:])[share::num_shares]:
        with compiled(trial):
            pass


def main() -> None:
    num_shares = min(multiprocessing.cpu_count(), 16)
    with multiprocessing.get_context("spawn").Pool(num_shares) as pool:
        pool.starmap(compile_share, [(share, num_shares) for share in range(num_shares)])
    for case, its_trials in itertools.groupby(trials(sys.argv[1:]), lambda trial: trial.case):
        times = {trial.candidate: time_trial(trial) for trial in its_trials}
        fastest_first = sorted(times, key=times.__getitem__)
        print(f"{case}:", ", ".join(f"{name} {times[name]:.1f}" for name in fastest_first))


if __name__ == "__main__":
    main()
