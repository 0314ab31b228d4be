"""The engine's figures under vLLM's metric names."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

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


class Total(NamedTuple):
    value: int
    description: str


def draft_totals(stats: Stats) -> dict[str, Total]:
    return {
        "spec_decode_num_drafts": Total(stats.num_draft_runs, "Runs of drafts that were verified."),
        "spec_decode_num_draft_tokens": Total(stats.num_draft_tokens, "Tokens drafted."),
        "spec_decode_num_verified_tokens": Total(sum(stats.num_verified_at), "Drafted tokens that were checked."),
        "spec_decode_num_accepted_tokens": Total(sum(stats.num_accepted_at), "Drafted tokens that were accepted."),
    }


def peer_totals(stats: Stats, block_size: int) -> dict[str, Total]:
    num_queried = stats.num_blocks_asked * block_size
    num_received = stats.num_blocks_received * block_size
    return {
        "external_prefix_cache_queries": Total(num_queried, "Tokens asked of KV producers."),
        "external_prefix_cache_hits": Total(num_received, "Tokens received from KV producers."),
    }


def prompt_tokens_by_source(stats: Stats) -> dict[str, int]:
    return {
        "local_compute": stats.num_prompt_tokens - stats.num_cached_tokens,
        "local_cache_hit": stats.num_cached_tokens - stats.num_peer_tokens,
        "external_kv_transfer": stats.num_peer_tokens,
    }


def cached_tokens_by_source(stats: Stats) -> dict[str, int]:
    num_on_device = stats.num_cached_tokens - stats.num_host_tokens - stats.num_peer_tokens
    return {"device": num_on_device, "host": stats.num_host_tokens, "p2p": stats.num_peer_tokens}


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
        Counter("vllm:corrupted_requests", labels, stats.num_corrupted),
        Counter("vllm:prefix_cache_queries", labels, stats.num_prompt_tokens),
        Counter("vllm:prefix_cache_hits", labels, stats.num_cached_tokens),
    ]
    for name, total in peer_totals(stats, block_size).items():
        metrics.append(Counter(f"vllm:{name}", labels, total.value))
    for source, count in prompt_tokens_by_source(stats).items():
        metrics.append(Counter("vllm:prompt_tokens_by_source", labels | {"source": source}, count))
    for source, count in cached_tokens_by_source(stats).items():
        metrics.append(Counter("vllm:prompt_tokens_cached_by_source", labels | {"source": source}, count))
    for cause, count in restarts_by_cause(stats).items():
        metrics.append(Counter("tokenmill:engine_restarts", labels | {"cause": cause}, count))
    if stats.num_accepted_at:
        for name, total in draft_totals(stats).items():
            metrics.append(Counter(f"vllm:{name}", labels, total.value))
        metrics.append(Vector("vllm:spec_decode_num_accepted_tokens_per_pos", labels, list(stats.num_accepted_at)))
        metrics.append(Vector("vllm:spec_decode_num_verified_tokens_per_pos", labels, list(stats.num_verified_at)))
    return metrics
