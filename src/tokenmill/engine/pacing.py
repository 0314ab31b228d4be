"""How many prompt tokens a step takes while other requests decode.

A decoding step waits for the weights, and leaves the tensor cores idle. So a few hundred prompt tokens cost it little,
while a whole prompt would stop every stream. The more prompts wait, and the fewer streams, the larger the step.
"""

import math

from tokenmill.engine.request import Request

_MANY_STREAMS = 16
_MAX_CHUNKS = 16  # of one prompt, so that a long one's first token does not come much later


def prompt_budget(full_step_tokens: int, running: list[Request], num_waiting: int, num_drafts: int) -> int | None:
    """A step of `full_step_tokens` keeps both memory and tensor cores busy. None means that there is no limit."""
    counts = [request.num_runnable() for request in running]
    prompts = [request for request, count in zip(running, counts, strict=True) if count > 1]
    num_streams = counts.count(1)
    if not num_streams:
        return None
    share = full_step_tokens * max(len(prompts) + num_waiting, 1) * max(_MANY_STREAMS / num_streams, 1)
    longest = max((len(request.token_ids) - request.num_cached_tokens for request in prompts), default=0)
    decoded = num_streams * (1 + num_drafts)
    step_tokens = max(share, decoded + full_step_tokens // 2, longest / _MAX_CHUNKS)
    quarter = math.ceil(full_step_tokens / 4)  # the sizes of graphs, and of the products' tiles, divide it
    return math.ceil(step_tokens / quarter) * quarter - decoded
