"""Measure offline throughput or latency on random prompts."""

import argparse
import json
import random
import statistics
import time
from pathlib import Path
from typing import Any

from tokenmill.api.llm import LLM
from tokenmill.cli import shared
from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.sampling_params import SamplingParams

USAGE = "tokenmill bench {throughput,latency} MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=["throughput", "latency"], help="many requests at once, or by default one")
    shared.add_model_arguments(parser)
    add = parser.add_argument_group("workload").add_argument
    add("--num-prompts", "--batch-size", type=int, metavar="N", help="per run (default: 256, or 1 for latency)")
    add("--input-len", type=int, default=512, metavar="N", help="tokens per prompt (default: 512)")
    add("--output-len", type=int, default=128, metavar="N", help="tokens per reply (default: 128)")
    add("--prefix-len", type=int, default=0, metavar="N", help="more tokens that all prompts start with (default: 0)")
    add("--random-range-ratio", type=float, default=0, metavar="R", help="lengths vary by this share (default: 0)")
    add("--temperature", type=float, default=0, metavar="T", help="(default: 0)")
    add("--num-iters", type=int, default=3, metavar="N", help="timed runs, after one that warms up (default: 3)")
    add("--output-json", type=Path, metavar="FILE", help="also write the figures here")


def run(args: argparse.Namespace) -> None:
    if args.num_prompts is None:
        args.num_prompts = 256 if args.kind == "throughput" else 1
    for name, low in (("num_prompts", 1), ("input_len", 1), ("output_len", 1), ("prefix_len", 0), ("num_iters", 1)):
        checks.integer(f"--{name.replace('_', '-')}", getattr(args, name), low)
    checks.number("--random-range-ratio", args.random_range_ratio, 0, 1)
    args.skip_tokenizer_init = True
    began = time.perf_counter()
    llm = shared.start_llm(args)
    info, start_s = llm.frontend.info, time.perf_counter() - began
    longest = args.prefix_len + round((args.input_len + args.output_len) * (1 + args.random_range_ratio))
    if longest > info.max_model_len:
        raise InvalidRequestError(f"Requests reach {longest} tokens, past the context of {info.max_model_len}.")

    tokens = random.Random(args.seed)
    runs = [_timed_run(llm, args, tokens) for _ in range(args.num_iters + 1)][1:]
    figures: dict[str, Any] = {"device": info.device_name, "dtype": info.dtype, "start_s": round(start_s, 1)}
    figures |= {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}
    for name, value in figures.items():
        print(f"{name:26}{value}")
    if args.output_json:
        try:
            args.output_json.write_text(json.dumps(figures, indent=2) + "\n")
        except OSError as error:
            raise InvalidRequestError(f"--output-json could not be written: {error}") from error


def _timed_run(llm: LLM, args: argparse.Namespace, tokens: random.Random) -> dict[str, float]:
    """Every run has the same lengths and fresh tokens, so that none finds another's prompts in the cache."""
    sizes, ratio, vocabulary = random.Random(0), args.random_range_ratio, range(llm.frontend.info.vocab_size)

    def vary(length: int) -> int:
        return max(1, int(length * sizes.uniform(1 - ratio, 1 + ratio)))

    prefix = tokens.choices(vocabulary, k=args.prefix_len)
    prompts = [prefix + tokens.choices(vocabulary, k=vary(args.input_len)) for _ in range(args.num_prompts)]
    params = [
        SamplingParams(max_tokens=vary(args.output_len), temperature=args.temperature, ignore_eos=True) for _ in prompts
    ]
    began = time.time()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.time() - began

    first_token_s, next_token_s, num_generated = [], [], 0
    for result in results:
        if result.error:
            raise result.error
        times, count = result.metrics, len(result.outputs[0].token_ids)
        assert times and times.first_token_time and times.last_token_time
        first_token_s.append(times.first_token_time - began)
        next_token_s.append((times.last_token_time - times.first_token_time) / max(count - 1, 1))
        num_generated += count
    return {
        "run_s": seconds,
        "requests_per_s": len(prompts) / seconds,
        "output_tokens_per_s": num_generated / seconds,
        "total_tokens_per_s": (num_generated + sum(map(len, prompts))) / seconds,
        "time_to_first_token_ms": statistics.median(first_token_s) * 1000,
        "time_per_output_token_ms": statistics.median(next_token_s) * 1000,
    }
