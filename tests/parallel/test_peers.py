"""Disaggregated prefill between engines over the built-in TCP, and the host tier."""

import contextlib
import socket
import subprocess
import sys
import threading
from collections import defaultdict

import pytest
import torch
from draft_heads import QwenMtp
from models.test_families import CASES
from models.test_formats import save_quantized
from msgspec.structs import replace
from servers import free_port, wait_until
from support import (
    DEEPSEEK,
    ENGINE,
    HYBRID,
    embed,
    greedy,
    metric,
    random_ids,
    reference_greedy,
    save_tiny,
    start,
    tokens_of,
)
from tokenmill.config import KVTransferConfig

from tokenmill import ConfigError
from tokenmill.core.messages import NewRequest, Sampling
from tokenmill.engine.request import Request
from tokenmill.worker.cache.moves import Mover

PROMPT = random_ids(150, 0)


def start_peer(folder, role, port, extra=None, **options):
    config = KVTransferConfig("TcpConnector", role, kv_port=port, kv_buffer_size=1e5, kv_connector_extra_config=extra)
    return start(folder, kv_transfer_config=config, **options)


def assert_transfers(producer, consumer, expected, prompt=PROMPT, num_cached=144):
    producer.generate(prompt, greedy(1), use_tqdm=False)
    [result] = consumer.generate(prompt, greedy(10), use_tqdm=False)
    assert (result.outputs[0].token_ids, result.num_cached_tokens) == (expected, num_cached)


@pytest.mark.parametrize("kind", ["full", "sliding", "both", "recurrent", "latent", "fp8", "gptq-half"])
def test_every_cache_layout_and_embedding_prompts(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("tokenmill.worker.cache.exchange.PIECE_BYTES", 5000)  # so that a parcel is copied in many
    families = {"sliding": ("mistral", {"sliding_window": 20}), "latent": ("deepseek_v3", DEEPSEEK)}
    families |= {"both": CASES["gemma3"], "recurrent": CASES["qwen3.5"]}
    num_cached = 128 if kind == "recurrent" else 144
    family, changes = families.get(kind, ("llama", {}))
    model = save_quantized(tmp_path, "gptq") if kind == "gptq-half" else save_tiny(tmp_path, family, **changes).model
    options, port = {"fp8": {"kv_cache_dtype": "fp8"}, "gptq-half": {"dtype": "half"}}.get(kind, {}), free_port()
    producer, consumer = (start_peer(tmp_path, role, port, **options) for role in ("kv_producer", "kv_consumer"))
    for prompt in (PROMPT, {"prompt_embeds": embed(model, PROMPT[::-1])}):
        [expected] = tokens_of(producer.generate(prompt, greedy(10), use_tqdm=False))
        assert_transfers(producer, consumer, expected, prompt, num_cached)
    num_sent = 2 * (32 if kind == "sliding" else num_cached)  # of a window, only the blocks that it still covers
    assert (
        metric(consumer, "external_prefix_cache_hits") == metric(consumer, "external_prefix_cache_queries") == num_sent
    )


@pytest.fixture
def two_nodes(tiny, monkeypatch):
    """Run a headless node, and yield the arguments of its head."""
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    layout = {"tensor_parallel_size": 2, "nnodes": 2, "master_port": free_port()}
    shared = layout | {name: ENGINE[name] for name in ("dtype", "kv_cache_memory_bytes", "max_num_seqs")}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in shared.items()]
    flags += ["--async-scheduling", "--node-rank=1", "--headless"]
    with subprocess.Popen([sys.executable, "-m", "tokenmill", "serve", tiny.folder, *flags]) as node:
        yield layout
        node.terminate()


def test_ranks_on_two_nodes_and_a_drafter_on_one_side(tiny, two_nodes):
    ports = free_port(), free_port()
    peers = [{"peers": [f"127.0.0.1:{port}"]} for port in reversed(ports)]
    split = start_peer(tiny.folder, "kv_both", ports[0], peers[0], **two_nodes)
    whole = start_peer(tiny.folder, "kv_both", ports[1], peers[1], speculative_config={"model": tiny.folder})
    assert_transfers(split, whole, reference_greedy(tiny.model, PROMPT, 10))
    assert_transfers(whole, split, reference_greedy(tiny.model, PROMPT[::-1], 10), PROMPT[::-1])


@pytest.mark.slow
def test_a_state_and_an_mtp_heads_cache_pass_between_different_parallel_sizes(tmp_path, monkeypatch):
    if torch.cuda.device_count() < 4:
        monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    model, ports = QwenMtp(tmp_path, "qwen3_5_text", **HYBRID).target, (free_port(), free_port())
    peers = [{"peers": [f"127.0.0.1:{port}"]} for port in reversed(ports)]
    drafting = {"speculative_config": {"method": "mtp", "adaptive": False}}
    split = start_peer(
        tmp_path, "kv_both", ports[0], peers[0], tensor_parallel_size=2, pipeline_parallel_size=2, **drafting
    )
    whole = start_peer(tmp_path, "kv_both", ports[1], peers[1], **drafting)
    assert_transfers(split, whole, reference_greedy(model, PROMPT, 10), PROMPT, 128)
    assert_transfers(whole, split, reference_greedy(model, PROMPT[::-1], 10), PROMPT[::-1], 128)


def test_many_requests_samples_and_misses_in_a_small_cache(tiny):
    port, prompts = free_port(), [PROMPT[: 16 * (seed % 3)] + random_ids(4 + 9 * seed, seed) for seed in range(12)]
    producer = start_peer(tiny.folder, "kv_producer", port)
    consumer = start_peer(tiny.folder, "kv_consumer", port, num_gpu_blocks_override=24, enable_prefix_caching=False)
    params = greedy(20, temperature=0.8, seed=0, n=2)
    producer.generate(prompts[::2], greedy(1))
    got, expected = (
        [[o.token_ids for o in r.outputs] for r in llm.generate(prompts, params)] for llm in (consumer, producer)
    )
    assert got == expected
    assert 0 < metric(consumer, "external_prefix_cache_hits") < metric(consumer, "external_prefix_cache_queries")
    assert metric(consumer, "kv_cache_usage_perc") == 0


@pytest.mark.parametrize("difference", ["weights", "block_size", "dtype"])
def test_another_model_is_named_and_its_blocks_are_not_used(tiny, tmp_path, caplog, difference):
    tuned = save_tiny(tmp_path, "llama").model
    tuned.model.layers[1].mlp.up_proj.weight.data *= 1.01 if difference == "weights" else 1
    tuned.save_pretrained(tmp_path)
    port, options = free_port(), {"block_size": {"block_size": 8}, "dtype": {"dtype": "bfloat16"}}.get(difference, {})
    producer, consumer = (
        start_peer(tmp_path, "kv_producer", port, **options),
        start_peer(tiny.folder, "kv_consumer", port),
    )
    producer.generate(PROMPT, greedy(1))
    [result] = consumer.generate(PROMPT, greedy(10))
    assert (result.outputs[0].token_ids, result.num_cached_tokens) == (reference_greedy(tiny.model, PROMPT, 10), 0)
    assert any(
        "another model: " in line and f"its {difference} is" in line and "computed here" in line
        for line in caplog.messages
    )


@pytest.mark.slow
def test_batch_invariance_takes_no_blocks_from_another_layout(tiny, caplog, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    port = free_port()
    producer = start_peer(tiny.folder, "kv_producer", port, tensor_parallel_size=2)
    consumer = start_peer(tiny.folder, "kv_consumer", port)
    producer.generate(PROMPT, greedy(1))
    assert consumer.generate(PROMPT, greedy(1))[0].num_cached_tokens == 0
    assert any("its batch invariance is" in line and "-tp 2" in line for line in caplog.messages)


@contextlib.contextmanager
def relay(target_port, spoil):
    """Stand between a consumer and its producer, and let `spoil` change what comes back for all but the first piece."""

    def serve(near):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", target_port)) as far:
            size = near.recv(4, socket.MSG_WAITALL)
            ask = near.recv(int.from_bytes(size), socket.MSG_WAITALL)
            far.sendall(size + ask)
            count = 0
            while data := far.recv(4096):
                count += len(data)
                near.sendall(data if first_key in ask or count < 9000 else spoil(data))
            near.recv(1)  # the consumer is the one to hang up

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    spec = NewRequest(id=0, token_ids=PROMPT, max_tokens=1, sampling=Sampling())
    first_key = Request(spec, None, None, {}, b"").block_hashes(1, 16)[0]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]


def hang_up(data):
    raise OSError


@pytest.mark.parametrize(
    "spoil", [hang_up, lambda data: b"", lambda data: data[::-1]], ids=["cut", "silent", "damaged"]
)
def test_a_transfer_that_breaks_halfway_costs_only_a_recompute(tiny, spoil):
    producer = start_peer(tiny.folder, "kv_producer", port := free_port())
    producer.generate(PROMPT, greedy(1))
    with relay(port, spoil) as relayed:
        [result] = start_peer(tiny.folder, "kv_consumer", relayed, {"timeout": 2}).generate(PROMPT, greedy(10))
    assert result.outputs[0].token_ids == reference_greedy(tiny.model, PROMPT, 10)
    assert 0 < result.num_cached_tokens < 144


def test_blocks_of_a_request_that_is_aborted_during_a_move_spoil_no_other(tiny, monkeypatch):
    """Moves run as late as a GPU may run them: when a step awaits them, or once another request has their blocks."""
    port = free_port()
    producer = start_peer(tiny.folder, "kv_producer", port)
    consumer = start_peer(tiny.folder, "kv_consumer", port, num_gpu_blocks_override=16)
    long_prompt = random_ids(240, 1)  # more than fits in the consumer's buffer at once
    [expected_reply] = tokens_of(producer.generate([5, 6], greedy(240)))
    producer.generate(long_prompt, greedy(1))
    before_step = Mover.before_step
    held_by_mover = defaultdict(list)

    def delay_arrivals(mover, step):
        if not step.moves_to_peers:
            held = held_by_mover[mover]
            held += step.moves
            is_due = held and (held[0].id <= step.awaited_move or max(step.starts, default=0) > 200)
            step = replace(step, moves=held[:] if is_due else [])
            del held[: len(step.moves)]
        before_step(mover, step)

    with monkeypatch.context() as patch:
        patch.setattr(Mover, "before_step", delay_arrivals)
        consumer.llm_engine.add_request("dropped", long_prompt, greedy(1))
        wait_until(lambda: any(list(held_by_mover.values())))
        consumer.llm_engine.abort_request("dropped")
        assert tokens_of(consumer.generate([5, 6], greedy(240))) == [expected_reply]
    assert metric(consumer, "kv_cache_usage_perc") == 0
    assert_transfers(producer, consumer, reference_greedy(tiny.model, long_prompt, 10), long_prompt, 224)


@pytest.mark.fails_steps
def test_a_step_that_fails_during_a_move_costs_only_a_recompute(tiny, monkeypatch, caplog):
    port = free_port()
    producer, consumer = (start_peer(tiny.folder, role, port) for role in ("kv_producer", "kv_consumer"))
    before_step = Mover.before_step
    faults = []

    def fail_once(mover, step):
        if any(move.direction in faults for move in step.moves):
            raise IndexError(faults.pop())
        before_step(mover, step)

    monkeypatch.setattr(Mover, "before_step", fail_once)
    for seed, direction in enumerate(["to_peer", "from_peer"] * 9):  # a parcel lost each time would fill a buffer
        prompt = random_ids(60, seed)
        [expected] = tokens_of(producer.generate(prompt, greedy(2), use_tqdm=False))
        faults.append(direction)
        [result] = consumer.generate(prompt, greedy(2), use_tqdm=False)
        assert (result.outputs[0].token_ids, faults) == (expected, [])
    assert "KV producer" not in caplog.text  # nobody was left to wait for a timeout
    assert_transfers(producer, consumer, reference_greedy(tiny.model, PROMPT, 10))


def test_a_silent_producer_holds_up_neither_short_prompts_nor_the_next_producer(tiny):
    producer, prompts = (
        start_peer(tiny.folder, "kv_producer", port := free_port()),
        [random_ids(40, n) for n in range(6)],
    )
    producer.generate(prompts, greedy(1))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        peers = [f"127.0.0.1:{each}" for each in (silent.getsockname()[1], port)]
        consumer = start_peer(tiny.folder, "kv_consumer", port, {"peers": peers, "timeout": 6})
        engine = consumer.llm_engine
        for index, prompt in enumerate([*prompts, [5, 6]]):
            engine.add_request(str(index), prompt, greedy(1))
        outputs, num_fetching = [], []
        while engine.has_unfinished_requests():
            outputs += engine.step()
            num_fetching.append(sum(engine.frontend.stats.num_fetching))
    assert [output.num_cached_tokens for output in outputs] == [0] + [32] * 6
    assert (max(num_fetching), num_fetching[-1]) == (6, 0)
    assert metric(consumer, "prompt_tokens_cached_by_source", source="p2p") == 32 * 6


def test_a_request_cannot_name_a_peer_that_is_not_allowed(tiny):
    consumer = start_peer(tiny.folder, "kv_consumer", free_port())  # and the allowed one is down
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        named = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": stranger.getsockname()[1]}
        got = tokens_of(consumer.generate(PROMPT, greedy(10, extra_args={"kv_transfer_params": named})))
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
    assert got == [reference_greedy(tiny.model, PROMPT, 10)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}, "kv_connector must be one of"),
        ({"kv_connector": "TcpConnector"}, "kv_role must be one of"),
        ({"kv_role": "kv_consumer", "kv_connector_extra_config": {"peers": ["somewhere"]}}, "host:port"),
        ({"kv_role": "kv_consumer", "kv_connector_module_path": "mine"}, "kv_connector_module_path"),
        ({"kv_role": "kv_producer", "kv_port": "high"}, "kv_port"),
        ({"kv_connector": "MooncakeConnector", "kv_role": "kv_producer", "kv_buffer_device": "gpu"}, "cuda or cpu"),
    ],
)
def test_bad_settings_are_named(tiny, config, message):
    with pytest.raises(ConfigError, match=message):
        start(tiny.folder, kv_transfer_config=config)


@pytest.mark.parametrize(("swap_space", "num_cached"), [(0, 0), (0.01, 144)])
def test_evicted_blocks_come_back_from_host_memory(tiny, swap_space, num_cached):
    llm = start(tiny.folder, num_gpu_blocks_override=12, swap_space=swap_space)
    for prompt in (PROMPT, random_ids(190, 1), PROMPT):
        [result] = llm.generate(prompt, greedy(2))
    assert (result.outputs[0].token_ids, result.num_cached_tokens) == (
        reference_greedy(tiny.model, PROMPT, 2),
        num_cached,
    )
    assert metric(llm, "prompt_tokens_cached_by_source", source="host") == num_cached
    llm.generate(random_ids(190, 1), greedy(2))
    llm.reset_prefix_cache()
    assert llm.generate(PROMPT, greedy(2))[0].num_cached_tokens == 0
