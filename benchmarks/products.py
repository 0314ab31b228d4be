"""Time a layer's products with weights of each format, on this GPU.

python benchmarks/products.py rows [FORMAT ...]     Llama 8B's, with every number of rows up to 512
python benchmarks/products.py experts [FORMAT ...]  mixtures of several shapes, with even and skewed routing
"""

import argparse
import itertools
import json
from functools import partial
from typing import NamedTuple

import torch
from timing import BYTES_PER_WEIGHT, DEVICE, dtype_of, num_cold_copies, randn, random_weight, time_us

from tokenmill.kernels.gpu.interface import TritonKernels
from tokenmill.kernels.routing import Routing
from tokenmill.kernels.weights import Weight

KERNELS = TritonKernels()
HIDDEN_SIZE = 4096
LLAMA_8B_LAYER = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
MAX_ROWS = 512
EXPERT_TOKENS = (16, 256, 8192)
SKEWS = {"even": 0.0, "skewed": 1.0}  # the spread of the experts' mean logits, where that of a token's is 1


class Mixture(NamedTuple):
    num_experts: int
    top_k: int
    hidden_size: int
    width: int


MIXTURES = {
    "Qwen3 30B-A3B": Mixture(128, 8, 2048, 768),
    "Qwen3 30B-A3B, 1 of 2 ranks": Mixture(128, 8, 2048, 384),
    "Mixtral": Mixture(8, 2, 4096, 14336),
    "Mixtral, 1 of 4 ranks": Mixture(8, 2, 4096, 3584),
    "256 narrow": Mixture(256, 8, 2048, 512),
    "DeepSeek-V3, 1 of 8 ranks": Mixture(256, 8, 7168, 256),
}


def run_layer(x: torch.Tensor, gain: torch.Tensor, weights: list[Weight]) -> None:
    """A short kernel stands between the products, as it does in a model."""
    qkv, output, gate_and_up, down = weights
    normalised = partial(KERNELS.add_and_normalise, x, None, gain, None, 1e-6)
    if isinstance(gate_and_up, torch.Tensor):
        KERNELS.linear(normalised(), qkv)
        KERNELS.linear(normalised(), output)
        KERNELS.linear(KERNELS.gated_linear(normalised(), gate_and_up, "silu"), down)
    else:
        KERNELS.quantized_linear(normalised(), qkv)
        KERNELS.quantized_linear(normalised(), output)
        KERNELS.quantized_mlp(normalised(), gate_and_up, down, "silu")


def time_rows(kind: str) -> None:
    layer_bytes = sum(outputs * inputs for outputs, inputs in LLAMA_8B_LAYER) * BYTES_PER_WEIGHT[kind]
    layers = [[random_weight(kind, *shape) for shape in LLAMA_8B_LAYER] for _ in range(num_cold_copies(layer_bytes))]
    x = randn(MAX_ROWS, HIDDEN_SIZE, dtype=dtype_of(kind))
    gain = torch.ones_like(x[0])
    times = [time_us([partial(run_layer, x[:rows], gain, each) for each in layers]) for rows in range(1, MAX_ROWS + 1)]
    print(json.dumps({"format": kind, "us": [round(time, 1) for time in times]}), flush=True)


def run_experts(x: torch.Tensor, logits: torch.Tensor, slots: torch.Tensor, routing: Routing, *weights: Weight) -> None:
    assignment = KERNELS.route(logits, None, slots, routing, range(routing.num_experts))
    KERNELS.expert_mlp(x, *weights, "silu", assignment, None)


def time_experts(kind: str, name: str) -> None:
    """Rates count the experts that are chosen, and include routing, sorting and the weighted sum."""
    num_experts, top_k, hidden_size, width = MIXTURES[name]
    expert_size = 3 * hidden_size * width
    expert_bytes = expert_size * BYTES_PER_WEIGHT[kind]
    shapes = (num_experts * 2 * width, hidden_size), (num_experts * hidden_size, width)
    num_layers = num_cold_copies(num_experts * expert_bytes / 2)
    layers = [[random_weight(kind, *shape) for shape in shapes] for _ in range(num_layers)]
    routing = Routing(num_experts=num_experts, top_k=top_k)
    for num_tokens, skew in itertools.product(EXPERT_TOKENS, SKEWS):
        torch.manual_seed(0)
        x = randn(num_tokens, hidden_size, dtype=dtype_of(kind))
        logits = randn(num_tokens, num_experts).float() + SKEWS[skew] * randn(num_experts)
        slots = torch.zeros(num_tokens, dtype=torch.int32, device=DEVICE)
        us = time_us([partial(run_experts, x, logits, slots, routing, *weights) for weights in layers])
        num_chosen = len(logits.topk(top_k).indices.unique())
        case = {"format": kind, "mixture": name, "tokens": num_tokens, "routing": skew, "us": round(us, 1)}
        case["TB/s"] = round(num_chosen * expert_bytes / us / 1e6, 2)
        case["TFLOP/s"] = round(2 * num_tokens * top_k * expert_size / us / 1e6)
        print(json.dumps(case), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=["rows", "experts"])
    parser.add_argument("formats", nargs="*", help=f"any of {', '.join(BYTES_PER_WEIGHT)}")
    args = parser.parse_args()
    for kind in args.formats or BYTES_PER_WEIGHT:
        if args.suite == "rows":
            time_rows(kind)
        else:
            for name in MIXTURES:
                time_experts(kind, name)


if __name__ == "__main__":
    main()
