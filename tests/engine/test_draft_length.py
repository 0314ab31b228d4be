"""The draft length, against a device whose clock is a formula."""

import random

import pytest

from tokenmill.core.config import Drafting
from tokenmill.core.step import Step
from tokenmill.engine.draft_length import DraftLength


def speed_up(policy, num_requests, acceptance, cost_per_draft, num_steps=600):
    """Return the throughput over that of plain steps, with noisy times and a context that grows."""
    rng, tokens, seconds = random.Random(0), 0, 0.0
    for index in range(num_steps):
        length, items = policy.choose(num_requests, num_requests), list(range(num_requests))
        step = Step(items, [1 + length] * num_requests, drafting=items if length else [], num_drafts=length)
        accepted = [next((n for n in range(length) if rng.random() > acceptance), length) for _ in step.drafting]
        cost = 1 + length * cost_per_draft
        policy.observe(step, cost * (1 + index / 200) * rng.uniform(0.95, 1.05), accepted)
        tokens, seconds = tokens + 1 + sum(accepted) / num_requests, seconds + cost
    return tokens / seconds


def make_policy():
    return DraftLength(Drafting(max_drafts=5, max_draws=1024, max_length=9999, upkeep=0, adapts=True))


@pytest.mark.parametrize("num_requests", [1, 16, 128])
@pytest.mark.parametrize("acceptance", [0, 0.4, 0.9])
@pytest.mark.parametrize("cost_per_draft", [0.03, 0.3, 1.0])
def test_it_comes_close_to_the_best_fixed_length(num_requests, acceptance, cost_per_draft):
    best = max(sum(acceptance**n for n in range(k + 1)) / (1 + k * cost_per_draft) for k in range(6))
    policy = make_policy()
    assert speed_up(policy, num_requests, acceptance, cost_per_draft) > 0.9 * best, "while it learns the device"
    assert speed_up(policy, num_requests, acceptance, cost_per_draft) > max(0.9 * best, 0.96)


def test_it_stops_and_starts_again():
    policy = make_policy()
    speed_up(policy, 64, 0.0, 0.3)
    assert sum(policy.choose(64, 64) == 0 and policy.lets_drafter_rest for _ in range(100)) > 70
    assert speed_up(policy, 1, 0.9, 0.03, num_steps=100) > 3
