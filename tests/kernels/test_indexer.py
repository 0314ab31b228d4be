"""Sparse attention's kernels against their twins."""

import pytest
import torch
from kernel_cases import DEVICE, DTYPES, TRITON, TWINS, assert_close, make_batch, randn

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.gpu import indexer
from tokenmill.kernels.selection import KeyNorm, as_batch

ITEMS = [(700, 1), (0, 3), (14, 4), (40, 2), (255, 2)]
ON_GPU = DEVICE.type == "cuda"


def located(items, *args, **options):
    batch, cache = make_batch(items, *args, **options)
    TWINS.locate_tokens(batch)
    return batch, cache, sum(count for _, count in items)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rotates_neighbours", [False, True])
def test_keys_are_normalised_rotated_and_cached(dtype, rotates_neighbours):
    batch, cache, _ = located(ITEMS, 4, (1, 1, 64), dtype)
    size = len(batch.slots)
    queries, keys, cos_sin = randn(size, 5, 24, dtype=dtype), randn(size, 29, dtype=dtype)[:, :24], randn(701, 16)
    norm = KeyNorm(randn(24, dtype=dtype), randn(24, dtype=dtype), 1e-6)
    results = []
    for kernels in (TRITON, TWINS):
        own = cache.zero_().clone()
        turned = kernels.cache_index_keys(queries, keys, own[:, 0, 0, 40:], cos_sin, batch, norm, rotates_neighbours)
        results.append((turned, own))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, dtype)


@pytest.mark.parametrize(
    ("items", "top_k", "num_heads", "head_dim", "cache_dtype"),
    [(ITEMS, 16, 3, 16, None), (ITEMS, 50, 24, 24, torch.float8_e4m3fn), ([(130, 20)], 100, 1, 16, None)]
    + [([(140_000, 1), (2040, 16), (9000, 3)], 2048, 64, 128, None)] * ON_GPU,
)
def test_the_best_keys_are_selected_and_the_earlier_wins_a_tie(
    items, top_k, num_heads, head_dim, cache_dtype, monkeypatch
):
    """Small integers make every score exact, and many of them equal."""
    monkeypatch.setattr(indexer, "MAX_SCORES", 1)
    dtype = DTYPES[-1]
    batch, cache, num_real = located(items, 4, (1, 1, 32 + head_dim), dtype, cache_dtype=cache_dtype)
    keys = cache[:, 0, 0, 32:]
    keys.copy_(randn(*keys.shape).round())
    queries = randn(len(batch.slots), num_heads, head_dim).round().to(dtype)
    weights = randn(len(batch.slots), num_heads + 16).round().to(dtype)[:, 16:]
    got, expected = (kernels.select_keys(queries, weights, keys, batch, top_k) for kernels in (TRITON, TWINS))
    assert got.last.tolist() == expected.last.tolist()
    assert expected.last[:num_real].max() == top_k - 1
    is_listed = torch.arange(top_k, device=DEVICE) <= expected.last[:, None]
    assert got.slots[is_listed].equal(expected.slots[is_listed])


@pytest.mark.parametrize(("num_heads", "rank", "tail", "top_k"), [(4, 32, 16, 130)] + [(128, 512, 64, 256)] * ON_GPU)
def test_attention_sees_only_the_selected_keys(num_heads, rank, tail, top_k):
    dtype = DTYPES[-1]
    batch, cache, num_real = located(ITEMS, num_heads, (1, 1, rank + tail + 16), dtype)
    cache.copy_(randn(*cache.shape))
    size, latents = len(batch.slots), cache[..., : rank + tail]
    index_queries, weights = randn(size, 8, 16, dtype=dtype), randn(size, 8, dtype=dtype)
    selection = TWINS.select_keys(index_queries, weights, cache[:, 0, 0, -16:], batch, top_k)
    queries = randn(size, num_heads, rank + tail, dtype=dtype)
    selected = as_batch(selection, batch, TRITON.attention_work(num_heads, latents, dtype))
    got = TRITON.attend(queries, latents, selected, AttentionSettings(0.05, latent_rank=rank))
    for token in range(num_real):
        keys = latents[selection.slots[token, : selection.last[token] + 1], 0, 0].double()
        assert_close(got[token], (0.05 * queries[token].double() @ keys.T).softmax(1) @ keys[:, :rank], dtype)
