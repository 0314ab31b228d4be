from dataclasses import replace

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

from tokenmill.kernels.gpu import card, choice, fp8, quantized
from tokenmill.kernels.weights import IntegerWeight


def check(kind, dtype, num_rows, num_outputs=37, num_inputs=4416, group_size=32):
    torch.manual_seed(0)
    weight = make_quantized(kind, num_outputs, num_inputs, dtype, group_size)
    if kind == "int4":
        weight = replace(weight, input_order=torch.randperm(num_inputs).to(DEVICE))
    x, bias = randn(num_rows, num_inputs, dtype=dtype), randn(num_outputs, dtype=dtype) * 3
    assert_close(TRITON.quantized_linear(x, weight, bias), TWINS.quantized_linear(x, weight, bias), dtype)


@pytest.mark.parametrize("num_rows", [1, 12, 70, 260, *[5, 40, 150, 256] * (DEVICE.type == "cuda")])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "fp8-block", "mxfp4", "nvfp4"])
def test_quantized_linear(kind, dtype, num_rows):
    check(kind, dtype, num_rows)


@pytest.mark.parametrize("num_rows", [1, 5, 12, 70])
@pytest.mark.parametrize("group_size", [128, 384])
def test_larger_groups(num_rows, group_size):
    check("int4", torch.float16, num_rows, num_inputs=384, group_size=group_size)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 5, 70])
def test_fp8_as_cards_without_fp8_units_read_it(num_rows, monkeypatch):
    for module in (choice, quantized, fp8):
        monkeypatch.setattr(module, "card_of", lambda device: replace(card.card_of(device), capability=80))
    check("fp8", torch.bfloat16, num_rows)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_inputs_are_rounded_to_fp8_only_where_the_checkpoint_means_them_to_be(dtype, has_bias, monkeypatch):
    def as_on_ada(*args, out_dtype, scaled_mm=torch._scaled_mm):
        return scaled_mm(*args, out_dtype=torch.bfloat16).view(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", as_on_ada)
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 units")
    torch.manual_seed(0)
    weight, bias = make_quantized("fp8", 256, 1536, dtype), randn(256, dtype=dtype) if has_bias else None
    x = randn(299, 1536, dtype=dtype) * torch.logspace(-2, 1, 299, device=DEVICE, dtype=dtype)[:, None]
    expected = TWINS.quantized_linear(x, weight, bias).float()
    for rounds, low, high in [(False, 0, 0.006), (True, 0.01, 0.05)]:
        got = TRITON.quantized_linear(x, replace(weight, rounds_inputs=rounds), bias)
        assert low <= ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < high


@pytest.mark.parametrize("num_rows", [1, 5, 20])
@pytest.mark.parametrize(
    ("kind", "activation"), [("int4", "silu"), ("fp8", "gelu"), ("fp8-block", "gelu_tanh"), ("nvfp4", "silu")]
)
def test_a_whole_mlp(kind, activation, num_rows):
    torch.manual_seed(0)
    dtype, rounds = DTYPES[-1], kind == "fp8" and DEVICE.type == "cuda"
    up, down = (make_quantized(kind, *shape, dtype) for shape in [(192, 256), (48, 96)])
    if rounds:
        up, down = (replace(weight, rounds_inputs=True) for weight in (up, down))
    x = randn(num_rows, 256, dtype=dtype)
    got, expected = (kernels.quantized_mlp(x, up, down, activation).float() for kernels in (TRITON, TWINS))
    assert (got - expected).norm() / expected.norm() < (0.08 if rounds and num_rows > 16 else 0.015)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 3, 16, 20, 50, 100, 130, 1001])
@pytest.mark.parametrize("kind", ["fp8+rounds", "fp8-block+rounds", "fp8-block", "int4", "nvfp4", "mxfp4"])
def test_published_layouts(kind, num_rows):
    """576 outputs end in half a block, as DeepSeek's latent does."""
    torch.manual_seed(0)
    dtype = torch.float16 if num_rows == 130 else torch.bfloat16
    x = (
        randn(num_rows, 1280, dtype=dtype)
        * torch.logspace(-2 if num_rows == 130 else -5, 1, num_rows, device=DEVICE, dtype=dtype)[:, None]
    )
    weight, up, down = (make_weight(kind, *shape, dtype) for shape in [(576, 1280), (1792, 1280), (1280, 896)])
    bias = randn(576, dtype=dtype) * x[0].abs().mean()
    limit = 0.08 if kind.endswith("+rounds") and num_rows > 16 else 0.02
    assert worst_row_error(*(each.quantized_linear(x, weight, bias) for each in (TRITON, TWINS))) < limit
    assert worst_row_error(*(each.quantized_mlp(x, up, down, "silu") for each in (TRITON, TWINS))) < limit


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 24, 64, 150])
@pytest.mark.parametrize("shape", [(2560, 8192), (4096, 4096), (8192, 1040), (14336, 2048)], ids=str)
def test_fp8_products_of_every_tile(shape, num_rows):
    torch.manual_seed(0)
    weight, x = make_weight("fp8+rounds", *shape, torch.bfloat16), randn(num_rows, shape[1], dtype=torch.bfloat16)
    bias = randn(shape[0], dtype=x.dtype)
    error = worst_row_error(*(each.quantized_linear(x, weight, bias) for each in (TRITON, TWINS)))
    assert error < (0.05 if num_rows > 16 else 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [17, 61, 101, 250])
@pytest.mark.parametrize(("kind", "width"), [("fp8+rounds", 12336), ("fp8-block+rounds", 12416)])
def test_fp8_mlps_that_are_wide_enough_to_round_in_the_first_product(kind, width, num_rows):
    torch.manual_seed(0)
    up, down = (make_weight(kind, *shape, torch.bfloat16) for shape in [(2 * width, 1152), (1152, width)])
    x = randn(num_rows, 1152, dtype=torch.bfloat16)
    torch.full((1 << 22,), torch.nan, device=DEVICE)  # what the allocator hands out next is no longer zeros
    got = TRITON.quantized_mlp(x, up, down, "silu")
    assert worst_row_error(got, TWINS.quantized_mlp(x, up, down, "silu")) < 0.08
    assert all(TRITON.quantized_mlp(x, up, down, "silu").equal(got) for _ in range(5))  # a race would change it


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 12, 64, 128, 256])
@pytest.mark.parametrize("shape", [(37888, 3584), (4608, 3584), (3584, 18944)], ids=str)
def test_products_that_fill_the_card(shape, num_rows):
    """Races show only when programs compete for the tensor cores."""
    torch.manual_seed(0)
    codes = torch.randint(-(2**31), 2**31, (shape[0], shape[1] // 8), device=DEVICE).int()
    scales = randn(shape[0], shape[1] // 128, dtype=torch.float16) / 100
    weight, x = IntegerWeight(codes, scales, scales * 0 + 8, 4), randn(num_rows, shape[1], dtype=torch.float16)
    expected = TWINS.quantized_linear(x, weight)
    for _ in range(20):
        assert_close(TRITON.quantized_linear(x, weight), expected, torch.float16)
