"""The histograms of /metrics: their names, their buckets, and the families in which buckets can be replaced."""

from collections.abc import Mapping, Sequence

from prometheus_client import CollectorRegistry, Histogram

# vLLM's bucket edges are among these, so that alerts which name one keep working.
_TOKEN_S = (
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.02, 0.025, 0.04, 0.05, 0.06, 0.075, 0.08, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4,
    0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
_REQUEST_S = (0.03, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_BLOCK_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800)
_COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_DEFAULT_EDGES: dict[str, Sequence[float]] = {
    "time_to_first_token": _TOKEN_S,
    "inter_token_latency": _TOKEN_S,
    "request_latency": _REQUEST_S,
    "request_tokens": _COUNTS,
    "request_params_n": _COUNTS[:8],
    "request_num_preemptions": (1, 2, 3, 4, 5, 10, 20),
    "iteration_tokens": (1, *(2**power for power in range(3, 15))),
    "kv_cache_residency": _BLOCK_S,
}
# The descriptions, by family and name.
_HISTOGRAMS = {
    "time_to_first_token": {"time_to_first_token_seconds": "From a request's arrival to its first token."},
    "inter_token_latency": {
        "inter_token_latency_seconds": "Between two outputs of a sequence.",
        "time_per_output_token_seconds": "The old name of inter_token_latency_seconds.",
        "request_time_per_output_token_seconds": "A request's mean time per token after the first.",
    },
    "request_latency": {
        "e2e_request_latency_seconds": "From a request's arrival to its end.",
        "request_queue_time_seconds": "From a request's arrival to its first step.",
        "request_inference_time_seconds": "From a request's first step to its last token.",
        "request_prefill_time_seconds": "From a request's first step to its first token.",
        "request_decode_time_seconds": "From a request's first token to its last.",
    },
    "request_tokens": {
        "request_prompt_tokens": "Tokens in a prompt.",
        "request_prefill_kv_computed_tokens": "Tokens of a prompt that were not in the cache.",
        "request_generation_tokens": "Tokens in an output.",
        "request_max_num_generation_tokens": "Tokens in a request's longest output.",
        "request_params_max_tokens": "A request's max_tokens.",
    },
    "request_params_n": {"request_params_n": "A request's n.", "request_params_best_of": "A request's best_of."},
    "request_num_preemptions": {"request_num_preemptions": "Times that a request's sequences gave up their blocks."},
    "iteration_tokens": {"iteration_tokens_total": "Tokens admitted or generated in a step."},
    "kv_cache_residency": {
        "kv_block_lifetime_seconds": "From a block's entry into the prefix cache to its eviction.",
        "kv_block_idle_before_evict_seconds": "From a block's last use to its eviction.",
        "kv_block_reuse_gap_seconds": "From a block's last use to its next hit.",
    },
}


def make_histograms(
    registry: CollectorRegistry, labels: Mapping[str, str], custom_edges: Mapping[str, list[float]], times_blocks: bool
) -> dict[str, Histogram]:
    histograms = {}
    for family, texts in _HISTOGRAMS.items():
        if family == "kv_cache_residency" and not times_blocks:
            continue
        edges = custom_edges.get(family, _DEFAULT_EDGES[family])
        for name, text in texts.items():
            histograms[name] = Histogram(f"vllm:{name}", text, labels, buckets=edges, registry=registry).labels(
                **labels
            )
    return histograms
