"""Each family and RoPE scaling against transformers, on tiny seeded models."""

import itertools
import json
import os

import pytest
import torch
from safetensors.torch import save_file
from support import (
    DEEPSEEK,
    GEMMA4,
    GEMMA4_EXPERTS,
    GEMMA4_SMALL,
    GLM,
    GLM_FLASH,
    GPT_OSS,
    HYBRID,
    HYBRID_EXPERTS,
    MINIMAX,
    SPARSE,
    VOCAB_SIZE,
    embed,
    greedy,
    random_ids,
    reference_greedy,
    reference_logits,
    save_tiny,
    start,
)
from transformers import AutoModelForCausalLM


def scaled(rope_type, **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **settings}}


TRAINED = {"original_max_position_embeddings": 32}
GEMMA = {"head_dim": 32, "sliding_window": 20, "query_pre_attn_scalar": 24}
BY_TYPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "sliding_window": 20}
DEEPSEEK_YARN = scaled("yarn", factor=8.0, mscale=0.7, mscale_all_dim=0.9, **TRAINED)
CASES = {
    "llama": ("llama", {}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-wide-heads": ("llama", {"head_dim": 24, "num_key_value_heads": 4}),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "mistral-full": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"sliding_window": 20}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 20}),
    "phi4-mini": (
        "phi3",
        {"sliding_window": 512, "original_max_position_embeddings": 16}
        | scaled("longrope", partial_rotary_factor=0.75, short_factor=[1.1] * 6, long_factor=[1.0, 2, 3] * 2),
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_parameters": BY_TYPE},
    ),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4-moe": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS),
    "gemma4-e": ("gemma4_text", GEMMA4_SMALL),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 20}),
    "qwen2-moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 64, "use_sliding_window": True}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "deepseek-v2-lite": ("deepseek_v2", DEEPSEEK | {"q_lora_rank": None} | DEEPSEEK_YARN),
    "deepseek-v2": ("deepseek_v2", DEEPSEEK | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 1.5}),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK | DEEPSEEK_YARN),
    "glm-4.5": ("glm4_moe", GLM | {"use_qk_norm": True, "routed_scaling_factor": 2.5}),
    "glm-4.7-flash": ("glm4_moe_lite", GLM_FLASH),
    "deepseek-v3.2": ("deepseek_v32", SPARSE | scaled("yarn", factor=4.0, mscale_all_dim=1.0, **TRAINED)),
    "glm-5.2": ("glm_moe_dsa", SPARSE | {"num_hidden_layers": 4, "index_topk_pattern": "FSFS"}),
    "minimax-m2": ("minimax_m2", MINIMAX),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID_EXPERTS | scaled("yarn", factor=8.0, **TRAINED)),
    "qwen3-next": ("qwen3_next", HYBRID_EXPERTS | {"mlp_only_layers": [1]}),
    "gpt2": ("gpt2", {}),
    "opt": ("opt", {"ffn_dim": 96}),
    "linear": ("llama", scaled("linear", factor=4.0)),
    "dynamic": ("llama", scaled("dynamic", factor=2.0)),
    "llama3": ("llama", scaled("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    "yarn": ("qwen2", scaled("yarn", factor=8.0, **TRAINED)),
    "yarn-tuned": ("qwen3", scaled("yarn", factor=8.0, beta_fast=4.0, mscale=0.7, mscale_all_dim=1.2, **TRAINED)),
    "longrope": ("llama", scaled("longrope", short_factor=[1.1] * 8, long_factor=[1.0, 2, 3, 4] * 2, **TRAINED)),
}
PROMPT = random_ids(70, seed=0)


def all_logits(llm, prompt, num_new=6):
    """Return the new tokens, and the logits at every position of the prompt and of the decoding."""
    [result] = llm.generate(prompt, greedy(num_new, logprobs=-1, prompt_logprobs=-1), use_tqdm=False)
    positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    logits = [[position[token].logprob for token in range(VOCAB_SIZE)] for position in positions]
    return result.outputs[0].token_ids, torch.tensor(logits)


def start_for_logits(folder, **options):
    return start(folder, max_num_batched_tokens=25, max_logprobs=-1, logprobs_mode="raw_logits", **options)


def assert_matches(llm, model, prompt=PROMPT):
    tokens, logits = all_logits(llm, prompt)
    torch.testing.assert_close(logits, reference_logits(model, PROMPT + tokens[:-1]), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_logits_from_ids_and_from_embeddings(name, tmp_path):
    tiny = save_tiny(tmp_path, CASES[name][0], **CASES[name][1])
    llm = start_for_logits(tiny.folder)
    assert_matches(llm, tiny.model)
    assert_matches(llm, tiny.model, {"prompt_embeds": embed(tiny.model, PROMPT)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_dtypes_round_about_as_much_as_in_transformers(tiny, dtype):
    tokens, logits = all_logits(start_for_logits(tiny.folder, dtype=dtype), PROMPT)
    exact = reference_logits(tiny.model, PROMPT + tokens[:-1])
    theirs = reference_logits(AutoModelForCausalLM.from_pretrained(tiny.folder, dtype=dtype), PROMPT + tokens[:-1])
    assert 0.3 < (logits - exact).norm() / (theirs - exact).norm() < 1.3


def test_dynamic_scaling_stretches_to_the_context_that_is_asked_for(tmp_path):
    tiny = save_tiny(tmp_path, "llama", max_position_embeddings=40, **scaled("dynamic", factor=2.0))
    tokens, logits = all_logits(start_for_logits(tiny.folder, max_model_len=76), PROMPT)
    torch.testing.assert_close(logits, reference_logits(tiny.model, PROMPT + tokens)[:-1], atol=2e-4, rtol=0)


def test_a_transformers_4_config_and_overrides_load_alike(tmp_path):
    tiny = save_tiny(tmp_path, "qwen2", **CASES["yarn"][1] | CASES["qwen2-window"][1])
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    scaling["type"] = scaling.pop("rope_type")
    del config["layer_types"]
    config |= {"torch_dtype": config.pop("dtype"), "rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(start_for_logits(tmp_path), tiny.model)

    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 9.0, "rope_scaling": None}))
    assert_matches(start_for_logits(tmp_path, rope_theta=500, hf_overrides={"rope_scaling": scaling}), tiny.model)


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3_text", "mixtral", "gpt_oss"]
)
def test_keys_left_out_of_a_config_mean_what_they_mean_to_transformers(model_type, tmp_path):
    save_tiny(tmp_path, model_type)
    config = json.loads((tmp_path / "config.json").read_text())
    needed = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "pad_token_id")
    kept = {key: value for key, value in config.items() if key in needed or key.startswith("num_")}
    (tmp_path / "config.json").write_text(json.dumps(kept))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    llm = start_for_logits(tmp_path, max_num_seqs=2, kv_cache_memory_bytes="2G")
    assert_matches(llm, model)
    with pytest.raises(ValueError, match=f"context length is {model.config.max_position_embeddings} "):
        llm.generate([5] * 200_000)


def save_internlm2(tmp_path):
    """Return the Llama that it stands for, and the overrides that make its config InternLM2's."""
    tiny = save_tiny(tmp_path, "llama", attention_bias=True)
    tensors = dict(tiny.model.state_dict())
    for layer, kind in itertools.product(range(2), ("weight", "bias")):
        parts = [tensors.pop(f"model.layers.{layer}.self_attn.{part}_proj.{kind}").chunk(2) for part in "qkv"]
        tensors[f"model.layers.{layer}.attention.wqkv.{kind}"] = torch.cat(
            [p[head] for head in range(2) for p in parts]
        )
    renamed = {"embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn.o_proj": "attention.wo"}
    renamed |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward"}
    for old, new in (renamed | {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}).items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    changes = {"architectures": ["InternLM2ForCausalLM"], "attention_bias": False, "bias": True}
    return tiny.model, changes


def test_internlm2_is_llama_under_other_names_with_grouped_projections(tmp_path):
    model, changes = save_internlm2(tmp_path)
    assert_matches(start_for_logits(tmp_path, hf_overrides=changes), model)


def test_gemma3_as_transformers_4_saved_it(tmp_path):
    tiny = save_tiny(tmp_path, CASES["gemma3"][0], **CASES["gemma3"][1])
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {"rope_theta": 900, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"sliding_window_pattern": 3}))
    llm = start_for_logits(tmp_path)
    assert_matches(llm, tiny.model)
    assert llm.llm_engine.model_config.max_model_len == config["max_position_embeddings"]


@pytest.mark.skipif("TOKENMILL_TEST_MODEL" in os.environ, reason="needs the network")
def test_real_gpt2_gives_transformers_tokens():
    name = "openai-community/gpt2"
    [result] = start(name, skip_tokenizer_init=False).generate("The mill stood by the river", greedy(20))
    expected = reference_greedy(AutoModelForCausalLM.from_pretrained(name), result.prompt_token_ids, 20)
    assert result.outputs[0].token_ids == expected
