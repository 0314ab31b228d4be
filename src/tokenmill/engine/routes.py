"""Hands each request the experts that its tokens went to."""

import itertools

from tokenmill.core.step import CONTINUE, NO_TOKEN, SAMPLE, StepResult
from tokenmill.engine.plan import Plan


def share_out_routes(plan: Plan, result: StepResult) -> None:
    """Call this before the step's tokens are appended."""
    step = plan.step
    width = len(result.routes) // sum(step.counts)
    first_draws = step.first_draws()
    firsts = itertools.accumulate(step.counts, initial=0)
    for item, (request, first) in enumerate(zip(plan.requests, firsts, strict=False)):
        if request.routes is None or request.finished:
            continue
        draws = result.token_ids[first_draws[item] : first_draws[item + 1]]
        count = step.counts[item]
        position = step.starts[item]
        if step.actions[item] != CONTINUE:  # drafts in flight made the start uncertain, and its own may have failed
            count -= first_draws[item + 1] - first_draws[item]
            position = len(request.token_ids) - 1 - count
            count += sum(token > NO_TOKEN for token in draws) if step.actions[item] == SAMPLE else 0
        request.routes.add(position, result.routes[first * width : (first + count) * width], width)
