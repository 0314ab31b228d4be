"""Faults from outside, into a real server under load. TOKENMILL_FAULTS=20 repeats each that many times in a row."""

import contextlib
import itertools
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest
from recovery.sabotage import POISONS, arm
from servers import serving, wait_until
from support import random_ids
from vision_models import data_url, image_part, noise, save_seeing

NUM_FAULTS = int(os.environ.get("TOKENMILL_FAULTS", "1"))
FLAGS = ["--max-num-seqs", "6", "--max-num-batched-tokens", "64"]
ENV = {"TOKENMILL_RANK_TIMEOUT_SECONDS": "6", "TOKENMILL_SHARE_GPUS": "1"}
SAMPLING = [
    {"seed": seed, "max_tokens": 120, "n": 1 + seed % 2, "ignore_eos": True, "return_token_ids": True}
    | {"top_p": 0.9, "presence_penalty": 0.5 * (seed % 3)}
    for seed in range(6)
]
PICTURES = [noise(56, 40), noise(24, 48, seed=1), noise(48, 56, seed=2)]


class Load(NamedTuple):
    arguments: list  # of the server
    bodies: list[dict]


@pytest.fixture(scope="module")
def dense(tiny):
    bodies = [each | {"prompt": random_ids(5 + 11 * seed, seed)} for seed, each in enumerate(SAMPLING)]
    return Load([tiny.folder, "--skip-tokenizer-init", *FLAGS], bodies)


@pytest.fixture(scope="module")
def hybrid_with_images(tmp_path_factory):
    """Chats share some of their pictures. With no cache for those, only open requests keep them in the journal."""
    folder = save_seeing(tmp_path_factory.mktemp("seeing"), "qwen3.5").folder
    bodies = []
    for each, shown in zip(SAMPLING, [[], [0], [0, 1], [1], [2, 0], [2, 2]], strict=True):
        parts = [*(image_part(data_url(PICTURES[index])) for index in shown), {"type": "text", "text": "What is it?"}]
        bodies.append(each | {"messages": [{"role": "user", "content": parts}]})
    return Load([folder, "--mm-processor-cache-gb", "0", *FLAGS], bodies)


def path_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def streamed(server, body):
    """Return each sample's tokens, with its finish reason after them."""
    samples = [[] for _ in range(body["n"])]
    for event in server.events(path_of(body), body):
        for choice in event["choices"]:
            samples[choice["index"]] += (choice.get("token_ids") or []) + [choice["finish_reason"]] * bool(
                choice["finish_reason"]
            )
    return samples


def restarts(server):
    found = (each for each in server.samples() if each.name == "tokenmill:engine_restarts_total")
    return {each.labels["cause"]: each.value for each in found if each.value}


def find(server, module):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [each for each in family if module in each.cmdline()][-1]


def have_ended(processes):
    return all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, timeout=0)[1])


@contextlib.contextmanager
def under_load(server, bodies):
    """Stream each body over and over, and hold every stream to that of the undisturbed server."""
    expected, is_over = [streamed(server, body) for body in bodies], threading.Event()
    assert all(len(sample) == 121 for samples in expected for sample in samples)

    def repeat(body, wanted):
        while not is_over.is_set():
            assert streamed(server, body) == wanted

    with ThreadPoolExecutor(len(bodies)) as threads:
        clients = [threads.submit(repeat, *pair) for pair in zip(bodies, expected, strict=True)]
        try:
            yield
        finally:
            is_over.set()
        for client in clients:
            client.result()


def await_progress(server):
    count = server.metric("generation_tokens_total")
    wait_until(lambda: server.metric("generation_tokens_total") > count + 50)


@pytest.mark.timeout(300 * NUM_FAULTS)
@pytest.mark.parametrize(
    ("model", "victim", "flags"),
    [
        ("dense", "tokenmill.engine.process", []),
        pytest.param("hybrid_with_images", "tokenmill.engine.process", [], marks=pytest.mark.slow),
        pytest.param("hybrid_with_images", "tokenmill.executor.rank", ["-tp", "2"], marks=pytest.mark.slow),
    ],
    ids=["dense-engine", "hybrid-engine", "hybrid-rank"],
)
def test_streams_outlive_a_killed_or_frozen_process(request, model, victim, flags):
    load = request.getfixturevalue(model)
    with serving(*load.arguments, *flags, env=ENV) as server:
        libraries = [each.path for each in find(server, "tokenmill.engine.process").memory_maps()]
        assert any("libtorch" in path for path in libraries) == (not flags)  # ranks would wait for its import
        with under_load(server, load.bodies):
            for fault, _ in itertools.product([signal.SIGKILL, signal.SIGSTOP], range(NUM_FAULTS)):
                await_progress(server)
                old = psutil.Process(server.process.pid).children(recursive=True)
                find(server, victim).send_signal(fault)
                wait_until(lambda: server.request("/ready")[0] == 503)
                assert server.request("/health")[0] == 200 and server.metric("num_requests_waiting") > 0
                wait_until(lambda: server.request("/ready")[0] == 200)
                assert have_ended(old)
        assert restarts(server) == {"killed": NUM_FAULTS, "frozen": NUM_FAULTS}
        log, name = server.log.read_text(), "Rank 1" if flags else "The engine's process"
        assert f"{name} was killed by signal 9" in log and f"{name} has stopped answering" in log

        family = psutil.Process(server.process.pid).children(recursive=True)
        find(server, victim).suspend()  # it cannot notice anything on its own
        server.process.kill()
        wait_until(lambda: have_ended(family))


@pytest.mark.parametrize("poison", ["abort", pytest.param("illegal", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_deadly_request_gets_500_and_failed_starts_end_the_server(hybrid_with_images, tmp_path, monkeypatch, poison):
    arguments, bodies = hybrid_with_images
    arm(tmp_path, monkeypatch)
    with serving(*arguments) as server:
        with under_load(server, bodies):
            await_progress(server)
            error = server.json("/v1/completions", {"prompt": POISONS[poison]}, status=500)["error"]
        assert "brought the engine down" in error["message"] and sum(restarts(server).values()) == 2
        (tmp_path / "broken").touch()
        find(server, "tokenmill.engine.process").kill()
        server.json(path_of(bodies[1]), bodies[1], status=503)
        assert server.process.wait() == 1
        assert re.search("given up.*exited with status 7", server.log.read_text().splitlines()[-1])
