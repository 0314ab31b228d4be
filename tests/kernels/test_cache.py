from dataclasses import replace

import pytest
import torch
from kernel_cases import DTYPES, TRITON, TWINS, assert_close, make_batch, randn

from tokenmill.kernels.attention_settings import AttentionSettings

ITEMS = [(0, 21), (37, 1), (5, 3)]
SETTINGS = AttentionSettings(1.0, key_scale=0.01, value_scale=30.0)  # some overflow e4m3, and some are subnormal in it
CACHE_DTYPES = [None, torch.float8_e4m3fn, torch.float8_e5m2]


def assert_caches_agree(got, expected):
    dtype, got, expected = got.dtype, got.float(), expected.float()
    assert torch.equal(got.isnan(), expected.isnan())
    got, expected = got.nan_to_num(), expected.nan_to_num()
    if dtype.itemsize > 1:
        assert_close(got, expected, dtype)
    else:  # a few values lie so near a tie that they round the other way
        assert (got != expected).float().mean() < 0.01
        torch.testing.assert_close(got, expected, rtol=0.26, atol=0.01)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "normed", "rotates"),
    [(9, 3, 64, False, True), (4, 2, 80, True, True), (2, 2, 6, False, False)],
)
def test_rotate_and_cache(dtype, cache_dtype, num_heads, num_kv_heads, head_dim, normed, rotates):
    batch, cache = make_batch(ITEMS, num_heads, (2, num_kv_heads, head_dim), dtype, cache_dtype=cache_dtype)
    TWINS.locate_tokens(batch)
    qkv, twin_cache = randn(len(batch.slots), num_heads + 2 * num_kv_heads, head_dim, dtype=dtype), cache.clone()
    norms = randn(2, head_dim, dtype=dtype) if normed else None
    rest = randn(64, head_dim) if rotates else None, batch, SETTINGS, norms, 0.1
    expected = TWINS.rotate_and_cache(qkv.clone(), twin_cache, *rest)
    assert_close(TRITON.rotate_and_cache(qkv, cache, *rest), expected, dtype)
    assert_caches_agree(cache, twin_cache)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_pair_takes_the_position_of_its_axis(dtype):
    batch, cache = make_batch(ITEMS, 4, (2, 2, 64), dtype)
    TWINS.locate_tokens(batch)
    shifts = torch.randint(20, (3, 64)).to(batch.slots)[:, : len(batch.slots)]
    settings = replace(SETTINGS, rope_axes=(torch.arange(12) % 3).to(batch.slots))
    qkv, twin_cache = randn(len(batch.slots), 8, 64, dtype=dtype), cache.clone()
    rest = randn(64, 24), replace(batch, rope_shifts=shifts), settings
    expected = TWINS.rotate_and_cache(qkv.clone(), twin_cache, *rest)
    assert_close(TRITON.rotate_and_cache(qkv, cache, *rest), expected, dtype)
    assert_caches_agree(cache, twin_cache)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(256, 64), (24, 18)])
def test_only_the_first_numbers_of_a_head_turn_and_gates_follow(dtype, head_dim, rotary_dim):
    batch, cache = make_batch(ITEMS, 4, (2, 2, head_dim), dtype)
    TWINS.locate_tokens(batch)
    projected, norms = randn(len(batch.slots), 12, head_dim, dtype=dtype), randn(2, head_dim)
    cos_sin, twin_cache, before = randn(64, rotary_dim), cache.clone(), projected.clone()
    rest = cos_sin, batch, SETTINGS, norms, 0.1
    expected = TWINS.rotate_and_cache(projected.clone()[:, 4:], twin_cache, *rest)
    got = TRITON.rotate_and_cache(projected[:, 4:], cache, *rest)
    assert_close(got, expected, dtype)
    assert_caches_agree(cache, twin_cache)
    unturned = torch.nn.functional.rms_norm(before[:, 4:8].float(), (head_dim,), norms[0], 0.1)
    assert_close(got[..., rotary_dim:], unturned[..., rotary_dim:], dtype)
    gated = got.flatten(1).float() * before[:, :4].flatten(1).float().sigmoid()
    for kernels in (TWINS, TRITON):
        assert_close(kernels.gate(got.flatten(1).clone(), projected[:, :4].flatten(1)), gated, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kv_parts", [0, 1, 2])
def test_gemma_4s_projections_norms_and_pairs(dtype, kv_parts):
    batch, cache = make_batch(ITEMS, 6, (2, 2, 32), dtype, has_neighbours=True)
    TWINS.locate_tokens(batch)
    settings = replace(SETTINGS, kv_parts=kv_parts, normalises_values=True, pairs_span_head=True)
    qkv, twin_cache = randn(len(batch.slots), 6 + 2 * kv_parts, 32, dtype=dtype), cache.clone()
    rest = randn(64, 8), batch, settings, randn(2 if kv_parts else 1, 32, dtype=dtype), 0.1
    expected = TWINS.rotate_and_cache(qkv.clone(), twin_cache, *rest)
    assert_close(TRITON.rotate_and_cache(qkv, cache, *rest), expected, dtype)
    assert_caches_agree(cache, twin_cache)
    assert cache.isnan().all() == (kv_parts == 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES[:2])
def test_cache_latent(dtype, cache_dtype):
    batch, cache = make_batch(ITEMS, 6, (1, 1, 60), dtype, cache_dtype=cache_dtype)
    TWINS.locate_tokens(batch)
    heads, latents = randn(len(batch.slots), 6 * 20 + 60, dtype=dtype).split([6 * 20, 60], dim=1)
    tails, twin_cache = heads.unflatten(1, (6, 20))[..., 8:], cache.clone()
    rest = randn(64, 12), batch, SETTINGS, randn(48, dtype=dtype), 0.1
    expected = TWINS.cache_latent(tails, latents, twin_cache, *rest)
    assert_close(TRITON.cache_latent(tails, latents, cache, *rest)[..., 48:], expected[..., 48:], dtype)
    assert_caches_agree(cache, twin_cache)
