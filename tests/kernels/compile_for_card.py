"""Compiles every kernel for a card that need not be there: python compile_for_card.py CAPABILITY SHARED_KIB.

The launchers run as usual, on CPU tensors, so they choose that card's tiles; only the launch is left out.
Prints each compilation's kernel and shared memory as JSON, with the names of all kernels in the package.
"""

import inspect
import itertools
import json
import re
import sys
from dataclasses import replace

import torch
import triton
from absent_card import pretend

capability, shared_kib = map(int, sys.argv[1:])
pretend(capability, shared_kib)

import delta_cases  # noqa: E402 (it must see the card above)
from kernel_cases import TRITON, make_batch, make_quantized, make_rows, make_weight  # noqa: E402

from tokenmill.core.messages import Sampling  # noqa: E402
from tokenmill.kernels.attention_settings import AttentionSettings  # noqa: E402
from tokenmill.kernels.gpu import card  # noqa: E402
from tokenmill.kernels.gpu.by_head import multiply_by_head  # noqa: E402
from tokenmill.kernels.gpu.invariant import InvariantTritonKernels  # noqa: E402
from tokenmill.kernels.gpu.portable import PortableKernels  # noqa: E402
from tokenmill.kernels.recurrence import DeltaShape  # noqa: E402
from tokenmill.kernels.routing import Biases, Routing  # noqa: E402
from tokenmill.kernels.selection import KeyNorm  # noqa: E402
from tokenmill.kernels.twins.layers import NormedUpdate  # noqa: E402

PORTABLE, INVARIANT = PortableKernels(), InvariantTritonKernels()

compiled, run = [], triton.JITFunction.run


def compile_only(kernel, *args, warmup, **options):
    compiled.append((kernel.__name__, run(kernel, *args, warmup=True, **options).metadata.shared))


triton.JITFunction.run = compile_only
torch._scaled_mm = lambda a, b, *_, out_dtype: torch.empty(len(a), b.shape[1], dtype=out_dtype)

for dtype, num_heads, num_kv_heads, head_dim, window in [
    (torch.bfloat16, 32, 8, 128, None),
    (torch.float16, 9, 3, 64, 4096),
    (torch.bfloat16, 8, 4, 256, None),
    (torch.float32, 28, 4, 128, None),
]:
    batch, cache = make_batch([(0, 20), (5, 1)], num_heads, (2, num_kv_heads, head_dim), dtype, num_drafts=4)
    qkv = cache.new_zeros(24, num_heads + 2 * num_kv_heads, head_dim)
    norms = None if window else cache.new_zeros(2, head_dim)
    settings = AttentionSettings(0.1, window, 50.0 if head_dim == 256 else None, is_causal=dtype != torch.float32)
    cos_sin = torch.zeros(32, min(head_dim, 128)) if settings.is_causal else None
    for each in [cache, cache.to(torch.float8_e4m3fn)] if num_heads == 32 else [cache]:
        TRITON.attend(TRITON.rotate_and_cache(qkv, each, cos_sin, batch, settings, norms, 1e-6), each, batch, settings)
    x = cache.new_empty(16, num_heads * head_dim)
    TRITON.add_and_normalise(x, x, x[0], x[0] if window else None, 1e-6)
    TRITON.activate(x, {128: "silu", 64: "gelu", 256: "gelu_tanh"}[head_dim], is_gated=not window)
    TRITON.activate(x, "relu", is_gated=False)
    TRITON.gate(x, x)
    for num_outputs in (1024, 4096, 28672):
        for num_rows in (1, 16) if dtype != torch.float32 else (1,):
            weight = x.new_empty(num_outputs, x.shape[1])
            if num_outputs == 4096:
                TRITON.linear(x[:num_rows], weight)
            else:
                TRITON.gated_linear(x[:num_rows], weight, "silu")
for dtype, cache_dtype in [(torch.bfloat16, None), (torch.float16, torch.float8_e5m2), (torch.float32, None)]:
    batch, cache = make_batch([(99, 20), (5, 1), (0, 9)], 128, (1, 1, 576), dtype, 16, 3, cache_dtype, expands=True)
    x, settings = torch.zeros(33, 128, 576, dtype=dtype), AttentionSettings(0.1, latent_rank=512)
    queries = TRITON.cache_latent(
        x[..., :64], x[:, 0], cache, torch.zeros(32, 64), batch, settings, x[0, 0, :512], 1e-6
    )
    TRITON.attend_latent(x[..., :128], queries, cache, x.new_zeros(128, 256, 512), batch, settings)
    if dtype == torch.bfloat16:  # GLM-4.7-Flash's heads
        multiply_by_head(x[..., :192], x.new_zeros(128, 192, 512), queries[..., :512])
        TRITON.attend_latent(x[..., :192], queries, cache, x.new_zeros(128, 448, 512), batch, settings)
for dtype, cache_dtype in [(torch.bfloat16, None), (torch.bfloat16, torch.float8_e4m3fn)]:
    batch, cache = make_batch([(20_000, 1)], 16, (1, 1, 704), dtype, cache_dtype=cache_dtype)
    x, keys = torch.zeros(4, 64, 128, dtype=dtype), cache[:, 0, 0, 576:]
    TRITON.cache_index_keys(x, x[:, 0], keys, torch.zeros(32, 64), batch, KeyNorm(x[0, 0], x[0, 0], 1e-6), False)
    TRITON.select_keys(x, x[..., 0].contiguous(), keys, batch, 2048 if cache_dtype is None else 64)
batch, cache = make_batch([(1500, 1)] * 4, 32, (2, 8, 128), torch.bfloat16, prefixes=[([0, 1, 2, 3], 1408)])
TRITON.attend(cache.new_zeros(7, 32, 128), cache, batch, AttentionSettings(0.1))
for num_heads, slot_shape, options in [
    (64, (2, 8, 64), {"window": 128, "sinks": torch.zeros(64), "sees_ahead": True}),
    (16, (2, 2, 512), {"kv_parts": 1, "normalises_values": True, "pairs_span_head": True}),
]:
    for items in ([(0, 20), (5, 1)], [(5, 1)]):
        batch, cache = make_batch(items, num_heads, slot_shape, torch.bfloat16, has_neighbours=True)
        batch = replace(batch, num_ahead=batch.slots, rope_shifts=batch.slots.repeat(3, 1))
        settings = AttentionSettings(0.1, rope_axes=batch.slots, **options)
        qkv = cache.new_zeros(24, num_heads + settings.kv_parts * slot_shape[1], slot_shape[2])
        queries = TRITON.rotate_and_cache(qkv, cache, torch.zeros(32, 64), batch, settings, qkv[0, :2], 1e-6)
        TRITON.attend(queries, cache, batch, settings)
x = torch.zeros(4, 2816, dtype=torch.bfloat16)
TRITON.add_normalised(x, NormedUpdate(x, x[0], x[0, :1].float(), x, x[:2].float()), x[:3].float(), 1e-6)
TRITON.add_normalised(x, NormedUpdate(x, x[0]), x[:0], 1e-6)
TRITON.normalise_spans(x, x[0, :96], x[0, :32], TRITON.mean_squares(x, 96, 32, 0.5), 1e-6)
up, down = (make_weight("mxfp4", *shape, x.dtype) for shape in [(4 * 2880, 2880), (4 * 2880, 1440)])
for num_tokens in (1, 16, 1000):
    routing = Routing(num_experts=4, top_k=2)
    assignment = TRITON.route(torch.zeros(num_tokens, 4), None, batch.slots, routing, range(4), torch.ones(4))
    biases = Biases(*x.new_zeros(2, 4 * 2880))
    TRITON.expert_mlp(x.new_zeros(num_tokens, 2880), up, down, "clamped_swiglu", assignment, None, biases)
for kernels, kind, num_tokens in [
    *itertools.product([TRITON], ("dense", "int4", "fp8-block+rounds"), (1, 8, 100, 1000)),
    *itertools.product([TRITON], ["fp8+rounds"], (24, 60, 1000)),
    (PORTABLE, "int4", 8),
]:
    routing = Routing(num_experts=16, top_k=4, num_groups=4, top_groups=2, sums_two_best=True)
    x = torch.zeros(num_tokens, 2048, dtype=torch.bfloat16)
    assignment = TRITON.route(torch.zeros(num_tokens, 16), torch.zeros(16), batch.slots, routing, range(16))
    up, down = (make_weight(kind, *shape, x.dtype) for shape in [(16 * 512, 2048), (16 * 2048, 256)])
    kernels.expert_mlp(x, up, down, "silu", assignment, x)
for kind, dtype, sizes in [
    ("int4", torch.float16, (1, 16, 32, 128, 1100)),
    ("int8", torch.bfloat16, (1, 16, 64)),
    ("nvfp4", torch.bfloat16, (1, 16, 128, 1100)),
    ("mxfp4", torch.float16, (1,)),
    ("fp8+rounds", torch.bfloat16, (1, 16, 32, 300)),
    ("fp8-block", torch.float16, (1, 16, 128)),
]:
    up, down = (make_weight(kind, *shape, dtype) for shape in [(16384, 512), (512, 8192)])
    for num_rows in sizes:
        TRITON.quantized_mlp(torch.zeros(num_rows, 512, dtype=dtype), up, down, "gelu" if kind == "int8" else "silu")
    for kernels in (TRITON, PORTABLE):
        kernels.quantized_linear(torch.zeros(16, 8192, dtype=dtype), down, torch.zeros(512, dtype=dtype))
up, down = (make_weight("fp8-block+rounds", *shape, torch.bfloat16) for shape in [(24576, 256), (256, 12288)])
for num_rows in (32, 64):
    TRITON.quantized_mlp(torch.zeros(num_rows, 256, dtype=torch.bfloat16), up, down, "silu")
    TRITON.quantized_linear(
        torch.zeros(num_rows, 256, dtype=torch.bfloat16), make_weight("fp8+rounds", 6144, 256, torch.bfloat16)
    )
for num_rows in (16, 200) if capability == 90 else (16,):  # a router
    x = torch.zeros(num_rows, 4096, dtype=torch.bfloat16)
    TRITON.linear(x, x.new_zeros(128, 4096), out=torch.zeros(num_rows, 128))
for num_outputs, num_rows in [(3072, 16), (6144, 16), (6144, 32)]:  # small groups take the most shared memory
    weight = make_quantized("int8", num_outputs, 2048, torch.float16, group_size=32)
    TRITON.quantized_linear(torch.zeros(num_rows, 2048, dtype=torch.float16), weight)
for dtype, num_tokens, rank in [(torch.bfloat16, 8, 16), (torch.float16, 600, 256), (torch.float32, 600, 64)]:
    x, slots = torch.zeros(num_tokens, 4096, dtype=dtype), torch.zeros(num_tokens, dtype=torch.int32)
    assignment = TRITON.assign_adapters(slots, 2)
    terms = TRITON.lora_down(x, x.new_empty(2, 3 * rank, 4096), assignment)
    TRITON.lora_up(terms, x.new_empty(2, 4096, rank), [2048, 1024, 1024], x, assignment)
for kernels, dtype, max_drafts in [(TRITON, torch.bfloat16, 0), (TRITON, torch.float32, 3), (PORTABLE, torch.half, 3)]:
    shape = DeltaShape(num_key_heads=16, group=2, key_dim=128, value_dim=128, num_taps=4)
    delta_cases.Layer(shape, dtype, 2, 20, max_drafts, is_drafter=bool(max_drafts)).run(kernels, {0: 20, 1: 1})
card.launch_nothing()
TRITON.look_up(x, batch.rows)
TRITON.locate_tokens(batch)
TRITON.look_up_drafts(batch, 5)
TRITON.mask_logits(torch.zeros(2, 151936), batch.rows.long(), batch.rows)
TRITON.advance_rows(batch, batch.rows)
tables, rows, positions = make_rows(151936, [([1], [], Sampling())])
TRITON.edit_logits(torch.zeros(2, 151936), rows, positions, tables)
TRITON.sample(torch.zeros(2, 151936), rows, positions, tables, rows)
TRITON.filtered_logits(torch.zeros(2, 151936), rows, tables)
TRITON.rank_and_normalise(torch.zeros(2, 151936), torch.zeros(2))

x = torch.zeros(2000, 4096, dtype=torch.bfloat16)
for num_rows, num_outputs in [(1, 4096), (64, 4096), (300, 4096), (300, 28672), (2000, 4096)]:
    INVARIANT.gated_linear(x[:num_rows], x.new_empty(num_outputs, 4096), "silu")
INVARIANT.quantized_linear(x, make_weight("int4", 64, 4096, x.dtype))
for num_heads, slot_shape, window in [(32, (2, 8, 128), None), (8, (2, 4, 256), 1024)]:
    batch, cache = make_batch([(5, 1)], num_heads, slot_shape, x.dtype, kernels=INVARIANT)
    INVARIANT.attend(x.new_zeros(4, num_heads, slot_shape[2]), cache, batch, AttentionSettings(0.1, window))
batch, cache = make_batch([(5, 1)], 16, (1, 1, 576), x.dtype, kernels=INVARIANT)
queries, settings = x.new_zeros(4, 16, 576), AttentionSettings(0.1, latent_rank=512)
INVARIANT.attend_latent(queries[..., :128], queries, cache, x.new_zeros(16, 256, 512), batch, settings)
delta_cases.Layer(shape, x.dtype, 2, 20, 0, is_drafter=False).run(INVARIANT, {0: 20, 1: 1})

# A kernel is a Triton function that no other calls, or hands to some of its warps.
modules = [module for name, module in sys.modules.items() if name.startswith("tokenmill.kernels.gpu.")]
functions = {
    name for module in modules for name, value in vars(module).items() if isinstance(value, triton.JITFunction)
}
source = "".join(map(inspect.getsource, modules))
kernels = [name for name in functions if not re.search(rf"(?<!def )\b{name}(\(|, \()", source)]
print(json.dumps({"compiled": compiled, "kernels": kernels}))
