"""Compare tokenmill with transformers' generate on this CPU, and time it on busy cores and after Ctrl+C.

python benchmarks/cpu.py [MODEL] [--dtype DTYPE] [--runs N] [--cases transformers busy interrupt]
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from tokenmill import LLM, SamplingParams

CASES = ("transformers", "busy", "interrupt")
COMPARED_COUNTS = (1, 64)
BUSY_COUNTS = (1, 16)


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


def tokens_per_s(run: Callable[[list[Request]], None], count: int, num_runs: int) -> float:
    token_rng = random.Random()  # no prompt may be in the prefix cache
    warm_up = [Request(prompt=request.prompt[:8], output_len=4) for request in draw_requests(count, token_rng)]
    run(warm_up)
    rates = []
    for _ in range(num_runs):
        requests = draw_requests(count, token_rng)
        began = time.perf_counter()
        run(requests)
        elapsed_s = time.perf_counter() - began
        rates.append(sum(request.output_len for request in requests) / elapsed_s)
    return statistics.median(rates)


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """Keep one other process computing on each core."""
    with contextlib.ExitStack() as cleanup:
        for core in os.sched_getaffinity(0):
            process = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            cleanup.callback(process.kill)
            os.sched_setaffinity(process.pid, {core})
        yield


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()

    llm = LLM(args.model, device="cpu", dtype=args.dtype)
    dtype = llm.frontend.info.dtype
    measure = partial(tokens_per_s, partial(run_tokenmill, llm), num_runs=args.runs)
    ours = {count: measure(count) for count in COMPARED_COUNTS if "transformers" in args.cases}
    if "busy" in args.cases:
        for count in BUSY_COUNTS:
            idle = ours.get(count) or measure(count)
            with busy_cores():
                busy = measure(count)
            print(f"{count} in {dtype}: busy cores {busy:.1f}, idle cores {idle:.1f} tokens/s ({busy / idle:.2f}x)")
    if "interrupt" in args.cases:
        print(f"Ctrl+C returned after {interrupt_s(llm):.3f} s")
    llm.llm_engine.shutdown()  # beside its threads, those of transformers would sleep after every operation

    if "transformers" in args.cases:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        for count, rate in ours.items():
            theirs = tokens_per_s(partial(run_transformers, model), count, args.runs)
            print(
                f"{count} in {dtype}: tokenmill {rate:.1f}, transformers {theirs:.1f} tokens/s ({rate / theirs:.2f}x)"
            )


if __name__ == "__main__":
    main()
