"""The real lm-eval scores a model through examples/evaluation, and transformers checks its numbers."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lm_eval.utils import sanitize_model_name
from support import SMOL, reference_greedy, reference_logits
from tokenmill.entrypoints.chat_utils import resolve_hf_chat_template
from tokenmill.renderers.hf import resolve_chat_template
from tokenmill.tokenizers import get_tokenizer
from tokenmill.utils.network_utils import get_open_port
from transformers import AutoModelForCausalLM

from tokenmill import ConfigError

ROOT = Path(__file__).parents[2]
OFFLINE = dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1")


@pytest.fixture
def evaluate(wordy, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    caches = {"HF_HOME": str(tmp_path / "hf"), "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def run(model_args, *flags, url=""):
        """Return each task's requests, as (context, continuation or settings, result)."""
        command = ["examples/evaluation/run.sh", f"{wordy},{model_args}", *flags]
        command += ["--log_samples", f"--output_path={tmp_path}"]
        environment = os.environ | OFFLINE | caches | {"URL": url}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        folder = tmp_path / sanitize_model_name(str(wordy))
        return [read_requests(*folder.glob(f"samples_{task}_2*")) for task in ("quiz", "quiz_written")]

    return run


def read_requests(path):
    samples = map(json.loads, path.read_text().splitlines())
    return [
        (arguments["arg_0"], arguments["arg_1"], result)
        for sample in samples
        for arguments, [result] in zip(sample["arguments"].values(), sample["resps"], strict=True)
    ]


def check_against_transformers(folder, tokenizer, scored, written):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    assert (len(scored), len(written)) == (11, 4)
    for context, choice, (likelihood, _) in scored:
        start = len(tokenizer.encode(context.rstrip()))  # lm-eval counts trailing spaces with the choice
        ids = tokenizer.encode(context + choice)
        logprobs = reference_logits(model, ids).log_softmax(-1)
        expected = sum(logprobs[place - 1, ids[place]].item() for place in range(start, len(ids)))
        assert float(likelihood) == pytest.approx(expected, abs=1e-4)
    for context, _, text in written:
        whole = tokenizer.decode(reference_greedy(model, tokenizer.encode(context), 8))
        assert text == whole.split("\n")[0].split(".")[0]


def test_the_vllm_backend_runs_unchanged(evaluate, wordy, smol_tokenizer):
    engine = "dtype=float32,kv_cache_memory_bytes=8M,max_model_len=512,enforce_eager=True"
    scored, written = evaluate(engine, "--apply_chat_template")
    question = [{"role": "user", "content": "Question: What is the capital of France?\nAnswer:"}]
    assert scored[0][0] == smol_tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    check_against_transformers(wordy, smol_tokenizer, scored, written)


def test_a_server_is_scored(evaluate, wordy, smol_tokenizer, quick_server):
    scored, written = evaluate("num_concurrent=4", url=quick_server.url)
    check_against_transformers(wordy, smol_tokenizer, scored, written)


def test_get_tokenizer_takes_vllms_and_transformers_options(smol_tokenizer):
    tokenizer = get_tokenizer(SMOL, add_bos_token=True, model_max_length=3)
    ids = smol_tokenizer.encode("one two three four")
    assert tokenizer.encode("one two three four", truncation=True) == [smol_tokenizer.bos_token_id, *ids[-2:]]
    assert tokenizer.name_or_path == SMOL
    with pytest.raises(ConfigError, match="tokenizer_mode must be"):
        get_tokenizer(SMOL, tokenizer_mode="other")


@pytest.mark.parametrize("resolve", [resolve_chat_template, resolve_hf_chat_template])
def test_which_chat_template_is_used(resolve, smol_tokenizer, monkeypatch):
    monkeypatch.setattr(smol_tokenizer, "chat_template", {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"})
    assert resolve(smol_tokenizer, None, None, model_config=None) == "{{ 1 }}"
    assert resolve(smol_tokenizer, None, [{"type": "function"}]) == "{{ 2 }}"
    assert resolve(smol_tokenizer, "{{ 3 }}", None) == "{{ 3 }}"
    monkeypatch.setattr(smol_tokenizer, "chat_template", None)
    assert resolve(smol_tokenizer, None, None) is None


def test_an_open_port_can_be_listened_on():
    port = get_open_port()
    with socket.create_server(("127.0.0.1", port)) as listener:
        assert listener.getsockname()[1] == port
