import pytest
import torch
from delta_cases import Layer
from kernel_cases import DTYPES, TRITON, TWINS

from tokenmill.core.step import EXPORT, SAMPLE
from tokenmill.kernels.recurrence import DeltaShape

ODD = DeltaShape(num_key_heads=2, group=2, key_dim=24, value_dim=20, num_taps=4)
SMALL = DeltaShape(num_key_heads=1, group=1, key_dim=8, value_dim=16, num_taps=3)
REAL = DeltaShape(num_key_heads=1, group=3, key_dim=128, value_dim=128, num_taps=4)
BOTH_KERNELS = [SMALL, pytest.param(REAL, marks=pytest.mark.gpu)]  # the one in Gluon takes only heads of 128

pytestmark = pytest.mark.parametrize("kernels", [TWINS, TRITON], ids=["twin", "triton"])
# The interpreter takes seconds for each, so it gets one dtype where another test has the others.
MAIN_DTYPES = DTYPES if torch.cuda.is_available() else DTYPES[:1]


def check(layer, outputs, num_kept=None):
    """Compare the tokens that are kept, by default all, and move the rows past them."""
    for row, got in outputs.items():
        count = len(got) if num_kept is None else num_kept[row]
        expected = layer.expected(row)[int(layer.lengths[row]) :][:count]
        limit = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[got.dtype]
        assert (got[:count] - expected).norm() <= limit * expected.norm()
        layer.lengths[row] += count


@pytest.mark.parametrize(
    ("shape", "gating", "dtype"),
    [*((SMALL, "sigmoid", dtype) for dtype in MAIN_DTYPES), *((REAL, "silu", dtype) for dtype in DTYPES)],
)
def test_chunks_and_single_tokens_continue_each_other(kernels, dtype, shape, gating):
    layer = Layer(shape, dtype, num_rows=4, length=200, gating=gating)
    for counts in [{2: 130, 0: 1, 3: 2}, {0: 1, 3: 1, 2: 1}, {3: 64, 1: 1, 0: 2, 2: 65}, {0: 1, 1: 1, 2: 1, 3: 1}]:
        check(layer, layer.run(kernels, counts))


def test_more_long_items_than_programs(kernels):
    layer = Layer(SMALL, torch.float32, num_rows=11, length=8)
    for count in (3, 2):
        check(layer, layer.run(kernels, dict.fromkeys(range(11), count)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_token_that_repeats_without_decay_keeps_its_precision(kernels, dtype):
    layer = Layer(ODD, dtype, num_rows=1, length=128)
    layer.inputs[:] = layer.inputs[:, :1].clone()
    layer.inputs[..., 128:130] = 8  # full strength
    layer.weights.decay_rates.fill_(-1e-5)
    check(layer, layer.run(kernels, {0: 128}))


@pytest.mark.parametrize("shape", [ODD, pytest.param(REAL, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", MAIN_DTYPES)
def test_rejected_drafts_leave_no_trace(kernels, dtype, shape):
    layer = Layer(shape, dtype, num_rows=3, length=60, max_drafts=3)
    check(layer, layer.run(kernels, {0: 9, 1: 3}))
    for first, second in [(4, 1), (2, 4), (1, 3)]:
        kept = {0: first, 1: second, 2: 5}
        spoiled = [(row, offset) for row in (0, 1) for offset in range(kept[row], 4)]
        check(layer, layer.run(kernels, {1: 4, 2: 5, 0: 4}, SAMPLE, drafting=(1, 0), spoiled=spoiled), kept)
    check(layer, layer.run(kernels, {0: 1, 1: 1}))
    check(layer, layer.run(kernels, {0: 7, 1: 2}))


@pytest.mark.parametrize("max_drafts", [0, 2])
@pytest.mark.parametrize("shape", BOTH_KERNELS)
def test_an_exported_token_can_be_computed_again(kernels, max_drafts, shape):
    layer = Layer(shape, torch.float32, num_rows=1, length=9, max_drafts=max_drafts)
    for _ in range(6):
        layer.run(kernels, {0: 1}, EXPORT, spoiled=[(0, 0)])
        check(layer, layer.run(kernels, {0: 1}, SAMPLE))


@pytest.mark.parametrize("shape", BOTH_KERNELS)
def test_a_drafter_goes_back_to_its_targets_length(kernels, shape):
    layer = Layer(shape, torch.float32, num_rows=1, length=40, max_drafts=3, is_drafter=True)
    layer.final_lengths += 6
    check(layer, layer.run(kernels, {0: 6}))
    for num_kept in (1, 4, 2, 3):
        for _ in range(3):
            check(layer, layer.run(kernels, {0: 1}))
        layer.lengths.copy_(layer.final_lengths)
        layer.final_lengths += num_kept
        spoiled = [(0, offset) for offset in range(num_kept, 4)]
        check(layer, layer.run(kernels, {0: 4}, SAMPLE, drafting=(0,), spoiled=spoiled), {0: num_kept})
