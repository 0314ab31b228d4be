import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import DTYPES, TRITON, TWINS, assert_close, make_batch, randn

from tokenmill.kernels.attention_work import AttentionWork

MIXED = [(0, 70), (200, 1), (150, 33), (0, 1), (63, 2)]
DECODES = [(700, 1), (0, 1), (63, 1), (64, 1)]


def plain_attention(queries, keys_and_values, window, cap):
    """Attention for a row's last tokens, in float64 and straight from its definition."""
    keys, values = keys_and_values.double().repeat_interleave(queries.shape[1] // keys_and_values.shape[2], 2).unbind(1)
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * 0.2
    scores = (scores / cap).tanh() * cap if cap else scores
    positions = torch.arange(len(keys), device=keys.device)
    distances = positions[-len(queries) :, None] - positions
    scores = scores.masked_fill((distances < 0) | (distances >= (window or len(keys))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def check(items, num_heads, num_kv_heads, head_dim, dtype, window=None, block_size=16, cap=None):
    torch.manual_seed(0)
    batch, cache = make_batch(items, num_heads, (2, num_kv_heads, head_dim), dtype, block_size)
    TWINS.locate_tokens(batch)
    queries = randn(len(batch.slots), num_heads + 2 * num_kv_heads, head_dim, dtype=dtype)[:, :num_heads]
    expected = []
    for row, end, (past, count) in zip(batch.rows, batch.ends.tolist(), items, strict=False):
        positions = torch.arange(past + count, device=cache.device)
        slots = batch.tables.blocks[row, positions // block_size] * block_size + positions % block_size
        cache[slots] = randn(past + count, *cache.shape[1:], dtype=dtype)  # every other slot stays NaN
        expected.append(plain_attention(queries[end - count : end], cache[slots], window, cap))
    for kernels in (TWINS, TRITON):
        got = kernels.attend(queries, cache, batch, 0.2, window, cap)
        for part, wanted in zip(got.split([count for _, count in items] + [3]), expected, strict=False):
            assert_close(part, wanted, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("items", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize("heads", [(6, 2, 64), (2, 2, 80), (20, 1, 16)], ids=str)
def test_attention_equals_its_definition(items, heads, dtype):
    check(items, *heads, dtype)


@pytest.mark.parametrize("items", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize(("window", "block_size"), [(1, 16), (50, 16), (130, 5)])
def test_sliding_window_and_odd_blocks(items, window, block_size):
    check(items, 4, 2, 32, torch.float16, window, block_size)


@pytest.mark.parametrize("items", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_soft_cap(items, dtype):
    check(items, 4, 2, 32, dtype, cap=1.5)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(32, 8, 128), (28, 4, 128), (8, 4, 256)], ids=str)
def test_long_contexts_and_large_batches(heads):
    check([(9000, 300), (20000, 1), *((7 * n, 1) for n in range(150))], *heads, torch.bfloat16)
    check([(33000, 1)], *heads, torch.bfloat16)


@given(
    st.lists(st.tuples(st.integers(0, 40000), st.integers(1, 300)), min_size=1), st.integers(1, 600), st.integers(1, 9)
)
def test_pieces_fit_the_room_that_graphs_keep_for_them(items, num_shares, group):
    work = AttentionWork(group, 64, num_shares)
    starts, counts = np.array(items, np.int32).T
    pieces, merges = work.decode(counts, counts, starts + 1)
    assert len(pieces) <= work.max_decode(len(items))
    assert len(merges) <= work.max_merge(len(items))
    assert len(work.prefill(counts, counts, counts + 1, starts)) <= work.max_prefill(len(items), sum(counts + 1))
