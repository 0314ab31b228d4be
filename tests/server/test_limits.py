"""No request hurts another: sizes are checked before work is done, and each refusal names its limit."""

import argparse
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from conversations import PATHS, request_body
from servers import serving, wait_until

from tokenmill.cli import parsing, serve
from tokenmill.settings.server import ServerArgs, settle

COMPLETIONS = "/v1/completions"
ENDLESS = {"max_tokens": 150_000, "ignore_eos": True}
NUM_PLACES = 4 + 20
RUNAWAY = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{{ messages[0].content }}"


@pytest.fixture(scope="module")
def server(wordy):
    flags = ["--max-num-seqs", "4", "--max-queued-requests", "20", "--trust-request-chat-template"]
    flags += ["--max-json-values", "400000", "--max-json-objects", "150000"]
    flags += ["--override-generation-config", '{"frequency_penalty": -2, "presence_penalty": -2, "num_beams": 2}']
    with serving(wordy, *flags, "--api-key", "key", key="key") as running:
        yield running


def send(server, path, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", path, json.dumps(body), {"x-api-key": server.key})
    return connection


def num_sequences(server):
    return server.metric("num_requests_running") + server.metric("num_requests_waiting")


def test_requests_that_come_together_share_the_queue(server):
    body = ENDLESS | {"prompt": ["Hi " * 200] * 5, "n": 2, "stream": True}
    connections = [send(server, COMPLETIONS, body) for _ in range(12)]
    with ThreadPoolExecutor(12) as threads:
        replies = list(threads.map(http.client.HTTPConnection.getresponse, connections))
    assert sorted(reply.status for reply in replies) == [200] * 2 + [429] * 10
    assert "--max-queued-requests" in next(reply for reply in replies if reply.status == 429).read().decode()
    wait_until(lambda: num_sequences(server) == 20)
    for each in (*replies, *connections):
        each.close()
    wait_until(lambda: num_sequences(server) == 0)
    whole_queue = {"prompt": ["Hi"] * NUM_PLACES, "max_tokens": 1}
    assert len(server.json(COMPLETIONS, whole_queue)["choices"]) == NUM_PLACES


@pytest.mark.parametrize("path", ["/health", "/ping", COMPLETIONS])
def test_a_body_without_a_key_is_not_read(server, path):
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 60000000\r\n\r\n{{".encode())
        assert connection.recv(12).startswith(b"HTTP/1.1 ")


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"prompt": ["Hi"] * (NUM_PLACES + 1)}, 400, "--max-queued-requests"),
        ({"stop": [str(number) for number in range(257)]}, 400, "at most 256"),
        ({"logit_bias": dict.fromkeys(map(str, range(100_000)), 1)}, 400, "2048 tokens"),
        ({"bad_words": ["a" * 2_200_000]}, 400, "2048 tokens"),
        ({"cache_salt": "a" * 4097}, 400, "4096"),
        ({"request_id": "a" * 4097}, 400, "4096"),
        ({"ignored": [0] * 400_001}, 413, "--max-json-values"),
        ({"ignored": [[]] * 150_001}, 413, "--max-json-objects"),
    ],
    ids=["prompts", "stops", "biases", "bad word", "salt", "id", "values", "objects"],
)
def test_a_refusal_names_its_limit(server, fields, status, message):
    assert message in server.json(COMPLETIONS, {"prompt": "Hi"} | fields, status)["error"]["message"]


@pytest.mark.parametrize("protocol", PATHS)
def test_every_protocol_limits_the_parts_of_a_message(server, protocol):
    part = {"type": "input_text" if protocol == "responses" else "text", "text": "a"}
    body = request_body(protocol, [part] * 16_385, max_tokens=1)
    assert "at most 16384" in server.json(PATHS[protocol], body, 400)["error"]["message"]


def test_a_long_text_is_truncated_as_if_it_were_tokenized_whole(server, smol_tokenizer):
    text = 'Rivers run to the "sea", 12 of them 🌊\n' * 55_000
    token_ids = smol_tokenizer.encode(text)
    assert server.json("/tokenize", {"prompt": text})["tokens"] == token_ids
    start = token_ids[:99_000]
    assert server.json("/detokenize", {"tokens": start})["prompt"] == smol_tokenizer.decode(start)
    body = {"prompt": text, "truncate_prompt_tokens": 5, "max_tokens": 1, "return_token_ids": True}
    assert server.json(COMPLETIONS, body)["choices"][0]["prompt_token_ids"] == token_ids[-5:]


def test_the_servers_penalties_apply_unless_the_request_has_its_own(server):
    def tokens(**fields):
        body = {"prompt": "Hi", "temperature": 0, "max_tokens": 12, "return_token_ids": True}
        return server.json(COMPLETIONS, body | fields)["choices"][0]["token_ids"]

    assert tokens() == tokens(frequency_penalty=-2, presence_penalty=-2)
    assert tokens() != tokens(frequency_penalty=0, presence_penalty=0)
    assert "have no effect: num_beams" in server.log.read_text()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        pytest.param(RUNAWAY, "takes over 5 s", marks=pytest.mark.slow),
        ("{{ (messages[0].content * 10**9) | length }}", "MiB of memory"),
        ("{{ messages[0].content * 10**6 }}", "times as much text"),
    ],
    ids=["time", "memory", "length"],
)
def test_a_requests_template_is_held_to_limits(server, template, message):
    body = request_body("chat", max_tokens=1, chat_template=template)
    assert message in server.json(PATHS["chat"], body, 400)["error"]["message"]
    server.json(PATHS["chat"], body | {"chat_template": "{{ messages[0].content }}"})


def test_a_template_is_stopped_when_its_client_leaves(server):
    def renderers(*statuses):
        children = psutil.Process(server.process.pid).children()
        return [each for each in children if each.status() in statuses and "renderer" in " ".join(each.cmdline())]

    server.json(PATHS["chat"], request_body("chat", max_tokens=1, chat_template="{{ messages[0].content }}"))
    wait_until(lambda: not renderers(psutil.STATUS_RUNNING))
    [renderer] = renderers(psutil.STATUS_SLEEPING)
    began_s = renderer.cpu_times().user
    connection = send(server, PATHS["chat"], request_body("chat", chat_template=RUNAWAY))
    wait_until(lambda: renderer.cpu_times().user > began_s + 0.1)
    connection.close()
    wait_until(lambda: not renderer.is_running())


@pytest.mark.parametrize("line", ["api-key: []", "api-key: ''", "api-key: [' ']"])
def test_a_blank_key_is_not_taken_without_a_word(tmp_path, caplog, line):
    (tmp_path / "config.yaml").write_text(line)
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    settle(ServerArgs(api_key=parsing.parse(parser, ["--config", str(tmp_path / "config.yaml")]).api_key))
    assert "the server is open to anyone" in caplog.text
