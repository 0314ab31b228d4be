import pytest
import torch
from kernel_cases import DEVICE, DTYPES, TRITON, TWINS, assert_close, make_quantized, randn

from tokenmill.kernels.routing import Routing

ROUTINGS = [
    Routing(num_experts=60, top_k=4),
    Routing(num_experts=24, top_k=3, num_groups=6, top_groups=2, scale=1.5),
    Routing(
        num_experts=20, top_k=6, num_groups=4, top_groups=3, scoring="sigmoid", sums_two_best=True, normalises=True
    ),
]


def slots_for(num_tokens, padding):
    return torch.tensor([*range(num_tokens), *[-1] * padding], dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_route(routing):
    torch.manual_seed(0)
    logits, slots = randn(12, routing.num_experts), slots_for(10, 2)
    bias = randn(routing.num_experts) if routing.sums_two_best else None
    got, expected = (kernels.route(logits, bias, slots, routing, range(3, 17)) for kernels in (TRITON, TWINS))
    assert torch.equal(got.experts, expected.experts)
    assert_close(got.weights, expected.weights, torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("routing", ROUTINGS)
def test_nan_chooses_experts_that_exist_and_stays_nan(routing):
    got = TRITON.route(
        randn(2, routing.num_experts) * torch.nan, None, slots_for(2, 0), routing, range(routing.num_experts)
    )
    assert 0 <= got.experts.min() <= got.experts.max() < routing.num_experts
    assert got.weights.isnan().all()


def check(kind, num_tokens, dtype, routing, hidden=160, width=96):
    torch.manual_seed(0)
    padding = 2 * (num_tokens > 1)
    x, logits = randn(num_tokens + padding, hidden, dtype=dtype), randn(num_tokens + padding, routing.num_experts)
    logits[:, 1] += 1  # one expert is crowded, and one is idle
    logits[:, 2] -= 100
    held = range(1, routing.num_experts)  # the first is another rank's
    up, down = (
        randn(*shape, dtype=dtype) * 0.1 if kind == "dense" else make_quantized(kind, *shape, dtype)
        for shape in ((len(held) * width, hidden), (len(held) * hidden, width))
    )
    results = []
    for kernels in (TRITON, TWINS):
        assignment = kernels.route(logits, None, slots_for(num_tokens, padding), routing, held)
        pairs = kernels.expert_linear(kernels.expert_linear(x, up, assignment), down, assignment)
        results.append(kernels.mix_experts(pairs, assignment, x * 0.01 if padding else None)[:num_tokens])
    assert_close(*results, dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("kind", ["dense", "int4", "int8", "fp8", "fp8-block"])
@pytest.mark.parametrize("num_tokens", [1, 20])
def test_products_and_their_mix(kind, num_tokens, dtype):
    check(kind, num_tokens, dtype, Routing(num_experts=5, top_k=2))


@pytest.mark.parametrize(("num_tokens", "dtype"), [(9, torch.float32), (90, torch.float16), (400, torch.float16)])
def test_larger_tiles(num_tokens, dtype):
    check("dense", num_tokens, dtype, Routing(num_experts=5, top_k=3))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "int4", "fp8-block"])
@pytest.mark.parametrize("num_tokens", [3, 100, 500, 5000])
def test_real_sizes(kind, num_tokens):
    check(kind, num_tokens, torch.bfloat16, Routing(num_experts=64, top_k=6), hidden=512, width=352)
