"""Turns the replies of `bench serve` into the figures that it prints."""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from tokenmill.cli.bench.stream import Reply
from tokenmill.core import checks


def _first_token(reply: Reply) -> list[float]:
    return [reply.chunk_times[0] - reply.sent_at]


def _per_output_token(reply: Reply) -> list[float]:
    if reply.num_output_tokens < 2:
        return []
    return [(reply.chunk_times[-1] - reply.chunk_times[0]) / (reply.num_output_tokens - 1)]


def _between_chunks(reply: Reply) -> list[float]:
    """The pauses that a reader sees. They exceed the time per token when chunks carry several tokens."""
    return [later - earlier for earlier, later in itertools.pairwise(reply.chunk_times)]


def _end_to_end(reply: Reply) -> list[float]:
    return [reply.chunk_times[-1] - reply.sent_at]


class _Latency(NamedTuple):
    printed_name: str
    measure: Callable[[Reply], list[float]]  # one successful reply's samples, in seconds


# By vLLM's names, which the flags and the saved result use.
LATENCIES = {
    "ttft": _Latency("time_to_first_token", _first_token),
    "tpot": _Latency("time_per_output_token", _per_output_token),
    "itl": _Latency("inter_token_latency", _between_chunks),
    "e2el": _Latency("end_to_end_latency", _end_to_end),
    "client_queue_time": _Latency("client_queue_time", lambda reply: [reply.queued_s]),
}


@dataclass(frozen=True)
class Selection:
    """Which figures to report."""

    latencies: tuple[str, ...] = ("ttft", "tpot", "itl", "e2el")
    percentiles: tuple[float, ...] = (99,)
    limits_ms: dict[str, float] = field(default_factory=dict)  # a request within all of them counts as goodput

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        latencies = cls.latencies
        if args.percentile_metrics is not None:
            latencies = tuple(name.strip() for name in args.percentile_metrics.split(","))
        if not set(latencies) <= set(LATENCIES):
            raise checks.refuse("--percentile-metrics", f"some of {','.join(LATENCIES)}", args.percentile_metrics)
        percentiles = [_number("--metric-percentiles", text, 100) for text in args.metric_percentiles.split(",")]
        limits_ms = {}
        for limit in args.goodput or []:
            name, _, value = limit.partition(":")
            if name not in ("ttft", "tpot", "e2el"):
                raise checks.refuse("--goodput", "ttft, tpot or e2el with milliseconds, as in ttft:500", limit)
            limits_ms[name] = _number(f"--goodput {name}", value, np.inf)
        return cls(latencies, tuple(percentiles), limits_ms)

    def goodput(self, done: list[Reply], run_s: float) -> float | None:
        if not self.limits_ms:
            return None
        return sum(map(self._is_within_limits, done)) / run_s

    def _is_within_limits(self, reply: Reply) -> bool:
        return all(sample <= limit for name, limit in self.limits_ms.items() for sample in samples_ms(name, [reply]))


def _number(flag: str, text: str, high: float) -> float:
    try:
        value = float(text)
    except ValueError:
        raise checks.refuse(flag, "a number", text) from None
    return checks.number(flag, value, 0, high)


def samples_ms(latency: str, done: list[Reply]) -> list[float]:
    measure = LATENCIES[latency].measure
    return [sample_s * 1000 for reply in done for sample_s in measure(reply)]


def summarize(replies: list[Reply], run_s: float, selection: Selection) -> dict[str, Any]:
    """Count only the requests that succeeded. A figure with no samples is None."""
    errors = [reply.error for reply in replies if reply.error]
    done = [reply for reply in replies if not reply.error]
    num_input = sum(reply.num_input_tokens for reply in done)
    num_output = sum(reply.num_output_tokens for reply in done)
    figures: dict[str, Any] = {
        "num_completed": len(done),
        "num_failed": len(errors),
        "first_error": errors[0] if errors else None,
        "num_input_tokens": num_input,
        "num_output_tokens": num_output,
        "run_s": run_s,
        "requests_per_s": len(done) / run_s,
        "output_tokens_per_s": num_output / run_s,
        "total_tokens_per_s": (num_input + num_output) / run_s,
    }
    if selection.limits_ms:
        figures["good_requests_per_s"] = selection.goodput(done, run_s)
    for latency in selection.latencies:
        name = LATENCIES[latency].printed_name
        samples = samples_ms(latency, done)
        figures[f"{name}_ms"] = _percentile(samples, 50)
        for percent in selection.percentiles:
            figures[f"{name}_p{percent:g}_ms"] = _percentile(samples, percent)
    num_chunks = sum(len(reply.chunk_times) for reply in done)
    figures["tokens_per_chunk"] = num_output / num_chunks if done else None
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}


def _percentile(samples: list[float], percent: float) -> float | None:
    return float(np.percentile(samples, percent)) if samples else None
