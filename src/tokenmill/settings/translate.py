"""Checks EngineArgs and translates them into one spelling. Old names and aliases go no further."""

import typing
from typing import Any

import psutil

from tokenmill.core import checks
from tokenmill.core.config import EngineConfig, LogprobsMode, Parallelism, is_set
from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.core.log import logger
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.frontend_config import FrontendConfig
from tokenmill.settings.images import read_image_settings, read_max_images
from tokenmill.settings.kv_transfer import read_kv_transfer
from tokenmill.settings.nodes import keep_own_replicas, place_workers
from tokenmill.settings.operating import (
    read_buckets,
    read_draft_detail,
    read_profiling,
    read_traces_endpoint,
    read_watching,
)
from tokenmill.settings.parallelism import read_parallelism
from tokenmill.settings.pooling import read_pooler_defaults
from tokenmill.settings.precision import QUANTIZATIONS, check_state_dtypes, read_dtype, read_kv_cache_dtype
from tokenmill.settings.sources import (
    read_generation_config_source,
    read_hf_overrides,
    read_load_format,
    read_source,
    read_tokenizer_source,
)
from tokenmill.settings.speculation import read_speculation
from tokenmill.settings.training import read_launch, read_training
from tokenmill.settings.values import check_unused, read_choice, read_json_object, read_known_keys, read_size, unchanged

_DEVICES = {"auto": None, "cuda": "cuda", "cuda:0": "cuda", "cpu": "cpu"}
_LOGPROBS_MODES = unchanged(*typing.get_args(LogprobsMode))
_USES_TRANSFORMERS = {"auto": None, "vllm": False, "transformers": True}
_USES_PRIORITIES = {"fcfs": False, "priority": True}

_STRUCTURED_OUTPUTS_KEYS = ("backend", "disable_fallback", "disable_any_whitespace", "reasoning_parser")
# These only choose among vLLM's kernels, or tune them. Other keys change the mask or a precision.
_ATTENTION_KEYS = (
    "*backend*",
    "flash_attn_*",
    "flex_attn_*",
    "use_trtllm_attention",
    "disable_flashinfer_q_quantization",
    "tokenspeed_mla_min_split_kv",
    "tq_max_kv_splits_for_cuda_graph",
    "sparse_mla_*",
    "*indexer_*",
)
_GIB = 1 << 30


def translate(args: EngineArgs, is_headless: bool = False) -> FrontendConfig:
    check_unused(args)
    try:
        args = keep_own_replicas(args, is_headless)
        return _frontend_config(args, _engine_config(args, is_headless))
    except InvalidRequestError as error:
        raise ConfigError(str(error)) from None


def _engine_config(args: EngineArgs, is_headless: bool) -> EngineConfig:
    fits_memory = str(args.max_model_len).lower() in ("-1", "auto")
    dtype = read_dtype(args)
    kv_cache_dtype = read_kv_cache_dtype(args, dtype)
    check_state_dtypes(args, dtype)
    read_known_keys("attention_config", args.attention_config, _ATTENTION_KEYS)
    parallelism = place_workers(args, read_parallelism(args), is_headless)
    return EngineConfig(
        source=read_source("model", args.model, args.revision, args),
        load_format=read_load_format(args),
        hf_overrides=read_hf_overrides(args),
        device=read_choice("device", args.device, _DEVICES),
        dtype=dtype,
        quantization=read_choice("quantization", args.quantization, QUANTIZATIONS),
        kv_cache_dtype=kv_cache_dtype,
        uses_transformers=read_choice("model_impl", args.model_impl, _USES_TRANSFORMERS),
        trust_remote_code=bool(args.trust_remote_code),
        max_model_len=None if fits_memory else read_size("max_model_len", args.max_model_len, low=2),
        allow_long_max_model_len=is_set("VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
        gpu_memory_utilization=checks.number("gpu_memory_utilization", args.gpu_memory_utilization, 0, 1, above=True),
        kv_cache_memory_bytes=read_size("kv_cache_memory_bytes", args.kv_cache_memory_bytes),
        num_blocks=read_size("num_gpu_blocks_override", args.num_gpu_blocks_override),
        block_size=read_size("block_size", args.block_size) or 16,
        max_num_seqs=read_size("max_num_seqs", args.max_num_seqs),
        max_num_batched_tokens=read_size("max_num_batched_tokens", args.max_num_batched_tokens),
        plan_ahead=None if args.async_scheduling is None else bool(args.async_scheduling),
        enforce_eager=bool(args.enforce_eager),
        tries_fast_sums=not args.disable_custom_all_reduce,
        logprobs_mode=read_choice("logprobs_mode", args.logprobs_mode, _LOGPROBS_MODES),
        show_progress=bool(args.use_tqdm_on_load),
        speculation=read_speculation(args),
        swap_bytes=_swap_bytes(args, parallelism),
        kv_transfer=read_kv_transfer(read_json_object("kv_transfer_config", args.kv_transfer_config)),
        parallelism=parallelism,
        max_loras=_max_loras(args),
        max_lora_rank=checks.integer("max_lora_rank", args.max_lora_rank or 16, 1, 1024),
        max_images=read_max_images(args),
        watching=read_watching(args),
        profiling=read_profiling(args),
        training=read_training(args),
    )


def _max_loras(args: EngineArgs) -> int:
    if args.enable_lora or args.lora_modules:
        return checks.integer("max_loras", args.max_loras or 1, 1, 4096)
    return 0


def _swap_bytes(args: EngineArgs, parallelism: Parallelism) -> int:
    """Return one device's share."""
    read_choice("kv_offloading_backend", args.kv_offloading_backend, unchanged("native", "auto"))
    for_each = checks.number("swap_space", args.swap_space or 0, 0, 1 << 20)
    for_all = checks.number("kv_offloading_size", args.kv_offloading_size or 0, 0, 1 << 20)
    requested = int(max(for_each, for_all / parallelism.lane_size) * _GIB)
    if not requested:
        return 0
    limit = psutil.virtual_memory().total // 2 // max(len(parallelism.local_workers), 1)
    if requested > limit:
        logger.warning(
            "swap_space is cut to %.1f GiB a device, which is half of this machine's memory in all.", limit / _GIB
        )
    return min(requested, limit)


def _frontend_config(args: EngineArgs, engine: EngineConfig) -> FrontendConfig:
    structured = read_known_keys("structured_outputs_config", args.structured_outputs_config, _STRUCTURED_OUTPUTS_KEYS)
    return FrontendConfig(
        engine=engine,
        engine_in_process=args.engine_in_process,
        launch=read_launch(args, engine.parallelism.num_ranks),
        tokenizer=read_tokenizer_source(args),
        generation_config=read_generation_config_source(args, engine),
        override_generation_config=read_json_object("override_generation_config", args.override_generation_config),
        shares_prefixes=_shares_prefixes(args, engine),
        uses_priorities=read_choice("scheduling_policy", args.scheduling_policy, _USES_PRIORITIES),
        seed=None if args.seed is None else checks.integer("seed", args.seed),
        max_logprobs=checks.integer("max_logprobs", args.max_logprobs, -1),
        reasoning_parser=_reasoning_parser(args, structured),
        tool_call_parser=_parser_name("tool_call_parser", args.tool_call_parser),
        max_kept_adapters=max(read_size("max_cpu_loras", args.max_cpu_loras) or 8, engine.max_loras),
        compact_json=bool(structured.get("disable_any_whitespace")),
        images=read_image_settings(args),
        pooler=read_pooler_defaults(args),
        traces_endpoint=read_traces_endpoint(args),
        histogram_buckets=read_buckets(args),
        draft_detail=read_draft_detail(args),
    )


def _reasoning_parser(args: EngineArgs, structured: dict[str, Any]) -> str | None:
    reasoning = read_known_keys("reasoning_config", args.reasoning_config, ("reasoning_parser",))
    parser = args.reasoning_parser or reasoning.get("reasoning_parser") or structured.get("reasoning_parser")
    if args.enable_reasoning and not parser:
        raise ConfigError("enable_reasoning needs a reasoning_parser, such as deepseek_r1.")
    return _parser_name("reasoning_parser", parser)


def _parser_name(argument: str, name: Any) -> str | None:
    """An unknown name is not refused yet, since the model's chat template may show the format."""
    if name and not isinstance(name, str):
        raise checks.refuse(argument, "a parser's name", name)
    return name.lower() if name else None


def _shares_prefixes(args: EngineArgs, engine: EngineConfig) -> bool:
    if args.enable_prefix_caching is None or args.enable_prefix_caching:
        return True
    if engine.kv_transfer:
        logger.warning(
            "Prefix caching stays on, since kv_transfer_config works through it. cache_salt keeps users apart."
        )
        return True
    return False
