"""Where checkpoints come from, what else they may hold, and whether they fit."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DEEPSEEK, greedy, random_ids, reference_greedy, save_tiny, start, tokens_of

from tokenmill import ConfigError

PROMPT = random_ids(20, seed=1)
ATTENTION = "model.layers.0.self_attn"
EXTRAS = {
    "llama": [f"{ATTENTION}.rotary_emb.{name}" for name in ("inv_freq", "cos_cached", "sin_cached")]
    + [f"{ATTENTION}.{name}_scale" for name in ("k", "v", "kv")],
    "gpt2": ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias", "transformer.position_ids"],
    "deepseek_v3": ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.experts.0.up_proj.weight"],
}


@pytest.mark.parametrize("model_type", EXTRAS)
def test_harmless_extras_and_a_copy_of_a_tied_head(tmp_path, model_type):
    changes = DEEPSEEK | {"num_nextn_predict_layers": 1} if model_type == "deepseek_v3" else {}
    model = save_tiny(tmp_path, model_type, tie_word_embeddings=True, **changes).model
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors |= {name: torch.full((3,), 9.0) for name in EXTRAS[model_type]}
    save_file(tensors | {"lm_head.weight": model.lm_head.weight.data.clone()}, tmp_path / "model.safetensors")
    assert tokens_of(start(tmp_path).generate(PROMPT, greedy(8))) == [reference_greedy(model, PROMPT, 8)]


def test_a_revision_is_found_offline_in_download_dir(tiny, tmp_path):
    other = save_tiny(tmp_path / "other", "qwen2")
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, saved in [("main", "a" * 40, tiny), ("v2", "b" * 40, other)]:
        (repository / "refs" / revision).write_text(commit)
        shutil.copytree(saved.folder, repository / "snapshots" / commit)
    code = f"""
from support import greedy, start, tokens_of
for revision in (None, "v2", "v3"):
    try:
        llm = start("someone/tiny", revision=revision, download_dir={str(tmp_path)!r})
        print(tokens_of(llm.generate({PROMPT}, greedy(8)))[0])
    except ValueError as error:
        print(str(error)[:40])
"""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    lines = subprocess.run([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    assert list(map(json.loads, lines[:2])) == [reference_greedy(each.model, PROMPT, 8) for each in (tiny, other)]
    assert "'someone/tiny' is not a folder" in lines[2]


def test_weights_that_do_not_fit_are_refused_before_they_load(tiny, monkeypatch):
    needed = sum(weight.nbytes for weight in tiny.model.parameters())
    monkeypatch.setattr("psutil.virtual_memory", lambda: mock.Mock(available=needed * 3 // 4))
    assert start(tiny.folder, device="cpu", dtype="bfloat16").generate(PROMPT, greedy(1))
    monkeypatch.setattr("tokenmill.models.loading.checkpoint.StoredTensor.read", None)
    with pytest.raises(ConfigError, match=r"The weights need .* GiB.*dtype='bfloat16'.*quantization='fp8'"):
        start(tiny.folder, device="cpu")


@pytest.mark.gpu
def test_a_share_of_the_gpu_that_is_too_small_is_named(tiny):
    with pytest.raises(ConfigError, match="Use a higher gpu_memory_utilization"):
        start(tiny.folder, gpu_memory_utilization=1e-6, kv_cache_memory_bytes=None)
