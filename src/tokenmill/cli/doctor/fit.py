"""What the doctor says about a model: whether it fits, and which flags would give it more room."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from tokenmill.cli.doctor.activations import peak_bytes
from tokenmill.cli.doctor.footprint import META, Footprint, measure
from tokenmill.cli.doctor.machine import logged
from tokenmill.core.config import EngineConfig, Parallelism
from tokenmill.core.errors import ConfigError
from tokenmill.core.images import MAX_IMAGE_TOKENS
from tokenmill.models.load import read_blueprint
from tokenmill.models.sharding import Shard
from tokenmill.worker.cache.sizing import fit_context, longest_context, size_cache
from tokenmill.worker.cache.storage import Storage
from tokenmill.worker.graphs import Buckets
from tokenmill.worker.hardware import StepLimits, choose_device, choose_dtype, choose_step_limits
from tokenmill.worker.memory import CPU_SHARE, GIB, MemoryBudget
from tokenmill.worker.rows import Rows
from tokenmill.worker.scores import CHUNK_ROWS

_BOTH_FP8 = "--quantization fp8 --kv-cache-dtype fp8"  # offered only if it beats either alone


@dataclass(frozen=True)
class Forecast:
    footprint: Footprint
    dtype: str
    token_bytes: int
    num_slots: int
    row_bytes: int  # of one request's recurrent state
    num_rows: int
    wanted_length: int
    length: int  # what one request can have
    refusal: ConfigError | None  # with which the start would end


def describe(config: EngineConfig) -> Iterator[tuple[str, str]]:
    device = choose_device(replace(config, parallelism=Parallelism()))
    found = forecast(config, device)
    each = " on each device" if config.parallelism.num_workers > 1 else ""
    yield "Model", f"{config.source.name}: {found.footprint.form}, in {found.dtype}"
    yield "Takes", found.footprint.takes.capitalize()
    tower_bytes = found.footprint.tower_bytes
    tower = f", of which {tower_bytes / GIB:.2f} GiB are the vision tower" if tower_bytes else ""
    yield "Weights", f"{found.footprint.weight_bytes / GIB:.2f} GiB{each}{tower}"
    cache = f"{found.num_slots * found.token_bytes / GIB:.2f} GiB{each}, at {found.token_bytes / 1024:.4g} KiB a token"
    if found.footprint.is_causal:  # an encoder's cache only serves the step in flight
        yield "KV cache", f"About {found.num_slots:,} tokens ({cache})"
    if found.row_bytes:
        state = (
            f"{found.num_rows * found.row_bytes / GIB:.2f} GiB{each}, at {found.row_bytes / 2**20:.4g} MiB a request"
        )
        yield "State", f"{found.num_rows:,} requests at once ({state})"
    yield "Context", f"{found.length:,} of {found.wanted_length:,} tokens"
    if config.max_loras or (config.speculation and config.speculation.method != "ngram"):
        yield "Note", "LoRA slots and a drafter's weights and cache are not counted, and leave less for the KV cache."
    is_short = found.length < found.wanted_length
    refusal = found.refusal
    try:
        choose_device(config)
    except ConfigError as too_few_gpus:
        refusal = too_few_gpus
    if refusal:
        yield "Fits", "No."
    else:
        yield "Fits", "Yes, with a shorter context." if is_short else "Yes."
    if is_short:
        for index, advice in enumerate(_advise(config, device, found)):
            yield "" if index else "Try", advice
    if refusal:
        raise refusal


def forecast(config: EngineConfig, device: torch.device) -> Forecast:
    """Return that of the stage with the least room, since all stages get equally many blocks."""
    with META:  # its position tables are not needed
        blueprint = read_blueprint(config, Shard())
    with logged():
        dtype_name = choose_dtype(config.dtype, blueprint.stored_dtype, device, blueprint.overflows_float16)
    footprints = measure(config, blueprint, getattr(torch, dtype_name))
    stages = [_forecast_stage(config, device, each, dtype_name, blueprint.max_model_len) for each in footprints]
    return min(stages, key=lambda each: (each.refusal is None, each.num_slots, -each.footprint.weight_bytes))


def _forecast_stage(
    config: EngineConfig, device: torch.device, footprint: Footprint, dtype_name: str, length: int
) -> Forecast:
    """Follow `worker/start.py`, with an estimate where it measures."""
    dtype = getattr(torch, dtype_name)
    max_drafts = config.speculation.max_drafts if config.speculation else 0
    has_state = footprint.cache_plan.state_shape is not None
    limits = choose_step_limits(config, device, length, max_drafts, footprint.is_causal, has_state)
    budget = MemoryBudget(device, config)
    with logged():
        room = budget.cache_bytes(0 if config.enforce_eager else _graph_bytes(footprint, limits, dtype))
    if device.type == "cpu":  # all workers share one memory, and its pages are only taken on first use
        weight_bytes = footprint.weight_bytes * config.parallelism.num_workers
        max_cache_bytes = math.inf
        room -= int(footprint.weight_bytes * CPU_SHARE)
    else:
        weight_bytes = footprint.weight_bytes
        taken = weight_bytes + _step_bytes(footprint, limits, dtype, config.block_size)
        room -= taken
        free_bytes, _ = torch.cuda.mem_get_info(device)
        max_cache_bytes = max(free_bytes - taken, 0)

    storage = Storage(config, dtype, META, limits.num_rows, max_drafts)
    storage.add(footprint.cache_plan)
    capacity = size_cache(config, storage, limits, max(config.kv_cache_memory_bytes or room, 0), footprint.is_causal)
    num_slots = 0
    refusal = None
    try:
        budget.check_weights(weight_bytes)
        if capacity.num_blocks * storage.block_bytes > max_cache_bytes:
            raise ConfigError(
                "The weights and a KV cache of that size do not fit in the GPU's free memory. "
                "Lower kv_cache_memory_bytes or num_gpu_blocks_override, or leave them out."
            )
        num_slots = capacity.num_slots
        with logged():
            fit_context(config, length, capacity)
    except ConfigError as error:
        refusal = error
    return Forecast(
        footprint=footprint,
        dtype=dtype_name,
        token_bytes=storage.block_bytes * len(capacity.windows) // config.block_size,
        num_slots=num_slots,
        row_bytes=storage.row_bytes,
        num_rows=capacity.num_rows,
        wanted_length=length,
        length=longest_context(capacity, length) if num_slots else 0,
        refusal=refusal,
    )


def _step_bytes(footprint: Footprint, limits: StepLimits, dtype: torch.dtype, block_size: int) -> int:
    """Estimate the most that the largest step holds on a GPU. The forward pass and scoring never overlap."""
    num_groups = len(footprint.cache_plan.windows)
    rows = Rows(limits.num_rows, limits.max_model_len, block_size, footprint.vocab_size, META, num_groups).tables
    column_bytes = limits.max_step_tokens * dtype.itemsize
    logit_row_bytes = footprint.vocab_size * 4 if footprint.is_causal else 0
    buffers = 2 * footprint.hidden_size * column_bytes + limits.max_draws * logit_row_bytes
    num_features = min(limits.max_model_len, MAX_IMAGE_TOKENS) + limits.max_step_tokens
    buffers += num_features * footprint.feature_width * dtype.itemsize
    activations = peak_bytes(footprint.blocks, limits.max_step_tokens, limits.max_model_len, dtype.itemsize)
    scoring = (limits.max_draws + 3 * CHUNK_ROWS) * logit_row_bytes
    return rows.token_ids.untyped_storage().nbytes() + buffers + max(activations, scoring)


def _graph_bytes(footprint: Footprint, limits: StepLimits, dtype: torch.dtype) -> int:
    """Graphs keep the activations of their largest step in a pool of their own."""
    largest = Buckets(limits.max_draws, limits.max_step_tokens, footprint.has_experts).mixed_shapes()[-1]
    return peak_bytes(footprint.blocks, largest.num_tokens, limits.max_model_len, dtype.itemsize)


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
        length_to_beat = longest if flags == _BOTH_FP8 else found.length
        if other.length <= max(length_to_beat, 1):
            continue
        longest = max(longest, other.length)
        needed = changed.parallelism.num_workers
        is_split = changed.parallelism != config.parallelism
        if other.refusal:
            flags += " --max-model-len -1"
        where = f", given {needed} such GPUs" if is_split and needed > torch.cuda.device_count() else ""
        yield f"{flags}: a context of {other.length:,}, and about {other.num_slots:,} KV tokens{where}"
        if is_split and other.length == other.wanted_length:
            return


def _changes(config: EngineConfig, device: torch.device, found: Forecast) -> Iterator[tuple[str, EngineConfig]]:
    has_given_size = config.num_blocks or config.kv_cache_memory_bytes
    if has_given_size:
        flag = "--num-gpu-blocks-override" if config.num_blocks else "--kv-cache-memory-bytes"
        yield f"leaving out {flag}", replace(config, num_blocks=None, kv_cache_memory_bytes=None)
    if found.dtype == "float32":
        narrow = "bfloat16" if device.type == "cpu" else choose_dtype(None, None, device)
        yield f"--dtype {narrow}", replace(config, dtype=narrow)
    if config.gpu_memory_utilization < 0.9 and device.type == "cuda" and not has_given_size:
        yield "--gpu-memory-utilization 0.92", replace(config, gpu_memory_utilization=0.92)
    if found.footprint.tower_bytes:
        yield "--language-model-only", replace(config, max_images=0)
    small_cache = replace(config, kv_cache_dtype="float8_e4m3fn")
    if not config.kv_cache_dtype:
        yield "--kv-cache-dtype fp8", small_cache
    if found.footprint.can_quantize:
        yield "--quantization fp8", replace(config, quantization="fp8")
        if not config.kv_cache_dtype:
            yield _BOTH_FP8, replace(small_cache, quantization="fp8")
    for size in (2, 4, 8, 16):
        if device.type == "cuda" and size > config.parallelism.tensor:
            parallelism = replace(config.parallelism, tensor=size)
            yield f"--tensor-parallel-size {size}", replace(config, parallelism=parallelism)
