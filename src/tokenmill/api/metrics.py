"""The engine's figures under vLLM's metric names."""

from dataclasses import dataclass
from typing import get_args

from tokenmill.core.errors import Cause
from tokenmill.core.messages import Stats


@dataclass(frozen=True)
class Metric:
    name: str
    labels: dict[str, str]
    value: float


class Counter(Metric):
    """A total since the engine started."""


class Gauge(Metric):
    """A level, as of the engine's last report."""


@dataclass(frozen=True)
class Vector:
    """A total for each position."""

    name: str
    labels: dict[str, str]
    values: list[int]


def draft_totals(stats: Stats) -> dict[str, tuple[int, str]]:
    return {
        "spec_decode_num_drafts": (stats.num_draft_runs, "Runs of drafts that were verified."),
        "spec_decode_num_draft_tokens": (stats.num_draft_tokens, "Tokens drafted."),
        "spec_decode_num_accepted_tokens": (sum(stats.num_accepted_at), "Drafted tokens that were accepted."),
    }


def peer_totals(stats: Stats, block_size: int) -> dict[str, tuple[int, str]]:
    return {
        "external_prefix_cache_queries": (stats.num_blocks_asked * block_size, "Tokens asked of KV producers."),
        "external_prefix_cache_hits": (stats.num_blocks_received * block_size, "Tokens received from KV producers."),
    }


def restarts_by_cause(stats: Stats) -> dict[str, int]:
    return dict(zip(get_args(Cause), stats.num_restarts, strict=True))


def to_metrics(stats: Stats, block_size: int, model_name: str) -> list[Metric | Vector]:
    labels = {"model_name": model_name, "engine": "0"}
    metrics: list[Metric | Vector] = [
        Gauge("vllm:num_requests_running", labels, stats.num_running),
        Gauge("vllm:num_requests_waiting", labels, stats.num_waiting),
        Gauge("vllm:kv_cache_usage_perc", labels, stats.cache_usage),
        Counter("vllm:num_preemptions", labels, stats.num_preemptions),
        Counter("vllm:prompt_tokens", labels, stats.num_prompt_tokens),
        Counter("vllm:generation_tokens", labels, stats.num_generated_tokens),
        Counter("vllm:prefix_cache_queries", labels, stats.num_prompt_tokens),
        Counter("vllm:prefix_cache_hits", labels, stats.num_cached_tokens),
    ]
    metrics += [Counter(f"vllm:{name}", labels, value) for name, (value, _) in peer_totals(stats, block_size).items()]
    restarts = restarts_by_cause(stats).items()
    metrics += [Counter("tokenmill:engine_restarts", labels | {"cause": cause}, count) for cause, count in restarts]
    if stats.num_accepted_at:
        metrics += [Counter(f"vllm:{name}", labels, value) for name, (value, _) in draft_totals(stats).items()]
        metrics.append(Vector("vllm:spec_decode_num_accepted_tokens_per_pos", labels, list(stats.num_accepted_at)))
    return metrics
