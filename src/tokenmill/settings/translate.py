"""Checks EngineArgs and translates them into one spelling. Old names and aliases go no further."""

import dataclasses
import json
import os
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from tokenmill.core import checks
from tokenmill.core.config import EngineConfig, LoadFormat, LogprobsMode, ModelSource, Parallelism, Speculation, is_set
from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.core.log import logger
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.kv_transfer import read_kv_transfer
from tokenmill.text.reasoning import REASONING_PARSERS

_DTYPES = {"auto": None, "half": "float16", "float": "float32"} | {n: n for n in ("float16", "bfloat16", "float32")}
_ALWAYS_ON = (
    "enable_prompt_tokens_details",
    "enable_server_load_tracking",
    "enable_chunked_prefill",
    "enable_prompt_embeds",
    "enable_auto_tool_choice",
    "enable_reasoning",
    "enable_prompt_adapter",
)
_DEVICES = {"auto": None, "cuda": "cuda", "cuda:0": "cuda", "cpu": "cpu"}
_QUANTIZATIONS = {"auto": None, "none": None, "gptq_marlin": "gptq", "awq_marlin": "awq"}
_QUANTIZATIONS |= {name: name for name in ("gptq", "awq", "moe_wna16", "fp8", "fbgemm_fp8", "compressed-tensors")}
_CACHE_DTYPES = {"auto": None, "fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_DRAFTERS: dict[str, Any] = {"auto": None, "deepseek_mtp": "mtp", "ngram_gpu": "ngram"}
_DRAFTERS |= {name: name for name in ("ngram", "draft_model", "eagle3", "mtp")}
_OLD_SPECULATIVE_FLAGS = {
    "model": "speculative_model",
    "num_speculative_tokens": "num_speculative_tokens",
    "prompt_lookup_max": "ngram_prompt_lookup_max",
    "max_model_len": "speculative_max_model_len",
    "quantization": "speculative_model_quantization",
}
_USES_RAY = {"auto": False, "mp": False, "uni": False, "ray": True}
_MAX_RANKS = 128
_MAX_DRAFTS = 128
_MAX_NGRAM = 32  # a longer match would hardly ever choose differently
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


@dataclass(frozen=True, kw_only=True)
class FrontendConfig:
    """The settings that stay in the caller's process."""

    engine: EngineConfig
    engine_in_process: bool | None
    tokenizer: ModelSource | None
    trust_remote_code: bool
    generation_config: ModelSource | None
    override_generation_config: dict[str, Any]
    shares_prefixes: bool
    uses_priorities: bool
    seed: int | None
    max_logprobs: int
    parses_reasoning: bool
    compact_json: bool
    max_kept_adapters: int


def translate(args: EngineArgs) -> FrontendConfig:
    check_unused(args)
    try:
        return _frontend_config(args, _engine_config(args))
    except InvalidRequestError as error:
        raise ConfigError(str(error)) from None


def check_unused(args: Any) -> None:
    """Refuse the fields of a dataclass that ask for what tokenmill cannot do, and name those without effect."""
    inert = []
    for field in dataclasses.fields(args):
        value = getattr(args, field.name)
        if value not in field.metadata.get("only", [value]):
            raise ConfigError(f"{field.name}={value!r} is not supported. Leave it at its default, {field.default!r}.")
        is_always_on = field.name in _ALWAYS_ON and value
        if field.metadata.get("inert") and value not in (None, field.default) and not is_always_on:
            inert.append(field.name)
    if inert:
        logger.info("These arguments have no effect here: %s.", ", ".join(inert))


def _engine_config(args: EngineArgs) -> EngineConfig:
    overrides = _json_object("hf_overrides", args.hf_overrides)
    if args.rope_scaling:
        overrides["rope_scaling"] = _json_object("rope_scaling", args.rope_scaling)
    if args.rope_theta is not None:
        overrides["rope_theta"] = checks.number("rope_theta", args.rope_theta, 0, above=True)
    fits_memory = str(args.max_model_len).lower() in ("-1", "auto")
    kv_cache_dtype = _choice("kv_cache_dtype", args.kv_cache_dtype, _CACHE_DTYPES)
    if kv_cache_dtype and args.calculate_kv_scales:
        raise ConfigError(
            "calculate_kv_scales is not supported. Leave it out: scales come from the checkpoint, or are 1."
        )
    dtype = _choice("dtype", args.dtype, _DTYPES)
    if _choice("lora_dtype", args.lora_dtype, _DTYPES) not in (None, dtype):
        raise ConfigError("Adapters run in the model's dtype. Leave lora_dtype out, or give dtype the same value.")
    parallelism = Parallelism(
        tensor=checks.integer("tensor_parallel_size", args.tensor_parallel_size or 1, 1, _MAX_RANKS),
        pipeline=checks.integer("pipeline_parallel_size", args.pipeline_parallel_size or 1, 1, _MAX_RANKS),
        data=checks.integer("data_parallel_size", args.data_parallel_size or 1, 1, _MAX_RANKS),
        splits_experts=bool(args.enable_expert_parallel),
        uses_ray=_choice("distributed_executor_backend", args.distributed_executor_backend, _USES_RAY)
        or bool(args.worker_use_ray),
    )
    return EngineConfig(
        source=_source("model", args.model, args.revision, args),
        load_format=_choice("load_format", args.load_format, {name: name for name in typing.get_args(LoadFormat)}),
        hf_overrides=overrides,
        device=_choice("device", args.device, _DEVICES),
        dtype=dtype,
        quantization=_choice("quantization", args.quantization, _QUANTIZATIONS),
        kv_cache_dtype=kv_cache_dtype,
        uses_transformers=_choice("model_impl", args.model_impl, {"auto": None, "vllm": False, "transformers": True}),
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
        logprobs_mode=_choice("logprobs_mode", args.logprobs_mode, {n: n for n in typing.get_args(LogprobsMode)}),
        show_progress=bool(args.use_tqdm_on_load),
        speculation=_speculation(args),
        swap_bytes=_swap_bytes(args.swap_space, parallelism),
        kv_transfer=read_kv_transfer(_json_object("kv_transfer_config", args.kv_transfer_config)),
        parallelism=parallelism,
        max_loras=checks.integer("max_loras", args.max_loras or 1, 1, 4096)
        if args.enable_lora or args.lora_modules
        else 0,
        max_lora_rank=checks.integer("max_lora_rank", args.max_lora_rank or 16, 1, 1024),
    )


def _swap_bytes(gibibytes: Any, layout: Parallelism) -> int:
    """All devices' shares are kept on this machine."""
    asked = int(checks.number("swap_space", gibibytes or 0, 0, 1 << 20) * (1 << 30))
    most = psutil.virtual_memory().total // 2 // layout.num_workers if asked else 0
    if asked > most:
        logger.warning(
            "swap_space is cut to %.1f GiB a device, which is half of this machine's memory in all.", most / 2**30
        )
    return min(asked, most)


def _speculation(args: EngineArgs) -> Speculation | None:
    """What is not supported only earns a warning, since the tokens are the same without it."""
    given = {key: getattr(args, flag) for key, flag in _OLD_SPECULATIVE_FLAGS.items()}
    given = {key: value for key, value in given.items() if value is not None}
    given |= {
        key: value
        for key, value in _json_object("speculative_config", args.speculative_config).items()
        if value is not None
    }
    model, method = given.pop("model", None), str(given.pop("method", "auto")).lower()
    if model in ("[ngram]", "ngram"):
        model, method = None, "ngram"
    if method not in _DRAFTERS or (model is None and method in ("auto", "draft_model", "eagle3")):
        if method != "auto" or given:
            logger.warning(
                "Nothing is drafted. The methods are ngram and mtp and, given a model, draft_model and eagle3."
            )
        return None
    source = _source("model", args.model, args.revision, args)
    if model is not None and model != source.name:
        source = _source("The model of speculative_config", model, given.pop("revision", None), args)
    speculation = Speculation(
        method=_DRAFTERS[method],
        source=source,
        quantization=_choice("quantization", given.pop("quantization", None), _QUANTIZATIONS),
        max_drafts=checks.integer("num_speculative_tokens", given.pop("num_speculative_tokens", 4), 0, _MAX_DRAFTS),
        max_ngram=min(checks.integer("prompt_lookup_max", given.pop("prompt_lookup_max", 0), 0) or 5, _MAX_NGRAM),
        max_model_len=read_size("max_model_len", given.pop("max_model_len", None)),
        adapts=bool(given.pop("adaptive", True)),
    )
    if given:
        logger.info("These keys of speculative_config have no effect here: %s.", ", ".join(map(repr, given)))
    return speculation if speculation.max_drafts else None


def _frontend_config(args: EngineArgs, engine: EngineConfig) -> FrontendConfig:
    name = args.tokenizer or args.model
    revision = args.tokenizer_revision or (args.revision if name == args.model else None)
    structured = _json_object("structured_outputs_config", args.structured_outputs_config)
    for key in structured.keys() - {"backend", "disable_fallback", "disable_any_whitespace", "reasoning_parser"}:
        if structured[key]:
            raise ConfigError(f"{key} in structured_outputs_config is not supported.")
    reasoning_parser = args.reasoning_parser or structured.get("reasoning_parser")
    if reasoning_parser:
        _choice("reasoning_parser", reasoning_parser, dict.fromkeys(REASONING_PARSERS))
    elif args.enable_reasoning:
        raise ConfigError(f"enable_reasoning needs a reasoning_parser: {' or '.join(REASONING_PARSERS)}.")
    shares_prefixes = args.enable_prefix_caching is None or bool(args.enable_prefix_caching)
    if engine.kv_transfer and not shares_prefixes:
        logger.warning(
            "Prefix caching stays on, since kv_transfer_config works through it. cache_salt keeps users apart."
        )
    defaults = {"auto": engine.source, "vllm": None}
    return FrontendConfig(
        engine=engine,
        engine_in_process=args.engine_in_process,
        tokenizer=None if args.skip_tokenizer_init else _source("tokenizer", name, revision, args),
        trust_remote_code=bool(args.trust_remote_code),
        generation_config=defaults.get(args.generation_config or "auto", ModelSource(str(args.generation_config))),
        override_generation_config=_json_object("override_generation_config", args.override_generation_config),
        shares_prefixes=shares_prefixes or engine.kv_transfer is not None,
        uses_priorities=_choice("scheduling_policy", args.scheduling_policy, {"fcfs": False, "priority": True}),
        seed=None if args.seed is None else checks.integer("seed", args.seed),
        max_logprobs=checks.integer("max_logprobs", args.max_logprobs, -1),
        parses_reasoning=bool(reasoning_parser),
        max_kept_adapters=max(read_size("max_cpu_loras", args.max_cpu_loras) or 8, engine.max_loras),
        compact_json=bool(structured.get("disable_any_whitespace")),
    )


def _source(name: str, value: Any, revision: str | None, args: EngineArgs) -> ModelSource:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise checks.refuse(name, "a folder, or an id on the Hugging Face Hub", value)
    if not isinstance(revision, str | None):
        raise checks.refuse("revision", "a branch, tag or commit, as text", revision)
    return ModelSource(
        str(os.fspath(value)), revision, os.fspath(args.download_dir) if args.download_dir else None, args.hf_token
    )


def _choice(name: str, value: Any, meanings: Mapping[str, Any]) -> Any:
    key = str("auto" if value is None else value).lower().removeprefix("torch.")
    if key not in meanings:
        raise checks.refuse(name, f"one of {', '.join(meanings)}", value)
    return meanings[key]


def read_size(name: str, value: Any, low: int = 1) -> int | None:
    """Read a count, where 1k is 1,000 and 1K is 1,024."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kmgKMG]?)", value.strip())):
        value = float(match[1]) * _UNITS[match[2]]
        value = round(value) if match[2] else value
    return None if value is None else checks.integer(name, value, low, 1 << 50)


def _json_object(name: str, value: Any) -> dict[str, Any]:
    try:
        value = vars(value) if dataclasses.is_dataclass(value) else value
        copy = json.loads(value if isinstance(value, str) else json.dumps(value or {}, default=os.fspath))
    except (TypeError, ValueError, RecursionError):
        copy = None
    if not isinstance(copy, dict):
        raise checks.refuse(name, "a dict of JSON values", value)
    return copy
