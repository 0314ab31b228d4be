"""The engine's figures under vLLM's metric names."""

from dataclasses import dataclass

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


def to_metrics(stats: Stats, model_name: str) -> list[Metric]:
    labels = {"model_name": model_name, "engine": "0"}
    return [
        Gauge("vllm:num_requests_running", labels, stats.num_running),
        Gauge("vllm:num_requests_waiting", labels, stats.num_waiting),
        Gauge("vllm:kv_cache_usage_perc", labels, stats.cache_usage),
        Counter("vllm:num_preemptions", labels, stats.num_preemptions),
        Counter("vllm:prompt_tokens", labels, stats.num_prompt_tokens),
        Counter("vllm:generation_tokens", labels, stats.num_generated_tokens),
        Counter("vllm:prefix_cache_queries", labels, stats.num_prompt_tokens),
        Counter("vllm:prefix_cache_hits", labels, stats.num_cached_tokens),
    ]
