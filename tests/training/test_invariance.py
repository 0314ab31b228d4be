"""In batch-invariant mode, a request's log-probabilities are the same to the bit, whatever else happens."""

import random

import pytest
import torch
from models.test_families import CASES
from models.test_formats import quantize_saved
from models.test_vision import PICTURES, prompt_of
from support import greedy, metric, random_ids, reference_logits, save_lora, save_tiny, start
from vision_models import save_seeing

from tokenmill import ConfigError, LoRARequest
from tokenmill.worker import start as worker_start

HAS_GPU = torch.cuda.is_available()
# Three of its tokens are drawn, so that drafts are found.
SEEDED = {"temperature": 2, "seed": 5, "allowed_token_ids": [5, 6, 7], "logprobs": 0}
ROOMY = {"batch_invariant": True, "block_size": 4, "max_model_len": 96, "dtype": "bfloat16" if HAS_GPU else "float32"}
TIGHT = ROOMY | {
    "max_num_batched_tokens": 23,
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False},
}


def bits(result):
    output = result.outputs[0]
    return output.token_ids, [
        each[token].logprob for each, token in zip(output.logprobs, output.token_ids, strict=True)
    ]


def assert_invariant(folder, prompt, count=20, own=None, others=None, num_blocks=36, **options):
    """Return the request's tokens and log-probabilities. `own` and `others` are the adapters of it and of the rest."""
    params = greedy(count, **SEEDED)
    llm = start(folder, **ROOMY | options)
    [alone] = llm.generate(prompt, params, lora_request=own)
    tokens, logprobs = expected = bits(alone)
    whole = alone.prompt_token_ids + tokens
    if isinstance(prompt, dict):
        whole = {"prompt_token_ids": whole, "multi_modal_data": prompt["multi_modal_data"]}
    [scored] = llm.generate(whole, greedy(1, prompt_logprobs=0), lora_request=own)
    assert [
        each[token].logprob for each, token in zip(scored.prompt_logprobs[-count:], tokens, strict=True)
    ] == logprobs
    llm.llm_engine.shutdown()

    llm = start(folder, **TIGHT | options, num_gpu_blocks_override=num_blocks)
    for seed in range(4 if HAS_GPU else 1):
        draw = random.Random(seed)
        prompts = [random_ids(draw.randint(1, 8), 10 * seed + index) for index in range(3)] + [prompt] * 2
        all_params = [greedy(draw.randint(2 * count, 3 * count), **SEEDED) for _ in range(3)] + [params] * 2
        results = llm.generate(prompts, all_params, lora_request=[others] * 3 + [own] * 2)
        assert [bits(each) for each in results[3:]] == [expected] * 2
    assert metric(llm, "num_preemptions")
    assert metric(llm, "prefix_cache_hits")
    assert 0 < metric(llm, "spec_decode_num_accepted_tokens") < metric(llm, "spec_decode_num_draft_tokens")
    llm.llm_engine.shutdown()
    return expected


def assert_right(model, prompt, tokens, logprobs):
    reference = reference_logits(model, prompt + tokens[:-1])[-len(tokens) :].log_softmax(1)
    errors = (reference.gather(1, torch.tensor(tokens)[:, None])[:, 0] - torch.tensor(logprobs)).abs()
    assert errors.median() < (0.3 if HAS_GPU else 1e-4)


@pytest.mark.parametrize(
    ("name", "num_blocks"),
    [("llama-biased-tied", 36), ("gemma4-e", 44), ("gemma4-moe", 38), ("gpt-oss", 38), ("deepseek-v3", 36),
     ("glm-5.2", 36),
     ("qwen3.5-moe", 48), ("gpt2", 36)],
)  # fmt: skip
def test_alone_batched_chunked_cached_preempted_drafted_and_scored(name, num_blocks, tmp_path):
    tiny, prompt = save_tiny(tmp_path, CASES[name][0], **CASES[name][1]), random_ids(45, 99)
    assert_right(tiny.model, prompt, *assert_invariant(tmp_path, prompt, num_blocks=num_blocks))


def test_without_the_mode_the_same_comparison_fails(tiny):
    with pytest.raises(AssertionError):
        assert_invariant(tiny.folder, random_ids(45, 99), batch_invariant=False)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_quantized_and_beside_adapters(has_adapter, tmp_path):
    model = save_tiny(tmp_path, "qwen3_moe", **CASES["qwen3-moe"][1]).model
    save_lora(tmp_path / "lora", model, target_modules=["v_proj", "o_proj", "lm_head"])
    quantize_saved(tmp_path, "w4a16")
    adapter = LoRARequest("a", 1, tmp_path / "lora")
    own, others = (adapter, None) if has_adapter else (None, adapter)
    options = {"enable_lora": True, "kv_cache_dtype": "fp8"}
    assert_invariant(tmp_path, random_ids(45, 99), own=own, others=others, **options)


def test_with_images(tmp_path):
    seeing = save_seeing(tmp_path, "qwen3-vl")
    prompt = prompt_of(f"Two:\n{seeing.placeholder} and{seeing.placeholder}", PICTURES)
    assert_invariant(tmp_path, prompt, num_blocks=40, skip_tokenizer_init=False)


@pytest.mark.slow
def test_on_four_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    tiny, prompt = save_tiny(tmp_path, "llama"), random_ids(45, 99)
    result = assert_invariant(tmp_path, prompt, tensor_parallel_size=4, batch_invariant=None)
    assert_right(tiny.model, prompt, *result)


@pytest.mark.skipif(HAS_GPU, reason="there, all the other tests run these kernels")
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", "qwen3.5"])
@pytest.mark.slow
@pytest.mark.usefixtures("poisoned_blocks")
def test_tritons_kernels_in_its_interpreter_are_right(name, tmp_path, monkeypatch):
    from tokenmill.kernels.gpu.interface import TritonKernels

    monkeypatch.setattr(worker_start, "choose_kernels", lambda device: TritonKernels())
    small = {
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    }
    changes = CASES[name][1] | (small if name == "qwen3.5" else {})
    tiny, prompt = save_tiny(tmp_path, CASES[name][0], **changes), [5, 6, 7, 6] * 7
    [result] = start(tmp_path, **TIGHT).generate(prompt, greedy(4, **SEEDED))
    assert_right(tiny.model, prompt, *bits(result))


def test_a_family_that_is_not_built_in_is_refused(tiny):
    with pytest.raises(ConfigError, match="only built-in families can be batch-invariant"):
        start(tiny.folder, batch_invariant=True, model_impl="transformers")
