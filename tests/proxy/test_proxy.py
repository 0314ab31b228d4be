"""Real proxy processes, in front of scripted servers and of a real one."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from fuzzing import cases, damage_bytes
from servers import Server, wait_until

from tokenmill.cli.main import main
from tokenmill.proxy import bodies

TRANSFER = {"do_remote_prefill": True, "remote_engine_id": "a", "remote_block_ids": [1, 2]}
CHAT = [{"role": "user", "content": "Name a river."}]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path != "/health":
            return self.do_POST()
        self.server.num_checks += 1
        return self.wait_for_hang_up() if self.server.health is None else self.reply(self.server.health, {})

    def do_POST(self):
        mock, raw = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        body = json.loads(raw or "{}")
        mock.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body, raw=raw))
        if isinstance(mock.script, int):
            self.reply(mock.script, {"error": {"message": "scripted"}})
        elif mock.script == "drop":
            self.close_connection = True
        elif mock.script == "freeze":
            self.wait_for_hang_up()
        elif body.get("stream"):
            self.stream(mock.script)
        else:
            self.reply(200, {"choices": [{"text": mock.url}]} | mock.extra)

    def reply(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            **self.server.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def stream(self, script):
        is_sse, self.close_connection = self.path != "/generate", True
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if is_sse else "application/octet-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        event = b'data: {"choices": [{"text": "one"}]}\n\n' if is_sse else b'{"text": ["one"]}\0'
        data = {"ok": event + b"data: [DONE]\n\n", "stutter": event[:9]}.get(script, event + event[:9])
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data) + (b"0\r\n\r\n" if script == "ok" else b""))
        if script == "stall":
            self.wait_for_hang_up()
        elif script == "cut":
            self.server.may_cut.wait()

    def wait_for_hang_up(self):
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.rfile.read(1)
        self.server.hung_up.append(self.path)


class Mock(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url, self.num_checks = f"http://127.0.0.1:{self.server_port}", 0
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.script, self.health, self.extra, self.headers = "ok", 200, {}, {}
        self.seen, self.hung_up, self.may_cut = [], [], threading.Event()

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):  # the proxy may hang up
            super().handle_error(*arguments)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def wait_for_checks(*mocks):
    """The proxy has taken in one check by the time that it sends the next."""
    goals = [mock.num_checks + 2 for mock in mocks]
    wait_until(lambda: all(mock.num_checks >= goal for mock, goal in zip(mocks, goals, strict=True)))


@contextlib.contextmanager
def proxying(*flags, env=None):
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "tokenmill", "proxy", "--host", "127.0.0.1", "--port", "0", *flags]
        command += ["--health-interval", "0.03"]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        proxy = Server(process, Path(log.name))
        try:
            wait_until(lambda: "Serving" in proxy.log.read_text() or process.poll() is not None)
            proxy.url = re.search(r"Serving .* on (\S+)\n", proxy.log.read_text())[1]
            with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="key", max_retries=0) as proxy.client:
                yield proxy
        finally:
            process.kill()
            process.wait()
            print(text := proxy.log.read_text())
        assert "Traceback" not in text


@pytest.fixture
def dead_url():
    with socket.socket() as unheard:  # bound, so that nobody else can listen there
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.fixture(scope="module")
def shared():
    with Mock() as p0, Mock() as p1, Mock() as d0, Mock() as d1, Mock() as outsider:
        flags = ["--prefill", p0.url, p1.url, "--decode", d0.url, "--decode", d1.url + "/", "--max-body-bytes", "64K"]
        env = {"http_proxy": outsider.url, "HTTP_PROXY": outsider.url, "no_proxy": "", "NO_PROXY": ""}
        with proxying(*flags, "--prefill-timeout", "1", "--health-timeout", "2", env=env) as proxy:
            proxy.prefill, proxy.decode, proxy.outsider = [p0, p1], [d0, d1], outsider
            yield proxy


@pytest.fixture
def proxy(shared):
    for mock in shared.prefill + shared.decode:
        mock.reset()
    wait_for_checks(*shared.prefill, *shared.decode)
    return shared


def seen(mocks):
    return [request for mock in mocks for request in mock.seen]


def script(mocks, **settings):
    for mock in mocks:
        vars(mock).update(settings)


def complete(proxy, prompt="x", **options):
    return proxy.client.completions.create(model="m", prompt=prompt, **options)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/generate"])
def test_the_hand_off(proxy, path):
    script(proxy.prefill, extra={"kv_transfer_params": TRANSFER})
    kept = {"model": "m", "prompt": "é", "cache_salt": "s"}
    body = kept | {"n": 3, "best_of": 4, "use_beam_search": True, "logprobs": 2, "min_tokens": 5, "max_tokens": 9}
    body |= {"max_completion_tokens": 9, "stream": True, "stream_options": {"include_usage": True}}
    headers = {"Authorization": "Bearer key", "X-Request-Id": "mine"}
    assert proxy.request(path, body | {"kv_transfer_params": {"remote_engine_id": "b"}}, headers)[0] == 200
    [prefill], [decode] = seen(proxy.prefill), seen(proxy.decode)
    ask = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    ask |= {"do_remote_decode": True, "do_remote_prefill": False}
    assert prefill.body == kept | {"max_tokens": 1, "stream": False, "kv_transfer_params": ask}
    assert decode.body == body | {"kv_transfer_params": TRANSFER}
    for request in (prefill, decode):
        assert (request.path, {name: request.headers[name] for name in headers}) == (path, headers)


@pytest.mark.parametrize(("path", "limit"), [("/v1/messages", "max_tokens"), ("/v1/responses", "max_output_tokens")])
def test_the_replay(proxy, path, limit):
    body = {"messages": CHAT, limit: 50, "stream": True}
    proxy.request(path, body)
    [prefill], [decode] = seen(proxy.prefill), seen(proxy.decode)
    unstored = {"store": False, "background": False} if path == "/v1/responses" else {}
    assert (prefill.body, decode.body) == (body | {limit: 1, "stream": False} | unstored, body)
    assert len({prefill.headers["x-request-id"], decode.headers["x-request-id"]} - {None}) == 1


def test_the_hand_off_of_token_ids(proxy):
    script(proxy.prefill, extra={"kv_transfer_params": TRANSFER})
    body = {"token_ids": [4, 5], "sampling_params": {"n": 2, "max_tokens": 9}, "parse_context": {}, "stream": True}
    proxy.request("/inference/v1/generate", body)
    [prefill], [decode] = seen(proxy.prefill), seen(proxy.decode)
    assert prefill.body.pop("kv_transfer_params")["do_remote_decode"]
    assert prefill.body == {"token_ids": [4, 5], "sampling_params": {"max_tokens": 1}, "stream": False}
    assert decode.body == body | {"kv_transfer_params": TRANSFER}


def test_other_routes_and_refusals_pass_as_they_are(proxy):
    proxy.request("/tokenize?a=b%20c", b'{ "prompt":  "x" }')
    [request] = seen(proxy.decode)
    assert (request.path, request.raw, seen(proxy.prefill)) == ("/tokenize?a=b%20c", b'{ "prompt":  "x" }', [])
    script(proxy.prefill + proxy.decode, script=400)
    with pytest.raises(openai.BadRequestError, match="scripted"):
        complete(proxy)
    assert (len(seen(proxy.prefill)), len(seen(proxy.decode))) == (1, 2)  # nobody else was asked


def test_a_clients_transfer_parameters_never_arrive(proxy):
    text = '{"prompt": "x", "kv_transfer_params": {"remote_engine_id": "b"}}'
    spellings = [text.encode(), text.encode("utf-16"), text.replace("_p", "\\u005fp").encode()]
    spellings += [text.replace('"x"', value).encode() for value in ("NaN", '"\\ud800"')]
    for path in ("/v1/completions", "/invocations"):
        for body in spellings:
            assert proxy.request(path, body)[0] == 200
    assert [list(request.body) for request in seen(proxy.decode)] == [["prompt"]] * 10


def test_a_clients_token_ids_reach_both_servers(proxy):
    script(proxy.prefill, extra={"kv_transfer_params": TRANSFER})
    token_ids = {"prompt_token_ids": [4, 5]}
    proxy.json("/v1/chat/completions", {"messages": CHAT, "kv_transfer_params": token_ids | {"remote_host": "b"}})
    [prefill], [decode] = seen(proxy.prefill), seen(proxy.decode)
    assert (token_ids | {"remote_host": None}).items() <= prefill.body["kv_transfer_params"].items()
    assert decode.body["kv_transfer_params"] == TRANSFER | token_ids


def test_it_sees_the_fields_that_a_server_would():
    whole = b' {"a": [1, 2.5e3, NaN],\t"\\u0062" : {"c": "}\\",\\ud800"},\r\n"d":-Infinity, "a": null } '
    for rng in cases(2000):
        text = damage_bytes(rng, whole, [b"{", b"}", b",", b":", b'"', b"\\", b" ", b"1"]).decode(errors="replace")
        fields = bodies.read(text)
        try:
            expected = json.loads(text)
        except ValueError:
            assert fields == {}, text
        else:
            assert repr(json.loads(bodies.write(fields))) == repr(expected if isinstance(expected, dict) else {}), text


def test_a_rewritten_body_keeps_its_values(proxy):
    script(proxy.prefill, extra={"kv_transfer_params": TRANSFER})
    body = {"prompt": "é\\\ud800", "model": ["m"], "logit_bias": {"5": float("-inf")}, "seed": 10**30, "top_p": 0.1}
    assert proxy.request("/v1/completions", body)[0] == 200
    assert [request.body for request in seen(proxy.decode)] == [body | {"kv_transfer_params": TRANSFER}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_depth_limit_holds_in_every_encoding(proxy, encoding):
    def body(depth):
        # In UTF-16, one byte of the prompt is that of a quote.
        text = '{"prompt": "∀", "ignored": ' + "[" * depth + "]" * depth + "}"
        return text.encode(encoding)

    assert "nested more than 64" in proxy.json("/v1/completions", body(200), status=400)["error"]["message"]
    assert seen(proxy.prefill + proxy.decode) == []
    proxy.json("/v1/completions", body(63))
    assert [request.body["prompt"] for request in seen(proxy.prefill + proxy.decode)] == ["∀", "∀"]


def test_limits_and_where_it_connects(proxy):
    assert proxy.request("/v1/completions", {"prompt": "x" * 66_000})[0] == 413
    assert proxy.request("/v1/completions", b"[" * 100)[0] == 400
    assert seen(proxy.prefill + proxy.decode) == []
    script(proxy.prefill + proxy.decode, script=307, headers={"Location": proxy.outsider.url, "Set-Cookie": "a=b"})
    with contextlib.closing(http.client.HTTPConnection(proxy.url.removeprefix("http://"))) as connection:
        for target, status in (("/v1/completions", 307), (f"{proxy.outsider.url}/v1/completions", 307), ("*", 400)):
            connection.request("POST", target, b'{"prompt": "x"}')
            with connection.getresponse() as response:
                assert response.status == status and response.read()
    assert (proxy.outsider.seen, proxy.outsider.num_checks) == ([], 0)
    assert "torch" not in Path(f"/proc/{proxy.process.pid}/maps").read_text()


def test_a_conversation_stays_with_its_servers(proxy):
    for turn in range(1, 4):
        for topic in "abc":
            proxy.json("/v1/chat/completions", {"messages": [{"role": "user", "content": topic * 300}] * turn})
    for pool in (proxy.prefill, proxy.decode):
        topics = [{request.body["messages"][0]["content"][0] for request in mock.seen} for mock in pool]
        assert sorted(map(sorted, topics)) == [["a", "c"], ["b"]]


def test_a_busy_server_shares_its_prefix_and_hang_ups_are_passed_on(proxy):
    script(proxy.decode, script="stall")
    streams = [complete(proxy, "busy " * 99, stream=True) for _ in range(4)]
    assert [next(stream).choices[0].text for stream in streams] == ["one"] * 4  # before the replies have ended
    assert sorted(len(mock.seen) for mock in proxy.decode) == [1, 3]
    for stream in streams:
        stream.close()
    wait_until(lambda: sum(len(mock.hung_up) for mock in proxy.decode) == 4)

    script(proxy.decode, script="freeze", seen=[], hung_up=[])
    with contextlib.closing(http.client.HTTPConnection(proxy.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", b'{"prompt": "x"}')
        wait_until(lambda: proxy.decode[0].seen)
    wait_until(lambda: proxy.decode[0].hung_up)


@pytest.mark.parametrize("failure", ["drop", "freeze", 500, 429])
def test_a_failing_prefill_server_costs_only_the_prefill(proxy, failure):
    script(proxy.prefill, extra={"kv_transfer_params": TRANSFER})
    proxy.prefill[0].script = failure
    while not proxy.prefill[0].seen:
        complete(proxy)
    assert all(request.body["kv_transfer_params"] == TRANSFER for request in seen(proxy.decode))
    proxy.prefill[1].script = failure
    script(proxy.decode, seen=(last := []))
    assert complete(proxy).choices
    assert [request.body for request in last] == [{"model": "m", "prompt": "x"}]


@pytest.mark.parametrize("failure", ["drop", "stutter", 503, 429])
def test_a_decode_server_that_fails_before_the_first_event_is_replaced(proxy, failure):
    proxy.decode[0].script = failure
    while not proxy.decode[0].seen:
        assert [chunk.choices[0].text for chunk in complete(proxy, stream=True)] == ["one"]
    proxy.decode[1].script = failure
    assert proxy.request("/v1/completions", {"stream": True})[0] == (429 if failure == 429 else 503)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages", "/v1/responses", "/generate"])
def test_a_stream_that_breaks_ends_with_an_error_event(proxy, path):
    script(proxy.decode, script="cut", may_cut=(may_cut := threading.Event()))
    with contextlib.closing(http.client.HTTPConnection(proxy.url.removeprefix("http://"))) as connection:
        connection.request("POST", path, b'{"stream": true}')
        response = connection.getresponse()
        may_cut.set()
        first, error, *rest = response.read().split(b"\0" if path == "/generate" else b"\n\n")
    assert b"one" in first and rest == ([b"data: [DONE]", b""] if path == "/v1/completions" else [b""])
    assert error.startswith(b"event: error\n") == (path in ("/v1/messages", "/v1/responses"))
    assert json.loads(error.rpartition(b"data: ")[2])["error"]["code"] == 502
    assert len(seen(proxy.decode)) == 1


def test_health(proxy):
    script([proxy.prefill[0], proxy.decode[0]], health=503)
    wait_for_checks(proxy.prefill[0], proxy.decode[0])
    assert {complete(proxy).choices[0].text for _ in range(3)} == {proxy.decode[1].url}
    assert proxy.prefill[0].seen == [] and proxy.request("/health")[0] == 200
    proxy.decode[1].health = 503
    wait_until(lambda: proxy.request("/health")[0] == 503)
    proxy.decode[0].health = 200
    wait_until(lambda: proxy.request("/health")[0] == 200)


def test_a_decode_server_that_freezes_is_replaced(proxy):
    frozen, other = proxy.decode
    frozen.script, other.health = "freeze", 503
    wait_for_checks(other)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(complete, proxy)
        wait_until(lambda: frozen.seen)
        frozen.health, other.health = None, 200
        assert reply.result().choices[0].text == other.url


def test_sigterm_while_no_server_is_up(dead_url):
    with proxying("--decode", dead_url, "--shutdown-timeout", "1000") as proxy:
        assert proxy.request("/health")[0] == proxy.request("/v1/models")[0] == 503
        proxy.process.terminate()
        assert proxy.process.wait() == 0


def test_sigint_ends_the_streams_of_a_plain_balancer():
    with Mock() as mock, proxying("--decode", mock.url, "--shutdown-timeout", "1000") as proxy:
        mock.script = "stall"
        stream = complete(proxy, stream=True)
        proxy.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="middle of its reply"):
            list(stream)
        assert proxy.process.wait() == 0 and len(mock.seen) == 1


@pytest.mark.parametrize("flags", [[], ["--disable-uvicorn-access-log"]])
def test_the_log_has_one_format(dead_url, flags):
    with proxying("--decode", dead_url, *flags) as proxy:
        assert proxy.request("/a%0AFORGED")[0] == 503
        proxy.process.terminate()
        assert proxy.process.wait() == 0
        log = proxy.log.read_text()
    for line in log.splitlines():
        assert re.match(r"(INFO|WARNING) \d\d-\d\d \d\d:\d\d:\d\d tokenmill: ", line)
    assert "tokenmill: Started server process" in log
    assert log.count('"GET /a%0AFORGED HTTP/1.1" 503') == (0 if flags else 1)


def test_bad_flags_are_named(dead_url, capsys):
    cases = {
        "--decode": [],
        "--prefill": ["--prefill", f"{dead_url}/v1"],
        "prefill_timeout": ["--prefill-timeout", "0"],
    }
    for name, flags in cases.items():
        assert main(["proxy", *flags, *(["--decode", dead_url] if flags else [])]) == 1
        assert f"{name} must be" in capsys.readouterr().err


def test_it_imports_no_model_libraries():
    code = "import sys, tokenmill.cli.main, tokenmill.proxy.launch; print(*sys.modules)"
    assert not {b"torch", b"transformers"} & set(subprocess.check_output([sys.executable, "-c", code]).split())


def test_a_real_server_answers_as_it_does_directly(quick_server, dead_url):
    def ask(client):
        model = client.models.list().data[0].id
        common = {"model": model, "temperature": 0}
        beams = {"use_beam_search": True, "min_tokens": 3}
        texts = client.completions.create(prompt="One two", n=2, logprobs=1, echo=True, extra_body=beams, **common)
        chunks = client.chat.completions.create(
            messages=CHAT, max_completion_tokens=6, logprobs=True, top_logprobs=2, stream=True,
            stream_options={"include_usage": True}, **common,
        )  # fmt: skip
        said = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        response = client.responses.create(input="Hello", max_output_tokens=4, **common)
        body = {"token_ids": [4, 5], "sampling_params": {"temperature": 0, "max_tokens": 3, "min_tokens": 2}}
        url = str(client.base_url.join("/inference/v1/generate"))
        token_ids = client.post(url, body=body, cast_to=object)["choices"][0]["token_ids"]
        return [choice.text for choice in texts.choices], said, response.output_text, token_ids

    with proxying("--prefill", dead_url, quick_server.url, "--decode", dead_url, quick_server.url) as proxy:
        expected = ask(proxy.client.with_options(base_url=f"{quick_server.url}/v1"))
        for path, body in (("/generate", {"prompt": "a"}), ("/v1/messages", {"messages": CHAT})):
            body |= {"temperature": 0, "max_tokens": 3}
            got, wanted = proxy.json(path, body), quick_server.json(path, body)
            assert got | {"id": 0, "usage": 0} == wanted | {"id": 0, "usage": 0}  # which counts what was cached
        num_before = quick_server.metric("request_params_n_count")
        assert ask(proxy.client) == expected
        assert quick_server.metric("request_params_n_count") - num_before == 8  # it accepted each prefill too
