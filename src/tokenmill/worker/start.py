"""Starts a worker: reads the model, sizes the cache and captures the graphs.

Ranks may have different devices, so every choice that shapes a step goes through `shard.least`.
"""

import time
from typing import NamedTuple, get_args

import torch
from msgspec.structs import replace

from tokenmill.core.config import Capacity, Drafting, DType, EngineConfig, EngineInfo
from tokenmill.core.errors import ConfigError, is_out_of_memory
from tokenmill.core.log import logger
from tokenmill.core.model_files import stamp_files
from tokenmill.kernels.choose import choose_kernels, invariant_form_of
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.blueprint import Blueprint
from tokenmill.models.identity import identify
from tokenmill.models.load import read_blueprint
from tokenmill.models.sharding import Shard
from tokenmill.worker import warm_up
from tokenmill.worker.cache.sizing import fit_context, size_cache
from tokenmill.worker.cache.storage import Storage
from tokenmill.worker.cores import watch_cores
from tokenmill.worker.groups import join_ranks
from tokenmill.worker.hardware import StepLimits, choose_device, choose_dtype, choose_step_limits
from tokenmill.worker.memory import GIB, MemoryBudget
from tokenmill.worker.runner import Runner
from tokenmill.worker.speculation import DrafterChoice, choose_drafter
from tokenmill.worker.training.sleep import Sleeper
from tokenmill.worker.training.updates import Updater
from tokenmill.worker.worker import Worker

_FULL_STEP_TOKENS = 512  # of a dense model, measured on an H200


class _Loaded(NamedTuple):
    """What a worker has once its weights are on the device."""

    device: torch.device
    shard: Shard
    blueprint: Blueprint
    dtype: DType
    kernels: Kernels
    model: Model
    drafter: DrafterChoice
    budget: MemoryBudget
    weight_bytes: int


def start_worker(config: EngineConfig, rank: int = 0, meeting: str = "") -> Worker:
    try:
        device = choose_device(config, rank)
        if device.type == "cpu":
            watch_cores()
        shard = join_ranks(config, rank, meeting, device) if meeting else Shard()
        return _start(config, device, shard, rank)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(
            "The model and its cache do not fit in the free memory. Free some, use a smaller model, or lower "
            f"max_num_batched_tokens, max_num_seqs or the cache size. {str(error).partition(' If reserved')[0]}"
        ) from error


def _start(config: EngineConfig, device: torch.device, shard: Shard, rank: int) -> Worker:
    began = time.perf_counter()
    loaded = _load(config, device, shard)
    loaded_at = time.perf_counter()
    model, drafter = loaded.model, loaded.drafter
    limits = _agree_on_limits(config, loaded)
    runner = Runner(config, loaded.kernels, model, shard, drafter, limits)
    capacity, max_model_len = _warm_up(config, loaded, runner, limits)
    info = _describe(config, loaded, runner, capacity, max_model_len, rank)
    _log_start(config, info, loaded, runner.storage, loaded_at - began, time.perf_counter() - loaded_at)
    updated = [*model.weights, *drafter.weights] if drafter.is_in_checkpoint else model.weights
    updater = Updater(updated, device, config.parallelism.worker_index(rank))
    return Worker(config, rank, runner, info, updater, Sleeper(runner, capacity, model.weights, drafter.weights))


def _load(config: EngineConfig, device: torch.device, shard: Shard) -> _Loaded:
    blueprint = read_blueprint(config, shard)
    dtype = _agree_on_dtype(config, blueprint, device, shard)
    sums_on_gpus = device.type == "cuda" and not shard.tensor.is_alone
    if sums_on_gpus and config.tries_fast_sums and not config.training.is_batch_invariant:
        from tokenmill.kernels.fast_sums import speed_up_sums  # importing it registers operators, which takes a while

        speed_up_sums(shard.tensor, getattr(torch, dtype), device)
    budget = MemoryBudget(device, config)
    kernels = _agree_on_kernels(device, shard)
    if config.training.is_batch_invariant:
        kernels = invariant_form_of(kernels)
    model = blueprint.build(kernels, device, getattr(torch, dtype), budget.check_weights)
    drafter = choose_drafter(config, kernels, model, shard, blueprint.max_model_len, budget.check_weights)
    if not shard.lanes.is_alone and not model.routing:
        logger.warning(
            "Experts are dealt out only in a built-in family that has some. With this model, enable_expert_parallel "
            "only makes the copies wait for each other. Leave it out."
        )
    return _Loaded(device, shard, blueprint, dtype, kernels, model, drafter, budget, budget.settle_weights())


def _warm_up(config: EngineConfig, loaded: _Loaded, runner: Runner, limits: StepLimits) -> tuple[Capacity, int]:
    """Rehearse, give the cache what memory is left, and capture graphs. Also return the longest context that fits."""
    device, shard, model = loaded.device, loaded.shard, loaded.model
    graph_bytes = warm_up.rehearse(runner, loaded.kernels, shard, device) if device.type == "cuda" else 0
    [uses_graphs] = shard.least([int(_wants_graphs(config, loaded))], device)
    cache_bytes = config.kv_cache_memory_bytes or loaded.budget.cache_bytes(graph_bytes if uses_graphs else 0)
    own_capacity = size_cache(config, runner.storage, limits, cache_bytes, model.is_causal)
    capacity = _agree_on_capacity(own_capacity, device, shard)
    max_model_len = fit_context(config, loaded.blueprint.max_model_len, capacity)
    runner.storage.allocate(capacity.num_blocks, capacity.num_rows)
    runner.mover.pages.allocate(capacity.num_host_blocks)
    if config.swap_bytes or config.kv_transfer:
        runner.mover.time_link()
    if uses_graphs:
        warm_up.capture_graphs(runner)

    plans_ahead = device.type == "cuda" if config.plan_ahead is None else config.plan_ahead
    capacity = replace(
        capacity,
        max_steps_in_flight=max(2 if plans_ahead else 1, shard.stages.size),
        full_step_tokens=_full_step_tokens(model) if uses_graphs else 0,
        num_stages=shard.stages.size,
        num_lanes=shard.lanes.size,
        drafting=_describe_drafting(config, loaded.drafter, runner, limits.max_draws, max_model_len),
        vision=runner.images.vision if runner.images else None,
        num_lora_slots=config.max_loras,
    )
    return capacity, max_model_len


def _describe(
    config: EngineConfig, loaded: _Loaded, runner: Runner, capacity: Capacity, max_model_len: int, rank: int
) -> EngineInfo:
    blueprint, model = loaded.blueprint, loaded.model
    reports = rank == config.parallelism.reporting_rank()
    # Then a restart may be on another machine, whose copy of the model was written at another time.
    may_move = config.parallelism.uses_ray or config.parallelism.node is not None
    return EngineInfo(
        device_name=torch.cuda.get_device_name(loaded.device) if runner.has_gpu else "cpu",
        dtype=loaded.dtype,
        vocab_size=model.embeddings.shape[0],
        hidden_size=model.embeddings.shape[1],
        max_model_len=max_model_len,
        eos_token_ids=blueprint.eos_token_ids,
        can_generate=model.can_generate,
        classifier=blueprint.classifier,
        num_token_types=blueprint.num_token_types,
        route_shape=runner.routes.shape if runner.routes else None,
        quantization=blueprint.quantization,
        capacity=capacity,
        lora_targets=runner.loras.targets,
        embedding_lengths=runner.loras.embedding_lengths,
        block_layouts=runner.storage.layouts,
        identity=identify(config, loaded.dtype, blueprint.max_model_len) if config.kv_transfer and reports else {},
        file_stamps=stamp_files(blueprint.folder, with_times=not may_move),
    )


def _agree_on_limits(config: EngineConfig, loaded: _Loaded) -> StepLimits:
    model = loaded.model
    has_state = model.cache_plan.state_shape is not None
    length = loaded.blueprint.max_model_len
    own = choose_step_limits(config, loaded.device, length, loaded.drafter.max_drafts, model.is_causal, has_state)
    if model.sight and model.sight.spec.usual_span > own.max_step_tokens:  # a span runs in one piece
        own = own._replace(max_step_tokens=model.sight.spec.usual_span)
    return StepLimits(*loaded.shard.least(list(own), loaded.device))


def _agree_on_capacity(own: Capacity, device: torch.device, shard: Shard) -> Capacity:
    counts = [own.num_blocks, own.num_host_blocks, own.num_rows, -own.num_snapshot_blocks]
    num_blocks, num_on_host, num_rows, negated = shard.least(counts, device)
    return replace(
        own, num_blocks=num_blocks, num_host_blocks=num_on_host, num_rows=num_rows, num_snapshot_blocks=-negated
    )


def _agree_on_dtype(config: EngineConfig, blueprint: Blueprint, device: torch.device, shard: Shard) -> DType:
    dtype = choose_dtype(config.dtype, blueprint.stored_dtype, device, blueprint.overflows_float16)
    chosen_by_all = shard.least([int(dtype == name) for name in get_args(DType)], device)
    if not any(chosen_by_all):
        raise ConfigError("The ranks' devices call for different dtypes. Give one as dtype.")
    return dtype


def _agree_on_kernels(device: torch.device, shard: Shard) -> Kernels:
    kernels = choose_kernels(device)
    [all_have_triton] = shard.least([int(kernels.name != Kernels.name)], device)
    return kernels if all_have_triton else Kernels()


def _wants_graphs(config: EngineConfig, loaded: _Loaded) -> bool:
    can_be_captured = loaded.kernels.can_be_captured and loaded.model.can_be_captured and loaded.drafter.can_be_captured
    return loaded.device.type == "cuda" and can_be_captured and not config.enforce_eager


def _full_step_tokens(model: Model) -> int:
    """Return how many tokens keep the tensor cores busy while the weights are read. Each expert gets only some."""
    return _FULL_STEP_TOKENS * (model.routing.num_experts // model.routing.top_k if model.routing else 1)


def _describe_drafting(
    config: EngineConfig, drafter: DrafterChoice, runner: Runner, max_draws: int, max_model_len: int
) -> Drafting | None:
    speculation = config.speculation
    if not speculation or not drafter.max_drafts:
        return None
    return Drafting(
        max_drafts=drafter.max_drafts,
        max_draws=max_draws,
        max_length=min(filter(None, [max_model_len, speculation.max_model_len, drafter.max_length])),
        upkeep=warm_up.time_drafter_upkeep(runner),
        adapts=speculation.adapts,
    )


def _log_start(
    config: EngineConfig, info: EngineInfo, loaded: _Loaded, storage: Storage, load_s: float, warm_up_s: float
) -> None:
    weights = f" and {loaded.weight_bytes / GIB:.1f} GiB of weights" if loaded.weight_bytes else ""
    capacity = info.capacity
    cache = (
        f"The KV cache holds {capacity.num_slots:,} tokens ({capacity.num_blocks * storage.block_bytes / GIB:.1f} GiB)"
    )
    if storage.row_bytes:
        state_bytes = capacity.num_rows * storage.row_bytes
        cache += f", and there is recurrent state for {capacity.num_rows} requests ({state_bytes / GIB:.1f} GiB)"
    logger.info(
        "%s",
        f"{config.source.name} runs on {info.device_name} in {info.dtype} with {loaded.kernels.name} "
        f"kernels{weights}. {cache}. Loading took {load_s:.1f} s, and warming up {warm_up_s:.1f} s.",
    )
    if capacity.num_rows < (config.max_num_seqs or 0):
        logger.warning(
            "Only %d requests can run at once, not max_num_seqs=%d: the states of more would leave too little "
            "memory for their prompts. Raise gpu_memory_utilization or kv_cache_memory_bytes, or lower max_model_len.",
            capacity.num_rows,
            config.max_num_seqs,
        )
