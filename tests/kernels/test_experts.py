import pytest
import torch
from kernel_cases import (
    DEVICE,
    DTYPES,
    TRITON,
    TWINS,
    assert_close,
    make_quantized,
    make_weight,
    randn,
    worst_row_error,
)

from tokenmill.kernels.gpu import sorting
from tokenmill.kernels.gpu.portable import PortableKernels
from tokenmill.kernels.routing import NO_BIASES, Assignment, Biases, Routing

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
    gains = None if routing.sums_two_best else randn(routing.num_experts)
    got, expected = (kernels.route(logits, bias, slots, routing, range(3, 17), gains) for kernels in (TRITON, TWINS))
    assert torch.equal(got.experts, expected.experts)
    assert_close(got.weights, expected.weights, torch.float32)


@pytest.mark.parametrize("num_experts", [160, 256, 384])
def test_hundreds_of_experts_in_one_group_are_chosen_and_sorted(num_experts):
    torch.manual_seed(0)
    routing = Routing(num_experts=num_experts, top_k=8, scoring="sigmoid", normalises=True, scale=2.5)
    arguments = randn(12, num_experts), randn(num_experts) * 0.1, slots_for(12, 0), routing, range(num_experts)
    got, expected = (kernels.route(*arguments) for kernels in (TRITON, TWINS))
    assert torch.equal(got.experts, expected.experts)
    assert_close(got.weights, expected.weights, torch.float32)
    assert torch.equal(sorting.sorted_into_tiles(got, 8).order.long(), got.experts.flatten().argsort(stable=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("num_experts", "kind"), [(160, "fp8"), (256, "fp8-block"), (384, "int4")])
@pytest.mark.parametrize("num_tokens", [1, 40, 6000])
def test_hundreds_of_experts(num_experts, kind, num_tokens):
    assert mlp_error(kind, num_tokens, torch.bfloat16, Routing(num_experts=num_experts, top_k=8), 512, 256) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8-block", "int4"])
@pytest.mark.parametrize("num_tokens", [1, 10, 40])
def test_one_ranks_slice_of_wide_experts(kind, num_tokens):
    assert mlp_error(kind, num_tokens, torch.bfloat16, Routing(num_experts=32, top_k=8), 7168, 256) < 0.02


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
@pytest.mark.parametrize("kind", ["dense", "int4", "int8", "fp8", "fp8-block", "mxfp4"])
@pytest.mark.parametrize("num_tokens", [1, 20])
def test_products_and_their_mix(kind, num_tokens, dtype):
    check(kind, num_tokens, dtype, Routing(num_experts=5, top_k=2))


@pytest.mark.parametrize(("num_tokens", "dtype"), [(9, torch.float32), (90, torch.float16), (400, torch.float16)])
def test_larger_tiles(num_tokens, dtype):
    check("dense", num_tokens, dtype, Routing(num_experts=5, top_k=3))


def mlp_error(kind, num_tokens, dtype, routing, hidden, width, kernels=TRITON, like_gpt_oss=False):
    """One expert is crowded, one is idle, one is another rank's, and two tokens are padding."""
    torch.manual_seed(0)
    padding = 2 * (num_tokens > 1)
    x = randn(num_tokens + padding, hidden, dtype=dtype)
    logits = randn(len(x), routing.num_experts)
    logits[:, 1] += 2
    logits[:, 2] -= 100
    held = range(1, routing.num_experts)
    up = make_weight(kind, len(held) * 2 * width, hidden, dtype)
    down = make_weight(kind, len(held) * hidden, width, dtype)
    assignment = TWINS.route(logits, None, slots_for(num_tokens, padding), routing, held)
    arguments = up, down, "silu", assignment, x * 0.01, NO_BIASES
    if like_gpt_oss:  # biases this large reach the activation's limits
        biases = Biases(randn(up.shape[0], dtype=dtype) * 5, randn(down.shape[0], dtype=dtype) * 5)
        arguments = up, down, "clamped_swiglu", assignment, x * 0.01, biases
    expected = TWINS.expert_mlp(x, *arguments)
    torch.full((1 << 22,), torch.nan, device=DEVICE)  # what the allocator hands out next is no longer zeros
    got = kernels.expert_mlp(x, *arguments)
    if DEVICE.type == "cuda":  # a race would change the result
        assert all(kernels.expert_mlp(x, *arguments).equal(got) for _ in range(5))
    return worst_row_error(got, expected)


@pytest.mark.parametrize(("kind", "num_tokens"), [("dense", 1), ("int4", 20), ("fp8-block", 20), ("dense", 100)])
def test_a_whole_mlp(kind, num_tokens):
    assert mlp_error(kind, num_tokens, torch.float16, Routing(num_experts=4, top_k=2), 128, 128) < 0.004


@pytest.mark.parametrize(("kind", "num_tokens"), [("mxfp4", 1), ("mxfp4", 20), ("dense", 20)])
def test_biases_and_clamped_gates(kind, num_tokens):
    routing = Routing(num_experts=4, top_k=2)
    assert mlp_error(kind, num_tokens, torch.float16, routing, 96, 160, like_gpt_oss=True) < 0.004


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "mxfp4"])
@pytest.mark.parametrize("num_tokens", [1, 3, 16, 100, 300, 3000])
def test_gpt_oss_sizes(kind, num_tokens):
    routing = Routing(num_experts=16, top_k=4)
    assert mlp_error(kind, num_tokens, torch.bfloat16, routing, 2880, 1440, like_gpt_oss=True) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "int4", "nvfp4", "fp8+rounds", "fp8-block+rounds", "fp8-block"])
@pytest.mark.parametrize("num_tokens", [1, 12, 60, 200, 500, 5000])
def test_real_sizes(kind, num_tokens):
    width = 384 if "block" in kind else 352
    error = mlp_error(kind, num_tokens, torch.bfloat16, Routing(num_experts=64, top_k=6), 896, width)
    is_rounded = kind.endswith("+rounds") and num_tokens >= 60 and torch.cuda.get_device_capability() == (9, 0)
    assert 0.02 < error < 0.08 if is_rounded else error < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4", "fp8-block+rounds"])
@pytest.mark.parametrize("num_tokens", [12, 2000])
def test_the_portable_products_at_real_sizes(kind, num_tokens):
    routing = Routing(num_experts=16, top_k=4)
    assert mlp_error(kind, num_tokens, torch.bfloat16, routing, 1024, 384, PortableKernels()) < 0.02


@pytest.mark.parametrize("num_tokens", [5, 3000])
def test_placed_pairs_fill_their_experts_tiles_from_the_start(num_tokens):
    torch.manual_seed(0)
    experts = torch.randint(-1, 5, (num_tokens, 3), dtype=torch.int32, device=DEVICE)
    experts[experts == 2] = 0
    placement = sorting.place_pairs(Assignment(5, experts, experts), 128)
    first_tile = 0
    for expert in range(5):
        places = placement.places[experts == expert].sort().values.tolist()
        assert places == list(range(first_tile * 128, first_tile * 128 + len(places)))
        end_tile = first_tile + -(-len(places) // 128)
        assert (placement.tile_experts[first_tile:end_tile] == expert).all()
        first_tile = end_tile
    assert placement.num_tiles == first_tile
    assert (placement.places[experts < 0] < 0).all()
