"""Checks that the host's processor time grows in proportion to the number of requests and tokens."""

import random
import time
from pathlib import Path
from typing import Any

import torch

from soaking.setup import byte_tokenizer, make_model
from tokenmill import LLM, SamplingParams
from tokenmill.kernels.interface import Kernels

MAX_COST_RATIO = 13  # for ten times the work


def scale(folder: Path) -> list[str]:
    """Attention is counted apart: it reads the whole context for each token, and on a GPU it is not the host's work."""
    torch.set_num_threads(1)  # threads that spin while they wait would count as work
    attend = Kernels.attend
    attention_s = 0.0

    def timed_attend(*arguments: Any) -> torch.Tensor:
        nonlocal attention_s
        began = time.thread_time()
        result = attend(*arguments)
        attention_s += time.thread_time() - began
        return result

    Kernels.attend = staticmethod(timed_attend)
    make_model(folder, byte_tokenizer())
    llm = LLM(folder, device="cpu", max_model_len=8192, max_num_seqs=64, num_gpu_blocks_override=2048)
    rng = random.Random(0)

    def host_s(num_requests: int, num_tokens: int) -> float:
        nonlocal attention_s
        prompts = [rng.randbytes(4).hex() for _ in range(num_requests)]
        params = SamplingParams(max_tokens=num_tokens, ignore_eos=True, logprobs=1, stop=["never written"])
        attention_s = 0.0
        began = time.process_time()
        results = llm.generate(prompts, params, use_tqdm=False)
        total_s = time.process_time() - began
        assert sum(len(result.outputs[0].token_ids) for result in results) == num_requests * num_tokens
        print(f"{num_requests:6} requests of {num_tokens:4} tokens: {total_s:5.2f} s, {attention_s:5.2f} in attention")
        return total_s - attention_s

    host_s(200, 2)  # warms up
    faults = []
    for name, small, large in (("requests", (2000, 2), (20000, 2)), ("output length", (2, 400), (2, 4000))):
        # A small run on each side of the large one evens out changes in the machine's load.
        before_s = host_s(*small)
        large_s = host_s(*large)
        after_s = host_s(*small)
        ratio = large_s / ((before_s + after_s) / 2)
        line = f"Ten times the {name}: {ratio:.1f} times the host's CPU time."
        print(line, flush=True)
        if ratio > MAX_COST_RATIO:
            faults.append(line)
    return faults
