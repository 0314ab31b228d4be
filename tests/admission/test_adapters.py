"""LoRA and prompt tuning against peft."""

import json
import shutil

import pytest
import torch
from models.test_formats import save_quantized
from safetensors.torch import load_file, save_file
from support import (
    DEEPSEEK,
    embed,
    greedy,
    random_ids,
    reference_greedy,
    reference_logits,
    save_lora,
    save_soft_prompt,
    save_tiny,
    start,
    tokens_of,
)

from tokenmill import BeamSearchParams, InvalidRequestError, LoRARequest, PoolingParams, PromptAdapterRequest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = random_ids(40, 0)
ADAPTERS = [
    {},
    {"r": 3, "target_modules": ["k_proj", "up_proj"], "use_rslora": True, "layers_to_transform": [1]},
    {"r": 24, "rank_pattern": {"o_proj": 2}, "alpha_pattern": {"layers.0.mlp.down_proj": 40}},
    {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
]


def start_adapted(folder, **options):
    defaults = {"enable_lora": True, "max_lora_rank": 24, "max_num_batched_tokens": 64}
    return start(folder, max_logprobs=-1, logprobs_mode="raw_logits", **defaults | options)


def lora(folder, name="mine"):
    return LoRARequest(name, 1, folder)


def assert_logits_match(llm, models, prompt=PROMPT, **adapters):
    """Compare every position of the prompt and of the output, for one request per model."""
    results = llm.generate(
        [prompt] * len(models), greedy(5, logprobs=-1, prompt_logprobs=-1), use_tqdm=False, **adapters
    )
    for result, model in zip(results, models, strict=True):
        places = (result.prompt_logprobs + result.outputs[0].logprobs)[-len(PROMPT) - 4 :]
        got = torch.tensor([[place[token].logprob for token in range(len(place))] for place in places])
        expected = reference_logits(model, PROMPT + result.outputs[0].token_ids[:-1])[-len(got) :]
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Requests, and peft's models for them. The last is the base model."""
    folders = [tmp_path_factory.mktemp("lora") for _ in ADAPTERS]
    models = [save_lora(folders[n], tiny.model, n, **settings).get_base_model() for n, settings in enumerate(ADAPTERS)]
    return [*map(lora, folders), None], [*models, tiny.model]


@pytest.mark.parametrize("max_loras", [1, 2, 4])
def test_adapters_of_different_ranks_share_a_batch(tiny, adapters, max_loras):
    requests, models = adapters
    assert_logits_match(start_adapted(tiny.folder, max_loras=max_loras), models * 2, lora_request=requests * 2)


@pytest.mark.parametrize(
    ("model_type", "changes", "targets"),
    [
        ("phi3", {}, "all-linear"),
        ("gpt2", {}, "all-linear"),
        ("gemma2", {"head_dim": 16}, ["embed_tokens", "lm_head", "q_proj"]),
        ("deepseek_v3", DEEPSEEK, ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("gpt_neox", {}, "all-linear"),  # through transformers' modules
    ],
)
def test_other_families(tmp_path, model_type, changes, targets):
    base = save_tiny(tmp_path, model_type, **changes).model
    adapted = save_lora(tmp_path / "lora", base, target_modules=targets)
    assert_logits_match(start_adapted(tmp_path), [adapted, base], lora_request=[lora(tmp_path / "lora"), None])


@pytest.mark.parametrize("name", ["gptq-asymmetric-act-order", "fp8-block"])
def test_quantized_bases(tmp_path, name):
    adapted = save_lora(tmp_path / "lora", save_quantized(tmp_path, name))
    assert_logits_match(start_adapted(tmp_path), [adapted], lora_request=lora(tmp_path / "lora"))


def test_prefixes_follow_an_adapters_contents_not_its_name(tiny, tmp_path):
    llm = start_adapted(tiny.folder, max_loras=1, max_cpu_loras=1)
    llm.generate(PROMPT, greedy(1))
    for seed, num_cached in [(0, 0), (1, 0), (2, 0), (0, 32)]:
        model = save_lora(tmp_path, tiny.model, seed)
        [result] = llm.generate(PROMPT, greedy(8), lora_request=lora(tmp_path))
        assert tokens_of([result]) == [reference_greedy(model.merge_and_unload(), PROMPT, 8)]
        assert (result.num_cached_tokens, result.lora_request) == (num_cached, lora(tmp_path))


def test_beams_and_pooling_take_adapters(tiny, adapters):
    llm, request, model = start_adapted(tiny.folder), adapters[0][0], adapters[1][0]
    [search] = llm.beam_search([PROMPT], BeamSearchParams(3, 6, ignore_eos=True), lora_request=request)
    assert search.sequences[0].tokens == PROMPT + reference_greedy(model, PROMPT, 6, num_beams=3, pad_token_id=1)
    [result] = llm.embed(PROMPT, lora_request=request, pooling_params=PoolingParams(normalize=False))
    expected = model.model(torch.tensor([PROMPT])).last_hidden_state[0, -1].detach()
    torch.testing.assert_close(torch.tensor(result.outputs.embedding), expected, atol=1e-4, rtol=0)


def test_prompt_tuning_alone_and_over_lora(tiny, adapters, tmp_path):
    llm, request = start_adapted(tiny.folder), PromptAdapterRequest("soft", 1, tmp_path, 5)
    adapted = save_soft_prompt(tmp_path, tiny.model)
    assert_logits_match(llm, [adapted], prompt_adapter_request=request)
    assert_logits_match(llm, [adapted], {"prompt_embeds": embed(tiny.model, PROMPT)}, prompt_adapter_request=request)
    both = save_soft_prompt(tmp_path, adapters[1][0])
    assert_logits_match(llm, [both], prompt_adapter_request=request, lora_request=adapters[0][0])
    for prompt, options, message in [
        ([5] * 252, {"prompt_adapter_request": request}, "has 257 tokens"),
        (PROMPT, {"prompt_adapter_request": PromptAdapterRequest("soft", 1, tmp_path, 8)}, "the adapter's 5"),
        (PROMPT, {"lora_request": lora(tmp_path)}, "peft_type is 'PROMPT_TUNING'"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            llm.generate(prompt, greedy(1), **options)


def test_files_as_people_save_them_and_adapters_that_outlive_them(tiny, adapters, tmp_path):
    folder, llm = shutil.copytree(adapters[0][0].path, tmp_path / "copy"), start_adapted(tiny.folder)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(config.read_text().replace('"LORA"', '"lora"'), "utf-8-sig", newline="\r\n")
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    request = LoRARequest("old", 7, lora_local_path=str(folder))
    llm.llm_engine.add_lora(request)
    shutil.rmtree(folder)
    assert_logits_match(llm, adapters[1][:1], lora_request=request)
    assert (llm.llm_engine.list_loras(), llm.llm_engine.remove_lora(7)) == ({7}, True)
    with pytest.raises(InvalidRequestError, match="There is no folder"):
        llm.generate(PROMPT, lora_request=request)


def test_an_adapter_that_does_not_fit_fails_only_its_request(tiny, tiny_llm, adapters, tmp_path):
    llm, key = start_adapted(tiny.folder, max_lora_rank=8), "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
    llm.llm_engine.add_request("bystander", PROMPT, greedy(50))
    new_token = tiny.model.get_input_embeddings().weight.detach().index_fill(0, torch.tensor(299), 0.01)
    for settings, tensors, message in [
        ({}, {key: torch.ones(8, 65)}, r"up_proj are \[\[8, 65\], \[96, 8\]\].*another model"),
        ({}, {key: torch.full((8, 64), torch.nan)}, "NaN"),
        ({}, {key.replace("layers.0", "layers.9"): torch.ones(8, 64)}, "adapts model.layers.9.mlp.up_proj"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(300, 64)}, "replaces .*lm_head.weight"),
        ({}, {"base_model.model.model.embed_tokens.base_layer.weight": new_token}, "replaces .*embed_tokens"),
        ({"init_lora_weights": "lora_ga"}, {}, "changed the base weights"),
        ({"use_dora": True}, {}, "use_dora"),
        ({"lora_alpha": "big"}, {}, "lora_alpha"),
    ]:
        folder = shutil.copytree(adapters[0][0].path, tmp_path, dirs_exist_ok=True)
        config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        save_file({name: each.clone() for name, each in load_file(weights).items()} | tensors, weights)
        with pytest.raises(InvalidRequestError, match=f"adapter 'mine' cannot be used.*{message}"):
            llm.generate(PROMPT, lora_request=lora(folder))
    for engine, request, message in [(llm, adapters[0][2], "rank is 24"), (tiny_llm, adapters[0][0], "enable_lora")]:
        with pytest.raises(InvalidRequestError, match=message):
            engine.generate(PROMPT, lora_request=request)
    while llm.llm_engine.has_unfinished_requests():
        outputs = llm.llm_engine.step()
    assert tokens_of(outputs) == [reference_greedy(tiny.model, PROMPT, 50)]


@pytest.mark.gpu
def test_adapters_run_inside_graphs(tiny, adapters, monkeypatch):
    requests, models = adapters
    llm = start_adapted(tiny.folder, max_num_seqs=256, max_num_batched_tokens=2048)
    expected = [reference_greedy(each, PROMPT, 9) for each in models]
    monkeypatch.setattr("tokenmill.worker.inputs.StepInputs.batch", None)  # only a stage without a graph needs it
    for size in (1, 3, 17, 200):
        results = llm.generate([PROMPT] * size, greedy(9), lora_request=(requests * size)[:size], use_tqdm=False)
        assert tokens_of(results) == (expected * size)[:size]
