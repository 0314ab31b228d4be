"""Finds out whether the engine can compute, which its being alive does not show."""

import asyncio
import contextlib
import uuid

from tokenmill.core.messages import Pool
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.frontend.frontend import Frontend
from tokenmill.frontend.streams import Stream, Streams

_POLL_S = 0.05


async def wait_for_progress(streams: Streams) -> None:
    """Return once the engine has done some work.

    A busy engine shows that with the requests that it has, where a probe would wait behind them. Probes that come
    together therefore share one run too, and so cannot fill the queue.
    """
    frontend = streams.frontend
    before = _progress(frontend)
    while frontend.requests:
        await asyncio.sleep(_POLL_S)
        frontend.check_alive()
        if _progress(frontend) != before:
            return
    # It has a seed, so that it does not use up one of those that other requests would get.
    params = SamplingParams(max_tokens=1, top_k=1, seed=0, detokenize=False)
    pool = None if frontend.info.can_generate else Pool("first")
    request = frontend.preparer.prepare(uuid.uuid4().hex, {"prompt_token_ids": [0]}, params, pool=pool)
    request.is_probe = True
    with contextlib.closing(Stream(streams)) as stream:
        stream.submit([request])
        async for _ in stream.deltas():
            pass


def _progress(frontend: Frontend) -> int:
    """Prompts count as well, since embeddings generate nothing."""
    return frontend.stats.num_prompt_tokens + frontend.stats.num_generated_tokens
