from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import DTYPES, TRITON, TWINS, assert_close, make_batch, randn

from tokenmill.kernels import expansion
from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.attention_work import AttentionWork, Items
from tokenmill.kernels.gpu.portable import PortableKernels

MIXED = [(0, 70), (200, 1), (150, 33), (0, 1), (63, 2)]
DECODES = [(700, 1), (0, 1), (63, 1), (64, 1)]


def plain_attention(queries, entries, settings, num_ahead=0):
    """Attention for a row's last tokens, in float64 and straight from its definition."""
    entries, cap = entries.double().repeat_interleave(queries.shape[1] // entries.shape[2], 2), settings.cap
    keys, values = entries[:, 0] * settings.key_scale, entries[:, -1, :, : settings.latent_rank] * settings.value_scale
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * 0.2
    scores = (scores / cap).tanh() * cap if cap else scores
    positions = torch.arange(len(keys), device=keys.device)
    distances = positions[-len(queries) :, None] - positions
    is_hidden = distances.abs() >= (settings.window or len(keys))
    if settings.is_causal:
        is_hidden = (distances < -num_ahead) | (distances >= (settings.window or len(keys)))
    scores = scores.masked_fill(is_hidden, -torch.inf)
    log_mass = scores.logsumexp(-1, keepdim=True)
    if settings.sinks is not None:
        log_mass = log_mass.logaddexp(settings.sinks.double()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - log_mass).exp(), values)


def check(
    items,
    num_heads,
    num_kv_heads,
    head_dim,
    dtype,
    block_size=16,
    cache_dtype=None,
    num_drafts=0,
    prefixes=(),
    growth=0,
    has_neighbours=False,
    spans=(),  # of tokens in the batch that see each other
    **options,
):
    torch.manual_seed(0)
    settings = AttentionSettings(0.2, **options)
    slot_shape = (1 if settings.latent_rank else 2, num_kv_heads, head_dim)
    batch, cache = make_batch(
        items,
        num_heads,
        slot_shape,
        dtype,
        block_size,
        cache_dtype=cache_dtype,
        num_drafts=num_drafts,
        prefixes=prefixes,
        has_neighbours=has_neighbours,
    )
    TWINS.locate_tokens(batch)
    queries = randn(len(batch.slots), num_heads + 2 * num_kv_heads, head_dim, dtype=dtype)[:, :num_heads]
    batch = replace(batch, num_ahead=torch.zeros_like(batch.slots))
    for start, end in spans:
        batch.num_ahead[start:end] = torch.arange(end - start).flip(0)
    expected, all_slots = [], []
    for row, (past, count) in zip(batch.rows, items, strict=False):
        positions = torch.arange(past + count, device=cache.device)
        slots = batch.tables.blocks[row, positions // block_size] * block_size + positions % block_size
        cache[slots] = randn(past + count, *slot_shape, dtype=cache.dtype)  # every other slot stays NaN
        if growth:
            cache[slots, 0] *= (1 + growth * (positions // 200))[:, None, None]
        all_slots.append(slots)
    for slots, end, (_, count) in zip(all_slots, batch.ends.tolist(), items, strict=False):
        own = slice(end - count, end)
        expected.append(plain_attention(queries[own], cache[slots], settings, batch.num_ahead[own, None]))
    if settings.window:  # what has left a row's window may be anything, unless another row still sees it
        seen = torch.cat(
            [slots[max(past - settings.window + 1, 0) :] for slots, (past, _) in zip(all_slots, items, strict=True)]
        )
        kept = cache[seen]
        cache.fill_(torch.nan)[seen] = kept
    for kernels in (TWINS, TRITON):
        got = kernels.attend(queries, cache, batch, settings)
        for part, wanted in zip(got.split([count for _, count in items] + [3]), expected, strict=False):
            assert_close(part, wanted, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("items", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize("heads", [(6, 2, 64), (2, 2, 80), (20, 1, 16)], ids=str)
def test_attention_equals_its_definition(items, heads, dtype):
    check(items, *heads, dtype)


@pytest.mark.parametrize("items", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize(("window", "block_size"), [(1, 16), (16, 16), (50, 16), (130, 5)])
def test_sliding_window_and_odd_blocks(items, window, block_size):
    check(items, 4, 2, 32, torch.float16, block_size, window=window)


@pytest.mark.parametrize(("window", "lengths"), [(None, range(0, 90, 10)), (20, range(0, 90, 10)), (None, [7] * 8)])
def test_many_rows_decode_beside_a_prompt(window, lengths):
    """A CPU reads their keys in place. Rows of one length need no mask."""
    check([(3, 5), *((length, 1) for length in lengths)], 4, 2, 32, torch.float32, window=window)


@pytest.mark.parametrize("items", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_soft_cap(items, dtype):
    check(items, 4, 2, 32, dtype, cap=1.5)


@pytest.mark.parametrize(
    ("heads", "options"), [((8, 2, 32), {}), ((14, 1, 32), {"window": 150}), ((4, 1, 80), {"latent_rank": 64})]
)
def test_a_token_and_its_drafts_are_split_like_decoding(heads, options):
    check([(318, 5), (0, 40), (200, 1), (3, 5), (127, 3)], *heads, DTYPES[-1], num_drafts=4, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "window"), [((8, 2, 128), None), ((6, 2, 64), 150)], ids=str)
def test_drafts_that_fit_one_tile_of_queries(heads, window):
    check([(918, 4), (0, 40), (200, 1), (3, 4), (127, 3)], *heads, DTYPES[-1], num_drafts=3, window=window)


@pytest.mark.parametrize(
    ("heads", "options"),
    [((6, 2, 32), {}), ((20, 1, 16), {"window": 500}), ((20, 1, 16), {"cap": 2.0}), ((4, 1, 80), {"latent_rank": 64})],
)
def test_prefixes_that_rows_share_are_read_once(heads, options):
    items = [(600 + 9 * n, 1) for n in range(8)] + [(0, 20), (90, 1)] + [(384 + 70 * n, 1) for n in range(4)]
    check(items, *heads, DTYPES[-1], prefixes=[(list(range(8)), 592), ([10, 11, 12, 13], 384)], **options)


@pytest.mark.parametrize("items", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize("window", [None, 128])
def test_a_sink_counts_once_however_keys_are_split(items, window):
    check(items, 8, 1, 64, DTYPES[-1], window=window, sinks=4 + 3 * randn(8))


def test_a_sink_counts_once_beside_a_shared_prefix_and_drafts():
    items = [(900 + 9 * n, 1) for n in range(8)] + [(0, 20)]
    check(items, 8, 1, 64, DTYPES[-1], prefixes=[(list(range(8)), 896)], sinks=6 + randn(8))
    check([(318, 3), (200, 1)], 8, 1, 64, DTYPES[-1], num_drafts=2, sinks=6 + randn(8))


@pytest.mark.parametrize("items", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize(("heads", "window"), [((4, 2, 256), 100), ((8, 1, 512), None)], ids=str)
def test_gemma_4s_heads_between_other_layers_slots(items, heads, window):
    check(items, *heads, DTYPES[-1], window=window, has_neighbours=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 65])
def test_attention_in_both_directions(dtype, window):
    check([(0, 300), (0, 1), (0, 33)], 2, 2, 80, dtype, is_causal=False, window=window)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "window"), [(64, None), (256, 50)])
def test_an_images_tokens_see_each_other(dtype, head_dim, window):
    """The last item is as short as a token with its drafts, and starts inside a span."""
    spans = [(5, 170), (180, 200), (201, 204)]
    check(
        [(30, 200), (90, 1), (40, 3)], 2, 1, head_dim, dtype, num_drafts=2, spans=spans, sees_ahead=True, window=window
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_heads", "rank", "tail"), [(6, 48, 8), (32, 512, 64)])
def test_latent_attention(num_heads, rank, tail, dtype):
    check([(200, 1), (40, 5), (0, 1)], num_heads, 1, rank + tail, dtype, latent_rank=rank)


def check_expanded(items, num_heads, plain_dim, rank, tail, dtype, cache_dtype=None, kernels=TRITON, value_dim=None):
    """The twin stays in the latent space, which `test_latent_attention` holds to the definition."""
    torch.manual_seed(0)
    scale = 0.7 if cache_dtype else 1.0
    settings = AttentionSettings(plain_dim**-0.5, latent_rank=rank, key_scale=scale, value_scale=scale)
    batch, cache = make_batch(items, num_heads, (1, 1, rank + tail), dtype, cache_dtype=cache_dtype, expands=True)
    for row, (past, count) in zip(batch.rows, items, strict=False):
        positions = torch.arange(past + count, device=cache.device)
        slots = batch.tables.blocks[row, positions // 16] * 16 + positions % 16
        cache[slots] = randn(past + count, 1, 1, rank + tail, dtype=cache.dtype)
    plain = randn(len(batch.slots), num_heads, plain_dim + tail, dtype=dtype)[..., :plain_dim]
    queries = randn(len(batch.slots), num_heads, rank + tail, dtype=dtype)
    weight = randn(num_heads, plain_dim + (value_dim or plain_dim), rank, dtype=dtype) * rank**-0.5
    got = kernels.attend_latent(plain, queries.clone(), cache, weight, batch, settings)
    wide_cache = cache if cache_dtype else cache.float()
    expected = TWINS.attend_latent(plain.float(), queries.float(), wide_cache, weight.float(), batch, settings)
    sizes = [count for _, count in items] + [3]
    for part, wanted in list(zip(got.split(sizes), expected.split(sizes), strict=True))[:-1]:
        assert_close(part, wanted, dtype)
    return batch.expansion


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(torch.float32, None), (torch.float16, torch.float8_e4m3fn)], ids=str
)
def test_long_items_attend_to_keys_that_are_expanded_in_rounds(dtype, cache_dtype, monkeypatch):
    monkeypatch.setattr(expansion, "max_round_keys", lambda work: 150)
    items = [(90, 1), (0, 40), (100, 9), (170, 200), (3, 5)]
    plan = check_expanded(items, 2, 16, 48, 16, dtype, cache_dtype)
    assert [len(slots) for slots, _ in plan.rounds] == [150, 150, 118]
    assert plan.num_other_tokens == 50


def test_values_that_are_wider_than_keys():
    check_expanded([(90, 1), (0, 70)], 1, 192, 32, 64, torch.float16, value_dim=256)


@pytest.mark.gpu
@pytest.mark.parametrize("num_heads", [20, 5])
def test_glm_flashs_sizes(num_heads):
    items = [(0, 1100), (900, 1), (9000, 300), (300, 20), (0, 3)]
    check_expanded(items, num_heads, 192, 512, 64, torch.bfloat16, value_dim=256)
    check([(9000, 3), (200, 1)], num_heads, 1, 576, torch.bfloat16, num_drafts=2, latent_rank=512)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [TRITON, PortableKernels()], ids=["fastest", "portable"])
def test_expanded_keys_at_deepseeks_sizes(kernels):
    items = [(0, 1100), (900, 1), (9000, 300), (300, 20), (0, 3), (3900, 700)]
    assert len(check_expanded(items, 128, 128, 512, 64, torch.bfloat16, kernels=kernels).rounds) == 4


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("cache_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_caches(cache_dtype, dtype):
    check(MIXED, 4, 2, 80, dtype, cache_dtype=cache_dtype, key_scale=0.7, value_scale=3.0)
    check([*DECODES, (70, 9)], 4, 1, 72, dtype, cache_dtype=cache_dtype, key_scale=0.7, value_scale=0.7, latent_rank=64)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(32, 8, 128), (28, 4, 128), (8, 4, 256), (24, 2, 128), (6, 1, 128)], ids=str)
def test_long_contexts_and_large_batches(heads):
    check([(9000, 300), (20000, 1), *((7 * n, 1) for n in range(150))], *heads, torch.bfloat16)
    check([(33000, 1)], *heads, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("growth", [1, 40])
def test_scores_that_far_exceed_all_earlier_ones(dtype, growth):
    """Hopper's kernel weighs a tile against the peak so far. The larger growth overflows even float32."""
    check([(0, 900), (700, 130), (800, 1)], 32, 8, 128, dtype, growth=growth)


@given(
    st.lists(st.tuples(st.integers(0, 40000), st.integers(1, 300)), min_size=1), st.integers(1, 600), st.integers(1, 9)
)
def test_pieces_fit_the_room_that_graphs_keep_for_them(items, num_shares, group):
    work = AttentionWork(group, 64, num_shares, max_short=1 + num_shares % 7, piece_tokens=1 + group % 4)
    starts, counts = np.array(items, np.int32).T
    short = 1 + counts % work.max_short
    pieces, merges = work.decode(Items(counts, counts, short, starts))
    assert len(pieces) <= work.max_decode(len(items), sum(short))
    assert len(merges) <= work.max_merge(len(items), sum(short))
    assert len(work.prefill(Items(counts, counts, counts + 1, starts))) <= work.max_prefill(len(items), sum(counts + 1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dtype", "block_size", "options"),
    [
        ((32, 8, 128), torch.bfloat16, 16, {}),
        ((28, 4, 128), torch.float16, 1, {}),
        ((3, 3, 64), torch.bfloat16, 24, {"window": 300}),
        ((8, 4, 256), torch.bfloat16, 16, {"window": 128, "cap": 5.0}),
        ((4, 2, 192), torch.float16, 16, {}),
    ],
)
def test_long_prompts_and_their_chunks(heads, dtype, block_size, options):
    items = [(0, 1100), (900, 257), (127, 2), (128, 128), (5, 1), (0, 3), (255, 130)]
    check(items, *heads, dtype, block_size, **options)
