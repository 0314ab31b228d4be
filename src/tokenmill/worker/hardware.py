"""Choices that follow from the hardware: the device, the dtype and the size of a step."""

from typing import NamedTuple

import torch

from tokenmill.core.config import DType, EngineConfig, is_set
from tokenmill.core.errors import ConfigError
from tokenmill.core.gpus import SHARE_GPUS, has_gpu
from tokenmill.core.log import logger

_MAX_ROW_TOKENS = 1 << 28  # by default, the rows' token table takes at most 1 GiB
_ENOUGH_DRAWS = 512  # each has a row of logits, and drafts do not pay in larger steps
_LARGE_GPU_BYTES = 70 << 30
_MAX_STATE_ROWS = 256  # by default: by then, a step spends most of its time on reading and writing recurrent states


class StepLimits(NamedTuple):
    num_rows: int
    max_step_tokens: int
    max_draws: int
    max_drafts: int
    max_model_len: int


def choose_device(config: EngineConfig, rank: int = 0) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return _choose_gpu(config, rank)
    if has_gpu():
        if torch.version.cuda:
            raise ConfigError(f"{why_torch_has_no_gpu()} To run on the CPU instead, give device='cpu'.")
        logger.warning("%s", why_torch_has_no_gpu())
    if config.device == "cuda":
        raise ConfigError(
            "device='cuda' was asked for, but torch finds no GPU. Check the driver and CUDA_VISIBLE_DEVICES, "
            "or leave device out to use the CPU."
        )
    return torch.device("cpu")


def why_torch_has_no_gpu() -> str:
    """Explain a GPU that the driver reports and torch does not."""
    if not torch.version.cuda:
        return "This machine has a GPU, but this torch was built without CUDA. Install one that has it."
    return (
        f"This machine has a GPU, but torch cannot use it. This torch needs a driver for CUDA {torch.version.cuda}: "
        "if nvidia-smi shows an older version, update the driver or install a torch built for that version. "
        "Otherwise check that CUDA_VISIBLE_DEVICES names a card that exists."
    )


def _choose_gpu(config: EngineConfig, rank: int) -> torch.device:
    layout = config.parallelism
    if (layout.num_workers == 1 and layout.first_gpu is None) or layout.uses_ray:  # Ray shows each rank one GPU
        return torch.device("cuda", torch.cuda.current_device())
    num_gpus = torch.cuda.device_count()
    workers = layout.local_workers
    if len(workers) > num_gpus and not is_set(SHARE_GPUS):
        where = f" on the node with workers {workers[0]} to {workers[-1]}" if layout.node else ""
        raise ConfigError(
            f"The parallel sizes multiply to {len(workers)} GPUs{where}, but torch finds {num_gpus}. Lower "
            "them, check CUDA_VISIBLE_DEVICES, or use more machines, with --nnodes or Ray."
        )
    index = ((layout.first_gpu or 0) + layout.worker_index(rank) - workers.start) % num_gpus
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(
    asked: DType | None, stored: str | None, device: torch.device, overflows_float16: bool = False
) -> DType:
    is_old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    if asked == "bfloat16" and is_old_gpu:
        raise ConfigError("This GPU has no bfloat16, which needs compute capability 8.0. Use dtype='float16'.")
    dtype = asked or _default_dtype(stored, device, is_old_gpu)
    if dtype != "float16" or not overflows_float16:
        return dtype
    wider: DType = "bfloat16" if device.type == "cuda" and not is_old_gpu else "float32"
    if asked:
        logger.warning("This model's activations can overflow float16, which fails requests. Use dtype=%r.", wider)
        return asked
    logger.info("This model's activations can overflow float16, so it runs in %s.", wider)
    return wider


def _default_dtype(stored: str | None, device: torch.device, is_old_gpu: bool) -> DType:
    if device.type == "cuda":
        return "float16" if is_old_gpu or stored == "float16" else "bfloat16"
    # Without instructions of its own, a 16-bit product is many times slower than one in float32.
    features = torch.cpu.get_capabilities()
    if stored == "bfloat16" and (features.get("avx512_bf16") or features.get("amx_bf16")):
        return "bfloat16"
    if stored == "float16" and (features.get("avx512_fp16") or features.get("amx_fp16")):
        return "float16"
    return "float32"


def choose_step_limits(
    config: EngineConfig, device: torch.device, max_model_len: int, max_drafts: int, is_causal: bool, has_state: bool
) -> StepLimits:
    default_rows, default_tokens = _default_rows_and_tokens(device)
    if config.parallelism.lanes > 1:  # the experts of a rank take the tokens of all lanes
        default_tokens = max(2 * default_tokens // config.parallelism.lanes, default_tokens // 8)
    if has_state:
        default_rows = min(default_rows, _MAX_STATE_ROWS)
    num_rows = config.max_num_seqs or max(1, min(default_rows, _MAX_ROW_TOKENS // max_model_len))
    max_step_tokens = config.max_num_batched_tokens or max(default_tokens, num_rows)
    if not is_causal:  # an encoder's prompt runs in one piece
        max_step_tokens = max(max_step_tokens, max_model_len)
    draws_with_drafts = min(num_rows * (1 + max_drafts), _ENOUGH_DRAWS)
    max_draws = min(max(num_rows, draws_with_drafts), max_step_tokens)
    return StepLimits(num_rows, max_step_tokens, max_draws, max_drafts, max_model_len)


def _default_rows_and_tokens(device: torch.device) -> tuple[int, int]:
    if device.type == "cpu":
        return 128, 512
    if torch.cuda.get_device_properties(device).total_memory >= _LARGE_GPU_BYTES:
        return 1024, 8192
    return 256, 4096
