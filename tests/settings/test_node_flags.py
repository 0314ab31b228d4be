"""Which workers each machine's command gives it, and which commands cannot work."""

import argparse
from pathlib import Path

import pytest
import yaml

from tokenmill import ConfigError
from tokenmill.cli import parsing, serve, shared
from tokenmill.cli.main import main
from tokenmill.executor.nodes.terms import agree, make_offer
from tokenmill.settings.translate import translate


def read_words(words):
    parser = argparse.ArgumentParser(usage="serve", allow_abbrev=False)
    serve.add_arguments(parser)
    parsed = parsing.parse(parser, words)
    return translate(shared.engine_args(parsed), parsed.headless).engine


def read(line):
    return read_words(["model", *line.split()])


@pytest.mark.parametrize(
    ("line", "workers", "host", "port"),
    [
        ("-tp 8 -pp 2 --nnodes 2 --master-addr a", range(8), "a", 29501),
        ("-tp 16 --nnodes 4 --node-rank 3 --headless --master-port 7", range(12, 16), "127.0.0.1", 7),
        ("-tp 4 -dp 2 --nnodes 4 --node-rank 3 --headless --master-addr [::1]", range(6, 8), "::1", 29501),
        ("-tp 2 -dp 4 -dpl 1 -dpa a", range(2), "a", 29550),
        ("-tp 2 -dp 4 -dpl 3 -dpr 1 -dpa a -dpp 9 --headless", range(2, 8), "a", 9),
        ("-tp 2 -dp 4 -ep -dpl 3 -dpr 1 -dpa a -dpp 9 --headless", range(2, 8), "a", 9),
        ("-dp 4 -dpl 0 -dpa a", range(0), "a", 29550),
        ("-dp 4 -dpl 4 -dpa a --headless", range(4), "a", 29550),
        ("-dp 4 -dpl 2 -dpr 0 -dpa b -dpp 9 --nnodes 2 --master-addr a --master-port 7", range(2), "a", 7),  # verl's
    ],
)
def test_a_nodes_share(line, workers, host, port):
    layout = read(line).parallelism
    assert (layout.local_workers, layout.node.head_host, layout.node.head_port) == (workers, host, port)


@pytest.mark.parametrize(
    ("line", "same"),
    [
        ("-dp 2 -dpl 2 -dpr 0 -dpa a --master-port 7", "-dp 2"),
        ("-dp 2 -dpl 2 -dpr 0 -ep", "-dp 2 -ep"),
        ("-dp 4 -dpl 2 -dpb ray", "-dp 4 --distributed-executor-backend ray"),
        ("-tp 2 -dp 4 -dpn 3 -dpa a -dpp 9", "-tp 2"),
        ("-dp 2 -dpe --nnodes 2 --node-rank 1", ""),
        ("-dp 8 -dph -dpl 2 -dpr 6 -dpa a", "-dp 2"),
        ("-dp 8 -dpl 4 -dpr 4", "-dp 4"),
        ("-dp 8 -dph --nnodes 2 --node-rank 1", "-dp 4"),
    ],
)
def test_a_server_that_needs_no_node(line, same):
    assert read(line) == read(same)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--nnodes 2", "nnodes=2 must divide the number of GPUs"),
        ("--nnodes -1", "nnodes must be"),
        ("-tp 2 --node-rank 1 --headless", "must be below nnodes=1"),
        ("-tp 2 --nnodes 2 --node-rank 1", "every other node runs `tokenmill serve` with --headless"),
        ("-tp 2 --nnodes 2 --headless", "Node 0 is the head"),
        ("-tp 2 --nnodes 2 -dpb ray", "each machine starts its own workers"),
        ("-tp 2 --nnodes 2 --master-addr 0.0.0.0", "master_addr must be the name or address"),
        ("-tp 2 --nnodes 2 --master-port 0", "master_port must be"),
        ("-dp 4 --nnodes 2 -dpl 3", "data_parallel_size_local is 2 on node 0"),
        ("-dp 4 -dpl 5", "data_parallel_size_local must be"),
        ("-dp 4 -dpl 0 --headless", "data_parallel_size_local must be"),
        ("-dp 4 -dpl 2 -dpr 3 --headless", "data_parallel_start_rank must be"),
        ("-dp 4 --headless", "--headless needs"),
        ("-dpb mpi", "data_parallel_backend must be one of"),
        ("-dp 4 -dpn 4", "data_parallel_rank must be"),
        ("-dp 4 -dpn 1 -dpl 2", "a server has one replica"),
        ("-dp 4 -dph", "Give data_parallel_size_local too"),
        ("-dp 4 -dph -dpl 2 --headless", "no server for a load balancer"),
        ("-dp 4 -dpn 1 -ep", "Experts cannot be spread.*add --headless on the others"),
        ("-dp 4 -dpn 1 --weight-transfer-config.backend nccl", "one weight transfer"),
        ("-tp 2 -dp 2 -dpe --nnodes 4", "replica that spans nodes"),
    ],
)
def test_a_command_that_cannot_work_names_the_fix(line, message):
    with pytest.raises(ConfigError, match=message):
        read(line)


def test_a_batch_cannot_be_headless(capsys):
    assert main(["run-batch", "model", "-i", "a", "-o", "b", "--headless"]) == 1
    assert "tokenmill serve --headless" in capsys.readouterr().err


NODES = "-tp 2 --nnodes 2"
HEADLESS = f"{NODES} --node-rank 1 --headless"


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--trust-remote-code", "trust_remote_code"),
        ("--revision other", "revision"),
        ("--hf-overrides.auto_map.AutoModel other--code.Model", "hf_overrides"),
        ("--worker-extension-cls os.Popen", "worker_extension_cls"),
        ("--spec-model other", "speculative_config"),
        ("--profiler-config.profiler torch --profiler-config.torch_profiler_dir /a", "profiler_config"),
        ("-pp 2", "pipeline_parallel_size"),
        ("--dtype half", "dtype"),
    ],
)
def test_a_node_takes_no_other_settings_than_its_own(flags, name):
    with pytest.raises(ConfigError, match=f"{name} is .* on the head, and .* on the headless node"):
        agree(read(HEADLESS), make_offer(read(f"{NODES} {flags}")))


def test_a_node_keeps_its_token_and_takes_the_heads_sizes():
    sizes = "--max-num-batched-tokens 64 --lora-modules a=b"
    offer = make_offer(read(f"{NODES} {sizes} --spec-model other --hf-token secret --download-dir /head"))
    assert b"secret" not in offer.config
    own = f"{HEADLESS} --spec-model other --hf-token own"
    assert agree(read(own), offer) == read(f"{own} {sizes}")


def test_the_manifests_commands_fit_each_other():
    group, service = yaml.safe_load_all((Path(__file__).parents[2] / "deploy/leader-worker-set.yaml").read_text())
    templates = group["spec"]["leaderWorkerTemplate"]
    configs = []
    for index, name in enumerate(["leaderTemplate", "workerTemplate"]):
        [container] = templates[name]["spec"]["containers"]
        line = " ".join(container["args"])
        for variable, value in {"GROUP_SIZE": templates["size"], "WORKER_INDEX": index, "LEADER_ADDRESS": "a"}.items():
            line = line.replace(f"$(LWS_{variable})", str(value))
        configs.append(read_words(line.split()))
        num_gpus = container["resources"]["limits"]["nvidia.com/gpu"]
        assert configs[-1].parallelism.local_workers == range(index * num_gpus, (index + 1) * num_gpus)
        is_served = service["spec"]["selector"].items() <= templates[name]["metadata"]["labels"].items()
        assert is_served == (index == 0)
    assert agree(configs[1], make_offer(configs[0])) == configs[1]
