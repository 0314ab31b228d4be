"""Checks EngineArgs and translates them into one spelling. Old names and aliases go no further."""

import fnmatch
import os
import typing
from dataclasses import dataclass
from typing import Any

import psutil
from msgspec.structs import replace

from tokenmill.core import checks
from tokenmill.core.config import EngineConfig, LoadFormat, LogprobsMode, ModelSource, Parallelism, Speculation, is_set
from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.core.log import logger
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.images import ImageSettings, read_image_settings, read_max_images
from tokenmill.settings.kv_transfer import read_kv_transfer
from tokenmill.settings.nodes import keep_own_replicas, place_workers
from tokenmill.settings.operating import (
    read_buckets,
    read_draft_detail,
    read_profiling,
    read_traces_endpoint,
    read_watching,
)
from tokenmill.settings.pooling import PoolerDefaults, read_pooler_defaults
from tokenmill.settings.training import EXTERNAL_LAUNCHER, Launch, read_launch, read_training
from tokenmill.settings.values import check_unused, read_choice, read_json_object, read_size, without_none


def _unchanged(*names: str) -> dict[str, Any]:
    return {name: name for name in names}


# Each of these maps what a caller may write to what it means. None leaves the choice to the engine.
_DTYPES = {"auto": None, "half": "float16", "float": "float32", **_unchanged("float16", "bfloat16", "float32")}
_DEVICES = {"auto": None, "cuda": "cuda", "cuda:0": "cuda", "cpu": "cpu"}
_QUANTIZATIONS = {
    "auto": None,
    "none": None,
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "fp8_per_channel": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    **_unchanged("gptq", "awq", "moe_wna16", "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4", "modelopt"),
}
_CACHE_DTYPES = {
    "auto": None,
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    **_unchanged("bfloat16", "float16"),
}
_CONVOLUTION_DTYPES = {"auto": None, **_unchanged("float32", "float16", "bfloat16")}
_STATE_DTYPES = _CONVOLUTION_DTYPES | _unchanged("int8", "fp8")
_DRAFTERS: dict[str, Any] = {
    "auto": None,
    "deepseek_mtp": "mtp",
    "glm4_moe_mtp": "mtp",
    "glm4_moe_lite_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
    "qwen3_5_mtp": "mtp",
    "ngram_gpu": "ngram",
    **_unchanged("ngram", "draft_model", "eagle3", "mtp"),
}
# Most of vLLM's loaders read the usual files in ways of their own. Mistral publishes those beside its own.
_LOAD_FORMATS = {
    **_unchanged(*typing.get_args(LoadFormat)),
    **dict.fromkeys(("hf", "mistral", "ipc_cache"), "auto"),
    **dict.fromkeys(("fastsafetensors", "instanttensor", "runai_streamer"), "safetensors"),
    "npcache": "pt",
}
_TOKENIZER_MODES = _unchanged("auto", "hf", "slow", "mistral")
_CONFIG_FORMATS = _unchanged("auto", "hf", "mistral")
_LOGPROBS_MODES = _unchanged(*typing.get_args(LogprobsMode))
_USES_TRANSFORMERS = {"auto": None, "vllm": False, "transformers": True}
_USES_RAY = {"auto": False, "mp": False, "uni": False, "ray": True, EXTERNAL_LAUNCHER: False}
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
# The flags that are short for a key of speculative_config.
_SPECULATIVE_FLAGS = {
    "speculative_model": "model",
    "spec_model": "model",
    "spec_method": "method",
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "speculative_max_model_len": "max_model_len",
    "speculative_model_quantization": "quantization",
}
_MAX_RANKS = 128
_MAX_DRAFTS = 128
_MAX_NGRAM = 32  # a longer match would hardly ever choose differently
_GIB = 1 << 30


@dataclass(frozen=True, kw_only=True)
class FrontendConfig:
    """The settings that stay in the caller's process."""

    engine: EngineConfig
    engine_in_process: bool | None
    launch: Launch | None
    tokenizer: ModelSource | None
    trust_remote_code: bool
    generation_config: ModelSource | None
    override_generation_config: dict[str, Any]
    shares_prefixes: bool
    uses_priorities: bool
    seed: int | None
    max_logprobs: int
    reasoning_parser: str | None
    tool_call_parser: str | None
    compact_json: bool
    max_kept_adapters: int
    images: ImageSettings
    pooler: PoolerDefaults
    traces_endpoint: str | None
    histogram_buckets: dict[str, list[float]]
    draft_detail: str | None  # of the drafts' figures in a reply


def translate(args: EngineArgs, is_headless: bool = False) -> FrontendConfig:
    check_unused(args)
    try:
        args = keep_own_replicas(args, is_headless)
        return _frontend_config(args, _engine_config(args, is_headless))
    except InvalidRequestError as error:
        raise ConfigError(str(error)) from None


def _engine_config(args: EngineArgs, is_headless: bool) -> EngineConfig:
    overrides = _hf_overrides(args)
    fits_memory = str(args.max_model_len).lower() in ("-1", "auto")
    dtype = _dtype(args)
    kv_cache_dtype = _kv_cache_dtype(args, dtype)
    _check_file_formats(args)
    _check_state_dtypes(args, dtype)
    _read_config("attention_config", args.attention_config, _ATTENTION_KEYS)
    parallelism = place_workers(args, _parallelism(args), is_headless)
    return EngineConfig(
        source=_source("model", args.model, args.revision, args),
        load_format=read_choice("load_format", args.load_format, _LOAD_FORMATS),
        hf_overrides=overrides,
        device=read_choice("device", args.device, _DEVICES),
        dtype=dtype,
        quantization=read_choice("quantization", args.quantization, _QUANTIZATIONS),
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
        speculation=_speculation(args),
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


def _hf_overrides(args: EngineArgs) -> dict[str, Any]:
    overrides = read_json_object("hf_overrides", args.hf_overrides)
    if args.rope_scaling:
        overrides["rope_scaling"] = read_json_object("rope_scaling", args.rope_scaling)
    if args.rope_theta is not None:
        overrides["rope_theta"] = checks.number("rope_theta", args.rope_theta, 0, above=True)
    return overrides


def _check_file_formats(args: EngineArgs) -> None:
    tokenizer_mode = read_choice("tokenizer_mode", args.tokenizer_mode, _TOKENIZER_MODES)
    config_format = read_choice("config_format", args.config_format, _CONFIG_FORMATS)
    if "mistral" in (tokenizer_mode, config_format, str(args.load_format).lower()):
        logger.info("The model's files in Hugging Face's formats are read, and not those in Mistral's.")


def _kv_cache_dtype(args: EngineArgs, dtype: str | None) -> Any:
    kv_cache_dtype = read_choice("kv_cache_dtype", args.kv_cache_dtype, _CACHE_DTYPES)
    if kv_cache_dtype in ("bfloat16", "float16"):
        if dtype not in (None, kv_cache_dtype):
            raise ConfigError("A cache that is not FP8 has the model's dtype. Leave kv_cache_dtype out.")
        if dtype is None:
            logger.info("kv_cache_dtype=%s is read as auto: the cache has the model's dtype.", kv_cache_dtype)
        return None
    if kv_cache_dtype and args.calculate_kv_scales:
        raise ConfigError(
            "calculate_kv_scales is not supported. Leave it out: scales come from the checkpoint, or are 1."
        )
    return kv_cache_dtype


def _dtype(args: EngineArgs) -> Any:
    dtype = read_choice("dtype", args.dtype, _DTYPES)
    lora_dtype = read_choice("lora_dtype", args.lora_dtype, _DTYPES)
    if lora_dtype not in (None, dtype):
        raise ConfigError("Adapters run in the model's dtype. Leave lora_dtype out, or give dtype the same value.")
    return dtype


def _check_state_dtypes(args: EngineArgs, dtype: str | None) -> None:
    convolution = read_choice("mamba_cache_dtype", args.mamba_cache_dtype, _CONVOLUTION_DTYPES)
    state = read_choice("mamba_ssm_cache_dtype", args.mamba_ssm_cache_dtype, _STATE_DTYPES)
    unmet = []
    # In vLLM, the first argument also sets the state's dtype, unless the second does.
    if convolution not in (None, dtype) or (state is None and convolution not in (None, "float32")):
        unmet.append(f"mamba_cache_dtype={convolution}")
    if state not in (None, "float32"):
        unmet.append(f"mamba_ssm_cache_dtype={state}")
    for argument in unmet:
        logger.warning(
            "%s is not applied: the recurrent state is always float32, and the convolution's inputs are in the "
            "model's dtype.",
            argument,
        )


def _parallelism(args: EngineArgs) -> Parallelism:
    backend_is_ray = read_choice("distributed_executor_backend", args.distributed_executor_backend, _USES_RAY)
    layout = Parallelism(
        tensor=checks.integer("tensor_parallel_size", args.tensor_parallel_size or 1, 1, _MAX_RANKS),
        pipeline=checks.integer("pipeline_parallel_size", args.pipeline_parallel_size or 1, 1, _MAX_RANKS),
        data=checks.integer("data_parallel_size", args.data_parallel_size or 1, 1, _MAX_RANKS),
        splits_experts=bool(args.enable_expert_parallel),
        uses_ray=backend_is_ray or bool(args.worker_use_ray),
    )
    if layout.splits_experts:
        layout = replace(layout, lanes=layout.data, data=1)
    launch = read_launch(args, layout.num_ranks)
    return replace(layout, first_gpu=launch.first_gpu) if launch else layout


def _max_loras(args: EngineArgs) -> int:
    if args.enable_lora or args.lora_modules:
        return checks.integer("max_loras", args.max_loras or 1, 1, 4096)
    return 0


def _swap_bytes(args: EngineArgs, parallelism: Parallelism) -> int:
    """Return one device's share."""
    read_choice("kv_offloading_backend", args.kv_offloading_backend, _unchanged("native", "auto"))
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


def _speculation(args: EngineArgs) -> Speculation | None:
    """What is not supported only earns a warning, since the tokens are the same without it."""
    flags = without_none({flag: getattr(args, flag) for flag in _SPECULATIVE_FLAGS})
    from_flags = {_SPECULATIVE_FLAGS[flag]: value for flag, value in flags.items()}
    from_config = read_json_object("speculative_config", args.speculative_config)
    unread = from_flags | without_none(from_config)  # each key is popped as it is read
    model = unread.pop("model", None)
    method = str(unread.pop("method", "auto")).lower()
    if model in ("[ngram]", "ngram"):
        model = None
        method = "ngram"
    lacks_model = model is None and method in ("auto", "draft_model", "eagle3")
    if method not in _DRAFTERS or lacks_model:
        if method != "auto" or unread:
            logger.warning(
                "Nothing is drafted. The methods are ngram and mtp and, given a model, draft_model and eagle3."
            )
        return None

    source = _source("model", args.model, args.revision, args)
    if model is not None and model != source.name:
        revision = unread.pop("revision", None)
        source = _source("The model of speculative_config", model, revision, args)
    quantization = unread.pop("quantization", None)
    max_drafts = unread.pop("num_speculative_tokens", 4)
    max_ngram = unread.pop("prompt_lookup_max", 0)
    max_model_len = unread.pop("max_model_len", None)
    adapts = unread.pop("adaptive", True)
    speculation = Speculation(
        method=_DRAFTERS[method],
        source=source,
        quantization=read_choice("quantization", quantization, _QUANTIZATIONS),
        max_drafts=checks.integer("num_speculative_tokens", max_drafts, 0, _MAX_DRAFTS),
        max_ngram=min(checks.integer("prompt_lookup_max", max_ngram, 0) or 5, _MAX_NGRAM),
        max_model_len=read_size("max_model_len", max_model_len),
        adapts=bool(adapts),
    )
    if unread:
        logger.info("These keys of speculative_config have no effect here: %s.", ", ".join(map(repr, unread)))
    return speculation if speculation.max_drafts else None


def _frontend_config(args: EngineArgs, engine: EngineConfig) -> FrontendConfig:
    structured = _read_config("structured_outputs_config", args.structured_outputs_config, _STRUCTURED_OUTPUTS_KEYS)
    reasoning_parser = _reasoning_parser(args, structured)
    shares_prefixes = _shares_prefixes(args, engine)
    return FrontendConfig(
        engine=engine,
        engine_in_process=args.engine_in_process,
        launch=read_launch(args, engine.parallelism.num_ranks),
        tokenizer=_tokenizer_source(args),
        trust_remote_code=bool(args.trust_remote_code),
        generation_config=_generation_config_source(args, engine),
        override_generation_config=read_json_object("override_generation_config", args.override_generation_config),
        shares_prefixes=shares_prefixes,
        uses_priorities=read_choice("scheduling_policy", args.scheduling_policy, _USES_PRIORITIES),
        seed=None if args.seed is None else checks.integer("seed", args.seed),
        max_logprobs=checks.integer("max_logprobs", args.max_logprobs, -1),
        reasoning_parser=reasoning_parser,
        tool_call_parser=_parser_name("tool_call_parser", args.tool_call_parser),
        max_kept_adapters=max(read_size("max_cpu_loras", args.max_cpu_loras) or 8, engine.max_loras),
        compact_json=bool(structured.get("disable_any_whitespace")),
        images=read_image_settings(args),
        pooler=read_pooler_defaults(args),
        traces_endpoint=read_traces_endpoint(args),
        histogram_buckets=read_buckets(args),
        draft_detail=read_draft_detail(args),
    )


def _read_config(name: str, given: Any, supported_keys: tuple[str, ...]) -> dict[str, Any]:
    config = read_json_object(name, given)
    for key, value in config.items():
        if value and not any(fnmatch.fnmatchcase(key, pattern) for pattern in supported_keys):
            raise ConfigError(f"{key} in {name} is not supported.")
    return config


def _reasoning_parser(args: EngineArgs, structured: dict[str, Any]) -> str | None:
    reasoning = _read_config("reasoning_config", args.reasoning_config, ("reasoning_parser",))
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


def _tokenizer_source(args: EngineArgs) -> ModelSource | None:
    if args.skip_tokenizer_init:
        return None
    name = args.tokenizer or args.model
    default_revision = args.revision if name == args.model else None
    return _source("tokenizer", name, args.tokenizer_revision or default_revision, args)


def _generation_config_source(args: EngineArgs, engine: EngineConfig) -> ModelSource | None:
    name = args.generation_config or "auto"
    if not isinstance(name, str | os.PathLike):
        raise checks.refuse("generation_config", "auto, vllm or a folder", name)
    if name == "auto":
        return engine.source
    if name == "vllm":
        return None
    return ModelSource(str(name))


def _source(name: str, value: Any, revision: str | None, args: EngineArgs) -> ModelSource:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise checks.refuse(name, "a folder, or an id on the Hugging Face Hub", value)
    if not isinstance(revision, str | None):
        raise checks.refuse("revision", "a branch, tag or commit, as text", revision)
    download_dir = os.fspath(args.download_dir) if args.download_dir else None
    return ModelSource(name=str(os.fspath(value)), revision=revision, download_dir=download_dir, token=args.hf_token)
