"""What routers are told about the prefix cache. The names and the encoding are vLLM's wire format."""

from typing import Any, Final

from msgspec import Struct

BlockHash = int | bytes

DEVICE: Final = "GPU"  # the medium of the cache that steps read, on a CPU too


class BlockStored(Struct, tag=True, omit_defaults=True, gc=False):
    """Consecutive blocks of one group have entered the cache."""

    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str
    lora_name: str | None
    extra_keys: list[list[Any] | None]  # for each block, the texts and digests that it depends on beside its tokens
    group_idx: int
    kv_cache_spec_kind: str
    kv_cache_spec_sliding_window: int | None = None


class BlockRemoved(Struct, tag=True, gc=False):
    block_hashes: list[BlockHash]
    medium: str
    group_idx: int


class AllBlocksCleared(Struct, tag=True, gc=False):
    pass


CacheEvent = BlockStored | BlockRemoved | AllBlocksCleared


class EventBatch(Struct, array_like=True, gc=False):
    ts: float  # seconds since the epoch
    events: list[CacheEvent]
    data_parallel_rank: int
