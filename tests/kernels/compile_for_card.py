"""Compiles every kernel for a card that need not be there: python compile_for_card.py CAPABILITY SHARED_KIB.

The launchers run as usual, on CPU tensors, so they choose that card's tiles; only the launch is left out.
Prints each compilation's kernel and shared memory as JSON, with the names of all kernels in the package.
"""

import inspect
import itertools
import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenmill.kernels.gpu import card

capability, shared_kib = map(int, sys.argv[1:])
card.card_of = lambda device: card.Card(capability, 108, shared_kib << 10)
target = GPUTarget("cuda", capability, 32)
triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0))

from kernel_cases import TRITON, make_batch, make_quantized, make_rows  # noqa: E402 (it must see the card above)

from tokenmill.core.messages import Sampling  # noqa: E402
from tokenmill.kernels.attention_settings import AttentionSettings  # noqa: E402
from tokenmill.kernels.gpu import quantized  # noqa: E402
from tokenmill.kernels.gpu.quantized_stream import multiply_streaming  # noqa: E402
from tokenmill.kernels.routing import Routing  # noqa: E402

compiled, run = [], triton.JITFunction.run


def compile_only(kernel, *args, warmup, **options):
    compiled.append((kernel.__name__, run(kernel, *args, warmup=True, **options).metadata.shared))


triton.JITFunction.run = compile_only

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
    cos_sin = torch.zeros(32, head_dim) if settings.is_causal else None
    for each in [cache, cache.to(torch.float8_e4m3fn)] if num_heads == 32 else [cache]:
        TRITON.attend(TRITON.rotate_and_cache(qkv, each, cos_sin, batch, settings, norms, 1e-6), each, batch, settings)
    x = cache.new_empty(16, num_heads * head_dim)
    TRITON.add_and_normalise(x, x, x[0], x[0] if window else None, 1e-6)
    TRITON.activate(x, {128: "silu", 64: "gelu", 256: "gelu_tanh"}[head_dim], is_gated=not window)
    TRITON.activate(x, "relu", is_gated=False)
    for num_outputs in (1024, 4096, 28672):
        for num_rows in (1, 16) if dtype != torch.float32 else (1,):
            TRITON.linear(x[:num_rows], x.new_empty(num_outputs, x.shape[1]))
for dtype, cache_dtype in [(torch.bfloat16, None), (torch.float16, torch.float8_e5m2), (torch.float32, None)]:
    batch, cache = make_batch([(0, 20), (5, 1)], 128, (1, 1, 576), dtype, cache_dtype=cache_dtype)
    x, settings = torch.zeros(24, 128, 576, dtype=dtype), AttentionSettings(0.1, latent_rank=512)
    queries = TRITON.cache_latent(
        x[..., :64], x[:, 0], cache, torch.zeros(32, 64), batch, settings, x[0, 0, :512], 1e-6
    )
    TRITON.attend(queries, cache, batch, settings)
batch, cache = make_batch([(1500, 1)] * 4, 32, (2, 8, 128), torch.bfloat16, prefixes=[([0, 1, 2, 3], 1408)])
TRITON.attend(cache.new_zeros(7, 32, 128), cache, batch, AttentionSettings(0.1))
for kind, num_tokens in [*itertools.product(("dense", "int4"), (1, 8, 100, 1000)), ("fp8-block", 1), ("fp8", 1000)]:
    routing = Routing(num_experts=16, top_k=4, num_groups=4, top_groups=2, sums_two_best=True)
    x = torch.zeros(num_tokens, 1024, dtype=torch.bfloat16)
    assignment = TRITON.route(torch.zeros(num_tokens, 16), torch.zeros(16), batch.slots, routing, range(16))
    weight = x.new_empty(16 * 128, 1024) if kind == "dense" else make_quantized(kind, 16 * 128, 1024, x.dtype)
    TRITON.mix_experts(TRITON.expert_linear(x, weight, assignment), assignment, x)
for kind in ("int4", "int8", "fp8", "fp8-block"):
    for num_outputs in (512, 16384):
        weight = make_quantized(kind, num_outputs, 256 if num_outputs > 512 else 8192, torch.bfloat16)
        for num_rows in (1, 16, 64, 128) if num_outputs == 512 or kind == "int4" else (1,):
            x = torch.zeros(num_rows, weight.shape[1], dtype=torch.bfloat16)
            TRITON.quantized_linear(x, weight, x.new_zeros(num_outputs) if num_outputs == 512 else None)
    multiply_streaming(x[:1], weight, None, "gelu" if kind == "int8" else "silu")
    quantized.dequantize(weight, torch.float16)
if capability >= 89:
    quantized.round_to_fp8(torch.zeros(2, 4096, dtype=torch.bfloat16))
    quantized.round_to_fp8(torch.zeros(2, 28672, dtype=torch.bfloat16), "silu")
for dtype, num_tokens, rank in [(torch.bfloat16, 8, 16), (torch.float16, 600, 256), (torch.float32, 600, 64)]:
    x, slots = torch.zeros(num_tokens, 4096, dtype=dtype), torch.zeros(num_tokens, dtype=torch.int32)
    assignment = TRITON.assign_adapters(slots, 2)
    terms = TRITON.lora_down(x, x.new_empty(2, 3 * rank, 4096), assignment)
    TRITON.lora_up(terms, x.new_empty(2, 4096, rank), [2048, 1024, 1024], x, assignment)
card.launch_nothing()
TRITON.locate_tokens(batch)
TRITON.look_up_drafts(batch, 5)
TRITON.mask_logits(torch.zeros(2, 151936), batch.rows.long(), batch.rows)
TRITON.advance_rows(batch, batch.rows)
tables, rows, positions = make_rows(151936, [([1], [], Sampling())])
TRITON.edit_logits(torch.zeros(2, 151936), rows, positions, tables)
TRITON.sample(torch.zeros(2, 151936), rows, positions, tables, rows)

# A kernel is a Triton function that no other calls.
modules = [module for name, module in sys.modules.items() if name.startswith("tokenmill.kernels.gpu.")]
functions = {
    name for module in modules for name, value in vars(module).items() if isinstance(value, triton.JITFunction)
}
source = "".join(map(inspect.getsource, modules))
kernels = [name for name in functions if not re.search(rf"(?<!def )\b{name}\(", source)]
print(json.dumps({"compiled": compiled, "kernels": kernels}))
