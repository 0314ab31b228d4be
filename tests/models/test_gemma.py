"""What is particular to Gemma 3 and 4: their published layouts, per-layer embeddings, and caches of two shapes."""

import json

import pytest
import torch
from models.test_families import CASES, PROMPT, all_logits, assert_matches, start_for_logits
from safetensors.torch import load_file, save_file
from support import (
    GEMMA4,
    GEMMA4_EXPERTS,
    GEMMA4_SMALL,
    embed,
    greedy,
    random_ids,
    reference_greedy,
    reference_logits,
    save_lora,
    save_tiny,
    start,
    tokens_of,
)

from tokenmill import ConfigError, LoRARequest


def nest_beside_towers(folder, architecture, prefix, **changes):
    """Rewrite a text model as it is published, with the towers that are not loaded."""
    text = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in (text | changes).items() if value is not None and key != "architectures"}
    config = {"architectures": [architecture], "text_config": text, "vision_config": {"hidden_size": 8}}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name.replace("model", prefix, 1): each for name, each in load_file(folder / "model.safetensors").items()}
    outer = "model." if prefix.startswith("model.") else ""
    tensors |= {f"{outer}{tower}.weight": torch.ones(2) for tower in ("vision_tower", "multi_modal_projector")}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("prefix", ["language_model.model", "model.language_model"])
def test_gemma3_with_a_vision_tower_is_built_in(tmp_path, prefix):
    model = save_tiny(tmp_path, CASES["gemma3"][0], **CASES["gemma3"][1]).model
    nest_beside_towers(tmp_path, "Gemma3ForConditionalGeneration", prefix)
    assert_matches(start_for_logits(tmp_path, model_impl="vllm"), model)


def test_gemma4_as_it_is_published(tmp_path):
    model = save_tiny(tmp_path, "gemma4_text", **GEMMA4).model
    published = {"per_layer_config": None, "global_head_dim": 48, "num_global_key_value_heads": 1}
    nest_beside_towers(tmp_path, "Gemma4ForConditionalGeneration", "model.language_model", **published)
    assert_matches(start_for_logits(tmp_path, model_impl="vllm"), model)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Its borrowing layers store keys and values that mean nothing, as the published ones do."""
    tiny = save_tiny(tmp_path_factory.mktemp("small"), "gemma4_text", **GEMMA4_SMALL)
    tensors = {name: tensor.clone() for name, tensor in load_file(tiny.folder / "model.safetensors").items()}
    tensors |= {f"model.layers.4.self_attn.{name}.weight": torch.ones(2) for name in ("k_proj", "v_proj", "k_norm")}
    save_file(tensors, tiny.folder / "model.safetensors")
    return tiny


def test_an_embedding_finds_its_token_even_if_rounded_and_any_other_counts_as_padding(small):
    embeds = embed(small.model, PROMPT).detach().bfloat16().float()
    embeds[5:9] = torch.randn(4, embeds.shape[1])
    tokens, logits = all_logits(start_for_logits(small.folder), {"prompt_embeds": embeds})
    token_ids = torch.tensor([PROMPT + tokens[:-1]]).index_fill_(1, torch.arange(5, 9), 0)
    inputs = torch.cat([embeds, embed(small.model, tokens[:-1])])[None]
    per_layer_inputs = small.model.model.get_per_layer_inputs(token_ids, None)
    expected = small.model(inputs_embeds=inputs, per_layer_inputs=per_layer_inputs).logits[0]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


def test_borrowers_read_an_fp8_cache_with_their_lenders_scales(tmp_path):
    model = save_tiny(tmp_path, "gemma4_text", **GEMMA4_SMALL).model
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors |= {f"model.layers.{layer}.self_attn.k_proj.k_scale": torch.tensor(0.05) for layer in range(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    tokens, logits = all_logits(start_for_logits(tmp_path, kv_cache_dtype="fp8"), PROMPT)
    assert 1e-3 < (logits - reference_logits(model, PROMPT + tokens[:-1])).abs().median() < 0.1


@pytest.mark.usefixtures("poisoned_blocks")
def test_a_cached_prompt_equals_a_cold_one_past_several_windows(small):
    llm = start(small.folder, block_size=4, max_num_batched_tokens=32)
    prompts = [random_ids(130, 1), [*random_ids(130, 1)[:128], 7, 8]]
    results = [llm.generate(prompt, greedy(30))[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 128]
    assert tokens_of(results) == [reference_greedy(small.model, prompt, 30) for prompt in prompts]


def test_an_adapter_of_all_linear_modules(tmp_path):
    model = save_tiny(tmp_path, "gemma4_text", **GEMMA4_SMALL | GEMMA4_EXPERTS).model
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    adapted = save_lora(tmp_path / "lora", model, target_modules=[name for name in linear if name != "lm_head"])
    results = start(tmp_path, enable_lora=True).generate(
        PROMPT, greedy(12), lora_request=LoRARequest("all", 1, str(tmp_path / "lora"))
    )
    assert tokens_of(results) == [reference_greedy(adapted, PROMPT, 12)] != [reference_greedy(model, PROMPT, 12)]


@pytest.mark.parametrize(("num_layers", "num_kv_heads", "num_full_kv_heads"), [(30, 8, 2), (60, 16, 4)])
def test_a_long_request_holds_little_more_than_its_layers_need(tmp_path, num_layers, num_kv_heads, num_full_kv_heads):
    """The 26B and the 31B, with heads of 1/32 their size, and 1/64 of their window and of a context of 128k."""
    window, length = 16, 2048
    sizes = {
        "num_hidden_layers": num_layers, "layer_types": None, "sliding_window": window, "head_dim": 8,
        "global_head_dim": 16, "num_attention_heads": num_kv_heads, "num_key_value_heads": num_kv_heads,
        "num_global_key_value_heads": num_full_kv_heads, "max_position_embeddings": 2 * length,
    }  # fmt: skip
    save_tiny(tmp_path, "gemma4_text", **GEMMA4 | sizes)
    cache_bytes = 64 << 20
    llm = start(tmp_path, block_size=1, kv_cache_memory_bytes=cache_bytes, async_scheduling=False)
    engine = llm.llm_engine
    engine.add_request("long", {"prompt_token_ids": random_ids(length, 0)}, greedy(8))
    while not any(len(result.outputs[0].token_ids) > 1 for result in engine.step()):
        pass
    [usage] = [each.value for each in llm.get_metrics() if each.name == "vllm:kv_cache_usage_perc"]
    num_full = num_layers // 6
    needed = 2 * 4 * (num_full * num_full_kv_heads * 16 * length + (num_layers - num_full) * num_kv_heads * 8 * window)
    assert 1 <= usage * cache_bytes / needed <= 1.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 3}, "at most 2: this model's last layers share a cache"),
        ({"hf_overrides": {"num_kv_shared_layers": 3}}, "must leave a layer of each type with its own cache"),
        ({"hf_overrides": {"use_bidirectional_attention": "all"}}, "use_bidirectional_attention"),
        ({"hf_overrides": {"per_layer_config": {"0": {"head_dim": 8}}}, "model_impl": "vllm"}, "per_layer_config"),
    ],
)
def test_what_cannot_run_is_refused_by_name(small, options, message, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    with pytest.raises(ConfigError, match=message):
        start(small.folder, **options)
