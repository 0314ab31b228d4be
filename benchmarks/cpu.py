"""Compare tokenmill with transformers' generate on this CPU, and time how fast Ctrl+C returns.

python benchmarks/cpu.py [MODEL] [DTYPE]
"""

import os
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from tokenmill import LLM, SamplingParams

NUM_RUNS = 3


class Request(NamedTuple):
    prompt: list[int]
    output_len: int


def draw_requests(count: int, token_rng: random.Random) -> list[Request]:
    length_rng = random.Random(0)
    if count == 1:
        lengths = [(128, 128)]
    else:
        lengths = [(length_rng.randint(16, 256), length_rng.randint(16, 128)) for _ in range(count)]
    return [
        Request(prompt=token_rng.choices(range(100, 20000), k=prompt_len), output_len=output_len)
        for prompt_len, output_len in lengths
    ]


def run_tokenmill(llm: LLM, requests: list[Request]) -> None:
    params = [SamplingParams(temperature=0, max_tokens=request.output_len, ignore_eos=True) for request in requests]
    llm.generate([request.prompt for request in requests], params, use_tqdm=False)


def run_transformers(model: PreTrainedModel, requests: list[Request]) -> None:
    """One left-padded batch, which runs until its longest reply is done."""
    width = max(len(request.prompt) for request in requests)
    longest = max(request.output_len for request in requests)
    ids = torch.tensor([[0] * (width - len(request.prompt)) + request.prompt for request in requests])
    model.generate(
        ids, attention_mask=ids != 0, max_new_tokens=longest, do_sample=False, eos_token_id=[], pad_token_id=0
    )


def tokens_per_s(run: Callable[[list[Request]], None], count: int) -> float:
    token_rng = random.Random(count)
    warm_up = [Request(prompt=request.prompt[:8], output_len=4) for request in draw_requests(count, token_rng)]
    run(warm_up)
    rates = []
    for _ in range(NUM_RUNS):
        requests = draw_requests(count, token_rng)
        began = time.perf_counter()
        run(requests)
        elapsed_s = time.perf_counter() - began
        rates.append(sum(request.output_len for request in requests) / elapsed_s)
    return statistics.median(rates)


def interrupt_s(llm: LLM) -> float:
    requests = draw_requests(3549, random.Random(0))
    delay_s = 3
    threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGINT)).start()
    began = time.perf_counter()
    try:
        run_tokenmill(llm, requests)
    except KeyboardInterrupt:
        return time.perf_counter() - began - delay_s
    raise SystemExit("The call ended before it could be interrupted.")


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", dtype: str = "auto") -> None:
    llm = LLM(name, device="cpu", dtype=dtype)
    dtype = llm.frontend.info.dtype
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    for count in (1, 64):
        ours = tokens_per_s(lambda requests: run_tokenmill(llm, requests), count)
        theirs = tokens_per_s(lambda requests: run_transformers(model, requests), count)
        print(f"{count} in {dtype}: tokenmill {ours:.1f}, transformers {theirs:.1f} tokens/s ({ours / theirs:.2f}x)")
    print(f"Ctrl+C returned after {interrupt_s(llm):.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
