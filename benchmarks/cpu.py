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

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from tokenmill import LLM, SamplingParams

Requests = list[tuple[list[int], int]]  # a prompt, and how many tokens to generate
NUM_RUNS = 3


def draw_requests(count: int, tokens: random.Random) -> Requests:
    sizes = random.Random(0)
    lengths = [(128, 128)] if count == 1 else [(sizes.randint(16, 256), sizes.randint(16, 128)) for _ in range(count)]
    return [(tokens.choices(range(100, 20000), k=prompt), output) for prompt, output in lengths]


def run_tokenmill(llm: LLM, requests: Requests) -> None:
    params = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for _, count in requests]
    llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)


def run_transformers(model: PreTrainedModel, requests: Requests) -> None:
    """One left-padded batch, which runs until its longest reply is done."""
    width, count = max(len(prompt) for prompt, _ in requests), max(count for _, count in requests)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in requests])
    model.generate(ids, attention_mask=ids != 0, max_new_tokens=count, do_sample=False, eos_token_id=[], pad_token_id=0)


def tokens_per_s(run: Callable[[Requests], None], count: int) -> float:
    tokens, rates = random.Random(count), []
    run([(prompt[:8], 4) for prompt, _ in draw_requests(count, tokens)])
    for _ in range(NUM_RUNS):
        requests, began = draw_requests(count, tokens), time.perf_counter()
        run(requests)
        rates.append(sum(count for _, count in requests) / (time.perf_counter() - began))
    return statistics.median(rates)


def interrupt_s(llm: LLM) -> float:
    requests, delay_s = draw_requests(3549, random.Random(0)), 3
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
