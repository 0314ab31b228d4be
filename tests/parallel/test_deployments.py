"""Whole deployments: real servers, a real etcd, real Mooncake and the proxy."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from isolation import on_loopback_only
from servers import Server, free_port, serving, wait_until
from support import greedy, random_ids, reference_greedy, save_tiny, start, tokens_of

HITS = "external_prefix_cache_hits_total"


@pytest.fixture
def model(tmp_path, smol_tokenizer):
    """Random weights, with a small tokenizer so that every token has a text."""
    save_tiny(tmp_path / "model", "llama", max_position_embeddings=8192)
    smol_tokenizer.train_new_from_iterator(
        ["the mill by the river turns grain into fine flour " * 3], 300
    ).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def _has_mooncake():
    if not shutil.which("etcd") or subprocess.run([sys.executable, "-c", "import mooncake.engine"]).returncode:
        assert "TOKENMILL_TEST_EVERYTHING" not in os.environ, "etcd or Mooncake's libraries are missing"
        pytest.skip("needs etcd, and Mooncake with libibverbs")


@pytest.mark.slow
def test_a_tp2_server_takes_500_requests_at_once(model):
    prompts = [random_ids(48, index % 5) + random_ids(1 + index % 7, index) for index in range(500)]
    llm = start(model, skip_tokenizer_init=False)
    expected = [result.outputs[0].text for result in llm.generate(prompts, greedy(20), use_tqdm=False)]
    flags = ["-tp", "2", "--enable-prefix-caching", "--num-gpu-blocks-override", "60", "--max-model-len", "256"]
    env = {"TOKENMILL_SHARE_GPUS": "1"} if torch.cuda.device_count() < 2 else {}
    with serving(model, *flags, env=env) as server, ThreadPoolExecutor(500) as clients:
        body = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
        texts = list(clients.map(lambda ids: server.json("/generate", body | {"prompt": ids})["text"][0], prompts))
        assert texts == [llm.get_tokenizer().decode(ids) + text for ids, text in zip(prompts, expected, strict=True)]
        assert server.metric("num_preemptions_total") > 0
        assert server.metric("prefix_cache_hits_total") > 0


@contextlib.contextmanager
def running(*command, **options):
    process = subprocess.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(60)


def engine_of(server):
    [engine] = [
        each for each in psutil.Process(server.process.pid).children() if "tokenmill.engine.process" in each.cmdline()
    ]
    return engine


@pytest.mark.usefixtures("_has_mooncake")
@on_loopback_only
@pytest.mark.slow
def test_mooncake_with_etcd_survives_its_producer(model, tmp_path):
    etcd_url, settings = f"http://127.0.0.1:{free_port()}", tmp_path / "mooncake.json"
    file = {
        "prefill_url": f"127.0.0.1:{free_port()}",
        "decode_url": "127.0.0.1:13103",
        "Protocol": "TCP",
        "device_name": "",
    }
    settings.write_text(
        json.dumps(file | {"metadata_server": etcd_url[7:], "metadata_backend": "etcd"}, indent=1),
        "utf-8-sig",
        newline="\r\n",
    )
    single = start(model, skip_tokenizer_init=False)

    def serve(role):  # with such a small buffer, a transfer takes many steps
        config = {"kv_connector": "MooncakeConnector", "kv_role": role, "kv_buffer_size": 1, "kv_parallel_size": 2}
        config["kv_connector_extra_config"] = {"timeout": 8}
        return serving(model, "--kv-transfer-config", json.dumps(config), env={"MOONCAKE_CONFIG_PATH": str(settings)})

    def complete(server, ids, max_tokens=12):
        body = {"prompt": ids, "temperature": 0, "max_tokens": max_tokens, "ignore_eos": True}
        return server.json("/v1/completions", body)["choices"][0]["text"]

    def expected(ids):
        return single.generate(ids, greedy(12), use_tqdm=False)[0].outputs[0].text

    def interrupt_transfer(producer, ids, signal_number):
        """Replay a prompt as the old proxy does, and signal the producer once blocks are arriving."""
        complete(producer, ids, max_tokens=1)
        before, engine = consumer.metric(HITS), engine_of(producer)
        reply = clients.submit(complete, consumer, ids)
        while consumer.metric(HITS) == before:
            assert not reply.done()
        engine.send_signal(signal_number)
        assert reply.result() == expected(ids)
        assert 0 < consumer.metric(HITS) - before < len(ids) - 16

    with contextlib.ExitStack() as stack:
        urls = ["--listen-client-urls", etcd_url, "--advertise-client-urls", etcd_url]
        stack.enter_context(running("etcd", "--data-dir", tmp_path / "etcd", *urls, stderr=subprocess.DEVNULL))
        clients, (consumer, producer) = (
            stack.enter_context(ThreadPoolExecutor()),
            map(stack.enter_context, map(serve, ("kv_consumer", "kv_producer"))),
        )
        flags = ["--prefill", producer.url, "--decode", consumer.url]
        proxy = stack.enter_context(
            serving(*flags, launcher=("tokenmill", "proxy"), local=["--host", "127.0.0.1", "--port", "0"])
        )
        long, short = random_ids(1000, 0), random_ids(4, 0)
        assert [complete(proxy, ids) for ids in (long, short)] == [expected(long), expected(short)]
        assert consumer.metric(HITS) == consumer.metric("prompt_tokens_cached_total") == 992
        asked = {"prompt": short, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        hand_off = producer.json("/v1/completions", asked)["kv_transfer_params"]
        assert f"{hand_off['remote_host']}:{hand_off['remote_port']}" == file["prefill_url"]

        interrupt_transfer(producer, random_ids(6000, 1), signal.SIGKILL)
        assert complete(proxy, long[::-1]) == expected(long[::-1])
        wait_until(lambda: "The engine is back" in producer.log.read_text())
        time.sleep(5)  # the consumer leaves a failed peer alone for this long
        interrupt_transfer(producer, random_ids(6000, 2), signal.SIGSTOP)

        time.sleep(5)
        asked = consumer.metric("external_prefix_cache_queries_total")
        clients.submit(complete, consumer, random_ids(99, 3))
        wait_until(lambda: consumer.metric("external_prefix_cache_queries_total") > asked)
        for server in (consumer, producer, proxy):  # one waits for its peer, and the other for its frozen engine
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(20) == 0


@contextlib.contextmanager
def running_example(model, connector):
    """Yield the script's process, its proxy and its decode server."""
    script = Path(__file__).parents[2] / "examples/disaggregated.sh"
    port = free_port()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"CONNECTOR": connector, "PORT": str(port), "PATH": path}
    with running("bash", script, model, "--dtype", "float32", env=env, stdout=subprocess.PIPE, text=True) as process:
        assert any("Ready" in line for line in process.stdout)
        yield process, *(Server(None, None, f"http://127.0.0.1:{each}") for each in (port, port + 2))


@pytest.mark.usefixtures("_has_mooncake")
@on_loopback_only
@pytest.mark.slow
def test_the_example_over_mooncake_without_etcd(model):
    with running_example(model, "MooncakeConnector") as (_, proxy, consumer):
        ids = random_ids(70, 0)
        body = {"prompt": ids, "temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        got = [token for event in proxy.events("/v1/completions", body) for token in event["choices"][0]["token_ids"]]
        assert [got] == tokens_of(start(model).generate(ids, greedy(8)))
        assert consumer.metric(HITS) == 64


@pytest.fixture
def _has_mooncake_for_cuda():
    check = "import mooncake.engine; assert mooncake.engine.SUPPORT_CUDA"
    if subprocess.run([sys.executable, "-c", check]).returncode:
        pytest.skip("needs a build of Mooncake for CUDA")


@pytest.mark.gpu
@pytest.mark.usefixtures("_has_mooncake_for_cuda")
@on_loopback_only
def test_mooncake_moves_blocks_from_gpu_memory_to_any_consumer(tiny, capfd):
    settings = {
        "kv_port": free_port(),
        "kv_buffer_size": 1e5,
        "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
    }

    def start_peer(role, connector, device):
        own = {"kv_role": role, "kv_connector": connector, "kv_buffer_device": device}
        return start(tiny.folder, kv_transfer_config=settings | own, enforce_eager=True)

    roles = ["kv_producer", *["kv_consumer"] * 3]
    with ThreadPoolExecutor() as threads:
        connectors = [*["MooncakeConnector"] * 3, "TcpConnector"]
        producer, *consumers = threads.map(start_peer, roles, connectors, ["cuda", "cuda", "cpu", None])
    assert capfd.readouterr().err.count("Mooncake moves blocks in GPU memory") == 2
    for seed, consumer in enumerate(consumers):
        prompt = random_ids(230, seed)
        producer.generate(prompt, greedy(1), use_tqdm=False)
        [result] = consumer.generate(prompt, greedy(10), use_tqdm=False)
        assert result.num_cached_tokens == 224
        assert result.outputs[0].token_ids == reference_greedy(tiny.model, prompt, 10)


@pytest.mark.slow
def test_the_example_outlives_its_prefill_server(model):
    with running_example(model, "TcpConnector") as (script, proxy, _):
        [producer] = [each for each in psutil.Process(script.pid).children() if "kv_producer" in str(each.cmdline())]
        producer.kill()
        wait_until(lambda: not producer.is_running())
        body = {"prompt": random_ids(70, 0), "max_tokens": 200, "ignore_eos": True}
        assert proxy.json("/v1/completions", body)["usage"]["completion_tokens"] == 200
        assert script.poll() is None
