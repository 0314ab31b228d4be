"""One server with everything on that operators use, a real collector of traces, and a real subscriber to events."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from routers import Subscriber, replay
from servers import serving, wait_until
from support import random_ids

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": True}
KEY = "open-sesame"
NUM_BLOCKS = 12


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def span_of(self, request_id):
        return wait_until(lambda: [span for span in self.spans if attributes(span)["request.id"] == request_id])[0]


def attributes(span):
    return {each.key.removeprefix("gen_ai."): each.value.ListFields()[0][1] for each in span.attributes}


@pytest.fixture(scope="module")
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield collector
    server.stop(0)


@pytest.fixture(scope="module")
def router():
    subscriber = Subscriber("kv@")
    subscriber.port = subscriber.socket.bind_to_random_port("tcp://127.0.0.1")
    with subscriber.socket:
        yield subscriber


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ops")


@pytest.fixture(scope="module")
def watched(wordy, collector, router, folder):
    events = {
        "enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{router.port}", "topic": "kv@pod",
        "replay_endpoint": f"ipc://{folder}/replay",
    }  # fmt: skip
    profiler = {"profiler": "torch", "torch_profiler_dir": str(folder / "traces"), "torch_profiler_with_stack": False}
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
    flags = ["--kv-events-config", json.dumps(events), "--profiler-config", json.dumps(profiler)]
    flags += ["--otlp-traces-endpoint", f"grpc://127.0.0.1:{collector.port}", "--collect-detailed-traces", "all"]
    flags += ["--speculative-config", json.dumps(drafts), "--per-request-spec-decode-metrics", "detailed"]
    flags += ["--enable-per-request-metrics", "--enable-force-include-usage", "--enable-tokenizer-info-endpoint"]
    flags += ["--kv-cache-metrics", "--kv-cache-metrics-sample", 1, "--num-gpu-blocks-override", NUM_BLOCKS]
    flags += ["--custom-histogram-buckets", '{"request_latency": [0.25, 7]}', "--max-model-len", 160]
    flags += ["--api-key", KEY, "--async-scheduling"]
    env = {"VLLM_SERVER_DEV_MODE": "1", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    with serving(wordy, *flags, env=env, key=KEY) as server:
        while not router.socket.poll(10):  # a subscription takes a moment to reach the publisher
            server.request("/reset_prefix_cache", b"")
        yield server


def complete(server, prompt, max_tokens=1, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return server.json("/v1/completions", body | fields)


def num_cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def reset(server, router):
    assert server.json("/reset_prefix_cache", b"") == {"success": True}
    marker = random_ids(16, len(router.messages))  # its event shows that all earlier ones have been read
    complete(server, marker)
    router.read_until_cached(marker)
    assert list(router.copy.blocks.values()) == [tuple(marker)]


def growth(server, act):
    """Return a function that says by how much a series grew while `act` ran."""
    before = server.samples()
    act()
    after = server.samples()

    def total(samples, name, labels):
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    return lambda name, **labels: total(after, name, labels) - total(before, name, labels)


def test_forced_usage_is_on_every_chunk_and_the_role_counts_no_token(watched):
    with openai.OpenAI(base_url=f"{watched.url}/v1", api_key=KEY) as client:
        stream = client.chat.completions.create(model="", messages=CHAT["messages"], stream=True, extra_body=CHAT)
        role, *chunks = list(stream)
    assert role.choices[0].delta.role == "assistant"
    assert (role.usage.completion_tokens, role.usage.total_tokens) == (0, chunks[-1].usage.prompt_tokens)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-1] == 4


def test_a_reply_has_its_timings_unless_it_has_several_sequences(watched):
    whole = watched.json("/v1/chat/completions", CHAT)["metrics"]
    *chunks, last = watched.events("/v1/chat/completions", CHAT)
    assert not any("metrics" in chunk for chunk in chunks)
    response = watched.json("/v1/responses", {"input": "Hello", "max_output_tokens": 4, "ignore_eos": True})
    for metrics in (whole, last["metrics"], response["metrics"]):
        assert metrics["mean_itl_ms"] == pytest.approx(metrics["generation_time_ms"] / 3)
        total_ms = metrics["time_to_first_token_ms"] + metrics["generation_time_ms"]
        assert metrics["tokens_per_second"] == pytest.approx(4000 / total_ms)
        assert metrics["queue_time_ms"] >= 0
    assert whole["time_to_first_content_token_ms"] is None
    assert last["metrics"]["time_to_first_content_token_ms"] >= last["metrics"]["time_to_first_token_ms"] > 0
    assert complete(watched, [5], n=2, temperature=1)["metrics"] is None
    assert complete(watched, [[5], [6]])["metrics"] is None


def test_a_replys_drafts_add_up_to_the_servers(watched):
    replies = []
    grew = growth(watched, lambda: replies.append(complete(watched, [7] * 9, 20, allowed_token_ids=[7])))
    drafts = replies[0]["metrics"]["speculative_decoding"]
    accepted = drafts["per_step_accepted"]
    assert sum(accepted) == drafts["num_accepted_draft_tokens"] == grew("vllm:spec_decode_num_accepted_tokens_total")
    assert sum(drafts["per_step_drafted"]) == grew("vllm:spec_decode_num_verified_tokens_total") > 0
    assert len(accepted) == grew("vllm:spec_decode_num_verified_tokens_per_pos_total", position="2")
    assert drafts["acceptance_histogram"] == [accepted.count(count) for count in range(4)]
    assert (drafts["draft_acceptance_rate"], drafts["mean_acceptance_length"]) == (1, 4)


def test_a_request_is_a_span_in_its_callers_trace(watched, collector):
    trace_id, parent_id = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    headers = {"traceparent": f"00-{trace_id}-{parent_id}-01", "x-api-key": KEY, "x-request-id": "traced"}
    usage = json.loads(watched.request("/v1/chat/completions", CHAT | {"temperature": 0.5}, headers)[2])["usage"]
    span = collector.span_of("chatcmpl-traced")
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("llm_request", trace_id, parent_id)
    got = attributes(span)
    assert (got["usage.prompt_tokens"], got["usage.completion_tokens"]) == (usage["prompt_tokens"], 4)
    assert (got["request.temperature"], got["request.max_tokens"], got["request.n"]) == (0.5, 4, 1)
    assert got["latency.e2e"] == pytest.approx((span.end_time_unix_nano - span.start_time_unix_nano) / 1e9, abs=1e-5)
    parts = got["latency.time_in_queue"] + got["latency.time_in_model_prefill"]
    assert got["latency.time_to_first_token"] == pytest.approx(parts, abs=1e-5)

    watched.request("/v1/chat/completions", CHAT, headers | {"traceparent": "nonsense", "x-request-id": "alone"})
    assert collector.span_of("chatcmpl-alone").parent_span_id == b""


def test_a_router_can_tell_from_events_what_a_prompt_will_find(watched, router):
    reset(watched, router)
    prompts = [random_ids(64, seed) for seed in (1001, 1002, 1003)]
    prompts += [prompts[2][:32] + prompts[0][:32], prompts[0], prompts[1], prompts[2]]
    foreseen, found = [], []
    for index, prompt in enumerate(prompts):
        foreseen.append(router.copy.num_cached(prompt))
        prompt = prompt + [index + 3] * 16  # a new block, so that an event follows each request
        found.append(num_cached(complete(watched, prompt)))
        router.read_until_cached(prompt)
    assert foreseen == found and len(set(found)) > 1
    assert len(router.copy.blocks) == NUM_BLOCKS


def test_events_have_vllms_fields_and_can_be_replayed(watched, router, folder):
    reset(watched, router)
    prompt = random_ids(32, 1004)
    complete(watched, prompt, cache_salt="mine")
    event = router.read_until_cached(prompt)
    assert all(isinstance(each, int) and 0 <= each < 2**64 for each in event.pop("block_hashes"))
    assert event == {
        "type": "BlockStored", "parent_block_hash": None, "token_ids": prompt, "block_size": 16, "lora_id": None,
        "medium": "GPU", "lora_name": None, "extra_keys": [["mine"], None], "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }  # fmt: skip
    assert {topic for topic, _, _ in router.messages} == {b"kv@pod"}
    assert replay(f"ipc://{folder}/replay", int.from_bytes(router.messages[-2][1])) == router.messages[-2:]


def test_hits_evictions_and_preemptions_are_measured(watched, router):
    reset(watched, router)  # which leaves one block
    prompt = random_ids(40, 1005)
    grew = growth(watched, lambda: [complete(watched, each) for each in (prompt, prompt, random_ids(159, 1006))])
    assert grew("vllm:kv_block_reuse_gap_seconds_count") == 2
    assert grew("vllm:kv_block_lifetime_seconds_count") == grew("vllm:kv_block_idle_before_evict_seconds_count") == 1
    assert grew("vllm:kv_block_lifetime_seconds_sum") >= grew("vllm:kv_block_idle_before_evict_seconds_sum") > 0
    assert grew("vllm:prompt_tokens_cached_by_source_total", source="device") == 32
    assert grew("vllm:prompt_tokens_by_source_total", source="local_compute") == 40 + 8 + 159
    assert grew("vllm:request_prefill_kv_computed_tokens_sum") == 40 + 8 + 159

    grew = growth(watched, lambda: complete(watched, [random_ids(80, seed) for seed in (1007, 1008)], 30))
    assert grew("vllm:request_num_preemptions_sum") == grew("vllm:num_preemptions_total") > 0


def test_the_caches_size_is_in_its_labels(watched):
    assert watched.metric("cache_config_info", kv_cache_size_tokens="192", kv_cache_max_concurrency="1.2") == 1


def test_custom_buckets_replace_those_of_their_family_alone(watched):
    samples = watched.samples()
    edges = {
        name: [each.labels["le"] for each in samples if each.name == f"vllm:{name}_seconds_bucket"]
        for name in ("e2e_request_latency", "request_queue_time", "time_to_first_token")
    }
    assert edges["e2e_request_latency"] == edges["request_queue_time"] == ["0.25", "7.0", "+Inf"]
    assert "2560.0" in edges["time_to_first_token"]


def test_http_series_count_by_route_and_never_by_what_a_client_wrote(watched):
    body, sizes = json.dumps({"prompt": "Hi"}).encode(), []

    def send():
        sizes.append(len(watched.request("/tokenize", body)[2]))
        watched.request("/detokenize", body)
        watched.request("/detokenize", body, headers={})
        for path in ("/nowhere/1", "/nowhere/2", "/v1/models/a", "/v1/models/b", "/health"):
            watched.request(path)
        with socket.create_connection(watched.url.removeprefix("http://").split(":")) as connection:
            connection.sendall(b"PURGE /tokenize/x HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
            connection.makefile("rb").read()

    grew = growth(watched, send)
    assert grew("http_requests_total") == grew("http_request_duration_highr_seconds_count") == 8
    assert grew("http_requests_total", handler="/tokenize", method="POST", status="2xx") == 1
    assert grew("http_requests_total", handler="/detokenize", status="4xx") == 2
    assert grew("http_requests_total", handler="/v1/models/{name}") == 2
    assert grew("http_requests_total", handler="none") == 3
    assert grew("http_request_duration_seconds_count", method="OTHER") == 1
    assert grew("http_request_size_bytes_sum", handler="/tokenize") == len(body)
    assert grew("http_response_size_bytes_sum", handler="/tokenize") == sizes[0]


def test_the_load_is_reported_in_the_format_that_is_asked_for(watched):
    def report(load_format):
        headers = {"x-api-key": KEY, "endpoint-load-metrics-format": load_format}
        return watched.request("/v1/chat/completions", CHAT, headers)[1]["endpoint-load-metrics"]

    assert report("text") == "TEXT named_metrics.kv_cache_usage_perc=0.0, named_metrics.num_requests_waiting=0.0"
    assert report("JSON") == 'JSON {"named_metrics": {"kv_cache_usage_perc": 0.0, "num_requests_waiting": 0.0}}'
    assert report("BIN") is None


def test_invocations_go_to_the_route_that_the_body_fits(watched):
    chat = CHAT | {"temperature": 0}
    assert watched.json("/invocations", chat)["choices"] == watched.json("/v1/chat/completions", chat)["choices"]
    assert watched.events("/invocations", {"prompt": "Hi", "max_tokens": 2})[0]["object"] == "text_completion"
    assert watched.json("/invocations", {"input": "Hi"})["data"][0]["object"] == "embedding"
    assert watched.json("/invocations", chat | {"top_p": "high"}, 400)["error"]["param"] == "top_p"
    assert "Give messages" in watched.json("/invocations", {"text": "Hi"}, 400)["error"]["message"]
    assert "JSON object" in watched.json("/invocations", [1], 400)["error"]["message"]
    headers = {"x-api-key": KEY, "X-Amzn-SageMaker-Adapter-Identifier": "absent"}
    assert watched.request("/invocations", chat, headers)[0] == 404


def test_tokenizer_info_has_the_settings_and_no_path(watched, smol_tokenizer, wordy):
    info = watched.json("/tokenizer_info")
    assert info["tokenizer_class"] == type(smol_tokenizer).__name__
    assert (info["eos_token"], info["chat_template"]) == (smol_tokenizer.eos_token, smol_tokenizer.chat_template)
    assert str(wordy) not in json.dumps(info)


def test_a_profile_holds_the_steps_between_start_and_stop(watched, folder):
    traces = folder / "traces"
    traces.touch()
    assert "File exists" in watched.json("/start_profile", b"", 500)["error"]["message"]
    traces.unlink()
    assert watched.json("/start_profile", {"profile_prefix": "../up"}, 400)["error"]["param"] == "profile_prefix"
    assert watched.request("/start_profile", {"profile_prefix": "mine"})[0] == 200
    complete(watched, [5, 6], 2)
    assert [watched.request("/stop_profile", b"")[0] for _ in range(2)] == [200, 200]
    [trace] = traces.iterdir()
    assert trace.name.startswith("mine_")
    assert "aten::silu" in {each.get("name") for each in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}


def test_the_probe_needs_no_key_and_is_no_request(watched):
    statuses = []
    grew = growth(watched, lambda: statuses.append(watched.request("/health_generate", headers={})[0]))
    assert statuses == [200] and grew("vllm:generation_tokens_total") == 1
    assert grew("vllm:request_success_total") == grew("vllm:time_to_first_token_seconds_count") == 0
    assert watched.json("/health_generate?timeout_s=0", status=400)["error"]["param"] == "timeout_s"


def test_a_lost_engine_fails_the_probe_and_clears_the_routers_copy(watched, router):
    reset(watched, router)
    children = psutil.Process(watched.process.pid).children()
    [engine] = [each for each in children if "tokenmill.engine.process" in each.cmdline()]
    engine.suspend()
    assert watched.json("/health_generate?timeout_s=0.1", status=503)["reason"] == "probe_timeout"
    engine.kill()
    router.read_until_cleared()
    assert router.copy.blocks == {}
    prompt = random_ids(16, 1009)
    complete(watched, prompt)
    router.read_until_cached(prompt)
    assert list(router.copy.blocks.values()) == [tuple(prompt)]
    numbers = [int.from_bytes(number) for _, number, _ in router.messages]
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert watched.request("/health_generate")[0] == 200


def test_the_optional_routes_and_fields_are_absent_by_default(quick_server):
    assert quick_server.request("/tokenizer_info")[0] == quick_server.request("/start_profile", b"")[0] == 404
    assert "metrics" not in quick_server.json("/v1/chat/completions", CHAT)
