"""`tokenmill chat` as a client of a running server."""

import io
import signal
import subprocess
import sys

import pytest
from aiohttp import web
from mock_server import delta, event, mock_server

from tokenmill.cli.main import main


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with mock_server() as mock:
        yield mock


@pytest.fixture
def chat(server, monkeypatch, capsys):
    def run(typed, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        assert main(["chat", f"--url={server.url}/v1", *flags]) == status
        return capsys.readouterr()

    return run


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_a_real_server_answers_and_the_cut_is_marked(quick_server, capsys):
    body = {"messages": [{"role": "user", "content": "Hello"}], "seed": 3, "max_tokens": 5}
    message = quick_server.json("/v1/chat/completions", body)["choices"][0]["message"]
    capsys.readouterr()
    assert main(["chat", "--url", quick_server.url, "--quick=Hello", "--seed=3", "--max-tokens=5"]) == 0
    out, err = capsys.readouterr()
    thought, _, mark = err.partition("[Cut off")
    assert (thought + out).strip() == (message.get("reasoning") or message["content"]).strip() and mark


def test_answers_are_remembered_without_their_reasoning(server, chat):
    server.faults = {0: [event(delta(reasoning="Hm.")), event(delta(content="Hi")), event(delta("stop", content="!"))]}
    out, err = chat("\ufeffOne\r\n/help\r\nTwo\r\n/clear\r\nThree\r\n", "--system-prompt=Be brief.")
    assert [contents(body)[1:] for body in server.bodies] == [["One"], ["One", "Hi!", "Two"], ["Three"]]
    assert {body["messages"][0]["content"] for body in server.bodies} == {"Be brief."}
    assert out == "Hi!\néé\néé\n"
    assert err.startswith("Hm.\n/clear") and err.count("[Cut off") == 2


def test_only_the_given_settings_are_sent(server, chat):
    server.api_key = "right"
    chat("Hi\n", "--api-key=right")
    chat("Hi\n", "--api-key=right", "--model-name=second", "--top-k=2", "--stop=.")
    common = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    assert server.bodies == [common | {"model": "first"}, common | {"model": "second", "top_k": 2, "stop": ["."]}]


def test_a_refused_turn_is_forgotten_and_a_broken_one_ends_a_script(server, chat):
    server.faults = {
        0: web.json_response({"error": {"message": "Too long."}}, status=400),
        2: [event(delta(content="a"))],
    }
    _, err = chat("One\nTwo\nThree\nFour\n", status=1)
    assert [contents(body) for body in server.bodies] == [["One"], ["Two"], ["Two", "éé", "Three"]]
    assert "Too long. /clear starts over." in err and err.endswith("The stream ended before the reply did.\n")


def test_ctrl_c_stops_only_the_reply(server):
    def endless():
        yield event(delta(content="a"))
        while True:
            yield b": waiting\n\n"

    server.faults = {0: endless()}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "tokenmill", "chat", "--url", server.url], **pipes) as process:
        process.stdin.write(b"One\nTwo\n")
        process.stdin.flush()
        assert process.stdout.read(1) == b"a"
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert process.returncode == 0 and b"[Stopped." in err
    assert contents(server.bodies[1]) == ["Two"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dtype=half"], "--dtype does not apply to a running server"),
        (["--chat-template=mine.jinja"], "--chat-template does not apply"),
        (["--top-p=2"], "top_p must be"),
        (["one", "--model-name=two"], "Name one model"),
        (["--url=no scheme"], "--url must be"),
    ],
)
def test_mistakes_send_nothing(server, chat, flags, message):
    assert message in chat("Hi\n", *flags, status=1).err and not server.bodies
