"""Reads the arguments that choose the number formats of the weights and the cache."""

from typing import Any

from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.values import read_choice, unchanged

# Each of these maps what a caller may write to what it means. None leaves the choice to the engine.
_DTYPES = {"auto": None, "half": "float16", "float": "float32", **unchanged("float16", "bfloat16", "float32")}
QUANTIZATIONS = {
    "auto": None,
    "none": None,
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "fp8_per_channel": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    **unchanged("gptq", "awq", "moe_wna16", "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4", "modelopt"),
}
_CACHE_DTYPES = {
    "auto": None,
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    **unchanged("bfloat16", "float16"),
}
_CONVOLUTION_DTYPES = {"auto": None, **unchanged("float32", "float16", "bfloat16")}
_STATE_DTYPES = _CONVOLUTION_DTYPES | unchanged("int8", "fp8")


def read_dtype(args: EngineArgs) -> Any:
    dtype = read_choice("dtype", args.dtype, _DTYPES)
    lora_dtype = read_choice("lora_dtype", args.lora_dtype, _DTYPES)
    if lora_dtype not in (None, dtype):
        raise ConfigError("Adapters run in the model's dtype. Leave lora_dtype out, or give dtype the same value.")
    return dtype


def read_kv_cache_dtype(args: EngineArgs, dtype: str | None) -> Any:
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


def check_state_dtypes(args: EngineArgs, dtype: str | None) -> None:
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
