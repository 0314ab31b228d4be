"""TRL's own trainer, and the weight transfer that it uses, under `tokenmill run`."""

import copy
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from reciter import byte_tokenizer
from servers import free_port, serving, wait_until
from support import random_ids, reference_greedy, reference_logits, save_tiny
from tokenmill.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory
from tokenmill.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
from tokenmill.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from training.test_updates import DEVICE, retrained
from transformers import AutoModelForCausalLM

from tokenmill import RequestFailedError

GRPO = Path(__file__).parents[2] / "examples" / "grpo.py"
PROMPT = random_ids(40, seed=0)
LOCAL_ONLY = {
    "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TOKENMILL_SHARE_GPUS": "1", "VLLM_SERVER_DEV_MODE": "1",
}  # fmt: skip
NCCL = ["--weight-transfer-config", '{"backend": "nccl"}']


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    for name, value in (LOCAL_ONLY | {"XDG_CACHE_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("policy"), byte_tokenizer()
    tokenizer.save_pretrained(folder)
    tiny = save_tiny(folder, "llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    if DEVICE == "cuda":  # the engine would choose bfloat16, whose rounding could hide weights that are a step old
        copy.deepcopy(tiny.model).half().save_pretrained(folder)
    return tiny


def run(*arguments):
    command = [sys.executable, "-m", "tokenmill", "run", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def assert_trains(policy, folder, *url):
    """Each step's rollouts have the trainer's logprobs, though the steps move those much further."""
    differences = json.loads(run(GRPO, policy.folder, folder, *url).rpartition("Differences:")[2])
    trained, ids = AutoModelForCausalLM.from_pretrained(folder), list(range(60, 100))
    before, after = (reference_logits(model, ids).log_softmax(1) for model in (policy.model, trained))
    in_sixteen_bits = DEVICE == "cuda" and not url
    print("Differences:", differences, "moved:", (after - before).abs().mean().item())
    assert len(differences) == 4
    assert max(differences) < (0.01 if in_sixteen_bits else 1e-4)
    assert (after - before).abs().mean() > 0.1


def test_grpo_colocated_with_sleep(policy, tmp_path):
    assert_trains(policy, tmp_path / "trained")


@pytest.mark.gpu  # TRL refuses a server otherwise
def test_grpo_with_a_server(policy, tmp_path):
    with serving(policy.folder, *NCCL, "--logprobs-mode", "processed_logprobs") as server:
        assert_trains(policy, tmp_path / "trained", server.url)


@pytest.mark.slow
def test_two_copies_of_a_program_share_an_engine(tiny, tmp_path):
    new = retrained(tiny.model)
    new.save_pretrained(tmp_path / "new")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = Path(__file__).with_name("launched.py")
    run(*launcher, f"--master-port={free_port()}", script, tiny.folder, tmp_path / "new", tmp_path, json.dumps(PROMPT))
    for rank in range(2):
        answers = json.loads((tmp_path / f"{rank}.json").read_text())
        assert answers == [reference_greedy(tiny.model, PROMPT, 6), True, "refused", reference_greedy(new, PROMPT, 6)]


def complete(server, **fields):
    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return server.json("/v1/completions", body | fields)["choices"][0]["token_ids"]


@pytest.mark.parametrize("layout", [[], pytest.param(["-tp", "2"], marks=pytest.mark.slow)], ids=["one", "two"])
def test_a_server_takes_broadcast_weights(layout, tiny, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    new = retrained(tiny.model).to(DEVICE)
    with serving(tiny.folder, "--skip-tokenizer-init", *NCCL, *layout, key="secret") as server:
        assert server.request("/sleep", b"", headers={})[0] == 401
        config = server.json("/server_info?config_format=json")["vllm_config"]
        assert (config["weight_transfer_config"], config["model_config"]["dtype"]) == (
            {"backend": "nccl"},
            "torch.float32",
        )
        size = 1 + server.json("/get_world_size")["world_size"]
        meeting = NCCLTrainerInitInfo("127.0.0.1", free_port(), size, rank=0)
        client = HTTPVLLMWeightSyncClient(server.url)
        trainer = WeightTransferTrainerFactory.trainer_init(meeting, client=client, source=ModuleSource(new))
        assert complete(server) == reference_greedy(tiny.model, PROMPT, 6)

        server.json("/sleep?level=2", b"")
        assert server.metric("engine_sleep_state", sleep_state="discard_all") == 1
        answers = []
        waiting = threading.Thread(target=lambda: answers.append(complete(server)))
        waiting.start()
        wait_until(lambda: server.json("/load")["server_load"])
        assert server.json("/wake_up?tags=weights&tags=kv_cache", b"")["status"] == "awake"
        assert server.request("/ready")[0] == 503

        new.oops = torch.nn.Parameter(torch.ones(3, device=DEVICE))
        with pytest.raises(RequestFailedError, match=r"400.*no tensor oops"):
            trainer.send_weights()
        assert "has failed" in server.json("/finish_weight_update", b"", status=400)["error"]["message"]
        del new.oops
        assert not answers
        trainer.send_weights("7")
        waiting.join()
        assert answers == [reference_greedy(new.cpu(), PROMPT, 6)]
        assert server.json("/weight_info") == {"weight_version": "7"}

        server.json("/start_weight_update", b"")
        pickled = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]], "ipc_handles_pickled": "gAR9Lg=="}
        for info, message in [
            (pickled, "nothing is unpickled"),
            ({"names": ["a"], "dtype_names": ["load"], "shapes": [[1]]}, "dtype_names"),
            ({"names": ["a"], "dtype_names": ["int8"], "shapes": [[2**31] * 3]}, "The shape of a"),
            ({"path": "/absent"}, "a folder that holds a checkpoint"),
        ]:
            assert message in server.json("/update_weights", {"update_info": info}, status=400)["error"]["message"]
        server.json("/finish_weight_update", {"weight_version": "8"}, status=400)
        server.json("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(tiny.folder)}})
        assert complete(server) == reference_greedy(tiny.model, PROMPT, 6)
        trainer.shutdown()


def test_the_routes_are_off_unless_asked_for(quick_server):
    for path in ("/sleep", "/pause", "/update_weights", "/collective_rpc"):
        assert quick_server.request(path, b"{}")[0] == 404


@pytest.mark.gpu
def test_a_server_takes_weights_through_cudas_ipc(tiny):
    from torch.multiprocessing.reductions import reduce_tensor

    new = retrained(tiny.model)
    expected = reference_greedy(new, PROMPT, 6)
    with serving(tiny.folder, "--skip-tokenizer-init", "--weight-transfer-config", '{"backend": "ipc"}') as server:
        client = HTTPVLLMWeightSyncClient(server.url)
        source = ModuleSource(new.cuda())
        WeightTransferTrainerFactory.trainer_init(
            IPCTrainerInitInfo(rank=0), client=client, source=source
        ).send_weights()
        assert complete(server) == expected

        tensors = {name: each.cuda() for name, each in tiny.model.state_dict().items()}
        torch.cuda.synchronize()
        gpu = str(torch.cuda.get_device_properties(0).uuid)
        info = {"names": list(tensors), "dtype_names": ["float32"] * len(tensors)}
        info["shapes"] = [list(each.shape) for each in tensors.values()]
        client.start_weight_update()
        client.update_weights(info | {"ipc_handles": [{gpu: reduce_tensor(each)[1]} for each in tensors.values()]})
        client.finish_weight_update()
        assert complete(server) == reference_greedy(tiny.model, PROMPT, 6)
