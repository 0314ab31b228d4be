"""Lists the products that need a kernel which no rehearsed size has compiled: python list_unrehearsed.py CAPABILITY."""

import json
import sys

import torch
import triton
from absent_card import pretend

capability = int(sys.argv[1])
pretend(capability, *{89: (99, 128), 90: (227, 132)}[capability])

from tokenmill.kernels.gpu.interface import TritonKernels  # noqa: E402 (it must see the card above)
from tokenmill.kernels.routing import Routing  # noqa: E402
from tokenmill.kernels.weights import Fp4Weight, Fp8Weight, IntegerWeight  # noqa: E402
from tokenmill.worker.warm_up import REHEARSED_TOKENS  # noqa: E402

KERNELS = TritonKernels()
SIZES = [*range(1, 70), *range(70, 1100, 13), *range(1100, 8192, 199)]
MIXTURES = [
    (128, 8, 2048, 768),
    (64, 6, 2048, 1408),
    (8, 2, 4096, 14336),
    (256, 8, 7168, 256),
    (60, 4, 2048, 512),
    (160, 8, 5120, 1536),
    (32, 4, 2880, 2880),
]
launched = set()


def note_variant(kernel, *args, grid, warmup, **options):
    bind = kernel.device_caches[0][-1]
    _, specialisation, options = bind(*args, **options)
    launched.add(f"{kernel.__name__} {specialisation} {options}")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(kind, num_outputs, num_inputs):
    if kind == "dense":
        return empty(num_outputs, num_inputs)
    if kind == "int4":
        scales = empty(num_outputs, num_inputs // 128)
        return IntegerWeight(empty(num_outputs, num_inputs // 8, dtype=torch.int32), scales, scales, 4)
    if kind == "nvfp4":
        codes, scales = (empty(num_outputs, num_inputs // size, dtype=torch.int32) for size in (8, 64))
        return Fp4Weight(codes, scales, empty(num_outputs, dtype=torch.float32), 16)
    height, num_groups = (128, num_inputs // 128) if kind == "fp8-block" else (1, 1)
    scales = empty(num_outputs // height, num_groups, dtype=torch.float32)
    return Fp8Weight(empty(num_outputs, num_inputs, dtype=torch.float8_e4m3fn), scales, True, height)


def dense_layer(kind, hidden, qkv_width, width):
    qkv, up, down = (weight(kind, *shape) for shape in [(qkv_width, hidden), (2 * width, hidden), (hidden, width)])

    def run(num_rows):
        if kind == "dense":
            KERNELS.linear(empty(num_rows, hidden), qkv)
            KERNELS.linear(KERNELS.gated_linear(empty(num_rows, hidden), up, "silu"), down)
            return
        KERNELS.quantized_linear(empty(num_rows, hidden), qkv)
        KERNELS.quantized_mlp(empty(num_rows, hidden), up, down, "silu")

    return run


def expert_layer(kind, num_experts, top_k, hidden, width):
    up, down = weight(kind, num_experts * 2 * width, hidden), weight(kind, num_experts * hidden, width)
    routing = Routing(num_experts=num_experts, top_k=top_k)

    def run(num_rows):
        logits, slots = empty(num_rows, num_experts, dtype=torch.float32), empty(num_rows, dtype=torch.int32)
        KERNELS.linear(empty(num_rows, hidden), empty(num_experts, hidden), out=logits)
        assignment = KERNELS.route(logits, None, slots, routing, range(num_experts))
        KERNELS.expert_mlp(empty(num_rows, hidden), up, down, "silu", assignment, None)

    return run


triton.JITFunction.run = note_variant
torch._scaled_mm = lambda a, b, *_, out_dtype: empty(len(a), b.shape[1], dtype=out_dtype)
layers = {}
for kind in ("dense", "int4", "nvfp4", "fp8", "fp8-block"):
    for shape in [(4096, 6144, 14336), (1024, 4096, 3072), (3584, 4608, 18944), (2048, 5120, 2816), (8192, 1280, 3584)]:
        layers[f"{kind} {shape}"] = dense_layer(kind, *shape)
for kind in ("dense", "int4", "nvfp4", "fp8", "fp8-block"):
    for shape in MIXTURES if kind in ("dense", "nvfp4") else MIXTURES[:-1]:  # the last has no whole groups of 128
        layers[f"{kind} experts {shape}"] = expert_layer(kind, *shape)

unrehearsed = []
for name, run in layers.items():
    launched.clear()
    for size in REHEARSED_TOKENS:
        run(size)
    assert launched
    for size in SIZES:
        known = set(launched)
        run(size)
        unrehearsed += [f"{name}, {size} rows: {variant.split()[0]}" for variant in launched - known]
print(json.dumps(unrehearsed))
