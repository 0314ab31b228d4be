"""What config.json rules out is refused before any weights are downloaded."""

import fnmatch
import json
import shutil

import pytest
from models.test_formats import GPTQ, tensors_config
from support import TINY, start

from tokenmill import ConfigError

NAME = "someone/model"
WEIGHT_FILES = ["model.safetensors", "model-00001-of-00002.safetensors", "pytorch_model.bin"]


class FakeHub:
    """Serves one folder under any name, and records the patterns that are asked for."""

    def __init__(self, folder):
        self.folder = folder
        self.patterns = []

    def snapshot_download(self, name, allow_patterns, **_):
        self.patterns += allow_patterns
        return str(self.folder)

    def publish(self, model_type, **changes):
        (self.folder / "config.json").write_text(json.dumps(TINY | {"model_type": model_type} | changes))

    def weight_patterns(self):
        assert self.patterns, "nothing was asked of the Hub"
        return [pattern for pattern in self.patterns if fnmatch.filter(WEIGHT_FILES, pattern)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", fake.snapshot_download)
    return fake


def quantized(settings):
    return {"quantization_config": settings}


@pytest.mark.parametrize("model_impl", ["vllm", "transformers"])
def test_a_supported_model_is_downloaded(hub, tiny, model_impl):
    shutil.copytree(tiny.folder, hub.folder, dirs_exist_ok=True)
    start(NAME, model_impl=model_impl)
    assert hub.weight_patterns()


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("no_such_type", {}, "no_such_type is not supported"),
        ("llama", {"rope_scaling": {"type": "spiral"}}, "scaling 'spiral' is not supported"),
        ("llama", quantized({"quant_method": "bitsandbytes"}), "quantized with bitsandbytes"),
        ("llama", quantized(GPTQ | {"bits": 3}), r"gptq \(3 bits"),
        ("llama", quantized(GPTQ | {"group_size": 16}), "groups of 16 inputs"),
        ("llama", quantized(tensors_config("int", 4, group_size=48)), "groups of 48 inputs"),
        ("llama", quantized({"quant_method": "fp8", "weight_block_size": [16, 16]}), "groups of 16 inputs"),
        ("llama", quantized(tensors_config("float", 8, strategy="group", group_size=32)), "FP8 in groups"),
        ("gpt2", {"n_embd": 64, "n_head": 4, "n_layer": 2} | quantized(GPTQ), "cannot be quantized"),
        ("olmo2", quantized(GPTQ), "is quantized"),
        ("rwkv", {}, "recurrent or convolutional"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("bloom", {}, "bypass"),
        ("gpt_oss", {"num_local_experts": 4, "swiglu_limit": 5.0}, "attention sinks"),
        ("electra", {"embedding_size": 64}, "both ways"),
        ("moshi", {"ffn_dim": 96}, "301 embeddings, but 300 logits"),
    ],
)
def test_an_unsupported_model_is_not_downloaded(hub, model_type, changes, message):
    hub.publish(model_type, **changes)
    with pytest.raises(ConfigError, match=message):
        start(NAME)
    assert hub.weight_patterns() == []


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1, 9]}, r"reads the layers \[0, 1, 9\]"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0], "rope_scaling": {"type": "spiral"}}, "'spiral'"),
        ("eagle3", quantized({"quant_method": "bitsandbytes"}), "quantized with bitsandbytes"),
        ("mtp", {}, "has no MTP layers"),
        ("draft_model", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported"),
    ],
)
def test_an_unsupported_drafter_is_not_downloaded(hub, tiny, method, changes, message):
    hub.publish("llama", **changes)
    with pytest.raises(ConfigError, match=message):
        start(tiny.folder, speculative_config={"method": method, "model": NAME, "num_speculative_tokens": 2})
    assert hub.weight_patterns() == []
