import random

import pytest
import torch
from kernel_cases import DEVICE, TRITON, TWINS, make_rows, randn
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tokenmill.core.messages import Sampling
from tokenmill.core.step import NO_TOKEN
from tokenmill.kernels.twins.sampling import _gumbel_noise

ON_GPU = DEVICE.type == "cuda"
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 900},
    {"top_p": 0.9},
    {"top_p": 0.2},
    {"top_p": 1e-60},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_k": 20, "top_p": 0.7},
    {"top_k": 300, "top_p": 0.5, "min_p": 0.001},
]


def draw(kernels, logits, tables, rows, positions):
    out = torch.full((len(rows),), 12345, dtype=torch.int32, device=DEVICE)
    kernels.sample(logits.clone(), rows, positions, tables, out)
    return out.tolist()


def transformers_filter(logits, sampling):
    scores = MinPLogitsWarper(sampling.min_p)(None, logits[None] / sampling.temperature)
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    return (TopPLogitsWarper(sampling.top_p)(None, scores) if sampling.top_p < 1 else scores)[0]


@pytest.mark.parametrize("vocab_size", [1000, 20011, *[151936] * ON_GPU])
def test_draws_are_those_of_filtering_by_a_sort(vocab_size):
    torch.manual_seed(0)
    filters = [*FILTERS, {"top_k": vocab_size - 5}] * (30 if ON_GPU else 2)
    settings = [Sampling(seed=2**63 + 7**n % 2**60, temperature=0.5 + n % 3 / 2, **f) for n, f in enumerate(filters)]
    tables, rows, positions = make_rows(vocab_size, [([1] * (1 + n % 50), [], s) for n, s in enumerate(settings)])
    logits = randn(len(rows), vocab_size) * 2
    filtered = torch.stack([transformers_filter(*pair) for pair in zip(logits, settings, strict=False)])
    expected = (filtered + _gumbel_noise(tables.seed[rows], positions, vocab_size)[:-1]).argmax(1).tolist()
    assert draw(TWINS, logits, tables, rows, positions) == [*expected, NO_TOKEN]
    assert draw(TRITON, logits, tables, rows, positions) == [*expected, NO_TOKEN]
    own = filtered.gather(1, torch.tensor(expected, device=DEVICE)[:, None])
    for kernels in (TWINS, TRITON):
        got = kernels.filtered_logits(logits[:-1], rows[:-1], tables)
        num_disputed = (got.isinf() != filtered.isinf()).sum(1)
        assert num_disputed.max() <= vocab_size // 10000  # rounding moves the edge of a large nucleus
        torch.testing.assert_close(got.amax(1), filtered.amax(1))
        ranks, normalisers = kernels.rank_and_normalise(filtered, own[:, 0])
        assert ranks.tolist() == ((filtered > own).sum(1) + 1).tolist()
        torch.testing.assert_close(normalisers, filtered.logsumexp(1))


@pytest.mark.parametrize("kernels", [TWINS, TRITON], ids=["twin", "triton"])
def test_ties_masks_and_broken_logits(kernels):
    seeds = range(24)
    cases = [Sampling()] * 4 + [Sampling(temperature=1, top_k=9)] * 2
    cases += [Sampling(seed=seed, temperature=1, top_k=2) for seed in seeds]
    tables, rows, positions = make_rows(9000, [([1], [], case) for case in cases])
    logits = torch.zeros(len(rows), 9000, device=DEVICE)
    logits[0, [8200, 77, 8]] = 1
    logits[1, 4000], logits[2], logits[3, 5], logits[4, 8999] = torch.nan, -torch.inf, torch.inf, torch.nan
    logits[5], logits[5, 8500] = -torch.inf, -50
    logits[6:, [3, 8195, 500]] = 0.1
    drawn = draw(kernels, logits, tables, rows, positions)
    assert drawn[:6] == [8, NO_TOKEN, NO_TOKEN, NO_TOKEN, NO_TOKEN, 8500]
    assert set(drawn[6:-1]) == {3, 500, 8195}


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_draws_from_a_few_allowed_tokens_that_lie_far_apart(top_p):
    cases = [Sampling(seed=seed, temperature=1, top_p=top_p) for seed in range(24)]
    tables, rows, positions = make_rows(20011, [([1], [], case) for case in cases])
    logits = torch.full((len(rows), 20011), -torch.inf, device=DEVICE)
    logits[:, [5, 9000, 20010]] = torch.tensor([-40.0, -39.5, -41.0], device=DEVICE)
    drawn = draw(TRITON, logits, tables, rows, positions)
    assert drawn == draw(TWINS, logits, tables, rows, positions)
    assert set(drawn[:-1]) == ({5, 9000, 20010} if top_p == 1 else {5, 9000})


@pytest.mark.parametrize("varies", ["seed", "position"])
def test_the_noise_gives_the_distribution(varies):
    count, probabilities = 60000, torch.tensor([0.5, 0.2, 0.1, 0.1, 0.05, 0.03, 0.015, 0.005])
    index = torch.arange(count, dtype=torch.int32)
    seeds = torch.stack([index, index * 0], 1) * (varies == "seed")
    drawn = (probabilities.log() + _gumbel_noise(seeds, index * (varies == "position"), 8)).argmax(1)
    # Neighbouring draws as pairs, so that dependence shows too. 63 degrees of freedom exceed 104 once in 1,000.
    found = torch.bincount(drawn[::2] * 8 + drawn[1::2], minlength=64)
    expected = torch.outer(probabilities, probabilities).flatten() * count / 2
    assert ((found - expected) ** 2 / expected).sum() < 104


def plain_edits(logits, prompt, output, sampling):
    edited = []
    for token, logit in enumerate(logits):
        is_banned = (
            (sampling.allowed_tokens is not None and not int.from_bytes(sampling.allowed_tokens, "little") >> token & 1)
            or (len(output) < sampling.min_tokens and token in sampling.masked_until_min_tokens)
            or any(word == [*output, token][-len(word) :] for word in sampling.bad_words)
        )
        logit = -torch.inf if is_banned else logit + sampling.logit_bias.get(token, 0)
        if token in prompt or token in output:
            logit = logit / sampling.repetition_penalty if logit > 0 else logit * sampling.repetition_penalty
        count = output.count(token)
        edited.append(logit - sampling.frequency_penalty * count - sampling.presence_penalty * (count > 0))
    return edited


@pytest.mark.parametrize("kernels", [TWINS, TRITON], ids=["twin", "triton"])
def test_edits_follow_their_definitions(kernels):
    rng, vocab_size, cases = random.Random(0), 70, []
    for index in range(140):
        prompt = rng.choices(range(-1, 30), k=1500 if index == 0 else rng.randint(1, 20))
        output = rng.choices(range(4), k=rng.randint(0, 6))
        options = {
            "repetition_penalty": 1.3,
            "frequency_penalty": 0.4,
            "presence_penalty": -0.7,
            "logit_bias": {token: rng.uniform(-3, 3) for token in rng.sample(range(vocab_size), 9)},
            "allowed_tokens": sum(1 << token for token in rng.sample(range(vocab_size), 50)).to_bytes(12, "little"),
            "bad_words": [rng.choices(range(4), k=rng.randint(1, 3)) for _ in range(4)],
            "min_tokens": 3,
        }
        chosen = {name: value for name, value in options.items() if index == 0 or rng.random() < 0.4}
        cases.append((prompt, output, Sampling(masked_until_min_tokens=[2, 69], **chosen)))
    tables, rows, positions = make_rows(vocab_size, cases)
    logits = randn(len(rows), vocab_size)
    expected = [plain_edits(row, *case) for row, case in zip(logits.tolist(), cases, strict=False)]
    expected.append(logits[-1].tolist())
    kernels.edit_logits(logits, rows, positions, tables)
    torch.testing.assert_close(logits.cpu(), torch.tensor(expected))
