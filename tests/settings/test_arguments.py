"""What is accepted, and how the rest is refused."""

import argparse
import dataclasses
import logging
import subprocess
import sys

import numpy as np
import pytest
from support import ENGINE, VOCAB_SIZE, greedy, random_ids, reference_greedy, start, tokens_of

from tokenmill import LLM, AsyncEngineArgs, ConfigError, EngineArgs, InvalidRequestError, SamplingParams
from tokenmill.cli import parsing
from tokenmill.settings.translate import translate

PROMPT = random_ids(12, seed=6)
# Arguments as programs for vLLM 0.5 to 0.26 pass them.
VLLM_ARGUMENTS = {
    "tokenizer": None, "tokenizer_mode": "auto", "revision": None, "download_dir": None, "load_format": "auto",
    "trust_remote_code": True, "kv_cache_dtype": "auto", "quantization": None, "max_model_len": "0.2k",
    "gpu_memory_utilization": 0.9, "block_size": 32, "enable_prefix_caching": False, "enable_chunked_prefill": False,
    "tensor_parallel_size": 1, "pipeline_parallel_size": 1, "data_parallel_size": 1, "worker_use_ray": False,
    "distributed_executor_backend": "mp", "enforce_eager": True, "enable_sleep_mode": False, "seed": 0,
    "enable_prompt_embeds": True, "enable_expert_parallel": False, "max_logprobs": 5, "cpu_offload_gb": 0,
    "scheduling_policy": "fcfs", "generation_config": "vllm", "override_generation_config": {}, "hf_overrides": {},
    "rope_scaling": None, "rope_theta": None, "runner": "auto", "convert": "auto", "task": "generate",
    "enable_lora": True, "lora_modules": None, "max_loras": 4, "max_lora_rank": 64, "served_model_name": ["a", "b"],
    "tool_call_parser": "hermes", "enable_auto_tool_choice": True, "reasoning_parser": "deepseek_r1",
    "structured_outputs_config": {"backend": "auto"}, "guided_decoding_backend": "outlines", "max_log_len": 100,
    "enable_log_requests": False, "disable_log_requests": True, "disable_log_stats": True, "speculative_config": None,
    "speculative_model": "[ngram]", "num_speculative_tokens": 5, "ngram_prompt_lookup_max": 4, "swap_space": 32,
    "ngram_prompt_lookup_min": 1, "speculative_max_model_len": None, "speculative_model_quantization": None,
    "speculative_draft_tensor_parallel_size": 1, "use_v2_block_manager": True, "enable_reasoning": True,
    "disable_frontend_multiprocessing": True, "device": "auto", "num_scheduler_steps": 8, "num_lookahead_slots": 0,
    "scheduler_delay_factor": 0.1, "preemption_mode": "swap", "max_seq_len_to_capture": 4096,
    "max_context_len_to_capture": None, "tokenizer_pool_size": 2, "tokenizer_pool_type": "ray",
    "tokenizer_pool_extra_config": None, "max_parallel_loading_workers": 2, "disable_custom_all_reduce": True,
    "disable_async_output_proc": True, "ray_workers_use_nsight": False, "override_neuron_config": None,
    "lora_extra_vocab_size": 256, "fully_sharded_loras": False, "speculative_disable_by_batch_size": 8,
    "disable_logprobs_during_spec_decoding": True, "compilation_config": 3, "attention_backend": "FLASHINFER",
    "config_format": "auto", "code_revision": None, "tokenizer_revision": None, "quantization_param_path": None,
    "disable_sliding_window": False, "limit_mm_per_prompt": None, "enable_prompt_adapter": False,
    "max_prompt_adapters": 1, "max_prompt_adapter_token": 0, "long_lora_scaling_factors": None, "lora_dtype": "auto",
    "max_cpu_loras": None, "model_loader_extra_config": {}, "ignore_patterns": [], "otlp_traces_endpoint": None,
    "spec_decoding_acceptance_method": "rejection_sampler", "typical_acceptance_sampler_posterior_threshold": None,
    "typical_acceptance_sampler_posterior_alpha": None, "qlora_adapter_name_or_path": None,
    "collect_detailed_traces": None, "num_gpu_blocks_override": None,
}  # fmt: skip


def test_vllms_arguments_are_accepted_and_the_idle_ones_named(tiny, caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    llm = LLM(**dataclasses.asdict(AsyncEngineArgs(model=tiny.folder, **ENGINE, **VLLM_ARGUMENTS)))
    old = greedy(5, best_of=1, top_k=-1, seed=-1, use_beam_search=False, length_penalty=1.0, early_stopping=False)
    assert tokens_of(llm.generate(np.array(PROMPT), old)) == [reference_greedy(tiny.model, PROMPT, 5)]
    [notice] = [line for line in caplog.messages if "no effect" in line]
    assert "num_scheduler_steps" in notice and "enable_prompt_embeds" not in notice


def test_flags_in_either_spelling():
    flags = "--model m --max_num_seqs=3 --no-enable-prefix-caching --enforce_eager -tp 1 --served-model-name a b"
    parsed = EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args([*flags.split(), '--hf-overrides={"a": 1}'])
    assert EngineArgs.from_cli_args(parsed) == EngineArgs(
        "m", max_num_seqs=3, enable_prefix_caching=False, enforce_eager=True, served_model_name=["a", "b"],
        hf_overrides={"a": 1},
    )  # fmt: skip


def test_the_flags_of_qwens_recipes_change_no_setting(caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    idle = """--mamba-cache-mode align --mamba-block-size 8 --mamba-backend flashinfer --gdn-prefill-backend triton
        --mm-encoder-tp-mode data --mm-processor-cache-type shm --skip-mm-profiling
        --mm-encoder-attn-backend TORCH_SDPA --moe-backend marlin
        --linear-backend flashinfer_cutedsl --all2all-backend deepep_low_latency --disable-hybrid-kv-cache-manager
        --enable-flashinfer-autotune --enable-ep-weight-filter --cudagraph-capture-sizes 1 2
        --performance-mode throughput --attention-config {"use_trtllm_attention":true}""".split()  # noqa: SIM905
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    unchanging = ["--media-io-kwargs", '{"video":{"num_frames":-1}}', "--mamba-ssm-cache-dtype", "float32"]
    parsed = parsing.parse(parser, [*idle, *unchanging])
    assert translate(EngineArgs.from_cli_args(parsed)) == translate(EngineArgs())
    [notice] = caplog.messages
    named = notice.removeprefix("These arguments have no effect here: ").removesuffix(".").split(", ")
    assert set(named) == {word[2:].replace("-", "_") for word in idle if word.startswith("--")}


@pytest.mark.parametrize(
    ("options", "unmet"),
    [
        ({"mamba_ssm_cache_dtype": "float16"}, ["mamba_ssm_cache_dtype=float16"]),
        ({"mamba_ssm_cache_dtype": "fp8"}, ["mamba_ssm_cache_dtype=fp8"]),
        ({"mamba_cache_dtype": "float32"}, ["mamba_cache_dtype=float32"]),
        ({"mamba_cache_dtype": "float32", "dtype": "float"}, []),
        ({"mamba_cache_dtype": "bfloat16", "dtype": "bfloat16"}, ["mamba_cache_dtype=bfloat16"]),
        ({"mamba_cache_dtype": "bfloat16", "dtype": "bfloat16", "mamba_ssm_cache_dtype": "float32"}, []),
    ],
)
def test_a_state_dtype_that_is_not_used_gives_a_warning(caplog, options, unmet):
    caplog.set_level(logging.WARNING, "tokenmill")
    translate(EngineArgs(**options))
    assert [message.partition(" is not applied")[0] for message in caplog.messages] == unmet


@pytest.mark.parametrize(
    ("alias", "meaning"),
    [
        ({"speculative_config": {"method": "qwen3_next_mtp"}}, {"speculative_config": {"method": "mtp"}}),
        ({"speculative_config": {"method": "qwen3_5_mtp"}}, {"speculative_config": {"method": "mtp"}}),
        ({"load_format": "fastsafetensors"}, {"load_format": "safetensors"}),
    ],
)
def test_aliases(alias, meaning):
    assert translate(EngineArgs(**alias)) == translate(EngineArgs(**meaning)) != translate(EngineArgs())


def test_vllms_module_paths_work_in_a_fresh_interpreter_without_torch():
    code = """
from tokenmill.engine.arg_utils import AsyncEngineArgs
from tokenmill.engine.async_llm_engine import AsyncLLMEngine
from tokenmill.v1.engine.async_llm import AsyncLLM
from tokenmill.sampling_params import RequestOutputKind
import sys, tokenmill.outputs
assert AsyncLLM is AsyncLLMEngine is tokenmill.AsyncLLMEngine
assert tokenmill.outputs.RequestOutput is tokenmill.RequestOutput
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be one of auto, half"),
        ({"gpu_memory_utilization": 90}, r"gpu_memory_utilization must be a number in \(0, 1\]"),
        ({"max_num_seqs": 0}, "max_num_seqs must be an integer"),
        ({"hf_overrides": print}, "hf_overrides must be a dict"),
        ({"generation_config": {"temperature": 0}}, "generation_config must be auto, vllm or a folder"),
        ({"disable_sliding_window": True}, "disable_sliding_window=True is not supported"),
        ({"mamba_cache_dtype": "fp8"}, "mamba_cache_dtype must be one of auto, float32, float16, bfloat16"),
        ({"mamba_ssm_cache_dtype": "fp32"}, "mamba_ssm_cache_dtype must be one of auto, float32"),
        ({"attention_config": {"use_non_causal": True}}, "use_non_causal in attention_config is not supported"),
        ({"max_model_len": 200, "num_gpu_blocks_override": 4}, "holds 64 tokens, fewer than max_model_len=200"),
        ({"kv_cache_memory_bytes": 10}, "No memory is left for the KV cache"),
    ],
)
def test_bad_engine_arguments(tiny, options, message):
    with pytest.raises(ConfigError, match=message):
        start(tiny.folder, **options)


def test_a_misspelt_argument_gets_a_suggestion(tiny):
    with pytest.raises(TypeError, match="Did you mean max_model_len"):
        LLM(tiny.folder, max_model_length=10)


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(tiny, monkeypatch):
    llm = start(tiny.folder, num_gpu_blocks_override=2)
    assert tokens_of(llm.generate(PROMPT, greedy(None))) == [reference_greedy(tiny.model, PROMPT, 20)]
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert len(tokens_of(start(tiny.folder, max_model_len=300).generate([5] * 290, greedy(None)))[0]) == 10


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 0), ("n", 16385), ("n", 1.5), ("temperature", -1), ("temperature", float("nan")), ("temperature", "1"),
        ("top_p", 0), ("top_k", -2), ("min_p", 1.1), ("presence_penalty", 2.1), ("frequency_penalty", 10**400),
        ("repetition_penalty", 0), ("seed", "x"), ("max_tokens", 0), ("min_tokens", 17), ("logprobs", -2),
        ("stop", [""]), ("stop", 5), ("stop_token_ids", ["a"]), ("stop_token_ids", 5), ("bad_words", [None]),
        ("allowed_token_ids", []), ("logit_bias", {"x": 1}), ("logit_bias", {1: float("nan")}),
        ("logits_processors", [3]), ("output_kind", "delta"),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_bad_sampling_values_name_their_field(field, value):
    with pytest.raises(InvalidRequestError, match=f"^{field} must be") as caught:
        SamplingParams(**{field: value})
    assert caught.value.param == field


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([5] * 256, {}, "maximum context length is 256 tokens, output included, but the prompt has 256 tokens"),
        ({"prompt_token_ids": []}, {}, "is empty"),
        ([5, VOCAB_SIZE], {}, r"token ids in \[0, 299\]"),
        ([5, -1], {}, r"token ids in \[0, 299\]"),
        ({"prompt_token_ids": [[5]]}, {}, "a flat list"),
        ("text", {}, "skip_tokenizer_init"),
        ({"prompt_tokens_ids": [5]}, {}, "Did you mean prompt_token_ids"),
        ({"prompt_token_ids": [5], "multi_modal_data": {"image": 1}}, {}, "has no vision tower"),
        (PROMPT, {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias must be token ids"),
        (PROMPT, {"logprobs": 21}, r"max_logprobs \(20\)"),
        (PROMPT, {"min_tokens": 250, "max_tokens": None}, "244 tokens left in the context"),
        (PROMPT, {"stop": "a"}, "use stop_token_ids"),
        (PROMPT, {"thinking_token_budget": 5}, "thinking_token_budget needs the markers"),
        (PROMPT, {"temperature": 0, "n": 2}, "n must be 1 at temperature 0"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing_behind(tiny_llm, prompt, options, message):
    params = SamplingParams()
    vars(params).update(options)  # changed after its own checks
    with pytest.raises(InvalidRequestError, match=f"Prompt 20: .*{message}"):
        tiny_llm.generate([PROMPT] * 20 + [prompt], [greedy(200)] * 20 + [params])
    assert not tiny_llm.llm_engine.has_unfinished_requests()


def test_extreme_values_that_are_legal_work(tiny, tiny_llm):
    extremes = [
        {"top_p": 1e-300},
        {"top_k": 1, "seed": -(10**30)},
        {"min_p": 1, "top_k": 10**30},
        {"temperature": 1e-9},
    ]
    results = tiny_llm.generate([PROMPT] * 4, [SamplingParams(max_tokens=1, **options) for options in extremes])
    assert tokens_of(results) == [reference_greedy(tiny.model, PROMPT, 1)] * 4


def test_limits_that_concern_text(smol_llm):
    with pytest.raises(InvalidRequestError, match="may name 2048 tokens in all"):
        smol_llm.generate("Hi", SamplingParams(logit_bias=dict.fromkeys(range(2049), 1)))
    with pytest.raises(InvalidRequestError, match="lone surrogate"):
        smol_llm.generate("Hi \ud83d")
    with pytest.raises(InvalidRequestError, match=r"maximum context length is 512 tokens, .* has \d+ characters"):
        smol_llm.generate("word " * 10**7)
