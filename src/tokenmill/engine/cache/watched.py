"""A cache that notes its changes for operators. It is a subclass, so that a cache without them pays nothing."""

from collections.abc import Iterable

from tokenmill.core.config import Capacity, Watching
from tokenmill.core.notes import Notes
from tokenmill.engine.cache.announcer import Announcer
from tokenmill.engine.cache.kv_cache import KvCache, Match
from tokenmill.engine.cache.pool import BlockPool
from tokenmill.engine.cache.residency import Residency
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import Request


def make_cache(capacity: Capacity, watching: Watching, notes: Notes) -> KvCache:
    has_hits = capacity.splits_prompts
    if has_hits and (watching.cache_events or watching.residency_share):
        return WatchedCache(capacity, watching, notes)
    return KvCache(capacity, BlockPool(capacity.num_blocks))


class _WatchedPool(BlockPool):
    def __init__(self, num_blocks: int, residency: Residency) -> None:
        super().__init__(num_blocks)
        self._residency = residency
        self._forgotten: list[bytes] = []

    def publish(self, block: int, key: bytes) -> None:
        if key not in self.keys:
            self._residency.note_cached(key)
        super().publish(block, key)

    def release(self, blocks: Iterable[int]) -> None:
        blocks = list(blocks)
        self._residency.note_released(self._key_by_block[block] for block in blocks if block in self._key_by_block)
        super().release(blocks)

    def forget(self, keys: Iterable[bytes]) -> None:
        keys = list(keys)
        self._forgotten += keys
        super().forget(keys)

    def take_gone(self) -> list[bytes]:
        """Return the keys that have left since the last call. One that only moved to another block has not."""
        gone = [key for key in self._forgotten if key not in self.keys]
        self._forgotten.clear()
        return gone

    def _evict_for(self, count: int) -> list[bytes]:
        keys = super()._evict_for(count)
        self._forgotten += keys
        self._residency.note_evicted(keys)
        return keys


class WatchedCache(KvCache):
    pool: _WatchedPool

    def __init__(self, capacity: Capacity, watching: Watching, notes: Notes) -> None:
        self._residency = Residency(watching.residency_share, notes)
        super().__init__(capacity, _WatchedPool(capacity.num_blocks, self._residency))
        self._announcer = None
        if watching.cache_events:
            self._announcer = Announcer(watching.cache_events, capacity, self.pool, notes)

    def prefetch(self, request: Request, match: Match) -> bool:
        must_wait = super().prefetch(request, match)
        if must_wait and self._announcer and len(match.on_device) < len(match.keys):
            self._announcer.announce(request, 0, match.length)
        return must_wait

    def take(self, request: Request, match: Match) -> tuple[int, ...]:
        self._residency.note_hit(match.on_device)
        snapshot = super().take(request, match)
        if self._announcer:
            self._announcer.announce(request, 0, match.length)
        return snapshot

    def publish(self, request: Request) -> None:
        first = request.num_published
        super().publish(request)
        if self._announcer and request.num_published > first:
            self._announcer.announce(request, first, request.num_published)

    def end_plan(self, plan: Plan) -> None:
        super().end_plan(plan)
        self._note_gone()

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._note_gone()

    def forget_all(self, running: list[Request]) -> None:
        super().forget_all(running)
        if self._announcer:
            self._announcer.withdraw_all()
        self._note_gone()

    def _note_gone(self) -> None:
        gone = self.pool.take_gone()
        self._residency.forget(gone)
        if self._announcer:
            self._announcer.withdraw(gone)
