"""Prometheus metrics under vLLM's names, current and old, and the periodic line in the log."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tokenmill.api.metrics import draft_totals, peer_totals, restarts_by_cause
from tokenmill.core.adapters import LoRARequest
from tokenmill.core.log import logger
from tokenmill.core.messages import Report, Stats
from tokenmill.frontend.frontend import Frontend
from tokenmill.frontend.request import Request

_LABELS = ("model_name", "engine")
# vLLM's bucket edges are among these, so that alerts which name one keep working.
_TOKEN_S = (
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.02, 0.025, 0.04, 0.05, 0.06, 0.075, 0.08, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4,
    0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
_REQUEST_S = (0.03, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": (_TOKEN_S, "From a request's arrival to its first token."),
    "inter_token_latency_seconds": (_TOKEN_S, "Between two outputs of a sequence."),
    "time_per_output_token_seconds": (_TOKEN_S, "The old name of inter_token_latency_seconds."),
    "request_time_per_output_token_seconds": (_TOKEN_S, "A request's mean time per token after the first."),
    "e2e_request_latency_seconds": (_REQUEST_S, "From a request's arrival to its end."),
    "request_queue_time_seconds": (_REQUEST_S, "From a request's arrival to its first step."),
    "request_inference_time_seconds": (_REQUEST_S, "From a request's first step to its last token."),
    "request_prefill_time_seconds": (_REQUEST_S, "From a request's first step to its first token."),
    "request_decode_time_seconds": (_REQUEST_S, "From a request's first token to its last."),
    "request_prompt_tokens": (_COUNTS, "Tokens in a prompt."),
    "request_generation_tokens": (_COUNTS, "Tokens in an output."),
    "request_max_num_generation_tokens": (_COUNTS, "Tokens in a request's longest output."),
    "request_params_n": (_COUNTS[:8], "A request's n."),
    "request_params_best_of": (_COUNTS[:8], "A request's best_of."),
    "request_params_max_tokens": (_COUNTS, "A request's max_tokens."),
    "iteration_tokens_total": ((1, *(2**power for power in range(3, 15))), "Tokens admitted or generated in a step."),
}


class Metrics:
    """Observes a frontend. Totals and levels are read from the engine's last report when they are scraped."""

    def __init__(self, frontend: Frontend, model_name: str) -> None:
        self._frontend, self._labels = frontend, (model_name, "0")
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._histograms = {
            name: Histogram(f"vllm:{name}", text, _LABELS, buckets=edges, registry=self.registry).labels(*self._labels)
            for name, (edges, text) in _HISTOGRAMS.items()
        }
        ends = Counter(
            "vllm:request_success", "Ended sequences.", [*_LABELS, "finished_reason"], registry=self.registry
        )
        self._ends = {reason: ends.labels(*self._labels, reason) for reason in ("stop", "length", "abort", "error")}
        self._last_reported = self._last_logged = Stats()
        self._logged_at, self._rates = time.monotonic(), (0.0, 0.0)
        self.registry.register(self)
        frontend.observer = self

    def on_report(self, report: Report, token_gaps_s: list[float]) -> None:
        now, before, self._last_reported = report.stats, self._last_reported, report.stats
        num_prompt = now.num_prompt_tokens - now.num_cached_tokens - before.num_prompt_tokens + before.num_cached_tokens
        if num_tokens := num_prompt + now.num_generated_tokens - before.num_generated_tokens:
            self._histograms["iteration_tokens_total"].observe(num_tokens)
        for name in ("inter_token_latency_seconds", "time_per_output_token_seconds"):
            for gap_s in token_gaps_s:
                self._histograms[name].observe(gap_s)

    def on_first_token(self, request: Request) -> None:
        times = request.metrics
        self._histograms["time_to_first_token_seconds"].observe((times.first_token_time or 0) - times.arrival_time)

    def on_close(self, request: Request) -> None:
        times, params = request.metrics, request.params
        longest = max(len(sample.token_ids) for sample in request.samples.values())
        for sample in request.samples.values():
            self._ends[sample.finish_reason or "abort"].inc()
            self._histograms["request_generation_tokens"].observe(len(sample.token_ids))
        values = {
            "request_prompt_tokens": len(request.prompt_token_ids),
            "request_max_num_generation_tokens": longest,
            "request_params_n": params.n,
            "request_params_best_of": max(params.n, params.best_of or 1),
            "request_params_max_tokens": params.max_tokens,
            "e2e_request_latency_seconds": (times.finished_time or 0) - times.arrival_time,
            "request_queue_time_seconds": times.time_in_queue,
        }
        if times.first_scheduled_time and times.first_token_time and times.last_token_time:
            decode_s = times.last_token_time - times.first_token_time
            values["request_prefill_time_seconds"] = times.first_token_time - times.first_scheduled_time
            values["request_inference_time_seconds"] = times.last_token_time - times.first_scheduled_time
            values["request_decode_time_seconds"] = decode_s
            values["request_time_per_output_token_seconds"] = decode_s / (longest - 1) if longest > 1 else None
        for name, value in values.items():
            if value is not None:
                self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        stats, info = self._frontend.stats, self._frontend.info
        gauges = {
            "num_requests_running": (stats.num_running, "Sequences that are running."),
            "num_requests_waiting": (stats.num_waiting, "Sequences that are waiting."),
            "kv_cache_usage_perc": (stats.cache_usage, "The share of the KV cache in use, from 0 to 1."),
            "gpu_cache_usage_perc": (stats.cache_usage, "The old name of kv_cache_usage_perc."),
            "cpu_cache_usage_perc": (0, "Always 0: preempted requests are recomputed, not swapped."),
            "num_requests_swapped": (0, "Always 0: preempted requests are recomputed, not swapped."),
            "gpu_prefix_cache_hit_rate": (_hit_rate(stats), "The share of prompt tokens found in the cache."),
            "avg_prompt_throughput_toks_per_s": (self._rates[0], "Over the last logging interval."),
            "avg_generation_throughput_toks_per_s": (self._rates[1], "Over the last logging interval."),
        }
        counters = {
            "prompt_tokens": (stats.num_prompt_tokens, "Prompt tokens admitted."),
            "prompt_tokens_cached": (stats.num_cached_tokens, "Prompt tokens found in the cache."),
            "generation_tokens": (stats.num_generated_tokens, "Tokens generated."),
            "num_preemptions": (stats.num_preemptions, "Times that a sequence gave up its blocks."),
            "prefix_cache_queries": (stats.num_prompt_tokens, "Tokens looked up in the prefix cache."),
            "prefix_cache_hits": (stats.num_cached_tokens, "Tokens found in the prefix cache."),
        }
        counters |= peer_totals(stats, info.capacity.block_size)
        if stats.num_accepted_at:
            counters |= draft_totals(stats)
            name, text = "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted drafts, by their place in a run."
            by_place = CounterMetricFamily(name, text, labels=[*_LABELS, "position"])
            for place, count in enumerate(stats.num_accepted_at):
                by_place.add_metric([*self._labels, str(place)], count)
            yield by_place
        restarts = CounterMetricFamily("tokenmill:engine_restarts", "Engines lost.", labels=[*_LABELS, "cause"])
        for cause, count in restarts_by_cause(stats).items():
            restarts.add_metric([*self._labels, cause], count)
        yield restarts
        for name, (value, text) in gauges.items():
            yield self._family(GaugeMetricFamily, name, text, value)
        for name, (value, text) in counters.items():
            yield self._family(CounterMetricFamily, name, text, value)
        yield self._family(
            GaugeMetricFamily, "engine_sleep_state", "The engine is always awake.", 1, sleep_state="awake"
        )
        yield self._family(
            GaugeMetricFamily, "cache_config_info", "The KV cache's settings, as labels.", 1,
            block_size=info.capacity.block_size, num_gpu_blocks=info.capacity.num_blocks,
            cache_dtype="fp8" if self._frontend.config.engine.kv_cache_dtype else "auto",
            enable_prefix_caching=self._frontend.config.shares_prefixes,
            gpu_memory_utilization=self._frontend.config.engine.gpu_memory_utilization,
        )  # fmt: skip
        if info.capacity.num_lora_slots:
            yield self._lora_info()

    def _lora_info(self) -> Metric:
        names: dict[bool, set[str]] = {True: set(), False: set()}
        for request in self._frontend.requests.values():
            if isinstance(request.lora_request, LoRARequest):
                names[request.metrics.first_token_time is not None].add(request.lora_request.name)
        return self._family(
            GaugeMetricFamily, "lora_requests_info", "The time; labels name the adapters in use.", time.time(),
            max_lora=self._frontend.info.capacity.num_lora_slots, running_lora_adapters=",".join(sorted(names[True])),
            waiting_lora_adapters=",".join(sorted(names[False])),
        )  # fmt: skip

    def close_interval(self, logs: bool) -> None:
        """Work out the token rates since the last call, and log them unless the engine was idle."""
        now, before, elapsed_s = self._frontend.stats, self._last_logged, time.monotonic() - self._logged_at
        self._last_logged, self._logged_at = now, time.monotonic()
        num_prompt = now.num_prompt_tokens - before.num_prompt_tokens
        self._rates = num_prompt / elapsed_s, (now.num_generated_tokens - before.num_generated_tokens) / elapsed_s
        if logs and (any(self._rates) or now.num_running):
            logger.info(
                "%.0f prompt and %.0f generated tokens/s; %d running, %d waiting; cache %.0f%% used, %.0f%% hits",
                *self._rates, now.num_running, now.num_waiting, 100 * now.cache_usage, 100 * _hit_rate(now),
            )  # fmt: skip

    def _family(self, kind: Any, name: str, text: str, value: float, **labels: object) -> Metric:
        family = kind(f"vllm:{name}", text, labels=[*_LABELS, *labels])
        family.add_metric([*self._labels, *map(str, labels.values())], value)
        return family


def _hit_rate(stats: Stats) -> float:
    return stats.num_cached_tokens / max(stats.num_prompt_tokens, 1)
