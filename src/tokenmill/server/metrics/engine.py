"""Prometheus metrics under vLLM's names, current and old, and the periodic line in the log."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tokenmill.api.metrics import (
    cached_tokens_by_source,
    draft_totals,
    peer_totals,
    prompt_tokens_by_source,
    restarts_by_cause,
)
from tokenmill.core.adapters import LoRARequest
from tokenmill.core.log import logger
from tokenmill.core.messages import FinishReason, Report, Stats
from tokenmill.frontend.frontend import Frontend
from tokenmill.frontend.request import Request
from tokenmill.server.intake import Intake
from tokenmill.server.metrics.histograms import make_histograms

_LOG_INTERVAL_S = 10
_LABELS = ("model_name", "engine")
_FETCH_STAGES = ("waiting_to_start", "in_progress", "completed_waiting")


class Metrics:
    """Observes a frontend. Totals and levels are read from the engine's last report when they are scraped."""

    def __init__(self, frontend: Frontend, intake: Intake, model_name: str) -> None:
        self._intake = intake
        self._frontend = frontend
        self._labels = (model_name, "0")
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._histograms = make_histograms(
            self.registry,
            labels=dict(zip(_LABELS, self._labels, strict=True)),
            custom_edges=frontend.config.histogram_buckets,
            times_blocks=frontend.config.engine.watching.residency_share > 0,
        )
        ends = Counter(
            "vllm:request_success", "Ended sequences.", [*_LABELS, "finished_reason"], registry=self.registry
        )
        self._ends = {reason: ends.labels(*self._labels, reason) for reason in get_args(FinishReason)}
        self._last_reported = Stats()
        self._last_logged = Stats()
        self._logged_at = time.monotonic()
        self._prompt_tokens_per_s = 0.0
        self._generated_tokens_per_s = 0.0
        self.registry.register(self)
        frontend.observer = self

    def on_report(self, report: Report, token_gaps_s: list[float]) -> None:
        num_tokens = _num_computed_tokens(report.stats) - _num_computed_tokens(self._last_reported)
        self._last_reported = report.stats
        if num_tokens:
            self._histograms["iteration_tokens_total"].observe(num_tokens)
        self._observe_all("inter_token_latency_seconds", token_gaps_s)
        self._observe_all("time_per_output_token_seconds", token_gaps_s)
        if report.notes:
            self._observe_all("kv_block_lifetime_seconds", report.notes.block_lifetimes_s)
            self._observe_all("kv_block_idle_before_evict_seconds", report.notes.block_idle_times_s)
            self._observe_all("kv_block_reuse_gap_seconds", report.notes.block_reuse_gaps_s)

    def on_first_token(self, request: Request) -> None:
        if request.is_probe:
            return
        times = request.metrics
        self._histograms["time_to_first_token_seconds"].observe((times.first_token_time or 0) - times.arrival_time)

    def on_close(self, request: Request) -> None:
        if request.is_probe:
            return
        times = request.metrics
        params = request.params
        longest = max(len(sample.token_ids) for sample in request.samples.values())
        for sample in request.samples.values():
            self._ends[sample.finish_reason or "abort"].inc()
            self._histograms["request_generation_tokens"].observe(len(sample.token_ids))
        values = {
            "request_prompt_tokens": len(request.prompt_token_ids),
            "request_max_num_generation_tokens": longest,
            "request_num_preemptions": request.num_preemptions,
            "request_params_n": params.n,
            "request_params_best_of": max(params.n, params.best_of or 1),
            "request_params_max_tokens": params.max_tokens,
            "e2e_request_latency_seconds": (times.finished_time or 0) - times.arrival_time,
            "request_queue_time_seconds": times.time_in_queue,
        }
        if times.first_scheduled_time and times.first_token_time and times.last_token_time:
            decode_s = times.last_token_time - times.first_token_time
            values["request_prefill_kv_computed_tokens"] = len(request.prompt_token_ids) - request.num_cached_tokens
            values["request_prefill_time_seconds"] = times.first_token_time - times.first_scheduled_time
            values["request_inference_time_seconds"] = times.last_token_time - times.first_scheduled_time
            values["request_decode_time_seconds"] = decode_s
            values["request_time_per_output_token_seconds"] = decode_s / (longest - 1) if longest > 1 else None
        for name, value in values.items():
            if value is not None:
                self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        stats = self._frontend.stats
        yield from self._gauges(stats)
        yield from self._waiting_gauges(stats)
        yield from self._counters(stats)
        yield from self._split_counters(stats)
        yield self._rejections()
        yield self._sleep_state()
        yield self._cache_info()
        if self._frontend.info.capacity.num_lora_slots:
            yield self._lora_info()

    @contextlib.asynccontextmanager
    async def measuring_rates(self, logs: bool) -> AsyncIterator[None]:
        async def close_intervals() -> None:
            while True:
                await asyncio.sleep(_LOG_INTERVAL_S)
                self._close_interval(logs)

        measuring = asyncio.create_task(close_intervals())
        try:
            yield
        finally:
            measuring.cancel()

    def _close_interval(self, logs: bool) -> None:
        """Work out the token rates since the last call, and log them unless the engine was idle."""
        stats = self._frontend.stats
        now = time.monotonic()
        elapsed_s = now - self._logged_at
        num_prompt = stats.num_prompt_tokens - self._last_logged.num_prompt_tokens
        num_generated = stats.num_generated_tokens - self._last_logged.num_generated_tokens
        self._prompt_tokens_per_s = num_prompt / elapsed_s
        self._generated_tokens_per_s = num_generated / elapsed_s
        self._last_logged = stats
        self._logged_at = now
        if logs and (num_prompt or num_generated or stats.num_running):
            logger.info(
                "%.0f prompt and %.0f generated tokens/s; %d running, %d waiting; cache %.0f%% used, %.0f%% hits",
                self._prompt_tokens_per_s,
                self._generated_tokens_per_s,
                stats.num_running,
                stats.num_waiting,
                100 * stats.cache_usage,
                100 * _hit_rate(stats),
            )

    def _observe_all(self, name: str, values: list[float]) -> None:
        for value in values:
            self._histograms[name].observe(value)

    def _gauges(self, stats: Stats) -> Iterator[Metric]:
        gauges = {
            "num_requests_running": (stats.num_running, "Sequences that are running."),
            "num_requests_waiting": (stats.num_waiting, "Sequences that are waiting."),
            "kv_cache_usage_perc": (stats.cache_usage, "The share of the KV cache in use, from 0 to 1."),
            "gpu_cache_usage_perc": (stats.cache_usage, "The old name of kv_cache_usage_perc."),
            "cpu_cache_usage_perc": (0, "Always 0: preempted requests are recomputed, not swapped."),
            "num_requests_swapped": (0, "Always 0: preempted requests are recomputed, not swapped."),
            "gpu_prefix_cache_hit_rate": (_hit_rate(stats), "The share of prompt tokens found in the cache."),
            "avg_prompt_throughput_toks_per_s": (self._prompt_tokens_per_s, "Over the last logging interval."),
            "avg_generation_throughput_toks_per_s": (self._generated_tokens_per_s, "Over the last logging interval."),
        }
        for name, (value, text) in gauges.items():
            yield self._gauge(name, text, value)

    def _waiting_gauges(self, stats: Stats) -> Iterator[Metric]:
        num_deferred = min(stats.num_deferred, stats.num_waiting)  # it counts the aborted until they have left
        by_reason = {"capacity": stats.num_waiting - num_deferred, "deferred": num_deferred}
        text = "Sequences that wait for room, or else for a grammar, an adapter's slot or a peer."
        yield self._split(GaugeMetricFamily, "vllm:num_requests_waiting_by_reason", text, "reason", by_reason)
        if self._frontend.config.engine.kv_transfer:
            by_stage = dict(zip(_FETCH_STAGES, stats.num_fetching, strict=True))
            text = "Waiting sequences whose prompt is asked of a KV producer."
            yield self._split(GaugeMetricFamily, "vllm:num_requests_kv_fetch_by_stage", text, "stage", by_stage)

    def _split_counters(self, stats: Stats) -> Iterator[Metric]:
        counters = [
            ("tokenmill:engine_restarts", "Engines lost.", "cause", restarts_by_cause(stats)),
            ("vllm:prompt_tokens_by_source", "Prompt tokens admitted.", "source", prompt_tokens_by_source(stats)),
            ("vllm:prompt_tokens_cached_by_source", "Prompt tokens found.", "source", cached_tokens_by_source(stats)),
        ]
        for kind, counts in (("accepted", stats.num_accepted_at), ("verified", stats.num_verified_at)):
            if counts:
                by_position = {str(position): count for position, count in enumerate(counts)}
                text = f"Drafts that were {kind}, by their place in a run."
                counters.append((f"vllm:spec_decode_num_{kind}_tokens_per_pos", text, "position", by_position))
        for counter in counters:
            yield self._split(CounterMetricFamily, *counter)

    def _sleep_state(self) -> Metric:
        status = self._frontend.status
        states = {
            "awake": not status.asleep,
            "weights_offloaded": bool(status.asleep) and not status.has_dropped_weights,
            "discard_all": status.has_dropped_weights,
        }
        by_state = {state: int(holds) for state, holds in states.items()}
        text = "1 for the state that the engine is in: awake, or asleep at level 1 or 2."
        return self._split(GaugeMetricFamily, "vllm:engine_sleep_state", text, "sleep_state", by_state)

    def _rejections(self) -> Metric:
        """They never reach an engine, so they lack that label. The reason is vLLM's name for the queue's limit."""
        text = "Requests that found the queue full."
        family = CounterMetricFamily("vllm:admission_rejections", text, labels=["model_name", "reason"])
        family.add_metric([self._labels[0], "max_num_queued_reqs"], self._intake.num_rejections)
        return family

    def _counters(self, stats: Stats) -> Iterator[Metric]:
        counters = {
            "prompt_tokens": (stats.num_prompt_tokens, "Prompt tokens admitted."),
            "prompt_tokens_cached": (stats.num_cached_tokens, "Prompt tokens found in the cache."),
            "generation_tokens": (stats.num_generated_tokens, "Tokens generated."),
            "num_preemptions": (stats.num_preemptions, "Times that a sequence gave up its blocks."),
            "corrupted_requests": (stats.num_corrupted, "Sequences that failed because the model gave NaN."),
            "prefix_cache_queries": (stats.num_prompt_tokens, "Tokens looked up in the prefix cache."),
            "prefix_cache_hits": (stats.num_cached_tokens, "Tokens found in the prefix cache."),
            "mm_cache_queries": (self._frontend.pictures.num_queries, "Images looked up among the processed ones."),
            "mm_cache_hits": (self._frontend.pictures.num_hits, "Images that were not decoded and processed again."),
        }
        counters |= peer_totals(stats, self._frontend.info.capacity.block_size)
        if stats.num_accepted_at:
            counters |= draft_totals(stats)
        for name, (value, text) in counters.items():
            family = CounterMetricFamily(f"vllm:{name}", text, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family

    def _cache_info(self) -> Metric:
        capacity = self._frontend.info.capacity
        config = self._frontend.config
        max_model_len = self._frontend.info.max_model_len
        # How many sequences of full length fit. Sliding windows make that more than the slots would suggest.
        concurrency = capacity.num_blocks / capacity.count_blocks(max_model_len)
        return self._gauge(
            "cache_config_info",
            "The KV cache's settings, as labels.",
            1,
            block_size=capacity.block_size,
            num_gpu_blocks=capacity.num_slots // capacity.block_size,
            kv_cache_size_tokens=round(concurrency * max_model_len),
            kv_cache_max_concurrency=round(concurrency, 2),
            cache_dtype="fp8" if config.engine.kv_cache_dtype else "auto",
            enable_prefix_caching=config.shares_prefixes,
            gpu_memory_utilization=config.engine.gpu_memory_utilization,
        )

    def _lora_info(self) -> Metric:
        running = set()
        waiting = set()
        for request in list(self._frontend.requests.values()):  # another thread may close one meanwhile
            if not isinstance(request.lora_request, LoRARequest):
                continue
            if request.metrics.first_token_time is None:
                waiting.add(request.lora_request.name)
            else:
                running.add(request.lora_request.name)
        return self._gauge(
            "lora_requests_info",
            "The time; labels name the adapters in use.",
            time.time(),
            max_lora=self._frontend.info.capacity.num_lora_slots,
            running_lora_adapters=",".join(sorted(running)),
            waiting_lora_adapters=",".join(sorted(waiting)),
        )

    def _gauge(self, name: str, text: str, value: float, **labels: object) -> Metric:
        family = GaugeMetricFamily(f"vllm:{name}", text, labels=[*_LABELS, *labels])
        family.add_metric([*self._labels, *map(str, labels.values())], value)
        return family

    def _split(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        full_name: str,
        text: str,
        label: str,
        counts: dict[str, int],
    ) -> Metric:
        family = kind(full_name, text, labels=[*_LABELS, label])
        for label_value, count in counts.items():
            family.add_metric([*self._labels, label_value], count)
        return family


def _num_computed_tokens(stats: Stats) -> int:
    return stats.num_prompt_tokens - stats.num_cached_tokens + stats.num_generated_tokens


def _hit_rate(stats: Stats) -> float:
    return stats.num_cached_tokens / max(stats.num_prompt_tokens, 1)
