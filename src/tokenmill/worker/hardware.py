"""Choices that follow from the hardware: the device, the dtype and the size of a step."""

from typing import NamedTuple

import torch

from tokenmill.core.config import DType, EngineConfig, is_set
from tokenmill.core.errors import ConfigError

SHARE_GPUS = "TOKENMILL_SHARE_GPUS"  # lets ranks outnumber the GPUs, to try a layout out
_MAX_ROW_TOKENS = 1 << 28  # by default, the rows' token table takes at most 1 GiB
_ENOUGH_DRAWS = 512  # each has a row of logits, and drafts do not pay in larger steps


class StepLimits(NamedTuple):
    num_rows: int
    max_tokens: int
    max_draws: int
    max_drafts: int
    max_length: int


def choose_device(config: EngineConfig, rank: int = 0) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        layout, count = config.parallelism, torch.cuda.device_count()
        if layout.num_workers == 1 or layout.uses_ray:  # Ray shows each rank one GPU
            return torch.device("cuda", torch.cuda.current_device())
        if layout.num_workers > count and not is_set(SHARE_GPUS):
            raise ConfigError(
                f"The parallel sizes multiply to {layout.num_workers} GPUs, but torch finds {count}. Lower "
                "them, check CUDA_VISIBLE_DEVICES, or use distributed_executor_backend='ray' for several machines."
            )
        torch.cuda.set_device(index := (layout.replica * layout.num_ranks + rank) % count)
        return torch.device("cuda", index)
    if config.device == "cuda":
        raise ConfigError(
            "device='cuda' was asked for, but torch finds no GPU. Check the driver and CUDA_VISIBLE_DEVICES, "
            "or leave device out to use the CPU."
        )
    return torch.device("cpu")


def choose_dtype(asked: DType | None, stored: str | None, device: torch.device) -> DType:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        if asked == "bfloat16" and not has_bfloat16:
            raise ConfigError("This GPU has no bfloat16, which needs compute capability 8.0. Use dtype='float16'.")
        return asked or ("bfloat16" if has_bfloat16 and stored != "float16" else "float16")
    # Without instructions of its own, a 16-bit product is many times slower than one in float32.
    features = torch.cpu.get_capabilities()
    if stored == "bfloat16" and any(map(features.get, ("avx512_bf16", "amx_bf16"))):
        return asked or "bfloat16"
    if stored == "float16" and any(map(features.get, ("avx512_fp16", "amx_fp16"))):
        return asked or "float16"
    return asked or "float32"


def choose_step_limits(
    config: EngineConfig, device: torch.device, max_model_len: int, max_drafts: int, is_causal: bool
) -> StepLimits:
    if device.type == "cpu":
        num_rows, num_tokens = 128, 512
    elif torch.cuda.get_device_properties(device).total_memory >= 70 << 30:
        num_rows, num_tokens = 1024, 8192
    else:
        num_rows, num_tokens = 256, 4096
    num_rows = config.max_num_seqs or max(1, min(num_rows, _MAX_ROW_TOKENS // max_model_len))
    num_tokens = config.max_num_batched_tokens or max(num_tokens, num_rows)
    num_tokens = num_tokens if is_causal else max(num_tokens, max_model_len)  # an encoder's prompt runs in one piece
    max_draws = min(max(num_rows, min(num_rows * (1 + max_drafts), _ENOUGH_DRAWS)), num_tokens)
    return StepLimits(num_rows, num_tokens, max_draws, max_drafts, max_model_len)
