"""Each drafter against the plain engine, and its proposals against their definition."""

import logging
import os
from collections import Counter

import pytest
import torch
from draft_heads import Eagle3, Mtp
from support import (
    SMOL,
    embed,
    greedy,
    metric,
    random_ids,
    reference_greedy,
    reference_logits,
    save_lora,
    save_tiny,
    start,
    tokens_of,
)
from transformers import AutoTokenizer

from tokenmill import ConfigError, LoRARequest, SamplingParams, StructuredOutputsParams
from tokenmill.kernels.interface import Kernels
from tokenmill.worker import start as worker_start
from tokenmill.worker.graphs import Graphs
from tokenmill.worker.runner import Runner

METHODS = ["ngram", "draft_model", "eagle3", "mtp"]
FEW = list(range(3, 7))  # with so few tokens, even a drafter of random weights is often right


@pytest.fixture(scope="module")
def setups(tmp_path_factory):
    """By method: the target's folder, its transformers model, and speculative_config."""
    root, tokenizer = tmp_path_factory.mktemp("speculation"), AutoTokenizer.from_pretrained(SMOL)
    letters = tokenizer.train_new_from_iterator(["ab ba 12 {}"], 280)
    target, mtp = save_tiny(root / "llama", "llama", num_hidden_layers=7), Mtp(root / "deepseek")
    for folder in (target.folder, root / "deepseek"):
        letters.save_pretrained(folder)
    Eagle3(root / "eagle", target.model)
    save_tiny(root / "draft", "qwen2", hidden_size=32, num_attention_heads=2, num_key_value_heads=1, vocab_size=290)
    configs = {"ngram": {"method": "ngram"}, "draft_model": {"model": str(root / "draft")}}
    configs["eagle3"] = {"model": str(root / "eagle")}
    return {name: (target.folder, target.model, config) for name, config in configs.items()} | {
        "mtp": (root / "deepseek", mtp.target, {"method": "deepseek_mtp"})
    }


def start_drafting(folder, config, count=3, **options):
    return start(folder, speculative_config=config | {"num_speculative_tokens": count, "adaptive": False}, **options)


def acceptance(llm):
    return metric(llm, "spec_decode_num_accepted_tokens") / metric(llm, "spec_decode_num_draft_tokens")


def mixed_batch(model):
    shared = random_ids(40, 9)
    options = [
        {},
        {"allowed_token_ids": FEW, "logprobs": 2, "prompt_logprobs": 1},
        {"allowed_token_ids": FEW, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
        {"top_k": 4, "top_p": 0.9, "min_p": 0.05, "logit_bias": {5: 9, 6: 9}, "n": 2},
        {"allowed_token_ids": FEW, "min_tokens": 9, "stop_token_ids": [4]},
        {"structured_outputs": StructuredOutputsParams(regex="[ab]{25}1[ab]{3}"), "ignore_eos": False},
        {"structured_outputs": StructuredOutputsParams(regex="[ab]+"), "stop": ["bba", "aaaa"], "bad_words": ["bbb"]},
        {"allowed_token_ids": FEW, "logits_processors": [lambda ids, logits: logits.roll(len(ids))]},
        {"allowed_token_ids": FEW, "max_tokens": None},  # to the very end of the context
    ]
    prompts, params = [], []
    for index, (temperature, each) in enumerate((temperature, each) for temperature in (0, 0.9) for each in options):
        ids = shared[: index * 5 % 41] + random_ids(1 + index, index)
        prompts.append({"prompt_embeds": embed(model, ids)} if index % 4 == 1 else ids)
        each = each | {"n": 1} if temperature == 0 else each
        params.append(
            SamplingParams(**{"temperature": temperature, "seed": index, "max_tokens": 32, "ignore_eos": True} | each)
        )
    return prompts, params


def summary(results):
    return [(out.token_ids, out.text, out.finish_reason, out.stop_reason) for each in results for out in each.outputs]


def logprobs_of(results):
    places = [place for each in results for place in (each.prompt_logprobs or []) + (each.outputs[0].logprobs or [])]
    return [(token, score.logprob) for place in places if place for token, score in place.items()]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_drafts_change_nothing_in_a_batch_that_mixes_every_option(setups, method, tmp_path):
    folder, model, config = setups[method]
    save_lora(tmp_path, model, target_modules=["o_proj", "lm_head"])
    loras = [LoRARequest("a", 1, tmp_path), None, None] * 6
    options = {"skip_tokenizer_init": False, "max_model_len": 100, "max_num_batched_tokens": 40, "max_num_seqs": 8}
    options["enable_lora"] = True
    llm = start_drafting(folder, config, num_gpu_blocks_override=60, block_size=4, **options)
    got, expected = (
        each.generate(*mixed_batch(model), lora_request=loras, use_tqdm=False)
        for each in (llm, start(folder, **options))
    )
    assert summary(got) == summary(expected)
    torch.testing.assert_close(logprobs_of(got), logprobs_of(expected), atol=1e-3, rtol=0)
    assert {"stop", "length"} == {reason for _, _, reason, _ in summary(got)}
    assert 0.03 < acceptance(llm) < 0.97
    assert metric(llm, "num_preemptions") > 0
    assert metric(llm, "prefix_cache_hits") > 0


@pytest.mark.parametrize("method", METHODS)
def test_an_adapting_length_changes_nothing_either(setups, method):
    folder, model, config = setups[method]
    llm, prompts = start(folder, speculative_config=config), [random_ids(9, seed) for seed in range(3)]
    expected = [reference_greedy(model, prompt, 120) for prompt in prompts]
    assert tokens_of(llm.generate(prompts, greedy(120))) == expected
    assert metric(llm, "spec_decode_num_draft_tokens") < 3 * 120, "drafts that are rejected should become rare"


@pytest.mark.parametrize("kind", ["eagle3", "speculators", "mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp"])
def test_heads_propose_what_their_definitions_say(tmp_path, kind, monkeypatch):
    if kind == "mtp":
        head, config = Mtp(tmp_path), {"method": "mtp"}
    elif kind.startswith("glm"):
        head, config = Mtp(tmp_path, kind.removesuffix("_mtp"), vocabulary="absent"), {"method": kind}
    else:
        target = save_tiny(tmp_path, "llama", num_hidden_layers=7).model
        head, config = Eagle3(tmp_path / "head", target, kind == "speculators"), {"model": str(tmp_path / "head")}
    seen, launch = [], Runner.launch_forward

    def launch_and_look(runner, step):  # no output shows a rejected draft
        launch(runner, step)
        tables = runner._rows.tables
        rows = [step.rows[item] for item in step.drafting]
        seen.extend(tables.token_ids[row, : tables.length[row] + 4].tolist() for row in rows)

    monkeypatch.setattr(Runner, "launch_forward", launch_and_look)
    llm, prompt = start_drafting(tmp_path, config, max_num_batched_tokens=16), random_ids(37, 0)
    llm.generate([prompt, random_ids(20, 1)], greedy(12), use_tqdm=False)
    assert len(seen) > 8
    assert [row[-3:] for row in seen] == [head.propose(row[:-3], 3) for row in seen]
    if kind == "eagle3":  # its embeddings are the target's, so it reads a caller's as it reads ids
        seen.clear()
        llm.generate({"prompt_embeds": embed(head.target, prompt)}, greedy(6))
        assert [row[-3:] for row in seen] == [head.propose(prompt + row[37:-3], 3) for row in seen] != []


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_model_that_drafts_for_itself_is_right(tiny, temperature):
    llm, ids = start_drafting(tiny.folder, {"model": str(tiny.folder)}, max_num_batched_tokens=32), random_ids(50, 0)
    params = greedy(40, temperature=temperature, top_p=0.9, repetition_penalty=1.2)
    llm.generate([ids, [*ids, 5], {"prompt_embeds": embed(tiny.model, ids)}], params)
    assert acceptance(llm) > 0.99
    [by_place] = [each.values for each in llm.get_metrics() if each.name.endswith("accepted_tokens_per_pos")]
    assert by_place == [metric(llm, "spec_decode_num_drafts")] * 3


@pytest.mark.skipif("TOKENMILL_TEST_MODEL" in os.environ, reason="needs the network")
@pytest.mark.slow
def test_the_small_smollm_drafts_for_the_larger():
    name, options = "HuggingFaceTB/SmolLM2-360M-Instruct", {"skip_tokenizer_init": False, "max_model_len": 128}
    prompts = ["The capital of France is", "def fibonacci(n):", "A mill is"]
    structure = StructuredOutputsParams(regex="[a-z ]+")
    params = [greedy(20), SamplingParams(seed=1, top_p=0.9, max_tokens=20), greedy(20, structured_outputs=structure)]
    expected = summary(start(name, **options).generate(prompts, params))
    llm = start_drafting(name, {"model": SMOL}, **options)
    assert summary(llm.generate(prompts, params)) == expected
    assert 0.2 < acceptance(llm) < 0.95


def test_a_quantized_drafter_with_a_larger_vocabulary(tiny, tmp_path):
    save_tiny(tmp_path, "llama", vocab_size=320)
    llm, prompt = start_drafting(tiny.folder, {"model": str(tmp_path), "quantization": "fp8"}), random_ids(9, 0)
    expected = reference_greedy(tiny.model, prompt, 40, suppress_tokens=[*range(3), *range(7, 300)])
    assert tokens_of(llm.generate(prompt, greedy(40, allowed_token_ids=FEW))) == [expected]
    assert 0 < acceptance(llm) < 1


def test_a_drafter_whose_positions_end_early(tiny, tmp_path):
    save_tiny(tmp_path, "gpt2", max_position_embeddings=20)
    llm, prompt = start_drafting(tiny.folder, {"model": tmp_path}), random_ids(9, 0)
    assert tokens_of(llm.generate([prompt, prompt * 3], greedy(20)))[0] == reference_greedy(tiny.model, prompt, 20)
    assert 0 < metric(llm, "spec_decode_num_drafts") < 9


def test_unseeded_sampling_keeps_the_targets_distribution(setups):
    folder, model, config = setups["draft_model"]
    prompt, count, allowed = random_ids(5, 0), 2000, FEW[:3]
    llm = start_drafting(folder, config, count=2, max_num_seqs=128, max_num_batched_tokens=512)
    [result] = llm.generate(prompt, SamplingParams(n=count, max_tokens=4, temperature=2, allowed_token_ids=allowed))
    chances = {(): 1.0}
    for _ in range(4):
        after = {
            ids: (reference_logits(model, [*prompt, *ids])[-1, allowed] / 2).softmax(0).tolist() for ids in chances
        }
        chances = {(*ids, t): chances[ids] * p for ids in chances for t, p in zip(allowed, after[ids], strict=True)}
    seen = Counter(tuple(output.token_ids) for output in result.outputs)
    chi_squared = sum((seen[ids] - count * chance) ** 2 / (count * chance) for ids, chance in chances.items())
    assert chi_squared < 125  # the 99.9th percentile, at 80 degrees of freedom
    assert 0.1 < acceptance(llm) < 0.9


def test_the_old_flags_and_one_sequence_at_a_time(tiny):
    flags = {"speculative_model": "[ngram]", "num_speculative_tokens": 5, "ngram_prompt_lookup_max": 4}
    llm = start(tiny.folder, max_num_seqs=1, **flags)
    assert tokens_of(llm.generate([5, 6], greedy(50, allowed_token_ids=[7]))) == [[7] * 50]
    assert acceptance(llm) == 1


def test_what_cannot_draft_is_named(tiny, setups, caplog):
    llm = start(tiny.folder, speculative_config={"method": "medusa", "model": "heads"})
    assert any("Nothing is drafted" in each.message for each in caplog.records if each.levelno == logging.WARNING)
    assert llm.generate([5], greedy(3))
    for config, message in [
        ({"method": "mtp"}, "has no MTP layers"),
        (setups["eagle3"][2], r"reads the layers \[2, 1, -1\], but the model has 2"),
        ({"model": "./nowhere"}, "speculative_config.*no folder"),
        ({"method": "ngram", "num_speculative_tokens": -1}, "num_speculative_tokens must be"),
    ]:
        with pytest.raises(ConfigError, match=message):
            start(tiny.folder, speculative_config=config)


@pytest.mark.parametrize("method", ["ngram", "eagle3"])
def test_every_batch_size_pads_to_a_shape_that_gets_a_graph(setups, method, monkeypatch):
    """The host's side of a GPU run: Triton's plans for attention, and the graphs' shapes, with the twins to compute."""
    triton_kernels, captured, missed = pytest.importorskip("tokenmill.kernels.gpu.interface").TritonKernels(), set(), []

    def run(graphs, stage, shape):
        missed.extend({(stage.__name__, shape)} - captured)
        stage(shape)

    monkeypatch.setattr(Kernels, "attention_work", staticmethod(triton_kernels.attention_work))
    monkeypatch.setattr(worker_start, "_wants_graphs", lambda *_: True)
    monkeypatch.setattr(Graphs, "pad", lambda graphs, shape: graphs.buckets.pad(shape))
    monkeypatch.setattr(Graphs, "capture", lambda _, runs: captured.update((s.__name__, shape) for s, shape in runs))
    monkeypatch.setattr(Graphs, "run", run)
    folder, model, config = setups[method]
    llm = start_drafting(folder, config, count=4, max_num_seqs=1400, max_num_batched_tokens=4096, device="cpu")
    prompts, banned = [random_ids(1 + 3 * seed, seed) for seed in range(7)], [*range(3), *range(7, 300)]
    expected = [reference_greedy(model, prompt, 3, suppress_tokens=banned) for prompt in prompts]
    for size in [*range(1, 71), 260, 1025]:
        assert not missed or size > 260
        results = llm.generate([prompts[n % 7] for n in range(size)], greedy(3, allowed_token_ids=FEW), use_tqdm=False)
        assert tokens_of(results) == [expected[n % 7] for n in range(size)]
    assert missed, "the last sizes are past the largest graph"
    assert acceptance(llm) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_every_batch_size_on_a_gpu(setups, method, monkeypatch):
    folder, model, config = setups[method]
    llm = start_drafting(folder, config, count=4, max_num_seqs=1400, max_num_batched_tokens=4096)
    prompts, banned = [random_ids(1 + 13 * seed, seed) for seed in range(7)], [*range(3), *range(7, 300)]
    expected = [reference_greedy(model, prompt, 16, suppress_tokens=banned) for prompt in prompts]

    def check(size):
        results = llm.generate([prompts[n % 7] for n in range(size)], greedy(16, allowed_token_ids=FEW), use_tqdm=False)
        assert tokens_of(results) == [expected[n % 7] for n in range(size)]

    with monkeypatch.context() as patch:
        patch.setattr("tokenmill.worker.inputs.StepInputs.batch", None)  # only a stage without a graph needs it
        for size in range(1, 71):
            check(size)
    for size in (260, 1025):  # their draws, and then their items too, are past the largest graph
        check(size)
    assert 0.03 < acceptance(llm) < 0.97
