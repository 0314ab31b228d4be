import json
import shutil
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import greedy, random_ids, reference_greedy, save_tiny, start, tokens_of

from tokenmill import ConfigError

PROMPT = random_ids(20, seed=1)
NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


def assert_loads(folder, tiny):
    assert tokens_of(start(folder).generate(PROMPT, greedy(8))) == [reference_greedy(tiny.model, PROMPT, 8)]


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def test_shards_are_found_through_their_index(tiny, tmp_path):
    tiny.model.save_pretrained(tmp_path, max_shard_size="100KB")
    save_file({NORM: torch.zeros(64)}, tmp_path / "model-stale.safetensors")
    assert_loads(tmp_path, tiny)
    shard = next(tmp_path.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(ConfigError, match=shard.name):
        start(tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_bin_files(tiny, folder, is_zip):
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_loads(folder, tiny)


def test_a_bin_file_cannot_run_code(folder):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(folder / "made"), "w")

    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesAFile()}, folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="more than tensors"):
        start(folder)
    assert not (folder / "made").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(tiny, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(f"\n{path.read_text()}\n", encoding, newline="\r\n")
    assert_loads(folder, tiny)


def test_harmless_extra_tensors(tiny, folder):
    change_weights(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_loads(folder, tiny)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({NORM: torch.ones(65)}, rf"{NORM} is .*\[65\].*\[64\]"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "no place for, such as model.layers.0.mlp.up_proj.bias"),
    ],
)
def test_wrong_tensors_are_named(folder, changes, message):
    change_weights(folder, changes)
    with pytest.raises(ConfigError, match=message):
        start(folder)


def test_a_truncated_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"model\.safetensors is cut short"):
        start(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized with bitsandbytes"),
        ({"rope_scaling": {"type": "spiral"}}, "scaling 'spiral' is not supported"),
        ({"rope_scaling": {"type": "linear"}}, "needs the setting 'factor'"),
        ({"rope_parameters": {"factor": 4}}, "a factor but no rope_type"),
        ({"rms_norm_eps": None}, "wrong type"),
        ({"hidden_size": "64"}, "hidden_size as a positive integer"),
    ],
)
def test_unsupported_configs_are_refused_by_name(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(ConfigError, match=message):
        start(folder)


def test_missing_things_are_named(folder):
    with pytest.raises(ConfigError, match="There is no folder"):
        start(folder / "nowhere")
    with pytest.raises(ConfigError, match=r"no tokenizer files.*skip_tokenizer_init"):
        start(folder, skip_tokenizer_init=False)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="has no weights"):
        start(folder)
    assert len(tokens_of(start(folder, load_format="dummy").generate(PROMPT, greedy(3)))[0]) == 3
    (folder / "config.json").write_text("{")
    with pytest.raises(ConfigError, match=r"config\.json is not readable JSON"):
        start(folder)


def test_a_stored_head_wins_over_a_config_that_calls_it_tied(tiny, folder):
    change_config(folder, tie_word_embeddings=True)
    assert_loads(folder, tiny)


@pytest.mark.parametrize("form", ["only the head", "no prefix", "another file name", "beside stale shards"])
def test_tied_checkpoints_as_people_save_them(tmp_path, form):
    tied = save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    if form == "only the head":
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    elif form == "no prefix":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    elif form == "another file name":
        path = path.rename(tmp_path / "llama-00001-of-00001.safetensors")
    else:
        save_file({name: tensor * 0 for name, tensor in tensors.items()}, tmp_path / "model-old.safetensors")
        index = {"weight_map": dict.fromkeys(tensors, "model-old.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(tensors, path)
    assert_loads(tmp_path, tied)


def test_an_override_of_none_turns_a_scaling_off(tiny, folder):
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    change_config(folder, rope_parameters={"full_attention": rope | {"rope_type": "linear", "factor": 8.0}})
    expected = [reference_greedy(tiny.model, PROMPT, 8)]
    assert tokens_of(start(folder).generate(PROMPT, greedy(8))) != expected
    assert tokens_of(start(folder, hf_overrides={"rope_scaling": None}).generate(PROMPT, greedy(8))) == expected


def test_modelscope_is_asked_instead_of_the_hub(tiny, monkeypatch):
    asked = mock.Mock(return_value=str(tiny.folder))
    monkeypatch.setitem(sys.modules, "modelscope", mock.Mock(snapshot_download=asked))
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert_loads("someone/tiny", tiny)
    assert {call.args for call in asked.mock_calls} == {("someone/tiny",)}
