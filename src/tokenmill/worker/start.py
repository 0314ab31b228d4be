"""Starts a worker: reads the model, sizes the cache and captures the graphs."""

import time

import torch

from tokenmill.core.config import Capacity, Drafting, EngineConfig, EngineInfo
from tokenmill.core.errors import ConfigError, is_out_of_memory
from tokenmill.core.log import logger
from tokenmill.kernels.choose import choose_kernels
from tokenmill.models.identity import identify
from tokenmill.models.load import read_blueprint
from tokenmill.models.sharding import Shard
from tokenmill.worker.groups import join_ranks
from tokenmill.worker.hardware import StepLimits, choose_device, choose_dtype, choose_step_limits
from tokenmill.worker.memory import GIB, MemoryBudget
from tokenmill.worker.runner import Runner
from tokenmill.worker.speculation import choose_drafter

_MAX_SLOTS = 2**31 - 1  # slots are int32


def start_worker(config: EngineConfig, rank: int = 0, meeting: str = "") -> tuple[Runner, EngineInfo]:
    try:
        device = choose_device(config, rank)
        return _start(config, device, join_ranks(config.parallelism, rank, meeting, device) if meeting else Shard())
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(
            "The model and its cache do not fit in the free memory. Free some, use a smaller model, or lower "
            f"max_num_batched_tokens, max_num_seqs or the cache size. {str(error).partition(' If reserved')[0]}"
        ) from error


def _start(config: EngineConfig, device: torch.device, shard: Shard) -> tuple[Runner, EngineInfo]:
    began = time.perf_counter()
    blueprint = read_blueprint(config, shard)
    dtype = choose_dtype(config.dtype, blueprint.stored_dtype, device)
    budget = MemoryBudget(device, config.gpu_memory_utilization, config.parallelism.num_workers)
    kernels = choose_kernels(device)
    model = blueprint.build(kernels, device, getattr(torch, dtype), budget.check_weights)
    length = blueprint.max_model_len
    choice = choose_drafter(config, kernels, model, shard, length, budget.check_weights)
    weight_bytes, loaded = budget.settle_weights(), time.perf_counter()

    limits = StepLimits(
        *shard.least(list(choose_step_limits(config, device, length, choice.max_drafts, model.is_causal)), device)
    )
    if shard.least([int(dtype != name) for name in ("float32", "float16", "bfloat16")], device).count(0) > 1:
        raise ConfigError("The ranks' devices call for different dtypes. Give one as dtype.")
    # An encoder needs a prompt's cache only while its step is in flight.
    max_slots = _MAX_SLOTS if model.is_causal else 2 * (limits.max_tokens + limits.num_rows * config.block_size)
    can_be_captured = device.type == "cuda" and all(each.can_be_captured for each in (kernels, model, choice))
    runner = Runner(config, kernels, model, shard, choice, limits, can_be_captured and not config.enforce_eager)
    if device.type == "cuda":
        runner.rehearse()
    num_blocks = config.num_blocks or min(
        (config.kv_cache_memory_bytes or budget.cache_bytes()) // runner.block_layout.num_bytes,
        max_slots // config.block_size,
    )
    [num_blocks] = shard.least([num_blocks], device)
    length = fit_context(config, length, max(num_blocks, 0) * config.block_size)
    runner.allocate_cache(num_blocks)
    runner.capture_graphs()

    drafting = None
    if choice.max_drafts and (asked := config.speculation):
        drafting = Drafting(
            max_drafts=choice.max_drafts, max_draws=limits.max_draws, adapts=asked.adapts,
            max_length=min(length, asked.max_model_len or length, choice.max_length or length),
            upkeep=runner.time_drafter_upkeep(),
        )  # fmt: skip
    reports = shard.is_last and shard.tensor.rank == 0  # the engine reads only that rank's identity
    plans_ahead = device.type == "cuda" if config.plan_ahead is None else config.plan_ahead
    info = EngineInfo(
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        dtype=dtype,
        vocab_size=model.embeddings.shape[0],
        hidden_size=model.embeddings.shape[1],
        max_model_len=length,
        eos_token_ids=blueprint.eos_token_ids,
        can_generate=model.can_generate,
        capacity=Capacity(
            num_blocks=num_blocks,
            block_size=config.block_size,
            num_rows=limits.num_rows,
            max_step_tokens=limits.max_tokens,
            max_steps_in_flight=max(2 if plans_ahead else 1, shard.stages.size),
            num_stages=shard.stages.size,
            splits_prompts=model.is_causal,
            drafting=drafting,
            num_host_blocks=config.swap_bytes // runner.block_layout.num_bytes,
            num_lora_slots=config.max_loras,
        ),
        lora_targets=runner.loras.targets,
        embedding_lengths=runner.loras.embedding_lengths,
        block_layout=runner.block_layout,
        identity=identify(config, dtype, blueprint.max_model_len) if config.kv_transfer and reports else {},
    )
    logger.info(
        "%s runs on %s in %s with %s kernels%s. The KV cache holds %s tokens (%.1f GiB). "
        "Loading took %.1f s, and warming up %.1f s.",
        config.source.name, info.device_name, dtype, kernels.name,
        f" and {weight_bytes / GIB:.1f} GiB of weights" if weight_bytes else "", f"{num_blocks * config.block_size:,}",
        num_blocks * runner.block_layout.num_bytes / GIB, loaded - began, time.perf_counter() - loaded,
    )  # fmt: skip
    return runner, info


def fit_context(config: EngineConfig, length: int, num_slots: int) -> int:
    """Return a context length that one request can fill, so that the oldest request can always go on."""
    if length <= num_slots:
        return length
    fix = "Raise gpu_memory_utilization, kv_cache_memory_bytes or num_gpu_blocks_override"
    if num_slots < 2:
        raise ConfigError(f"No memory is left for the KV cache. {fix}, or use a smaller model.")
    if config.max_model_len:
        raise ConfigError(
            f"The KV cache holds {num_slots} tokens, fewer than max_model_len={length}. {fix}, or lower max_model_len."
        )
    logger.warning(
        "The context is %d tokens, not the model's %d: the KV cache holds no more. %s.", num_slots, length, fix
    )
    return num_slots
