"""Keys, limits, metrics, load, signals and flags."""

import argparse
import asyncio
import http.client
import json
import re
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import serving, wait_until

from tokenmill.cli import parsing, serve
from tokenmill.cli.main import main
from tokenmill.settings.server import ServerArgs
from tokenmill.web.json_bodies import checked_text
from tokenmill.web.wire import HttpError

ENDLESS = {"prompt": "Hi", "max_tokens": 150_000, "ignore_eos": True, "temperature": 0}


def open_stream(server, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
    response = connection.getresponse()
    assert response.readline().startswith(b"data: {")
    return connection, response


def test_the_key_guards_all_but_health_and_metrics(server):
    paths = server.json("/openapi.json")["paths"]
    for path in [*paths, "/docs", "/openapi.json", "/nowhere"]:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": server.key}, {"x-api-key": "é"}):
            status, _, data = server.request(path, headers=headers)
            is_open = path in ("/health", "/health_generate", "/ready", "/ping", "/metrics")
            assert status == (200 if is_open else 401)
            if path.startswith("/v1/messages"):
                assert json.loads(data)["error"]["type"] == "authentication_error"
            elif not is_open:
                assert json.loads(data) == {"error": "Unauthorized"}
    assert server.request("/docs")[0] == server.request("/version", headers={"x-api-key": server.key})[0] == 200
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request(
        "OPTIONS", "/v1/completions", headers={"Origin": "http://a.test", "Access-Control-Request-Method": "POST"}
    )
    assert connection.getresponse().getheader("Access-Control-Allow-Origin") == "*"


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        (b"{", None, "not valid JSON"),
        (b'{"prompt": "\xe9"}', None, "Send it as UTF-8"),
        (b"[]", None, "must be a JSON object"),
        (b'{"prompt": ' + b"[" * 100_000, None, "nested more than 64"),
        ({}, "prompt", "no prompt"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": {"a": 1}}, "prompt", "prompt"),
        ({"prompt": [1, "a"]}, "prompt", "prompt"),
        ({"prompt": [10**30]}, "prompt_token_ids", "the vocabulary"),
        ({"prompt": "\ud800"}, "prompt", "lone surrogate"),
        ({"prompt": "a", "temperature": "hot"}, "temperature", "valid number"),
        ({"prompt": "a", "top_p": float("nan")}, "top_p", "(0, 1]"),
        ({"prompt": "a", "n": 9}, "n", "--max-n"),
        ({"prompt": ["a"] * 3, "n": 8}, "prompt", "--max-prompts-per-request"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
        ({"prompt": "a", "guided_regex": "("}, "structured_outputs", "not valid"),
        ({"prompt": "a", "response_format": {"type": "yaml"}}, "response_format", "response_format.type"),
    ],
    ids=range(17),
)
def test_bad_input_names_its_field(quick_server, body, param, message):
    error = quick_server.json("/v1/completions", body, status=400)["error"]
    assert (error["param"], error["code"], error["type"]) == (param, 400, "BadRequestError")
    assert message in error["message"]


def test_large_bodies_are_refused_before_they_are_sent(quick_server):
    connection = http.client.HTTPConnection(quick_server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", headers={"Content-Length": str(13 << 20)})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (413, 413)


@given(st.recursive(st.text('[]{}"\\a'), lambda inner: st.lists(inner) | st.dictionaries(st.text('[{"\\'), inner)))
def test_nesting_is_measured_without_parsing(value):
    def depth(node):
        return (
            0
            if isinstance(node, str)
            else 1 + max(map(depth, node.values() if isinstance(node, dict) else node), default=0)
        )

    data = json.dumps([[value]]).encode()
    checked_text(data, ServerArgs(max_json_depth=depth(value) + 2))
    with pytest.raises(HttpError):
        checked_text(data, ServerArgs(max_json_depth=depth(value) + 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("padding", [0, 100_000])
def test_the_depth_limit_holds_in_every_encoding(quick_server, encoding, padding):
    def body(depth):
        # In UTF-16, one byte of the prompt is that of a quote.
        text = '{"prompt": "∀", "ignored": ' + "[" * depth + "]" * depth + " " * padding + "}"
        return text.encode(encoding)

    assert quick_server.json("/tokenize", body(63)) == quick_server.json("/tokenize", {"prompt": "∀"})
    assert "nested more than 64" in quick_server.json("/tokenize", body(200), status=400)["error"]["message"]


def test_a_body_is_decoded_only_once(quick_server):
    twice_encoded = '{"prompt": "a"}'.encode("utf-16-le").decode().encode("utf-16")
    assert "not valid JSON" in quick_server.json("/tokenize", twice_encoded, status=400)["error"]["message"]


def test_others_are_served_while_a_10_mb_prompt_is_tokenized(quick_server):
    with ThreadPoolExecutor() as threads:
        large = threads.submit(quick_server.json, "/v1/completions", {"prompt": "a b c d. " * 1_150_000}, 400)
        num_served = 0
        while not large.done():
            assert quick_server.request("/health")[0] == 200
            quick_server.json("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
            num_served += 1
    assert "This model's maximum context length is" in large.result()["error"]["message"]
    assert num_served > 5  # a stalled server gets through one or two, while the body arrives


def test_200_clients_of_which_a_third_hang_up(quick_server):
    body, aborted = (
        {"prompt": "Hi", "max_tokens": 12, "temperature": 0},
        quick_server.metric("request_success_total", finished_reason="abort"),
    )
    expected = quick_server.json("/v1/completions", body)["choices"][0]["text"]

    async def stay(session):
        async with session.post("/v1/completions", json=body | {"stream": True}) as response:
            events = (await response.text()).split("\n\n")[:-2]
        return "".join(json.loads(event[6:])["choices"][0]["text"] for event in events)

    async def leave(session):
        async with session.post("/v1/completions", json=ENDLESS | {"stream": True}) as response:
            await response.content.readline()
            response.close()
        return expected

    async def everyone():
        async with aiohttp.ClientSession(quick_server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*((stay if index % 3 else leave)(session) for index in range(200)))

    assert asyncio.run(everyone()) == [expected] * 200
    wait_until(lambda: quick_server.metric("kv_cache_usage_perc") == quick_server.metric("num_requests_running") == 0)
    assert quick_server.metric("request_success_total", finished_reason="abort") == aborted + 67


def test_hanging_up_on_a_whole_reply_frees_its_blocks(quick_server):
    connection = http.client.HTTPConnection(quick_server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(ENDLESS))
    wait_until(lambda: quick_server.metric("gpu_cache_usage_perc") > 0)
    connection.close()
    wait_until(lambda: quick_server.metric("gpu_cache_usage_perc") == 0)


def test_metrics_count_what_was_served_and_feed_the_dashboard(quick_server):
    growth = {
        "prompt_tokens_total": 6,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "request_generation_tokens_sum": 10,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "time_per_output_token_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
    }
    before = {name: quick_server.metric(name) for name in growth}
    quick_server.json("/v1/completions", {"prompt": [[5, 6, 7]] * 2, "max_tokens": 5, "ignore_eos": True})
    assert {name: quick_server.metric(name) - before[name] for name in growth} == growth
    used = set(re.findall(r"vllm:\w+", (Path(__file__).parents[2] / "deploy/grafana.json").read_text()))
    assert used and used <= {
        sample.name for sample in quick_server.samples() if {"model_name", "engine"} <= sample.labels.keys()
    }


def test_a_prompt_cannot_forge_a_log_line(quick_server):
    quick_server.json("/v1/completions", {"prompt": "a\nFORGED " + "z" * 50, "request_id": "b\nFORGED"})
    log = quick_server.log.read_text()
    assert "a\\nFORGED" in log and "\nFORGED" not in log and "z" * 40 not in log


@pytest.mark.parametrize(
    ("flags", "logs_start", "logs_access"),
    [
        ([], True, True),
        (["--disable-uvicorn-access-log"], True, False),
        (["--uvicorn-log-level", "warning"], False, False),
    ],
)
def test_the_log_has_one_format(tiny, flags, logs_start, logs_access):
    with serving(tiny.folder, "--skip-tokenizer-init", *flags) as server:
        assert server.request("/a%0AFORGED%1B", headers={"X-Forwarded-For": "b\x85FORGED\x9b"})[0] == 404
        server.process.terminate()
        assert server.process.wait() == 0
        log = server.log.read_text()
    for line in log.splitlines():
        assert re.match(r"(INFO|WARNING) \d\d-\d\d \d\d:\d\d:\d\d tokenmill: ", line) and line.isprintable()
    assert log.count("tokenmill: Started server process") == logs_start
    assert log.count(r'tokenmill: b\x85FORGED\x9b:0 - "GET /a%0AFORGED%1B HTTP/1.1" 404') == logs_access


def test_bench_serve_against_the_real_server(quick_server, tmp_path):
    workload = ["--num-prompts", "6", "--input-len", "20", "--output-len", "9", f"--output-json={tmp_path}/out"]
    assert main(["bench", "serve", "--base-url", quick_server.url, *workload]) == 0
    figures = json.loads((tmp_path / "out").read_text())
    assert (figures["num_completed"], figures["num_output_tokens"]) == (6, 54)


def test_a_full_queue_gets_429_and_sigterm_drains(wordy, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"model: {wordy}\nmax_num_seqs: 9\nMax-Queued-Requests: 1\nswap-space: 16\n", "utf-8-sig", newline="\r\n"
    )
    env = {
        "VLLM_PORT": "tcp://127.0.0.1:1",
        "TOKENMILL_PORT": "tcp://127.0.0.1:1",
        "VLLM_SERVICE_HOST": "x",
        "VLLM_ODD": "1",
    }
    launcher = ["tokenmill.entrypoints.api_server"]
    with (
        serving("--config", config, "--max-num_seqs=1", launcher=launcher, env=env) as server,
        ThreadPoolExecutor() as threads,
    ):
        children = psutil.Process(server.process.pid).children()
        running, _ = open_stream(server, ENDLESS)
        queued = threads.submit(server.json, "/v1/completions", ENDLESS | {"max_tokens": 50})
        wait_until(lambda: server.metric("num_requests_waiting") == 1)
        status, headers, _ = server.request("/v1/completions", ENDLESS)
        assert (status, headers["Retry-After"]) == (429, "1")
        assert server.metric("admission_rejections_total") == 1
        assert server.metric("num_requests_waiting_by_reason", reason="capacity") == 1
        assert server.request("/health_generate")[0] == 200  # a full queue is no fault

        for process in (server.process, *children):  # as a service manager does
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Waiting for connections" in server.log.read_text())
        running.close()
        assert queued.result()["usage"]["completion_tokens"] == 50
        assert server.process.wait() == 0
        assert children and not any(child.is_running() for child in children)
        log = server.log.read_text()
        assert (log.count("swap_space"), log.count("VLLM_ODD"), log.count("VLLM_")) == (1, 1, 1)


def test_ctrl_c_ends_open_streams_and_leaves_no_child(wordy):
    with serving(wordy) as server:
        server.json("/v1/completions", {"prompt": "Hi", "guided_choice": ["a"]})
        children, (_, response) = psutil.Process(server.process.pid).children(), open_stream(server, ENDLESS)
        server.process.send_signal(signal.SIGINT)
        error, done = response.read().strip().split(b"\n\n")[-2:]
        assert (json.loads(error[6:])["error"]["code"], done) == (503, b"data: [DONE]")
        assert server.process.wait() == 0
        assert len(children) == 2 and not any(child.is_running() for child in children)
        assert "Traceback" not in server.log.read_text()


def test_tls_and_a_key_from_the_environment(tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-keyout", key]
    subprocess.run(
        [*command, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    flags = [
        "--ssl-keyfile",
        key,
        "--ssl-certfile",
        certificate,
        "--skip-tokenizer-init",
        "--generate-delimiter",
        "newline",
    ]
    with serving(tiny.folder, *flags, env={"VLLM_API_KEY": "secret\n"}, key="secret") as server:
        trust = ssl.create_default_context(cafile=certificate)
        assert server.request("/v1/models", headers={}, context=trust)[0] == 401
        body = {"prompt": [5], "max_tokens": 1, "stream": True}
        assert server.request("/generate", body, context=trust)[2] == b'{"text":[""]}\n'


def test_mistakes_are_reported_before_the_model_loads(capsys, tmp_path):
    def refusal(*flags):
        handler = signal.getsignal(signal.SIGTERM)
        assert main(["serve", "/no/such/model", "--host", "127.0.0.1", "--port", "0", *map(str, flags)]) == 1
        signal.signal(signal.SIGTERM, handler)
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal("--port", taken.getsockname()[1])
    assert "TLS files" in refusal("--ssl-certfile", tmp_path / "none.pem")
    for text, message in [
        ("max-modle-len: 5", "Did you mean --max-model-len"),
        ("port: many", "port cannot be"),
        ("- a", "must hold lines"),
    ]:
        (tmp_path / "c.yaml").write_text(text)
        assert message in refusal("--config", tmp_path / "c.yaml")


def test_yaml_keeps_text_as_written_and_compiler_flags_are_swallowed(tmp_path):
    (tmp_path / "c.yaml").write_text("api-key: 0123\nserved_model_name: [3.10]\nhf-overrides: {a: 1}\nrevision: null\n")
    serve.add_arguments(parser := argparse.ArgumentParser())
    flags = ["-O3", "-cc.mode", "3", "m", "--config", str(tmp_path / "c.yaml"), "--hf-overrides.b.c=true"]
    args = parsing.parse(parser, flags)
    assert (args.model_name, args.api_key, args.served_model_name, args.revision) == ("m", ["0123"], ["3.10"], None)
    assert args.hf_overrides == {"a": 1, "b": {"c": True}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text("served-model-name: Grüß\nport: 1\n", encoding, newline="\r\n")
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    args = parsing.parse(parser, ["--config", str(tmp_path / "c.yaml")])
    assert (args.served_model_name, args.port) == (["Grüß"], 1)


def test_overlong_lists_are_refused(quick_server):
    error = quick_server.json(
        "/v1/messages", {"messages": [{"role": "user", "content": "a"}] * 20000, "max_tokens": 1}, 400
    )
    assert "at most 16384" in error["error"]["message"]
