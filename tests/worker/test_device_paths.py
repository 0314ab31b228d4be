"""The whole engine on Triton's kernels, with graphs, and on the twins that stand in for them."""

import logging
import subprocess
import sys

import pytest
import torch
from models.test_families import CASES
from support import (
    DEEPSEEK,
    SMOL,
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

from tokenmill import LoRARequest, SamplingParams
from tokenmill.kernels.interface import Kernels
from tokenmill.worker import start as worker_start

pytest.importorskip("triton")


def test_the_engine_on_tritons_kernels(tiny, tiny_llm, monkeypatch):
    from tokenmill.kernels.gpu.interface import TritonKernels

    monkeypatch.setattr(worker_start, "choose_kernels", lambda device: TritonKernels())
    prompts = [random_ids(90, 0), {"prompt_embeds": embed(tiny.model, random_ids(9, 1))}, [7]]
    params = [greedy(4), greedy(3, repetition_penalty=2), SamplingParams(seed=1, top_p=0.8, top_k=9, max_tokens=5)]
    got = tokens_of(start(tiny.folder, max_num_batched_tokens=64).generate(prompts, params))
    assert got == tokens_of(tiny_llm.generate(prompts, params))


def test_drafts_and_adapters_on_tritons_kernels(tiny, tmp_path, monkeypatch):
    from tokenmill.kernels.gpu.interface import TritonKernels

    monkeypatch.setattr(worker_start, "choose_kernels", lambda device: TritonKernels())
    adapted, prompt = save_lora(tmp_path, tiny.model, target_modules=["v_proj"]).get_base_model(), random_ids(9, 0)
    llm = start(
        tiny.folder,
        enable_lora=True,
        speculative_config={"model": str(tiny.folder), "adaptive": False, "num_speculative_tokens": 2},
    )
    got = tokens_of(llm.generate([prompt] * 2, greedy(4), lora_request=[LoRARequest("a", 1, tmp_path), None]))
    assert got == [reference_greedy(model, prompt, 4) for model in (adapted, tiny.model)]


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_experts_and_latent_attention_on_tritons_kernels(tmp_path, cache, monkeypatch):
    from tokenmill.kernels.gpu.interface import TritonKernels

    save_tiny(tmp_path, "deepseek_v3", **DEEPSEEK)
    prompts, results = [random_ids(30, 0), [7]], []
    for kernels in (Kernels, TritonKernels):
        monkeypatch.setattr(worker_start, "choose_kernels", lambda device, kernels=kernels: kernels())
        results.append(tokens_of(start(tmp_path, kv_cache_dtype=cache).generate(prompts, [greedy(2), greedy(3)])))
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "gemma4-e", "gemma4-moe", "gpt-oss"])
@pytest.mark.usefixtures("poisoned_blocks")
@pytest.mark.slow
def test_states_and_windows_with_drafts_and_adapters_on_tritons_kernels(tmp_path, name, monkeypatch):
    from tokenmill.kernels.gpu.interface import TritonKernels

    monkeypatch.setattr(worker_start, "choose_kernels", lambda device: TritonKernels())
    family, changes = CASES[name]
    if name.startswith("qwen"):
        changes = changes | {"num_hidden_layers": 2, "full_attention_interval": 2, "mlp_only_layers": [0, 1]}
        changes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    model, prompt = save_tiny(tmp_path, family, **changes).model, random_ids(45, 0)
    drafting = {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False}
    model = save_lora(tmp_path / "lora", model, target_modules=r".*attn\.\w*proj\w*").get_base_model()
    llm = start(tmp_path, speculative_config=drafting, max_num_batched_tokens=24, enable_lora=True)
    params = greedy(5, allowed_token_ids=[3, 4], logprobs=0)
    results = llm.generate([prompt] * 2, params, lora_request=LoRARequest("a", 1, tmp_path / "lora"))
    tokens = results[1].outputs[0].token_ids
    expected = reference_logits(model, prompt + tokens[:-1]).log_softmax(1)[range(-5, 0), tokens].sum()
    assert [each.outputs[0].cumulative_logprob for each in results] == pytest.approx([float(expected)] * 2, abs=1e-3)
    assert results[1].num_cached_tokens > 0


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_large_step_computes_its_last_layer_only_where_it_draws(tmp_path, model_type):
    model, prompts = save_tiny(tmp_path, model_type).model, [random_ids(200 + seed, seed) for seed in range(12)]
    llm = start(tmp_path, max_num_batched_tokens=2300)
    assert tokens_of(llm.generate(prompts, greedy(3))) == [reference_greedy(model, prompt, 3) for prompt in prompts]


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", [None, "ngram"])
def test_batches_with_shared_prefixes(tmp_path, drafter):
    model = save_tiny(tmp_path, "llama", max_position_embeddings=2048).model
    llm = start(
        tmp_path, max_num_seqs=128, max_num_batched_tokens=512, speculative_config=drafter and {"method": drafter}
    )
    prompts = [random_ids(700 + 300 * (n % 2), n % 2) + random_ids(1 + 9 * n, n) for n in range(7)]
    expected = [reference_greedy(model, prompt, 30) for prompt in prompts]
    for size in (9, 40, 150):
        results = llm.generate([prompts[n % 7] for n in range(size)], [greedy(30 - n % 9) for n in range(size)])
        assert tokens_of(results) == [expected[n % 7][: 30 - n % 9] for n in range(size)]


@pytest.mark.gpu
def test_every_batch_size_gives_the_same_tokens_and_replays_graphs(tiny, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    llm = start(tiny.folder, max_num_seqs=1100, max_num_batched_tokens=4096, enable_prefix_caching=False)
    prompts = [random_ids(1 + 13 * seed, seed) for seed in range(7)]
    expected = [reference_greedy(tiny.model, prompt, 12) for prompt in prompts]
    assert tokens_of(llm.generate(prompts[3], greedy(12))) == [expected[3]]
    assert len(replays) == 12 * 3  # the forward pass, the logits and the draw
    for size in [*range(1, 71), 257, 1100]:
        results = llm.generate([prompts[index % 7] for index in range(size)], greedy(12), use_tqdm=False)
        assert tokens_of(results) == [expected[index % 7] for index in range(size)]


@pytest.mark.gpu
@pytest.mark.parametrize("has_extras", [False, True])
def test_no_kernel_compiles_after_the_start(has_extras, smol, tmp_path):
    extras = {"max_num_seqs": 8}  # a prompt's scores then have more rows than any step's draws
    if has_extras:
        extras = {"enable_lora": True, "speculative_config": {"model": SMOL, "adaptive": False}}
        save_lora(tmp_path, smol, target_modules=["q_proj"])
    code = f"""
import torch, triton
from tokenmill import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
compiled = []
triton.knobs.runtime.jit_post_compile_hook = lambda **facts: compiled.append(facts["repr"])
llm = LLM({SMOL!r}, engine_in_process=True, kv_cache_memory_bytes="2G", **{extras})
lora = LoRARequest("a", 1, {str(tmp_path)!r}) if {has_extras} else None
assert compiled
compiled.clear()
options = dict(top_k=5, top_p=0.9, logprobs=2, prompt_logprobs=1, bad_words=["a b"], presence_penalty=1, min_tokens=2)
for length in (1, 2, 3, 16, 17, 129, 131, 3001):
    for size in (1, 3, 33):
        prompts = [[5 + index] * length for index in range(size)] + [dict(prompt_embeds=torch.randn(length, 576))]
        llm.generate(prompts, SamplingParams(max_tokens=9, **options if size < 9 else dict()), lora_request=lora)
llm.generate("Hi", SamplingParams(structured_outputs=StructuredOutputsParams(regex="[a-z]+")))
assert not compiled, compiled
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_the_twins_serve_with_one_warning_where_triton_cannot_run(tiny, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tokenmill.kernels.gpu.interface", None)
    llm, prompts = start(tiny.folder), [random_ids(40, 0), random_ids(3, 1)]
    assert [record.message[:22] for record in caplog.records if record.levelno == logging.WARNING] == [
        "Triton cannot run here"
    ]
    params = SamplingParams(top_k=1, top_p=0.5, max_tokens=9, min_tokens=9, repetition_penalty=1.5)
    expected = [
        reference_greedy(tiny.model, prompt, 9, repetition_penalty=1.5, suppress_tokens=[2]) for prompt in prompts
    ]
    assert tokens_of(llm.generate(prompts, params)) == expected
