"""Seeded models, and transformers as the reference for them."""

import copy
import os
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tokenmill import LLM, SamplingParams

# A machine without a network can name a copy in a folder.
SMOL = os.environ.get("TOKENMILL_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
VOCAB_SIZE = 300
HIDDEN_SIZE = 64
EOS = 2

TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
DEEPSEEK = {
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8,
    "v_head_dim": 16, "first_k_dense_replace": 1, "moe_intermediate_size": 32, "n_routed_experts": 12,
    "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2,
}  # fmt: skip
GLM = {
    "head_dim": 32, "attention_bias": True, "moe_intermediate_size": 32, "n_routed_experts": 10,
    "num_experts_per_tok": 3,
}  # fmt: skip
GLM_FLASH = DEEPSEEK | {"v_head_dim": 32, "n_group": 1, "topk_group": 1}
SPARSE = DEEPSEEK | {
    "index_topk": 12,
    "index_n_heads": 24,
    "index_head_dim": 16,
}  # with few heads, many scores tie at 0
MINIMAX = {"head_dim": 32, "rotary_dim": 16, "intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 3}
HYBRID = {
    "num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
    "linear_key_head_dim": 8, "linear_value_head_dim": 16,
}  # fmt: skip
HYBRID_EXPERTS = HYBRID | {
    "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64,
}  # fmt: skip
GPT_OSS = {"head_dim": 16, "sliding_window": 20, "num_local_experts": 6, "num_experts_per_tok": 2}
GEMMA4 = {
    "num_hidden_layers": 3, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 20, "head_dim": 16, "global_head_dim": 48, "attention_k_eq_v": True,
    "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 4.0,
}  # fmt: skip
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
# As in the E models. The last two layers borrow from the second and the third.
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5, "layer_types": [*GEMMA4["layer_types"], "sliding_attention", "full_attention"],
    "attention_k_eq_v": False, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE,
}  # fmt: skip
# Planning ahead is a GPU's default. It is asked for so that a CPU tests it too.
ENGINE = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": "256M",
    "max_num_seqs": 32,
    "max_num_batched_tokens": 256,
    "async_scheduling": True,
    "engine_in_process": True,
}
# What torch.cuda answers in a process that has taken no memory.
IDLE_GPU = {"memory_allocated": 0, "max_memory_allocated": 0, "empty_cache": None, "reset_peak_memory_stats": None}


@dataclass
class Tiny:
    folder: Path
    model: torch.nn.Module


def save_tiny(folder, model_type, **changes):
    torch.manual_seed(0)
    # Eager attention, because some releases of transformers leave Gemma 2's soft cap out of their fused one.
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **TINY | changes), attn_implementation="eager"
    ).eval()
    draw_weights(model, model_type)
    model.save_pretrained(folder)
    return Tiny(folder, model)


def draw_weights(model, model_type):
    with torch.no_grad():  # transformers starts biases at 0 and norms at 1, which would hide their misuse
        for name, weight in model.named_parameters():
            if "norm" in name or "ln_" in name or "LayerNorm.weight" in name:
                # A hybrid's norms add 1. With such large gains, float32 would be off by 4e-4 in transformers too.
                adds_one = model_type.startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in name
                weight.uniform_(0.7 - adds_one, 1.6 - adds_one)
                if model_type == "gemma4_text" and "q_norm" in name:  # its scores are not scaled down
                    weight.mul_(0.25)
            elif name.endswith(("router.scale", "per_expert_scale", "sinks")):
                weight.uniform_(0.5, 3)
            elif name.endswith("A_log"):  # some heads forget within a token, and others remember for hundreds
                weight.copy_(torch.linspace(-6, 1, len(weight)))
            else:
                weight.normal_(0, 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.2)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.2)


def save_lora(folder, model, seed=0, **settings):
    """Return peft's model, with a seeded adapter that it has saved in `folder`."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, 0.1)
    adapted.save_pretrained(folder, save_embedding_layers="embed_tokens" in config.target_modules)
    return adapted


def save_soft_prompt(folder, model, count=5):
    import peft

    torch.manual_seed(0)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=count)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def start(model, **options):
    return LLM(model, **ENGINE | options)


def random_ids(length, seed):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def greedy(max_tokens, **options):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | options)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def metric(llm, name, **labels):
    named = [each for each in llm.get_metrics() if each.name == f"vllm:{name}"]
    return next(each.value for each in named if labels.items() <= each.labels.items())


@torch.no_grad()
def reference_logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].float()


@torch.no_grad()
def reference_greedy(model, token_ids, count, **options):
    """transformers' greedy tokens. Unless `options` name an end, they run to `count`."""
    ids = torch.tensor([token_ids])
    options = {"eos_token_id": [], "pad_token_id": 0} | options
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return out[0, len(token_ids) :].tolist()


def embed(model, token_ids):
    return model.get_input_embeddings()(torch.tensor(token_ids))
