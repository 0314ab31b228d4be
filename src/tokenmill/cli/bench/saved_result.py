"""The file of `bench serve --save-result`. It has vLLM's keys, which docs/measuring.md lists: none may change."""

import argparse
import itertools
import json
import math
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.cli import shared
from tokenmill.cli.bench.figures import LATENCIES, Selection, samples_ms
from tokenmill.cli.bench.flags import read_pairs
from tokenmill.cli.bench.stream import Reply
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import expand_home

_NEED_SAVING = {"save_detailed": False, "result_dir": None, "result_filename": None, "metadata": None, "label": None}


class ResultFile:
    """Made before the run, so that a mistake in its flags does not cost a measurement."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._is_wanted = args.save_result or args.append_result
        self._metadata = read_pairs("--metadata", args.metadata)
        self._folder = expand_home(args.result_dir or ".")
        if self._is_wanted:
            self._prepare_folder()
        else:
            shared.refuse_flags(args, _NEED_SAVING, "a run without --save-result")

    def _prepare_folder(self) -> None:
        path = self._path("model", "date")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"The result's folder cannot be made ({error}). Set --result-dir.") from None
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"{path} cannot be written. Set --result-dir or --result-filename.")

    def save(self, model: str, replies: list[Reply], run_s: float, selection: Selection) -> None:
        if not self._is_wanted:
            return
        args = self._args
        model = args.model or args.model_name or model
        date = time.strftime("%Y%m%d-%H%M%S")
        result = self._settings(model, date, len(replies)) | measurements(replies, run_s, selection)
        if args.save_detailed:
            result |= details(replies)
        path = self._path(model, date)
        try:
            with path.open("a" if args.append_result else "w", encoding="utf-8") as file:
                separator = "\n" if file.tell() else ""  # vLLM, too, ends its last line without one
                file.write(separator + json.dumps(result))
        except OSError as error:
            raise ConfigError(f"The result could not be saved: {error}") from None

    def _path(self, model: str, date: str) -> Path:
        args = self._args
        if args.result_filename:
            return self._folder / expand_home(args.result_filename)
        parts = [args.label or args.backend, f"{args.request_rate}qps"]
        if args.max_concurrency is not None:
            parts.append(f"concurrency{args.max_concurrency}")
        parts += [Path(model).name, f"{date}.json"]
        return self._folder / "-".join(parts)

    def _settings(self, model: str, date: str, num_prompts: int) -> dict[str, Any]:
        args = self._args
        return {
            "date": date,
            "endpoint_type": args.backend,
            "backend": args.backend,
            "label": args.label,
            "model_id": model,
            "tokenizer_id": args.tokenizer or model,
            "num_prompts": num_prompts,
            **self._metadata,
            "request_rate": _json_number(args.request_rate),
            "burstiness": _json_number(args.burstiness),
            "max_concurrency": args.max_concurrency,
        }


def _json_number(value: float) -> float | str:
    return "inf" if value == math.inf else value


def measurements(replies: list[Reply], run_s: float, selection: Selection) -> dict[str, Any]:
    """As in vLLM, a figure with no samples is 0."""
    done = [reply for reply in replies if not reply.error]
    num_input = sum(reply.num_input_tokens for reply in done)
    num_output = sum(reply.num_output_tokens for reply in done)
    result: dict[str, Any] = {
        "duration": run_s,
        "completed": len(done),
        "failed": len(replies) - len(done),
        "total_input_tokens": num_input,
        "total_output_tokens": num_output,
        "request_throughput": len(done) / run_s,
        "request_goodput": selection.goodput(done, run_s),
        "output_throughput": num_output / run_s,
        "total_token_throughput": (num_input + num_output) / run_s,
        "max_output_tokens_per_s": _most_tokens_in_a_second(done),
        "max_concurrent_requests": _most_requests_at_once(done),
        "rtfx": 0.0,  # seconds of audio per second
        "latencies": [_seconds("e2el", reply) for reply in replies],
        "queue_times": [reply.queued_s for reply in replies],
    }
    for latency in selection.latencies:
        samples = samples_ms(latency, done) or [0.0]
        result[f"mean_{latency}_ms"] = float(np.mean(samples))
        result[f"median_{latency}_ms"] = float(np.median(samples))
        result[f"std_{latency}_ms"] = float(np.std(samples))
        for percent in selection.percentiles:
            result[f"p{percent:g}_{latency}_ms"] = float(np.percentile(samples, percent))
    return result


def details(replies: list[Reply]) -> dict[str, Any]:
    return {
        "input_lens": [reply.num_input_tokens for reply in replies],
        "output_lens": [0 if reply.error else reply.num_output_tokens for reply in replies],
        "ttfts": [_seconds("ttft", reply) for reply in replies],
        "itls": [LATENCIES["itl"].measure(reply) for reply in replies],
        "start_times": [reply.sent_at for reply in replies],
        "generated_texts": ["".join(reply.texts) for reply in replies],
        "errors": [reply.error or "" for reply in replies],
    }


def _seconds(latency: str, reply: Reply) -> float:
    return 0.0 if reply.error else LATENCIES[latency].measure(reply)[0]


def _most_tokens_in_a_second(done: list[Reply]) -> float:
    began = min((reply.sent_at for reply in done), default=0)
    by_second: defaultdict[int, float] = defaultdict(float)
    for reply in done:
        tokens_per_chunk = reply.num_output_tokens / len(reply.chunk_times)  # only the total is known
        for chunk_time in reply.chunk_times:
            by_second[int(chunk_time - began)] += tokens_per_chunk
    return max(by_second.values(), default=0.0)


def _most_requests_at_once(done: list[Reply]) -> int:
    starts = [(reply.sent_at, 1) for reply in done]
    ends = [(reply.chunk_times[-1], -1) for reply in done]
    changes = [change for _, change in sorted(starts + ends)]
    return max(itertools.accumulate(changes), default=0)
