"""GLM, MiniMax-M2 and Kimi K2 as their makers store them, which is not always as transformers saves them."""

import json

import pytest
import torch
from draft_heads import Mtp
from models.test_families import PROMPT, assert_matches, start_for_logits
from models.test_formats import compressed, distance, quantize_saved, tensors_config
from safetensors.torch import load_file, save_file
from support import DEEPSEEK, GLM, MINIMAX, greedy, save_tiny, start
from transformers import AutoModelForCausalLM

from tokenmill import ConfigError, InvalidRequestError

KIMI = DEEPSEEK | {
    "n_routed_experts": 384, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 50000.0, "factor": 8.0, "original_max_position_embeddings": 32,
        "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
    },
}  # fmt: skip


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def test_glm_air_in_fp8_drafts_with_its_quantized_head(tmp_path):
    Mtp(tmp_path, "glm4_moe")
    model = quantize_saved(tmp_path, "fp8-channel")
    llm = start(tmp_path, max_num_batched_tokens=16, speculative_config={"model": str(tmp_path), "adaptive": False})
    assert distance(llm, model).max() < 1e-3


def test_a_glm_that_transformers_saved_has_no_head(tmp_path):
    save_tiny(tmp_path, "glm4_moe", **GLM)
    with pytest.raises(ConfigError, match="has no MTP layers"):
        start(tmp_path, speculative_config={"method": "mtp"})


def test_minimax_in_block_fp8(tmp_path):
    save_tiny(tmp_path, "minimax_m2", **MINIMAX)
    model = quantize_saved(tmp_path, "fp8-block")
    assert "model.layers.0.block_sparse_moe.experts.0.w1.weight_scale_inv" in read_tensors(tmp_path)
    config = read_config(tmp_path)
    del config["rope_parameters"]
    config.pop("partial_rotary_factor", None)
    published = {"rope_theta": 5000000, "rotary_dim": 16, "num_mtp_modules": 3, "qk_norm_type": "per_layer"}
    write_config(tmp_path, config | published | {"scoring_func": "sigmoid", "shared_intermediate_size": 0})
    assert distance(start(tmp_path, max_num_batched_tokens=16), model).max() < 1e-3


def test_kimi_with_int4_experts_alone_and_inside_k25(tmp_path):
    save_tiny(tmp_path, "deepseek_v3", **KIMI)
    dense = read_tensors(tmp_path)
    tensors = dict(dense)
    for name in [name for name in dense if ".experts." in name]:
        dense[name], stored = compressed(tensors.pop(name).shape)
        tensors |= {name.replace("weight", part): each for part, each in stored.items()}
    save_file(dense, tmp_path / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()  # transformers has it mapped
    save_file(tensors, tmp_path / "model.safetensors")
    config = read_config(tmp_path) | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}
    config["quantization_config"] = tensors_config("int", 4, group_size=32)
    write_config(tmp_path, config)
    assert distance(start(tmp_path), model).max() < 1e-3

    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    tensors |= {f"{module}.weight": torch.zeros(3) for module in ("vision_tower.norm", "mm_projector.pre_norm")}
    save_file(tensors, tmp_path / "model.safetensors")
    whole = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "vision_config": {}}
    write_config(tmp_path, whole | {"text_config": config})
    llm = start(tmp_path)
    assert distance(llm, model).max() < 1e-3
    with pytest.raises(InvalidRequestError, match="Only text"):
        llm.generate({"prompt_token_ids": PROMPT, "multi_modal_data": {"image": torch.zeros(3, 8, 8)}}, greedy(1))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("glm4_moe", {}), ("glm4_moe_lite", {"num_key_value_heads": 4}), ("minimax_m2", {"num_local_experts": 9})],
)
def test_keys_left_out_mean_what_they_mean_to_transformers(model_type, changes, tmp_path):
    sizes = {} if model_type == "minimax_m2" else {"moe_intermediate_size": 32, "n_routed_experts": 9}
    sizes |= changes | ({"kv_lora_rank": 64, "q_lora_rank": 32} if "lite" in model_type else {})
    model = save_tiny(tmp_path, model_type, **sizes).model
    needed = {"model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"}
    needed |= {"num_attention_heads", "num_key_value_heads", *sizes}
    write_config(tmp_path, {key: value for key, value in read_config(tmp_path).items() if key in needed})
    assert_matches(start_for_logits(tmp_path, max_model_len=128), model)
