"""Each kernel against its twin: in Triton's interpreter, or on the GPU if there is one."""

import pytest
import torch
from kernel_cases import DEVICE, DTYPES, TRITON, TWINS, assert_close, make_batch, randn

from tokenmill.kernels.twins.layers import NormedUpdate

ITEMS = [(0, 21), (37, 1), (5, 300), (15, 1)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_locating_tokens_and_advancing_rows():
    states = []
    for kernels in (TWINS, TRITON):
        batch, _ = make_batch(ITEMS)
        batch.slots.fill_(7)
        kernels.locate_tokens(batch)
        kernels.advance_rows(batch, torch.tensor([41, 42, 43, -1, 45, 46, 47], dtype=torch.int32, device=DEVICE))
        tensors = (batch.token_ids, batch.positions, batch.slots, batch.next_positions[:4])
        states.append([tensor.tolist() for tensor in (*tensors, batch.tables.length, batch.tables.token_ids)])
        assert batch.tables.length[batch.rows[:4]].tolist() == [21, 38, 304, 16]
        assert batch.tables.token_ids[batch.rows[0], 21] == 41
    assert states[0] == states[1]


@pytest.mark.parametrize("kernels", [TWINS, TRITON], ids=["twins", "triton"])
def test_drafts_are_accepted_up_to_the_first_that_was_not_drawn(kernels):
    batch, _ = make_batch([(9, 4), (0, 7), (20, 4), (5, 4)], num_drafts=3)
    rows, tokens = batch.rows[:4], batch.tables.token_ids
    for row, past in zip(rows[[0, 2, 3]], (9, 20, 5), strict=True):
        tokens[row, past + 1 : past + 4] = torch.tensor([1, 2, 3])
    kernels.locate_tokens(batch)
    assert batch.next_positions[:13].tolist() == [10, 11, 12, 13, 7, 21, 22, 23, 24, 6, 7, 8, 9]
    drawn = torch.tensor([1, 2, 3, 4, 9, 1, 7, 3, 4, 8, 2, 3, 4, 0, 0, 0], dtype=torch.int32, device=DEVICE)
    kernels.advance_rows(batch, drawn)
    assert drawn[:13].tolist() == [1, 2, 3, 4, 9, 1, 7, -2, -2, 8, -2, -2, -2]
    assert batch.tables.length[rows].tolist() == [13, 7, 22, 6]
    assert tokens[rows, batch.tables.length[rows]][[0, 2, 3]].tolist() == [4, 7, 8]


@pytest.mark.parametrize("kernels", [TWINS, TRITON], ids=["twins", "triton"])
@pytest.mark.parametrize(
    ("history", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 3, 7, 7, 1, 2, 3], [4, 5, 6]),  # the longest match wins
        ([1, 2, 5, 5, 5, 1, 2, 6, 6, 6, 1, 2], [6, 6, 6]),  # then the latest
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([-1, 4, 5, -1, -1, 7, 4, 6, -1, 8, -1, 4], [6, 0, 8]),  # embeddings match nothing
        ([3, 4], [4, 4, 4]),
        ([1, 2, 3, 4, 5, *range(10, 3000), 1, 2], [3, 4, 5]),
    ],
)
def test_look_up_drafts(kernels, history, drafts):
    batch, _ = make_batch([(3, 1), (len(history) - 1, 4)], num_drafts=3)
    batch.tables.token_ids[batch.rows[1], : len(history)] = torch.tensor(history)
    expected = batch.tables.token_ids.clone()
    expected[batch.rows[1], len(history) : len(history) + 3] = torch.tensor(drafts)
    kernels.look_up_drafts(batch, max_ngram=3)
    assert torch.equal(batch.tables.token_ids, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_gains", "has_two_terms"), [(0, False), (1, True), (3, False)])
def test_add_normalised(dtype, num_gains, has_two_terms):
    residual, term, other_term = randn(3, 5, 200, dtype=dtype)
    update = NormedUpdate(term, randn(200, dtype=dtype), torch.tensor([0.7], device=term.device))
    if has_two_terms:
        update = update._replace(other_term=other_term, term_gains=randn(2, 200))
    gains, twin_residual = randn(num_gains, 200), residual.clone()
    expected = TWINS.add_normalised(twin_residual, update, gains, 0.1)
    got = TRITON.add_normalised(residual, update, gains, 0.1)
    assert_close(residual, twin_residual, dtype)
    for part, wanted in zip(got, expected, strict=True):
        assert_close(part, wanted, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", [(96, 32), (6144, 1024)], ids=str)
def test_norms_that_span_heads(dtype, widths):
    x = randn(3, sum(widths) + 40, dtype=dtype)
    gains = [randn(width, dtype=dtype) for width in widths]
    expected = x.clone()
    means = TWINS.mean_squares(x, *widths, 0.5)
    assert_close(TRITON.mean_squares(x, *widths, 0.5), means, torch.float32)
    TWINS.normalise_spans(expected, *gains, means, 0.1)
    TRITON.normalise_spans(x, *gains, means, 0.1)
    assert_close(x, expected, dtype)


def test_mask_logits():
    logits, items = randn(5, 70), torch.tensor([3, 0], device=DEVICE)
    masks, twin_logits = torch.randint(-(2**31), 2**31, (2, 3), dtype=torch.int32).to(DEVICE), logits.clone()
    TRITON.mask_logits(logits, items, masks)
    TWINS.mask_logits(twin_logits, items, masks)
    assert torch.equal(logits, twin_logits)
    assert logits.isinf().any(1).tolist() == [True, False, False, True, False]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("has_update", "has_bias"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("width", [576, 4096])
def test_add_and_normalise(dtype, has_update, has_bias, width):
    residual, weight = randn(5, width, dtype=dtype) * 3 + 1, randn(width, dtype=dtype if has_update else torch.float32)
    update, twin_residual = randn(5, width, dtype=dtype) if has_update else None, residual.clone()
    bias = randn(width, dtype=dtype) if has_bias else None
    expected = TWINS.add_and_normalise(twin_residual, update, weight, bias, 0.1)
    assert_close(TRITON.add_and_normalise(residual, update, weight, bias, 0.1), expected, dtype)
    assert torch.equal(residual, twin_residual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [("silu", True), ("gelu_tanh", True), ("gelu", False), ("relu", False)], ids=str)
def test_activate(dtype, kind):
    x = randn(3, 2 * 1500, dtype=dtype) * 4
    assert_close(TRITON.activate(x, *kind), TWINS.activate(x, *kind), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_rows", [1, 2, 13, 40])
@pytest.mark.parametrize(("num_outputs", "num_inputs", "is_head"), [(70, 2400, False), (131, 64, True)])
def test_linear(dtype, num_rows, num_outputs, num_inputs, is_head):
    if is_head and num_rows > 16 and dtype != torch.float32 and DEVICE.type == "cpu":
        pytest.skip("torch has float32 results of 16-bit products only on a GPU")
    x, weight = randn(num_rows, num_inputs, dtype=dtype), randn(num_outputs, num_inputs, dtype=dtype)
    bias = None if is_head else randn(num_outputs, dtype=dtype) * 20
    results = []
    for kernels in (TRITON, TWINS):
        out = torch.full((num_rows, num_outputs), torch.nan, device=DEVICE) if is_head else None
        results.append(kernels.linear(x, kernels.pack_weight(weight), bias, out))
        assert out is None or results[-1] is out
    assert_close(*results, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_rows", [1, 13, 40])
@pytest.mark.parametrize(("width", "num_inputs"), [(35, 2400), (131, 64)])
def test_gated_linear(dtype, num_rows, width, num_inputs):
    x, weight = randn(num_rows, num_inputs, dtype=dtype), randn(2 * width, num_inputs, dtype=dtype) / num_inputs**0.5
    assert_close(TRITON.gated_linear(x, weight, "silu"), TWINS.gated_linear(x, weight, "silu"), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [9, 24, 64])
@pytest.mark.parametrize("shape", [(4096, 4096), (2048, 14336), (6144, 4104), (19200, 4096)], ids=str)
def test_few_rows_by_large_weights(shape, num_rows):
    x, weight = randn(num_rows, shape[1], dtype=DTYPES[-1]), randn(*shape, dtype=DTYPES[-1]) / shape[1] ** 0.5
    bias = randn(shape[0], dtype=x.dtype)
    assert_close(TRITON.linear(x, weight, bias), TWINS.linear(x, weight, bias), x.dtype)
    assert_close(TRITON.gated_linear(x, weight, "silu"), TWINS.gated_linear(x, weight, "silu"), x.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [2, 16, 50, 256])
@pytest.mark.parametrize("shape", [(1, 2048), (32, 2880), (160, 4096), (256, 7168)], ids=str)
def test_a_routers_logits(shape, num_rows):
    x, weight = randn(num_rows, shape[1], dtype=DTYPES[-1]), randn(*shape, dtype=DTYPES[-1]) / shape[1] ** 0.5
    bias = randn(shape[0], dtype=x.dtype)
    logits = TRITON.linear(x, weight, bias, out=randn(num_rows, shape[0]))
    torch.testing.assert_close(logits.double(), x.double() @ weight.double().T + bias, atol=1e-3, rtol=0)


def test_look_up():
    table, indices = randn(9, 1600)[:, :1500], torch.tensor([8, 0, 3, 8], dtype=torch.int32, device=DEVICE)
    assert torch.equal(TRITON.look_up(table, indices), table[indices])


@pytest.mark.parametrize("num_gates", [1, 1500])
def test_gate(num_gates):
    x, gates = randn(3, 1500), randn(3, 1600)[:, :num_gates]
    assert_close(TRITON.gate(x.clone(), gates), x * gates.sigmoid(), x.dtype)
