"""Steps for the kernels' tests, built as the worker builds them."""

import math
import random

import torch

from tokenmill.core.messages import Sampling
from tokenmill.core.step import CONTINUE, EXPORT, SAMPLE, RowStart, Step
from tokenmill.kernels.gpu.interface import TritonKernels
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.weights import Fp8Weight, IntegerWeight, pack_codes, pack_fp4
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.prefixes import Prefixes
from tokenmill.worker.rows import Rows

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# Triton's interpreter computes wrong values in bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * torch.cuda.is_available()
TWINS, TRITON = Kernels(), TritonKernels()


def assert_close(got, expected, dtype):
    limit = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}[dtype]
    assert got.shape == expected.shape
    assert (got.double() - expected.double()).abs().max() <= limit * expected.double().abs().max()


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def make_batch(
    items,
    num_heads=4,
    slot_shape=(2, 2, 16),
    dtype=torch.float32,
    block_size=16,
    padding=3,
    cache_dtype=None,
    num_drafts=0,
    prefixes=(),
    expands=False,
    has_neighbours=False,  # other layers' slots lie between the cache's
    kernels=TRITON,
):
    """Return a batch of (past, count) items in scattered rows and blocks, and a cache full of NaN."""
    draw, longest = random.Random(0), max(map(sum, items)) + 1
    num_blocks = sum(-(-(past + count) // block_size) for past, count in items) + 2
    free_blocks, row_ids = draw.sample(range(num_blocks), num_blocks), draw.sample(range(len(items) + 2), len(items))
    step = Step()
    for row, (past, count) in zip(row_ids, items, strict=True):
        blocks = [free_blocks.pop() for _ in range(-(-(past + count) // block_size))]
        for group, length in prefixes:
            if len(step.rows) in group[1:]:
                blocks[: length // block_size] = step.new_rows[group[0]].blocks[0][: length // block_size]
        token_ids = draw.choices(range(-1, 100), k=past + count)
        step.new_rows.append(row_start(row, token_ids, Sampling(), num_computed=past, blocks=[blocks]))
        step.rows.append(row)
        step.counts.append(count)
        step.starts.append(past)
        step.actions.append([SAMPLE, CONTINUE, EXPORT][len(step.actions) % 3])
        if num_drafts and count == 1 + num_drafts:
            step.drafting.append(len(step.actions) - 1)
            step.actions[-1], step.num_drafts = SAMPLE, num_drafts
    rows = Rows(len(items) + 2, longest, block_size, 100, DEVICE)
    rows.update(step)
    cache = torch.full((num_blocks * block_size, *slot_shape), torch.nan, dtype=cache_dtype or dtype, device=DEVICE)
    if has_neighbours:
        cache = torch.stack([cache] * 3, dim=1)[:, 1]
    shape = Shape(
        sum(step.counts) + padding, step.first_draws()[-1] + padding, max(step.counts) == 1, shares=bool(prefixes)
    )
    inputs = StepInputs(
        shape, rows.tables, block_size, [kernels.attention_work(num_heads, cache, dtype, 1 + num_drafts)]
    )
    sharing = Prefixes(len(items) + 2, longest, block_size).find(step)
    assert sorted((group.tolist(), length) for group, length in sharing) == list(prefixes)
    inputs.write(step, shape, sharing)
    if expands:
        assert inputs.expansions.are_wanted(step.counts, step.starts, is_small=False)
        inputs.expansions.plan(step)
    return inputs.batch(shape._replace(expands=expands)), cache


def make_rows(vocab_size, cases):
    """Return tables, rows and positions for (prompt, output, sampling) cases, and one item of padding."""
    rows = Rows(len(cases), max(len(prompt + output) for prompt, output, _ in cases) + 1, 16, vocab_size, DEVICE)
    order = list(reversed(range(len(cases))))
    starts = [
        row_start(row, prompt + output, sampling, num_prompt_tokens=len(prompt))
        for row, (prompt, output, sampling) in zip(order, cases, strict=True)
    ]
    rows.update(Step(new_rows=starts))
    positions = [len(prompt + output) for prompt, output, _ in cases]
    return rows.tables, *torch.tensor([[*order, -1], [*positions, 0]], dtype=torch.int32, device=DEVICE)


def row_start(row, token_ids, sampling, **changes):
    fields = {"num_prompt_tokens": len(token_ids), "num_computed": 0, "blocks": [[0]], "embeds": None} | changes
    return RowStart(row=row, token_ids=token_ids, sampling=sampling, **fields)


def make_weight(kind, num_outputs, num_inputs, dtype):
    """Return a weight as published ones are, which keeps the size of its inputs. Its kind may end in "+rounds"."""
    size = num_inputs**-0.5
    values = torch.randn(num_outputs, num_inputs, device=DEVICE)
    if kind == "dense":
        return (values * size).to(dtype)
    if kind.endswith("fp4"):
        return make_fp4(kind, num_outputs, num_inputs, size / 3)
    if kind.startswith("fp8"):
        height = 128 if "block" in kind else 1
        shape = -(-num_outputs // height), num_inputs // 128 if "block" in kind else 1
        scales = (0.5 + torch.rand(shape, device=DEVICE)) * size / 50
        return Fp8Weight((values * 50).to(torch.float8_e4m3fn), scales, kind.endswith("+rounds"), height)
    bits = int(kind[3:])
    codes = torch.randint(0, 2**bits, values.shape, device=DEVICE, dtype=torch.uint8)
    scales = (
        (0.5 + torch.rand(num_outputs, num_inputs // math.gcd(num_inputs, 128), device=DEVICE)) * size * 3 / 2**bits
    )
    zeros = torch.randint_like(scales, -2, 2) + 2 ** (bits - 1)
    return IntegerWeight(pack_codes(codes, bits), scales.to(dtype), zeros.to(dtype), bits)


def make_fp4(kind, num_outputs, num_inputs, size):
    codes = torch.randint(0, 16, (num_outputs, num_inputs), device=DEVICE, dtype=torch.uint8)
    if kind == "mxfp4":
        scales = torch.randint(-2, 2, (num_outputs, num_inputs // 32), device=DEVICE).exp2()
    else:
        scales = (2 * torch.rand(num_outputs, num_inputs // 16, device=DEVICE)).to(torch.float8_e4m3fn).float()
    return pack_fp4(codes, scales, (0.5 + torch.rand(num_outputs, device=DEVICE)) * size)


def worst_row_error(got, expected):
    assert got.shape == expected.shape
    return ((got.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max()


def make_quantized(kind, num_outputs, num_inputs, dtype, group_size=32):
    if kind.endswith("fp4"):
        return make_fp4(kind, num_outputs, num_inputs, 0.02)
    scales = randn(num_outputs, 1 if kind == "fp8" else num_inputs // group_size) * 0.01
    if kind.startswith("fp8"):
        codes = torch.randint(0, 256, (num_outputs, num_inputs), dtype=torch.uint8)
        codes[codes % 128 == 127] = 3  # those two are NaN
        return Fp8Weight(codes.view(torch.float8_e4m3fn).to(DEVICE), scales / 10)
    bits = int(kind[3:])
    codes, zeros = (torch.randint(0, 2**bits, size).to(DEVICE) for size in ((num_outputs, num_inputs), scales.shape))
    return IntegerWeight(pack_codes(codes, bits), scales.to(dtype), zeros.to(dtype), bits)
