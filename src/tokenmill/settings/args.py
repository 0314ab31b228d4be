"""Every engine argument that vLLM programs pass, old and new. `translate` gives them their meaning."""

import argparse
import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Self

from tokenmill.core.errors import suggestion
from tokenmill.core.vllm_config import VllmConfig
from tokenmill.settings.flags import add_flags, read_flags, used
from tokenmill.settings.ignored_args import IgnoredArgs
from tokenmill.settings.refused_args import RefusedArgs


@dataclass
class EngineArgs(IgnoredArgs, RefusedArgs):
    """The keywords of `LLM`, and the flags of the commands. docs/arguments.md describes them."""

    model: str | os.PathLike[str] = used("Qwen/Qwen3-0.6B", "a folder, or an id on the Hugging Face Hub")
    _: dataclasses.KW_ONLY
    revision: str | None = used(None, "the model's branch, tag or commit on the Hub")
    download_dir: str | None = used(None, "where downloads are kept; by default, Hugging Face's cache")
    hf_token: str | bool | None = used(None, "for gated models; by default, HF_TOKEN or the saved login")
    load_format: str = used("auto", "auto, safetensors, pt (.bin files) or dummy (random weights)")
    tokenizer: str | os.PathLike[str] | None = used(None, "a folder or id, if not the model's")
    tokenizer_revision: str | None = used(None, "the tokenizer's revision, if not the model's")
    tokenizer_mode: str = used("auto", "auto; hf, slow and mistral mean the same, and read Hugging Face's files")
    config_format: str = used("auto", "auto; hf and mistral mean the same, and read config.json")
    skip_tokenizer_init: bool = used(False, "load no tokenizer: token ids in, token ids out")
    trust_remote_code: bool = used(False, "let a tokenizer, or a model that is not built in, run its own code")
    hf_overrides: dict[str, Any] | None = used(None, "JSON: keys that replace those of config.json")
    rope_scaling: dict[str, Any] | None = used(None, "JSON: short for this key in hf_overrides")
    rope_theta: float | None = used(None, "short for this key in hf_overrides")
    generation_config: str = used("auto", "where default sampling comes from: auto (the model), vllm, or a folder")
    override_generation_config: dict[str, Any] | None = used(None, "JSON: default sampling settings")
    device: str = used("auto", "auto, cuda or cpu")
    dtype: str = used("auto", "auto, bfloat16, float16 (half) or float32 (float)")
    quantization: str | None = used(None, "read from the checkpoint; fp8 also quantizes a 16-bit one as it loads")
    kv_cache_dtype: str = used("auto", "auto (the model's dtype), fp8 (e4m3) or fp8_e5m2")
    mamba_cache_dtype: str = used("auto", "auto: a convolution's cached inputs are always in the model's dtype")
    mamba_ssm_cache_dtype: str = used("auto", "auto or float32: a recurrent state is always float32")
    model_impl: str = used("auto", "auto, vllm (only built-in families) or transformers (its modules)")
    max_model_len: int | str | None = used(None, "the longest prompt plus output, such as 8192 or 32K; -1 fits memory")
    gpu_memory_utilization: float = used(0.92, "the share of the GPU's memory to use")
    kv_cache_memory_bytes: int | str | None = used(None, "the KV cache's size, such as 4G, instead of a share")
    num_gpu_blocks_override: int | None = used(None, "the KV cache's size in blocks, on a CPU too")
    block_size: int | None = used(16, "tokens per cache block")
    max_num_seqs: int | None = used(None, "the most sequences that run at once")
    max_num_batched_tokens: int | str | None = used(None, "the most tokens in one step")
    enable_prefix_caching: bool | None = used(True, "reuse the cache of earlier prompts that start alike")
    scheduling_policy: str = used("fcfs", "fcfs, or priority (lower values first)")
    async_scheduling: bool | None = used(None, "plan each step while the last one runs; by default, on a GPU")
    enforce_eager: bool | None = used(False, "use no CUDA graphs")
    engine_in_process: bool | None = used(None, "run the engine in this process; by default, offline on a CPU")
    seed: int | None = used(0, "decides the seeds of requests that have none")
    max_logprobs: int = used(20, "the most logprobs per token that a request may ask for; -1 for any number")
    logprobs_mode: str = used("raw_logprobs", "raw_logprobs, raw_logits, processed_logprobs or processed_logits")
    use_tqdm_on_load: bool = used(True, "show a progress bar while weights load")
    reasoning_parser: str | None = used(None, "the format of reasoning; gpt-oss and Gemma 4 need none")
    reasoning_config: dict[str, Any] | None = used(None, "JSON: reasoning_parser, as above")
    structured_outputs_config: dict[str, Any] | None = used(None, "JSON: disable_any_whitespace, for all schemas")
    speculative_config: dict[str, Any] | None = used(None, "JSON: method, model, num_speculative_tokens and more")
    speculative_model: str | None = used(None, "short for its model; [ngram] means that method")
    num_speculative_tokens: int | None = used(None, "short for that key: the most drafts in a step")
    spec_method: str | None = used(None, "short for its method")
    spec_model: str | None = used(None, "the same as --speculative-model")
    spec_tokens: int | None = used(None, "the same as --num-speculative-tokens")
    ngram_prompt_lookup_max: int | None = used(None, "short for its prompt_lookup_max")
    speculative_max_model_len: int | None = used(None, "short for its max_model_len")
    speculative_model_quantization: str | None = used(None, "short for its quantization")
    pooler_config: dict[str, Any] | None = used(None, "JSON: pooling_type and use_activation, if not the checkpoint's")
    override_pooler_config: dict[str, Any] | None = used(None, "its old name")
    language_model_only: bool = used(False, "load no vision tower, and refuse images")
    limit_mm_per_prompt: str | dict[str, Any] | None = used(None, 'JSON: the most images in a prompt, as {"image": 4}')
    mm_processor_kwargs: dict[str, Any] | None = used(None, "JSON: options of the image processor, such as max_pixels")
    media_io_kwargs: dict[str, Any] | None = used(None, "JSON: image.rgba_background_color, white by default")
    mm_processor_cache_gb: float = used(4, "GiB of host memory for processed images")
    disable_mm_preprocessor_cache: bool = used(False, "the old way to say 0")
    max_image_bytes: int = used(32 << 20, "the largest image file")
    max_image_pixels: int = used(80_000_000, "the most pixels in an image, before it is scaled")
    allowed_media_domains: list[str] | None = used(None, "fetch images only from these hosts, even private ones")
    allowed_local_media_path: str | None = used(None, "the folder from which file: URLs may take images")
    enable_lora: bool = used(False, "keep room on the device for LoRA adapters")
    max_loras: int = used(4, "the most adapters in one batch")
    max_lora_rank: int = used(16, "the largest rank of an adapter")
    max_cpu_loras: int | None = used(None, "how many unused adapters stay in host memory; by default, 8")
    lora_dtype: str | None = used("auto", "auto, or the model's dtype")
    tensor_parallel_size: int = used(1, "split each layer over this many devices")
    pipeline_parallel_size: int = used(1, "deal the layers to this many stages")
    data_parallel_size: int = used(1, "run this many copies of the whole, or of all but the experts")
    enable_expert_parallel: bool = used(False, "deal whole experts to the tensor-parallel and data-parallel ranks")
    disable_custom_all_reduce: bool = used(False, "sum between ranks only with NCCL")
    distributed_executor_backend: str | None = used(None, "mp (plain processes), ray or external_launcher")
    worker_use_ray: bool = used(False, "the old way to say ray")
    nnodes: int = used(1, "the machines that share the workers evenly, each with a command of its own")
    node_rank: int = used(0, "which of them this is; 0 is the head, and the others are --headless")
    master_addr: str | None = used(None, "the head's address; by default, 127.0.0.1")
    master_port: int | None = used(None, "where the head waits for the nodes; by default, 29501")
    data_parallel_size_local: int | None = used(None, "instead of nnodes: how many of the copies this machine runs")
    data_parallel_start_rank: int | None = used(None, "the first of those; without --headless, as a server of its own")
    data_parallel_address: str | None = used(None, "the head's address, with data_parallel_size_local")
    data_parallel_rpc_port: int | None = used(None, "the head's port, with data_parallel_size_local; by default, 29550")
    data_parallel_backend: str = used("mp", "mp, or ray to have Ray place all workers")
    data_parallel_rank: int | None = used(None, "run only this one of the copies, behind a load balancer")
    data_parallel_external_lb: bool = used(False, "run only one of the copies, behind a load balancer")
    data_parallel_hybrid_lb: bool = used(False, "run only this machine's copies, behind a load balancer")
    kv_transfer_config: dict[str, Any] | None = used(None, "JSON: kv_connector and kv_role, for disaggregated prefill")
    swap_space: float = used(0, "GiB of host memory per device, for prefixes that the cache evicts")
    kv_offloading_size: float | None = used(None, "the same, as GiB for all of a model's devices together")
    kv_offloading_backend: str = used("native", "native")
    otlp_traces_endpoint: str | None = used(None, "send a span for each request to this OpenTelemetry collector")
    kv_events_config: dict[str, Any] | None = used(None, "JSON: enable_kv_cache_events and endpoint, for routers")
    profiler_config: dict[str, Any] | None = used(None, "JSON: profiler and torch_profiler_dir, for start_profile")
    batch_invariant: bool | None = used(None, "logprobs that no batch changes; by default, VLLM_BATCH_INVARIANT")
    weight_transfer_config: dict[str, Any] | None = used(None, "JSON: the backend of weight updates, nccl or ipc")
    worker_extension_cls: str = used("", "module.Class, whose methods collective_rpc can call on the workers")
    enable_return_routed_experts: bool = used(False, "return the experts that each token went to")
    return_sampling_mask: bool = used(False, "return the tokens that each token was drawn from")

    # Only a server reads these.
    lora_modules: list[str] | None = used(None, "adapters to serve, each as name=path or JSON; implies enable_lora")
    served_model_name: list[str] | str | None = used(None, "the names that a server answers to; by default, MODEL")
    tool_call_parser: str | None = used(None, "the format of tool calls; by default, the chat template's")
    disable_log_stats: bool = used(False, "write no periodic line about a server's load")
    enable_log_requests: bool = used(False, "log each request to a server, with its prompt")
    disable_log_requests: bool | None = used(None, "the opposite, under its old name")
    max_log_len: int | None = used(None, "log at most this much of a prompt")
    kv_cache_metrics: bool = used(False, "measure how long blocks stay in the prefix cache")
    kv_cache_metrics_sample: float = used(0.01, "the share of the blocks that is measured")
    custom_histogram_buckets: dict[str, Any] | None = used(None, "JSON: bucket edges, by family of histograms")
    per_request_spec_decode_metrics: str = used("none", "the drafts' figures in each reply: none, summary or detailed")

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        known = {field.name for field in dataclasses.fields(cls)}
        for name in keywords:
            if name not in known:
                raise TypeError(f"{name} is not an engine argument.{suggestion(name, known)}")
        return super().__new__(cls)

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add a flag for every argument, with dashes and with underscores."""
        group = parser.add_argument_group("engine", "vLLM's other engine flags are accepted too.")
        add_flags(group, cls)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return read_flags(cls, args)

    def create_engine_config(self, usage_context: object = None) -> VllmConfig:
        """Return what `from_vllm_config` takes. The arguments are checked when the engine starts."""
        return VllmConfig(str(self.model), dataclasses.replace(self))


class AsyncEngineArgs(EngineArgs):
    """The same arguments, under the name that `AsyncLLMEngine` programs use."""
