"""Divides the cache's memory between rows of recurrent state and blocks, and fits the context into those."""

import bisect

from msgspec.structs import replace

from tokenmill.core.config import Capacity, EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.worker.cache.storage import Storage
from tokenmill.worker.hardware import StepLimits

_MAX_SLOTS = 2**31 - 1  # slots are int32
# The most of the cache's memory that states take, by default and if max_num_seqs asks for more.
_DEFAULT_STATE_SHARE = 0.5
_MAX_STATE_SHARE = 0.75


def size_cache(
    config: EngineConfig, storage: Storage, limits: StepLimits, cache_bytes: int, is_causal: bool
) -> Capacity:
    """Return what fits on this rank. The fields that do not follow from memory are left for the caller."""
    capacity = Capacity(
        num_blocks=(config.num_blocks or 0) * len(storage.windows),  # as given, a block serves all layers
        num_host_blocks=config.swap_bytes // storage.block_bytes,
        block_size=config.block_size,
        windows=storage.windows,
        num_snapshot_blocks=storage.num_snapshot_blocks,
        num_rows=limits.num_rows,
        max_step_tokens=limits.max_step_tokens,
        max_steps_in_flight=1,
        splits_prompts=is_causal,
    )
    if storage.row_bytes:
        capacity = replace(capacity, num_rows=_count_rows(config, storage, capacity, cache_bytes))
    if capacity.num_blocks:
        return capacity
    num_that_fit = (cache_bytes - capacity.num_rows * storage.row_bytes) // storage.block_bytes
    # An encoder needs a prompt's cache only while its step is in flight.
    step_slots = (limits.max_step_tokens + limits.num_rows * config.block_size) * len(storage.windows)
    max_slots = _MAX_SLOTS if is_causal else 2 * step_slots
    return replace(capacity, num_blocks=max(min(num_that_fit, max_slots // config.block_size), 0))


def longest_context(capacity: Capacity, length: int) -> int:
    """Return how much of `length` one request can fill."""
    return bisect.bisect_right(range(1, length + 1), capacity.num_blocks, key=capacity.count_blocks)


def fit_context(config: EngineConfig, length: int, capacity: Capacity) -> int:
    """Return a context length that one request can fill, so that the oldest request can always go on."""
    longest = longest_context(capacity, length)
    if longest == length:
        return length
    fix = "Raise gpu_memory_utilization, kv_cache_memory_bytes or num_gpu_blocks_override"
    if longest < 2:
        raise ConfigError(f"No memory is left for the KV cache. {fix}, or use a smaller model.")
    if config.max_model_len:
        raise ConfigError(
            f"The KV cache holds {longest} tokens, fewer than max_model_len={length}. {fix}, or lower max_model_len."
        )
    logger.warning(
        "The context is %d tokens, not the model's %d: the KV cache holds no more. %s.", longest, length, fix
    )
    return longest


def _count_rows(config: EngineConfig, storage: Storage, capacity: Capacity, cache_bytes: int) -> int:
    """States yield to a context or a number of blocks that was asked for."""
    share = _MAX_STATE_SHARE if config.max_num_seqs else _DEFAULT_STATE_SHARE
    num_kept_blocks = capacity.num_blocks or capacity.count_blocks(config.max_model_len or 0)
    state_bytes = min(int(cache_bytes * share), cache_bytes - num_kept_blocks * storage.block_bytes)
    return max(min(capacity.num_rows, state_bytes // storage.row_bytes), 1)
