"""verl's rollout code under `tokenmill run`: after each update, its logprobs are transformers' with those weights."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from isolation import on_loopback_only
from support import draw_weights, reference_logits, save_tiny
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from tokenmill import AsyncEngineArgs, AsyncLLMEngine, InvalidRequestError

PROGRAMS = Path(__file__).with_name("verl_programs")
PROMPT = list(range(5, 45))  # long enough for the prefix cache
NUM_WORDS = 100  # fewer than the model has logits, so that verl's mask shows in every logprob
NO_TELEMETRY = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "RAY_USAGE_STATS_ENABLED": "0",
}
needs_verl = pytest.mark.skipif(
    not importlib.util.find_spec("verl"), reason="needs verl 0.9.1 and its dependencies on PYTHONPATH"
)


def save_policies(folder, model_type, **changes):
    """Return a model by the name of its folder, before and after a step of training."""
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(NUM_WORDS)}, unk_token="w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0")
    policies = {}
    for seed, name in enumerate(("old", "new")):
        model = save_tiny(folder / name, model_type, max_position_embeddings=4096, **changes).model
        torch.manual_seed(seed)
        draw_weights(model, model_type)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        policies[name] = model
    return policies


def run(folder, *arguments, **variables):
    env = os.environ | NO_TELEMETRY | {"XDG_CACHE_HOME": str(folder / "cache")} | variables
    command = [sys.executable, "-m", "tokenmill", "run", *map(str, arguments)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_from(model, token_ids, logprobs):
    logits = reference_logits(model, PROMPT + token_ids)[len(PROMPT) - 1 : -1, :NUM_WORDS]
    expected = logits.log_softmax(-1)[range(len(token_ids)), token_ids]
    assert token_ids and logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def assert_follows_training(seen, policies):
    for name, policy in {"old": "old", "aborted_alone": "old", "aborted_with_all": "old", "new": "new"}.items():
        assert_from(policies[policy], seen[name]["token_ids"], seen[name]["log_probs"])
        assert seen[name]["is_aborted"] == name.startswith("aborted")
    assert seen["aborted_ids"] == ["other"]
    [choice] = seen["completion"]["choices"]
    assert len(choice["token_ids"]) == 8  # as --override_generation_config says
    assert_from(policies["new"], choice["token_ids"], choice["logprobs"]["token_logprobs"])
    [num_aborted] = [line.split()[-1] for line in seen["metrics"].splitlines() if is_abort_count(line)]
    assert float(num_aborted) == 2


def is_abort_count(line):
    return line.startswith("vllm:request_success_total") and '"abort"' in line


def test_the_calls_that_verl_makes(tmp_path):
    policies = save_policies(tmp_path, "llama")
    run(tmp_path, PROGRAMS / "imitation.py", tmp_path, PROMPT)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert_follows_training(seen, policies)
    assert seen["tasks"] == ["generate", "embed", "token_embed"]
    assert seen["status_without_key"] == 401
    assert "has no remove_lora. An extension can call" in seen["adapter_error"]


def test_what_exists_only_to_be_imported_refuses_to_be_used(tmp_path):
    program = """
import sys
from vllm import ConfigError
from vllm.distributed import parallel_state
from vllm.entrypoints.cli.serve import run_headless
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.lora.lora_model import LoRAModel
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import LinearBase
import tokenmill

assert not {"torch", "fastapi"} & set(sys.modules) and not hasattr(tokenmill, "model_executor")
from imitation import parse

LRUCacheWorkerLoRAManager._load_adapter = print
for statement in sys.argv[1:]:
    try:
        exec(statement)
    except (ConfigError, ImportError, AttributeError) as error:
        print(error)
"""
    refusals = {
        "run_headless(parse('a', '--nnodes', '2', '-tp', '2'))": "Node 0 is the head",
        "get_encoding()": "unset VERL_USE_GPT_OSS",
        "LoRAModel()": "send merged weights",
        "get_adapter_absolute_path('a')": "send merged weights",
        "LRUCacheWorkerLoRAManager()": "send merged weights",
        "LinearBase()": "load_weights",
        "parallel_state.get_tp_group()": "has no vllm.distributed.parallel_state.get_tp_group",
        "from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod": "has no vllm.model_executor",
        "parse('a', '--enable_lora', '--worker_extension_cls', 'verl.Extension')": "lora.merge=True",
        "parse('a', '--grpc')": "grpc=True is not supported",
    }
    lines = run(tmp_path, "-c", program, *refusals, PYTHONPATH=str(PROGRAMS)).splitlines()
    for line, expected in zip(lines, refusals.values(), strict=True):
        assert expected in line


def test_a_config_shows_no_token_and_loses_no_change():
    config = AsyncEngineArgs("some/model", hf_token="secret").create_engine_config()
    assert "some/model" in str(config) and "secret" not in str(config)
    with pytest.raises(AttributeError, match="tensor_parallel_size"):
        config.parallel_config.tensor_parallel_size = 2
    with pytest.raises(InvalidRequestError, match="create_engine_config"):
        AsyncLLMEngine.from_vllm_config(AsyncEngineArgs("some/model"))


def drive_verl(folder, policies, **changes):
    run(folder, PROGRAMS / "real.py", folder, PROMPT, json.dumps(changes), VERL_USE_EXTERNAL_MODULES="cpu_platform")
    seen = json.loads((folder / "seen.json").read_text())
    assert_follows_training(seen, policies)
    assert [seen[name]["extra_fields"]["global_steps"] for name in ("old", "new")] == [1, 2]
    assert "lora.merge=True" in seen["lora_error"]
    assert "has no vllm.model_executor.layers.quantization.fp8.Fp8LinearMethod" in seen["fp8_error"]


@needs_verl
@on_loopback_only
def test_verl_itself(tmp_path):
    # The wide layers fill several of verl's buckets, and the tied tensors arrive in different ones.
    drive_verl(tmp_path, save_policies(tmp_path, "llama", intermediate_size=2048, tie_word_embeddings=True))


@needs_verl
@on_loopback_only
def test_verl_itself_with_experts_on_two_ranks(tmp_path):
    policies = save_policies(tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    drive_verl(tmp_path, policies, tensor_model_parallel_size=2)


@needs_verl
@on_loopback_only
def test_verl_itself_with_two_replicas(tmp_path):
    drive_verl(tmp_path, save_policies(tmp_path, "llama"), data_parallel_size=2)
