"""The batch-invariant kernels equal their twins and, on a GPU, give a token the same bits in any step."""

import pytest
import torch
from kernel_cases import DEVICE, DTYPES, TWINS, assert_close, make_batch, make_weight, randn

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.gpu.invariant import InvariantTritonKernels

INVARIANT = InvariantTritonKernels()


@pytest.mark.parametrize("kind", ["dense", "int4", "fp8-block+rounds", "nvfp4"])
def test_products(kind):
    dtype = DTYPES[-1]
    x, weight, bias = randn(70, 256, dtype=dtype), make_weight(kind, 144, 256, dtype), randn(144, dtype=dtype)
    name = "linear" if kind == "dense" else "quantized_linear"
    assert_close(getattr(INVARIANT, name)(x, weight, bias), getattr(TWINS, name)(x, weight, bias), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 14336), (28672, 4096), (1000, 200)])
def test_every_tile_of_a_product_gives_the_same_bits(shape):
    x, weight = randn(2100, shape[1], dtype=torch.bfloat16), make_weight("dense", *shape, torch.bfloat16)
    logits = INVARIANT.linear(x, weight, out=x.new_empty(len(x), len(weight), dtype=torch.float32))
    activated = INVARIANT.activate(INVARIANT.linear(x, weight), "silu", is_gated=True)
    assert_close(logits, x.float() @ weight.float().T, torch.bfloat16)
    for count in (1, 17, 100, 300, 2000):
        assert INVARIANT.linear(x[-count:], weight, out=torch.empty_like(logits[:count])).equal(logits[-count:])
        assert INVARIANT.gated_linear(x[-count:], weight, "silu").equal(activated[-count:])


@pytest.mark.parametrize("window", [None, 100])
def test_attention_goes_on_from_a_shared_prefix_as_if_it_had_read_it(window):
    dtype, settings = DTYPES[-1], AttentionSettings(0.2, window, sinks=randn(4))
    items = [(1500 + 30 * index, 1) for index in range(4)] + [(70, 40)]
    batch, cache = make_batch(items, dtype=dtype, prefixes=[([0, 1, 2, 3], 1408)], kernels=INVARIANT)
    cache.normal_()
    queries = randn(47, 4, 16, dtype=dtype)
    TWINS.locate_tokens(batch)
    shared = INVARIANT.attend(queries, cache, batch, settings)[:44]
    assert_close(shared, TWINS.attend(queries, cache, batch, settings)[:44], dtype)

    batch.decode_work[:, 6:] = 0  # now each reads all its keys
    alone = INVARIANT.attend(queries, cache, batch, settings)[:44]
    assert alone.equal(shared) if DEVICE.type == "cuda" else alone.allclose(shared, atol=1e-3)
