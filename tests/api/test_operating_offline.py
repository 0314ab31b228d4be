"""Events, traces and profiles without a server, and the mistakes in their settings."""

import http.server
import json
import socket
import sys
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from routers import Subscriber
from support import greedy, random_ids, save_lora, start

from tokenmill import ConfigError, InvalidRequestError
from tokenmill.core.adapters import LoRARequest

EVENTS = {"enable_kv_cache_events": True}
TORCH = {"profiler": "torch", "torch_profiler_dir": "traces"}


def test_events_name_the_adapter_and_end_with_the_engine(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", "0")
    save_lora(tmp_path / "lora", tiny.model)
    router, prompt = Subscriber(), random_ids(32, 0)
    with router.socket:
        port = router.socket.bind_to_random_port("tcp://127.0.0.1")
        llm = start(tiny.folder, enable_lora=True, kv_events_config=EVENTS | {"endpoint": f"tcp://127.0.0.1:{port}"})
        while not router.socket.poll(10):  # a subscription takes a moment to reach the publisher
            llm.reset_prefix_cache()
        llm.generate(prompt, greedy(1), lora_request=LoRARequest("sql", 7, tmp_path / "lora"))
        event = router.read_until_cached(prompt)
        assert (event["lora_name"], event["lora_id"], event["extra_keys"]) == ("sql", 7, [["sql"], ["sql"]])
        assert [len(each) for each in event["block_hashes"]] == [32, 32]
        llm.llm_engine.shutdown()
        router.read_until_cleared()


def test_a_taken_port_for_events_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"{address}: Address already in use"):
            start(tiny.folder, kv_events_config=EVENTS | {"endpoint": address, "replay_endpoint": address})


def test_spans_travel_over_http_too_and_are_sent_at_shutdown(tiny, monkeypatch):
    bodies = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        llm = start(tiny.folder, otlp_traces_endpoint=f"http://127.0.0.1:{collector.server_port}/v1/traces")
        llm.generate([[5, 6], [7]], greedy(2))
        llm.llm_engine.add_request("\ud800", [5], greedy(9), trace_headers={"traceparent": f"00-{1:032}-{2:016}-01"})
        llm.llm_engine.abort_request("\ud800")
        llm.llm_engine.shutdown()
    [sent] = ExportTraceServiceRequest.FromString(bodies[0]).resource_spans
    assert {each.key: each.value.string_value for each in sent.resource.attributes}["service.name"] == "tokenmill"
    assert [span.parent_span_id.hex() for span in sent.scope_spans[0].spans] == ["", "", f"{2:016}"]


def test_traces_without_the_sdk_name_the_extra(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.raises(ConfigError, match=r"tokenmill\[otel\]"):
        start(tiny.folder, otlp_traces_endpoint="127.0.0.1:1")


def test_a_profile_skips_and_limits_its_steps(tiny, tiny_llm, tmp_path):
    config = TORCH | {"torch_profiler_dir": tmp_path, "torch_profiler_use_gzip": False, "max_iterations": 3}
    llm = start(tiny.folder, profiler_config=config | {"torch_profiler_with_stack": False})
    for prefix, delay in (("all", 0), ("late", 4)):
        llm.start_profile(prefix, delay_iterations=delay)
        llm.generate([5, 6], greedy(6))
        llm.stop_profile()
    counts = [
        sum(each.get("name") == "aten::silu" for each in json.loads(path.read_text())["traceEvents"])
        for path in sorted(tmp_path.iterdir())
    ]
    assert counts[0] / 3 == counts[1] / 2 > 0
    with pytest.raises(InvalidRequestError, match="profiler_config"):
        tiny_llm.start_profile()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kv_events_config": EVENTS | {"end_point": "a"}}, "Did you mean .?endpoint"),
        ({"kv_events_config": EVENTS | {"endpoint": "localhost:5557"}}, "tcp://HOST:PORT"),
        ({"kv_events_config": EVENTS | {"publisher": "kafka"}}, "publisher must be one of zmq, null"),
        ({"profiler_config": {"profiler": "proton"}}, "torch or cuda"),
        ({"profiler_config": TORCH | {"torch_profiler_dir": "s3://traces"}}, "a local folder"),
        ({"profiler_config": TORCH | {"warmup_iterations": 2}}, "warmup_iterations.* is not supported"),
        ({"profiler_config": TORCH | {"torch_profiler_activities": ["XPU"]}}, "XPU"),
        ({"otlp_traces_endpoint": "grpc://"}, "a collector's address"),
        ({"kv_cache_metrics_sample": 0}, r"in \(0, 1\]"),
        ({"custom_histogram_buckets": {"latency": [1]}}, "one of request_latency"),
        ({"custom_histogram_buckets": {"request_tokens": [2, 1]}}, "rising"),
        ({"per_request_spec_decode_metrics": "all"}, "summary, detailed"),
    ],
)
def test_bad_settings_are_named(tiny, arguments, message):
    with pytest.raises(ConfigError, match=message):
        start(tiny.folder, **arguments)
