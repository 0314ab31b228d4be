"""Describes the prefix cache's changes as events, from which a router can keep a copy of what it holds."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tokenmill.core.cache_events import DEVICE, AllBlocksCleared, BlockHash, BlockRemoved, BlockStored
from tokenmill.core.config import CacheEvents, Capacity
from tokenmill.core.notes import Notes
from tokenmill.engine.cache.keys import group_of, hash_of, keys_of
from tokenmill.engine.cache.pool import BlockPool
from tokenmill.engine.request import Request


class Announcer:
    """Only a request knows a block's tokens. So one from the host or a peer is announced when a request takes it."""

    def __init__(self, settings: CacheEvents, capacity: Capacity, pool: BlockPool, notes: Notes) -> None:
        self._has_integer_hashes = settings.has_integer_hashes
        self._block_size = capacity.block_size
        self._windows = capacity.windows
        self._pool = pool
        self._notes = notes
        self._announced: set[bytes] = set()  # keys

    def announce(self, request: Request, first: int, end: int) -> None:
        """Announce those of the request's blocks in this range that are cached, unless routers know of them."""
        hashes = request.block_hashes(end, self._block_size)
        for group in range(len(self._windows)):
            start = first
            for is_new, run in itertools.groupby(keys_of(hashes[first:end], group), self._is_new):
                keys = list(run)
                if is_new:
                    self._announced.update(keys)
                    self._notes.cache_events.append(self._describe(request, group, hashes, start, start + len(keys)))
                start += len(keys)

    def withdraw(self, keys: Iterable[bytes]) -> None:
        by_group: defaultdict[int, list[BlockHash]] = defaultdict(list)
        for key in keys:
            if key in self._announced:
                self._announced.remove(key)
                by_group[group_of(key)].append(self._public(hash_of(key)))
        self._notes.cache_events += [BlockRemoved(hashes, DEVICE, group) for group, hashes in by_group.items()]

    def withdraw_all(self) -> None:
        self._announced.clear()
        self._notes.cache_events.append(AllBlocksCleared())

    def _is_new(self, key: bytes) -> bool:
        return key not in self._announced and key in self._pool.keys

    def _describe(self, request: Request, group: int, hashes: list[bytes], first: int, end: int) -> BlockStored:
        token_ids = request.token_ids[first * self._block_size : end * self._block_size]
        if request.spec.embeds:  # as callers see them
            token_ids = [max(token_id, 0) for token_id in token_ids]
        lora_name, lora_id = request.spec.lora_label or (None, None)
        window = self._windows[group]
        return BlockStored(
            block_hashes=[self._public(block_hash) for block_hash in hashes[first:end]],
            parent_block_hash=self._public(hashes[first - 1]) if first else None,
            token_ids=token_ids,
            block_size=self._block_size,
            lora_id=lora_id,
            medium=DEVICE,
            lora_name=lora_name,
            extra_keys=[_extra_keys(request, index) or None for index in range(first, end)],
            group_idx=group,
            kv_cache_spec_kind="sliding_window" if window else "full_attention",
            kv_cache_spec_sliding_window=window,
        )

    def _public(self, block_hash: bytes) -> BlockHash:
        return int.from_bytes(block_hash[-8:]) if self._has_integer_hashes else block_hash


def _extra_keys(request: Request, index: int) -> list[Any]:
    spec = request.spec
    keys: list[Any] = [spec.lora_label[0]] if spec.lora_label else []
    if spec.cache_salt and index == 0:  # later blocks depend on it through their parents
        keys.append(spec.cache_salt.decode(errors="replace"))
    return keys + [digest for digest in spec.block_digests[index : index + 1] if digest]
