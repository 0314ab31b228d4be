"""Every engine argument that vLLM programs pass, old and new. `translate` gives them their meaning."""

import argparse
import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Self

from tokenmill.api import flags
from tokenmill.core.errors import suggestion


def _used(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


def _inert(default: Any = None) -> Any:
    """An argument that cannot change a result here, whatever its value."""
    return dataclasses.field(default=default, metadata={"inert": True})


def _only(default: Any = None, *harmless: Any) -> Any:
    """An argument for something that tokenmill does not do. It is refused unless it asks for nothing."""
    return dataclasses.field(default=default, metadata={"only": (None, default, *harmless)})


@dataclass
class EngineArgs:
    """The keywords of `LLM`, and the flags of the commands. docs/arguments.md describes them."""

    model: str | os.PathLike[str] = _used("Qwen/Qwen3-0.6B", "a folder, or an id on the Hugging Face Hub")
    _: dataclasses.KW_ONLY
    revision: str | None = _used(None, "the model's branch, tag or commit on the Hub")
    download_dir: str | None = _used(None, "where downloads are kept; by default, Hugging Face's cache")
    load_format: str = _used("auto", "auto, safetensors, pt (.bin files) or dummy (random weights)")
    tokenizer: str | os.PathLike[str] | None = _used(None, "a folder or id, if not the model's")
    tokenizer_revision: str | None = _used(None, "the tokenizer's revision, if not the model's")
    skip_tokenizer_init: bool = _used(False, "load no tokenizer: token ids in, token ids out")
    trust_remote_code: bool = _used(False, "let the tokenizer run code from its repository")
    hf_overrides: dict[str, Any] | None = _used(None, "JSON: keys that replace those of config.json")
    rope_scaling: dict[str, Any] | None = _used(None, "JSON: short for this key in hf_overrides")
    rope_theta: float | None = _used(None, "short for this key in hf_overrides")
    generation_config: str = _used("auto", "where default sampling comes from: auto (the model), vllm, or a folder")
    override_generation_config: dict[str, Any] | None = _used(None, "JSON: default sampling settings")
    device: str = _used("auto", "auto, cuda or cpu")
    dtype: str = _used("auto", "auto, bfloat16, float16 (half) or float32 (float)")
    max_model_len: int | str | None = _used(None, "the longest prompt plus output, such as 8192 or 32K; -1 fits memory")
    gpu_memory_utilization: float = _used(0.92, "the share of the GPU's memory to use")
    kv_cache_memory_bytes: int | str | None = _used(None, "the KV cache's size, such as 4G, instead of a share")
    num_gpu_blocks_override: int | None = _used(None, "the KV cache's size in blocks, on a CPU too")
    block_size: int | None = _used(16, "tokens per cache block")
    max_num_seqs: int | None = _used(None, "the most sequences that run at once")
    max_num_batched_tokens: int | str | None = _used(None, "the most tokens in one step")
    enable_prefix_caching: bool | None = _used(True, "reuse the cache of earlier prompts that start alike")
    scheduling_policy: str = _used("fcfs", "fcfs, or priority (lower values first)")
    async_scheduling: bool | None = _used(None, "plan each step while the last one runs; by default, on a GPU")
    enforce_eager: bool | None = _used(False, "use no CUDA graphs")
    engine_in_process: bool | None = _used(None, "run the engine in this process; by default, offline on a CPU")
    seed: int | None = _used(0, "decides the seeds of requests that have none")
    max_logprobs: int = _used(20, "the most logprobs per token that a request may ask for; -1 for any number")
    logprobs_mode: str = _used("raw_logprobs", "raw_logprobs, raw_logits, processed_logprobs or processed_logits")
    use_tqdm_on_load: bool = _used(True, "show a progress bar while weights load")

    tensor_parallel_size: int = _only(1)
    pipeline_parallel_size: int = _only(1)
    data_parallel_size: int = _only(1)
    quantization: str | None = _only()
    quantization_param_path: str | None = _only()
    kv_cache_dtype: str = _only("auto")
    cpu_offload_gb: float = _only(0)
    kv_transfer_config: dict[str, Any] | None = _only()
    runner: str = _only("auto", "generate")
    convert: str = _only("auto", "none")
    task: str | None = _only("auto", "generate")
    tokenizer_mode: str = _only("auto", "hf", "slow")
    config_format: str = _only("auto", "hf")
    code_revision: str | None = _only()
    disable_sliding_window: bool = _only(False)
    limit_mm_per_prompt: dict[str, Any] | None = _only(None, {})
    logits_processors: list[str] | None = _only(None, [])
    enable_prompt_adapter: bool = _only(False)
    max_prompt_adapters: int = _only(1)
    max_prompt_adapter_token: int = _only(0)
    long_lora_scaling_factors: list[float] | None = _only()
    lora_dtype: str | None = _only("auto")
    max_cpu_loras: int | None = _only()
    model_loader_extra_config: dict[str, Any] | None = _only(None, {})
    ignore_patterns: list[str] | None = _only(None, [], ["original/**/*"])
    spec_decoding_acceptance_method: str = _only("rejection_sampler")
    typical_acceptance_sampler_posterior_threshold: float | None = _only()
    typical_acceptance_sampler_posterior_alpha: float | None = _only()
    qlora_adapter_name_or_path: str | None = _only()
    otlp_traces_endpoint: str | None = _only()
    collect_detailed_traces: str | None = _only()

    # Always on.
    enable_chunked_prefill: bool | None = _inert()
    enable_prompt_embeds: bool | None = _inert()
    # They prepare for requests that are refused on their own, or describe a server.
    enable_lora: bool = _inert(False)
    lora_modules: list[str] | None = _inert()
    max_loras: int = _inert(1)
    max_lora_rank: int = _inert(16)
    lora_extra_vocab_size: int = _inert(256)
    fully_sharded_loras: bool = _inert(False)
    structured_outputs_config: dict[str, Any] | None = _inert()
    guided_decoding_backend: str | None = _inert()
    reasoning_parser: str | None = _inert()
    enable_reasoning: bool = _inert(False)
    tool_call_parser: str | None = _inert()
    enable_auto_tool_choice: bool = _inert(False)
    served_model_name: list[str] | str | None = _inert()
    enable_sleep_mode: bool = _inert(False)
    disable_log_stats: bool = _inert(False)
    enable_log_requests: bool = _inert(False)
    disable_log_requests: bool | None = _inert()
    max_log_len: int | None = _inert()
    # Other ways to the same tokens.
    speculative_config: dict[str, Any] | None = _inert()
    speculative_model: str | None = _inert()
    num_speculative_tokens: int | None = _inert()
    ngram_prompt_lookup_max: int | None = _inert()
    ngram_prompt_lookup_min: int | None = _inert()
    speculative_max_model_len: int | None = _inert()
    speculative_model_quantization: str | None = _inert()
    speculative_draft_tensor_parallel_size: int | None = _inert()
    speculative_disable_by_batch_size: int | None = _inert()
    disable_logprobs_during_spec_decoding: bool | None = _inert()
    distributed_executor_backend: str | None = _inert()
    worker_use_ray: bool = _inert(False)
    engine_use_ray: bool = _inert(False)
    enable_expert_parallel: bool = _inert(False)
    swap_space: float = _inert(4)
    use_v2_block_manager: bool = _inert(True)
    disable_frontend_multiprocessing: bool = _inert(False)
    num_scheduler_steps: int = _inert(1)
    num_lookahead_slots: int = _inert(0)
    scheduler_delay_factor: float = _inert(0.0)
    preemption_mode: str | None = _inert()
    max_seq_len_to_capture: int = _inert(8192)
    max_context_len_to_capture: int | None = _inert()
    tokenizer_pool_size: int = _inert(0)
    tokenizer_pool_type: str = _inert("ray")
    tokenizer_pool_extra_config: dict[str, Any] | None = _inert()
    max_parallel_loading_workers: int | None = _inert()
    disable_custom_all_reduce: bool = _inert(False)
    disable_async_output_proc: bool = _inert(False)
    ray_workers_use_nsight: bool = _inert(False)
    override_neuron_config: dict[str, Any] | None = _inert()
    compilation_config: dict[str, Any] | None = _inert()
    attention_backend: str | None = _inert()

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        known = {field.name for field in dataclasses.fields(cls)}
        for name in keywords.keys() - known:
            raise TypeError(f"{name} is not an engine argument.{suggestion(name, known)}")
        return super().__new__(cls)

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add a flag for every argument, with dashes and with underscores."""
        group = parser.add_argument_group("engine", "vLLM's other engine flags are accepted too.")
        for field in dataclasses.fields(cls):
            flags.add_flag(group, field.name, field.type, field.default, field.metadata.get("help"))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: getattr(args, name) for name in names if hasattr(args, name)})


class AsyncEngineArgs(EngineArgs):
    """The same arguments, under the name that `AsyncLLMEngine` programs use."""
