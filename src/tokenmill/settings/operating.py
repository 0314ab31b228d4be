"""Reads the arguments for operators: cache events, profiling, traces and the metrics that can be set up."""

import itertools
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from tokenmill.core import checks
from tokenmill.core.config import CacheEvents, Profiling, Watching
from tokenmill.core.errors import ConfigError, suggestion
from tokenmill.core.log import logger
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.values import read_choice, read_json_object, without_none

_BUCKET_FAMILIES = (
    "request_latency", "time_to_first_token", "inter_token_latency", "iteration_tokens", "request_params_n",
    "request_num_preemptions", "request_tokens", "kv_cache_residency",
)  # fmt: skip
_DRAFT_DETAILS = {"auto": None, "none": None, "summary": "summary", "detailed": "detailed"}
_EVENT_DEFAULTS = {
    "enable_kv_cache_events": False,
    "publisher": "zmq",
    "endpoint": "tcp://*:5557",
    "replay_endpoint": None,
    "topic": "",
    "buffer_steps": 10_000,
    "hwm": 100_000,
    "max_queue_size": None,  # batches are sent as they come, so there is no such queue
}
_ENDPOINT = re.compile(r"tcp://[!-~]+:(?P<port>[0-9]{1,5})|ipc://[!-~]+")
# These add to a profile what only vLLM's own code knows, or a table beside it.
_INERT_PROFILER_KEYS = (
    "ignore_frontend", "torch_profiler_dump_cuda_time_total", "detailed_trace_annotation", "capture_torch_profiler",
)  # fmt: skip


def read_watching(args: EngineArgs) -> Watching:
    share = checks.number("kv_cache_metrics_sample", args.kv_cache_metrics_sample, 0, 1, above=True)
    return Watching(
        cache_events=_cache_events(args),
        residency_share=share if args.kv_cache_metrics else 0.0,
        draft_runs=read_draft_detail(args) is not None,
    )


def read_draft_detail(args: EngineArgs) -> str | None:
    return read_choice("per_request_spec_decode_metrics", args.per_request_spec_decode_metrics, _DRAFT_DETAILS)


def _cache_events(args: EngineArgs) -> CacheEvents | None:
    given = without_none(read_json_object("kv_events_config", args.kv_events_config))
    for key in given.keys() - _EVENT_DEFAULTS.keys():
        raise ConfigError(f"{key!r} is not a key of kv_events_config.{suggestion(key, _EVENT_DEFAULTS)}")
    config: dict[str, Any] = _EVENT_DEFAULTS | given
    if not isinstance(config["enable_kv_cache_events"], bool):
        raise checks.refuse("enable_kv_cache_events", "true or false", config["enable_kv_cache_events"])
    has_publisher = read_choice("publisher", config["publisher"], {"zmq": True, "null": False})
    if not config["enable_kv_cache_events"] or not has_publisher:
        return None
    if args.enable_prefix_caching is False and not args.kv_transfer_config:
        logger.warning("No KV cache events are published, since prefix caching is off.")
        return None
    topic = config["topic"]
    if not isinstance(topic, str) or not topic.isprintable():
        raise checks.refuse("topic", "printable text", topic)
    return CacheEvents(
        endpoint=_endpoint("endpoint", config["endpoint"]),
        replay_endpoint=_endpoint("replay_endpoint", given["replay_endpoint"]) if "replay_endpoint" in given else None,
        topic=topic,
        num_kept=checks.integer("buffer_steps", config["buffer_steps"], 0, 1 << 29),
        max_unsent=checks.integer("hwm", config["hwm"], 0, 1 << 30),
        has_integer_hashes=os.environ.get("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", "1").strip() != "0",
    )


def _endpoint(key: str, value: Any) -> str:
    match = _ENDPOINT.fullmatch(value) if isinstance(value, str) else None
    if not match or int(match["port"] or 0) > 65535:
        raise checks.refuse(f"{key} in kv_events_config", "tcp://HOST:PORT, tcp://*:PORT or ipc://PATH", value)
    return value


def read_profiling(args: EngineArgs) -> Profiling | None:
    given = without_none(read_json_object("profiler_config", args.profiler_config))
    if not given:
        return None
    if given.get("profiler") not in ("torch", "cuda"):
        raise checks.refuse("profiler in profiler_config", "torch or cuda", given.get("profiler"))
    if inert := [key for key in given if key in _INERT_PROFILER_KEYS]:
        logger.info("These keys of profiler_config have no effect here: %s.", ", ".join(inert))
    known = Profiling.__struct_fields__
    for key, value in given.items():
        if value and key not in known and key not in inert:
            advice = suggestion(key, known) or " delay_iterations and max_iterations choose the steps."
            raise ConfigError(f"{key!r} in profiler_config is not supported.{advice}")
    try:
        profiling = msgspec.convert({key: given[key] for key in known if key in given}, Profiling)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(f"profiler_config is not valid: {error}.") from None
    checks.integer("delay_iterations", profiling.delay_iterations, 0, 1 << 31)
    checks.integer("max_iterations", profiling.max_iterations, 0, 1 << 31)
    if profiling.profiler == "cuda":
        return profiling
    folder = profiling.torch_profiler_dir
    if not folder or "://" in folder or not folder.isprintable():
        raise checks.refuse("torch_profiler_dir", "a local folder, for the traces", folder)
    absolute = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111, since Path raises for an unknown user
    return msgspec.structs.replace(profiling, torch_profiler_dir=str(absolute))


def read_traces_endpoint(args: EngineArgs) -> str | None:
    endpoint = args.otlp_traces_endpoint
    if endpoint in (None, ""):
        return None
    try:
        parts = urlsplit(endpoint if "://" in str(endpoint) else f"//{endpoint}")
        is_address = isinstance(endpoint, str) and endpoint.isprintable() and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        raise checks.refuse("otlp_traces_endpoint", "a collector's address, such as grpc://localhost:4317", endpoint)
    return endpoint


def read_buckets(args: EngineArgs) -> dict[str, list[float]]:
    """Return the edges that replace the default ones, by family of histograms."""
    buckets = {}
    for family, given in read_json_object("custom_histogram_buckets", args.custom_histogram_buckets).items():
        if family not in _BUCKET_FAMILIES:
            raise checks.refuse("A key of custom_histogram_buckets", f"one of {', '.join(_BUCKET_FAMILIES)}", family)
        name = f"{family} in custom_histogram_buckets"
        edges = [checks.number(name, edge, 0, above=True) for edge in checks.items(name, given, "numbers")]
        if not edges or any(low >= high for low, high in itertools.pairwise(edges)):
            raise checks.refuse(name, "a list of rising numbers", given)
        buckets[family] = edges
    return buckets
