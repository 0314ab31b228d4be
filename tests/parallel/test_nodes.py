"""The docs' commands for several machines, as real processes on loopback. A start is slow, so each test does much."""

import contextlib
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from servers import LOCAL, Server, free_ports, wait_until
from support import DEEPSEEK, greedy, random_ids, reference_greedy, save_tiny, tokens_of

from tokenmill.cli.main import main

PAGE = (Path(__file__).parents[2] / "docs/scaling.md").read_text()
COMMANDS = re.findall(r"^tokenmill serve MODEL (.* HEAD\b.*)$", PAGE, re.MULTILINE)
PROMPTS = [random_ids(40, 0), random_ids(20, 1), [5]]
SILENCE = {"TOKENMILL_RANK_TIMEOUT_SECONDS": "6"}


class Machine(Server):
    def says(self, text, times=1):
        def has_said():
            has_ended = self.process.poll() is not None
            log = self.log.read_text()
            assert log.count(text) >= times or not has_ended, log
            return log.count(text) >= times

        wait_until(has_said)

    def serves(self):
        self.says("Serving")
        self.url = wait_until(lambda: re.search(r"Serving .* on (\S+)\n", self.log.read_text()))[1]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal_all(self, number):
        """As when the whole machine stops."""
        for process in [*self.children(), psutil.Process(self.process.pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def complete(self):
        body = {"prompt": PROMPTS, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return [choice["token_ids"] for choice in self.json("/v1/completions", body)["choices"]]


@pytest.fixture
def launch(tiny, tmp_path):
    machines = []

    def start(command, *flags, env=None, folder=tiny.folder):
        words = [str(folder), *command.replace("HEAD", "127.0.0.1").split(), *LOCAL, "--skip-tokenizer-init"]
        log = tmp_path / f"{len(machines)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", "tokenmill", "serve", *words, *map(str, flags)],
                stdout=file,
                stderr=file,
                env=os.environ | {"TOKENMILL_SHARE_GPUS": "1"} | (env or {}),
                start_new_session=True,
            )
        machines.append(Machine(process, log))
        return machines[-1]

    yield start
    for machine in machines:
        if machine.process.poll() is None:
            machine.signal_all(signal.SIGKILL)
        machine.process.wait()
        print(machine.log.read_text()[-3000:])


@pytest.fixture(scope="module")
def expected(tiny_llm):
    return [list(tokens) for tokens in tokens_of(tiny_llm.generate(PROMPTS, greedy(12), use_tqdm=False))]


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@pytest.mark.slow
def test_a_model_on_two_nodes_outlives_a_killed_node_but_no_node_outlives_a_frozen_head(launch, expected):
    port = free_ports(1)
    head_command, node_command = (f"{each.replace('-tp 8', '-tp 1')} --master-port {port}" for each in COMMANDS[:2])
    head = launch(head_command)
    misfit = launch(node_command, "--max-model-len", 64)
    assert misfit.process.wait() == 1
    for machine in (misfit, head):
        machine.says("max_model_len is None on the head, and 64 on the headless node")
    with socket.create_connection(("127.0.0.1", port)) as probe:
        probe.sendall(b"GET / HTTP/1.1\r\n\r\n")
        node = launch(node_command)
        head.serves()
    assert head.complete() == expected
    assert len(node.children()) == 1
    assert "libtorch" not in Path(f"/proc/{node.process.pid}/maps").read_text()

    node.signal_all(signal.SIGSTOP)  # so that the request is open when the node goes
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(head.complete)
        node.signal_all(signal.SIGKILL)
        head.says("The engine was lost (killed), and restarts. Rank 1 was")
        head.says("Waiting at", times=2)
        assert head.request("/ready")[0] == 503 and not reply.done()
        node = launch(node_command, env=SILENCE | {"TOKENMILL_NODE_TIMEOUT_SECONDS": "2"})
        assert reply.result() == expected

    ranks = node.children()
    head.signal_all(signal.SIGSTOP)
    assert node.process.wait() == 1 and have_ended(ranks)
    node.says("stopped answering (TOKENMILL_RANK_TIMEOUT_SECONDS=6), so this node has ended its ranks")
    node.says("No head asked for this node")


@pytest.mark.slow
def test_replicas_on_two_nodes_outlive_a_frozen_node_which_waits_again_for_a_killed_head(launch, expected):
    port = free_ports(3)
    head_command, node_command = (f"{each} --data-parallel-rpc-port {port}" for each in COMMANDS[2:4])
    head_command = head_command.replace("-dp 3", "-dp 2")
    node_command = node_command.replace("-dp 3", "-dp 2").replace("local 2", "local 1")
    node = launch(node_command)
    head = launch(head_command, env=SILENCE)
    head.serves()
    assert head.complete() == expected

    node.signal_all(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(head.complete)
        head.says("The engine was lost (frozen)")
        assert head.complete() == expected  # on the head's own replica
        assert not reply.done()
        node.signal_all(signal.SIGCONT)
        assert reply.result() == expected

    ranks = node.children()
    head.process.kill()
    node.says("Waiting for the head", times=3)
    assert ranks and have_ended(ranks)
    node.process.terminate()
    assert node.process.wait() == 0


@pytest.mark.slow
def test_lanes_on_two_nodes(launch, tmp_path):
    tiny, port = save_tiny(tmp_path / "model", "deepseek_v3", **DEEPSEEK), free_ports(1)
    commands = [each.replace("16", "2") for each in COMMANDS[4:]]
    head, node = (launch(each, "--master-port", port, folder=tiny.folder) for each in commands)
    head.serves()
    assert head.complete() == [reference_greedy(tiny.model, prompt, 12) for prompt in PROMPTS]
    node.says("as ranks [1]")


@pytest.mark.slow
def test_a_head_whose_node_never_comes_exits(launch):
    head = launch("--data-parallel-size-local 0", "-dpp", free_ports(1), env={"TOKENMILL_NODE_TIMEOUT_SECONDS": "0.5"})
    assert head.process.wait() == 1
    head.says("No node with worker 0 came to 127.0.0.1")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_node_starts_nothing_for_a_stranger(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TOKENMILL_NODE_TIMEOUT_SECONDS", "0.01")
    payload = pickle.dumps(Touches(tmp_path / "ran"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        port = str(listener.getsockname()[1])
        status = threads.submit(main, ["serve", "model", "--headless", "--master-port", port])
        with listener.accept()[0] as connection:
            connection.sendall(len(payload).to_bytes(4) + payload)
            assert status.result() == 1
    assert "No head asked for this node" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
