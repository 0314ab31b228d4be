"""Times an engine that this command starts."""

import argparse
import random
import statistics
import time
from pathlib import Path
from typing import Any

from tokenmill.api.llm import LLM
from tokenmill.cli import shared
from tokenmill.cli.bench.workload import Workload
from tokenmill.core import checks
from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.core.sampling_params import SamplingParams


def measure(args: argparse.Namespace) -> dict[str, Any]:
    workload = Workload.from_cli_args(args)
    num_iters = checks.integer("--num-iters", 3 if args.num_iters is None else args.num_iters, 1)
    args.skip_tokenizer_init = True
    args.seed = args.seed or 0
    if args.profile:
        _check_profile(args)
        args.engine_in_process = True
    began = time.perf_counter()
    llm = shared.start_llm(args)
    start_s = time.perf_counter() - began
    info = llm.frontend.info
    longest = workload.max_request_len
    if longest > info.max_model_len:
        raise InvalidRequestError(f"Requests reach {longest} tokens, past the context of {info.max_model_len}.")

    token_rng = random.Random(args.seed)
    _timed_run(llm, workload, token_rng)  # warms up
    runs = [_timed_run(llm, workload, token_rng) for _ in range(num_iters)]
    if args.profile:
        _trace(llm, workload, token_rng, args.profile)
    figures: dict[str, Any] = {"device": info.device_name, "dtype": info.dtype, "start_s": round(start_s, 1)}
    for name in runs[0]:
        median = statistics.median(run[name] for run in runs)
        figures[name] = round(median, 3)
    return figures


def _check_profile(args: argparse.Namespace) -> None:
    if args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size > 1:
        raise ConfigError("--profile sees only this process, so it needs all parallel sizes to be 1.")
    if not args.profile.parent.is_dir() or args.profile.is_dir():
        raise ConfigError(f"--profile must name a file in a folder that exists, not {args.profile}.")


def _trace(llm: LLM, workload: Workload, token_rng: random.Random, path: Path) -> None:
    import torch

    every_thread = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=every_thread, acc_events=True) as profile:
        _timed_run(llm, workload, token_rng)
    profile.export_chrome_trace(str(path))


def _timed_run(llm: LLM, workload: Workload, token_rng: random.Random) -> dict[str, float]:
    """Every run has the same lengths and fresh tokens, so that none finds another's prompts in the cache."""
    requests = workload.draw(range(llm.frontend.info.vocab_size), token_rng)
    prompts = [request.prompt for request in requests]
    params = [
        SamplingParams(max_tokens=request.output_len, temperature=workload.temperature, ignore_eos=True)
        for request in requests
    ]
    began = time.time()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.time() - began

    first_token_s = []
    next_token_s = []
    num_generated = 0
    for result in results:
        if result.error:
            raise result.error
        times = result.metrics
        count = len(result.outputs[0].token_ids)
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
