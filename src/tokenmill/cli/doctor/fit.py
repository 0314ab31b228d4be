"""What the doctor says about a model: whether it fits, and which flags would give it more room."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from tokenmill.cli.doctor.footprint import META, Footprint, measure
from tokenmill.cli.doctor.machine import logged
from tokenmill.core.config import EngineConfig, Parallelism
from tokenmill.core.errors import ConfigError
from tokenmill.models.load import read_blueprint
from tokenmill.models.sharding import Shard
from tokenmill.worker.caches import Caches
from tokenmill.worker.hardware import StepLimits, choose_device, choose_dtype, choose_step_limits
from tokenmill.worker.memory import CPU_SHARE, GIB, MemoryBudget
from tokenmill.worker.rows import Rows
from tokenmill.worker.scores import CHUNK_ROWS
from tokenmill.worker.start import fit_context

_BOTH_FP8 = "--quantization fp8 --kv-cache-dtype fp8"  # offered only if it beats either alone


@dataclass(frozen=True)
class Forecast:
    footprint: Footprint
    dtype: str
    token_bytes: int
    num_slots: int
    wanted_length: int
    length: int  # what one request can have
    refusal: ConfigError | None  # with which the start would end


def describe(config: EngineConfig) -> Iterator[tuple[str, str]]:
    device = choose_device(replace(config, parallelism=Parallelism()))
    found = forecast(config, device)
    each = " on each device" * (config.parallelism.num_workers > 1)
    yield "Model", f"{config.source.name}: {found.footprint.form}, in {found.dtype}"
    yield "Weights", f"{found.footprint.weight_bytes / GIB:.2f} GiB{each}"
    cache = f"{found.num_slots * found.token_bytes / GIB:.2f} GiB{each}, at {found.token_bytes / 1024:.4g} KiB a token"
    if found.footprint.is_causal:  # an encoder's cache only serves the step in flight
        yield "KV cache", f"About {found.num_slots:,} tokens ({cache})"
    yield "Context", f"{found.length:,} of {found.wanted_length:,} tokens"
    if config.max_loras or (config.speculation and config.speculation.method != "ngram"):
        yield "Note", "LoRA slots and a drafter's weights and cache are not counted, and leave less for the KV cache."
    is_short, refusal = found.length < found.wanted_length, found.refusal
    try:
        choose_device(config)
    except ConfigError as too_few_gpus:
        refusal = too_few_gpus
    yield "Fits", "No." if refusal else "Yes, with a shorter context." if is_short else "Yes."
    for index, advice in enumerate(_advise(config, device, found) if is_short else ()):
        yield "" if index else "Try", advice
    if refusal:
        raise refusal


def forecast(config: EngineConfig, device: torch.device) -> Forecast:
    """Follow `worker/start.py`, with an estimate where it measures."""
    with META:  # its position tables are not needed
        blueprint = read_blueprint(config, Shard())
    dtype_name, length = choose_dtype(config.dtype, blueprint.stored_dtype, device), blueprint.max_model_len
    dtype, num_workers = getattr(torch, dtype_name), config.parallelism.num_workers
    footprint = measure(config, blueprint, dtype)
    budget = MemoryBudget(device, config.gpu_memory_utilization, num_workers)
    with logged():
        room = budget.cache_bytes()  # before anything is loaded
    if device.type == "cpu":  # all workers share one memory, and its pages are only taken on first use
        weight_bytes, most = footprint.weight_bytes * num_workers, math.inf
        room -= int(footprint.weight_bytes * CPU_SHARE)
    else:
        max_drafts = config.speculation.max_drafts if config.speculation else 0
        limits = choose_step_limits(config, device, length, max_drafts, footprint.is_causal)
        weight_bytes = footprint.weight_bytes
        taken = weight_bytes + _step_bytes(footprint, limits, dtype, config.block_size)
        room, most = room - taken, max(torch.cuda.mem_get_info(device)[0] - taken, 0)

    cache_dtype = getattr(torch, config.kv_cache_dtype or dtype_name)
    block_bytes = Caches(footprint.slot_shapes, cache_dtype, META, config.block_size).block_bytes
    num_blocks = config.num_blocks or max(config.kv_cache_memory_bytes or room, 0) // block_bytes
    num_slots, refusal = 0, None
    try:
        budget.check_weights(weight_bytes)
        if num_blocks * block_bytes > most:
            raise ConfigError(
                "The weights and a KV cache of that size do not fit in the GPU's free memory. "
                "Lower kv_cache_memory_bytes or num_gpu_blocks_override, or leave them out."
            )
        num_slots = num_blocks * config.block_size
        with logged():
            fit_context(config, length, num_slots)
    except ConfigError as error:
        refusal = error
    token_bytes = block_bytes // config.block_size
    return Forecast(footprint, dtype_name, token_bytes, num_slots, length, min(length, num_slots), refusal)


def _step_bytes(footprint: Footprint, limits: StepLimits, dtype: torch.dtype, block_size: int) -> int:
    """Estimate what the rehearsal of the largest step holds on a GPU: rows, activations, and logits with a copy."""
    rows = Rows(limits.num_rows, limits.max_length, block_size, footprint.vocab_size, META).tables
    activations = limits.max_tokens * (8 * footprint.hidden_size + 3 * footprint.mlp_width) * dtype.itemsize
    logits = (2 * limits.max_draws + 3 * CHUNK_ROWS) * footprint.vocab_size * 4 * footprint.is_causal
    return rows.token_ids.untyped_storage().nbytes() + activations + logits


def _advise(config: EngineConfig, device: torch.device, found: Forecast) -> Iterator[str]:
    """Yield each change of flags that gives a longer context."""
    if found.refusal and found.length > 1:
        yield "--max-model-len -1: as long a context as fits"
    longest = found.length
    for flags, changed in _changes(config, device, found):
        try:
            other = forecast(changed, device)
        except ConfigError:  # not every model can be quantized, or split that way
            continue
        if other.length <= max(longest if flags == _BOTH_FP8 else found.length, 1):
            continue
        longest, needed = max(longest, other.length), changed.parallelism.num_workers
        is_split = changed.parallelism != config.parallelism
        flags += " --max-model-len -1" if other.refusal else ""
        where = f", given {needed} such GPUs" if is_split and needed > torch.cuda.device_count() else ""
        yield f"{flags}: a context of {other.length:,}, and about {other.num_slots:,} KV tokens{where}"
        if is_split and other.length == other.wanted_length:
            return


def _changes(config: EngineConfig, device: torch.device, found: Forecast) -> Iterator[tuple[str, EngineConfig]]:
    if config.num_blocks or config.kv_cache_memory_bytes:
        flag = "--num-gpu-blocks-override" if config.num_blocks else "--kv-cache-memory-bytes"
        yield f"leaving out {flag}", replace(config, num_blocks=None, kv_cache_memory_bytes=None)
    if found.dtype == "float32":
        narrow = "bfloat16" if device.type == "cpu" else choose_dtype(None, None, device)
        yield f"--dtype {narrow}", replace(config, dtype=narrow)
    if config.gpu_memory_utilization < 0.9 and device.type == "cuda":
        yield "--gpu-memory-utilization 0.92", replace(config, gpu_memory_utilization=0.92)
    small_cache = replace(config, kv_cache_dtype="float8_e4m3fn")
    if not config.kv_cache_dtype:
        yield "--kv-cache-dtype fp8", small_cache
    if found.footprint.can_quantize:
        yield "--quantization fp8", replace(config, quantization="fp8")
        if not config.kv_cache_dtype:
            yield _BOTH_FP8, replace(small_cache, quantization="fp8")
    for size in (2, 4, 8, 16) if device.type == "cuda" else ():
        if size > config.parallelism.tensor:
            yield (
                f"--tensor-parallel-size {size}",
                replace(config, parallelism=replace(config.parallelism, tensor=size)),
            )
