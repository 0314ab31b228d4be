"""A case's files: its model, tokenizer, drafter and adapters, each with transformers' or peft's reading of it."""

import string
from dataclasses import dataclass
from pathlib import Path

import torch
from draft_heads import Eagle3, Mtp, QwenMtp
from matrix.pictures import Tower
from models.test_formats import quantize_saved, save_mxfp4_gpt_oss
from support import (
    DEEPSEEK,
    GEMMA4_EXPERTS,
    GEMMA4_SMALL,
    GLM,
    MINIMAX,
    SPARSE,
    save_lora,
    save_soft_prompt,
    save_tiny,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_SPECIAL = ["<unk>", "<s>", "</s>"]
LETTERS = {letter: token for token, letter in enumerate(string.ascii_lowercase, len(_SPECIAL))}
# The reasoning's start has no token of its own, so a model cannot open its reasoning in a grammar's first place.
END_OF_REASONING = len(_SPECIAL) + 256
_PIECES = [*_SPECIAL, *LETTERS, *sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(LETTERS))]
START_OF_REASONING = [_PIECES.index(each) for each in "<think>"]
NUM_SOFT_TOKENS = 5
# Widths are whole quantization groups on each of two ranks. With these sizes and the jobs' seeds, no token is near
# a tie between two experts, which rounding would decide.
_EXPERTS = {"moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 2}
# Split in two stages, its second has no attention.
_HYBRID = {
    "num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 32, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 16,
}  # fmt: skip
_FAMILIES = {
    "gemma3_text": {
        "intermediate_size": 128, "head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 3,
        "sliding_window": 22, "sliding_window_pattern": 3, "tie_word_embeddings": False,
    },
    # No published Gemma 4 has experts as well as per-layer embeddings and shared caches. This one tests them all.
    "gemma4_text": GEMMA4_SMALL | GEMMA4_EXPERTS | {
        "intermediate_size": 64, "sliding_window": 22, "global_head_dim": 32, "attention_k_eq_v": True,
        "tie_word_embeddings": False, "final_logit_softcapping": None,
    },
    "gpt_oss": {"intermediate_size": 64, "sliding_window": 22},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "deepseek_v3": DEEPSEEK | {"intermediate_size": 128, "moe_intermediate_size": 64, "qk_nope_head_dim": 16},
    "glm4_moe": GLM | {"intermediate_size": 128, "moe_intermediate_size": 64, "use_qk_norm": True},
    "deepseek_v32": SPARSE | {"qk_nope_head_dim": 16},
    "glm_moe_dsa": SPARSE | {"num_hidden_layers": 3, "index_topk_pattern": "FSF"},
    "minimax_m2": MINIMAX,
}  # fmt: skip
# One value that rounds the other way in an FP8 cache could change a token's experts, and then no tolerance would hold.
_EVERY_EXPERT = {
    "deepseek_v3": {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1},
    "deepseek_v32": {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4},
}


@dataclass
class Checkpoint:
    folder: Path
    model: torch.nn.Module
    speculative_config: dict
    loras: dict[Path, torch.nn.Module]
    soft_prompt_folder: Path
    soft_prompt: torch.Tensor  # [num_virtual_tokens, hidden_size]
    tower: Tower | None


def save_case(folder, case):
    model = _save_model(folder, case)
    _save_tokenizer(folder)
    inputs = ["q_b_proj", "kv_a_proj_with_mqa"] if "latent attention" in case.builds else ["q_proj", "v_proj"]
    if "recurrent state" in case.builds:
        inputs += ["out_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_qkvz", "in_proj_ba"]
    targets = {folder / "inner": [*inputs, "o_proj"], folder / "outer": ["embed_tokens", "o_proj", "lm_head"]}
    loras = {
        path: save_lora(path, model, seed, target_modules=modules).get_base_model()
        for seed, (path, modules) in enumerate(targets.items())
    }
    soft_prompt = save_soft_prompt(folder / "soft", model, NUM_SOFT_TOKENS).get_prompt(1)[0].detach()
    drafting = _save_drafter(folder / "drafter", case, model) | {"num_speculative_tokens": 2, "adaptive": False}
    tower = Tower(folder, case.family) if "images" in case.builds else None
    return Checkpoint(folder, model, drafting, loras, folder / "soft", soft_prompt, tower)


def _save_model(folder, case):
    changes = _FAMILIES[case.family] | (_EVERY_EXPERT[case.family] if {"experts", "FP8 cache"} <= case.builds else {})
    num_layers = {"num_hidden_layers": 3 if case.drafter == "EAGLE-3" else 2}  # EAGLE-3 reads three
    if case.family == "gpt_oss":
        return save_mxfp4_gpt_oss(folder, **num_layers | changes)
    if case.drafter == "MTP":
        if "sparse attention" in case.builds:
            del changes["num_hidden_layers"]  # the pattern's third layer is the head
        model = (QwenMtp if "recurrent state" in case.builds else Mtp)(folder, case.family, **changes).target
    else:
        model = save_tiny(folder, case.family, **num_layers | changes).model
    return quantize_saved(folder, case.weights) if case.weights else model


def _save_drafter(folder, case, model):
    if case.drafter == "EAGLE-3":
        Eagle3(folder, model)
    elif case.drafter == "draft model" and "recurrent state" in case.builds:
        save_tiny(folder, "qwen3_5_text", **_HYBRID | {"num_hidden_layers": 2})
    elif case.drafter == "draft model":
        save_tiny(folder, "qwen2", num_hidden_layers=1)
    else:
        return {"method": case.drafter.lower()}
    return {"model": str(folder)}


def _save_tokenizer(folder):
    """One token for each byte, so that a grammar's masks are plain to see."""
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(_PIECES)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_tokens(["</think>"])
    special = dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
