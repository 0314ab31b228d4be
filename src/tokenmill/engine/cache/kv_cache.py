"""Gives requests their blocks, and finds the prefixes that they need not compute again."""

import math
from typing import NamedTuple

from tokenmill.core.config import Capacity
from tokenmill.core.step import Step
from tokenmill.engine.cache.host import HostBlocks
from tokenmill.engine.cache.pool import BlockPool
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import Request


class Match(NamedTuple):
    """What a waiting request would find in the cache, and what more it needs."""

    hashes: list[bytes]  # of all blocks that it may skip
    cached: list[int]  # the first of those, which are on the device
    num_new: int  # blocks for the rest of its tokens


class KvCache:
    def __init__(self, capacity: Capacity) -> None:
        self.pool = BlockPool(capacity.num_blocks)
        self.host = HostBlocks(capacity.num_host_blocks)
        self._block_size = capacity.block_size
        self._shares_prefixes = capacity.splits_prompts

    def match(self, request: Request) -> Match | None:
        """Return None if there is no room for all the request's tokens."""
        num_skippable = request.num_skippable() // self._block_size if self._shares_prefixes else 0
        hashes = request.block_hashes(num_skippable, self._block_size)[:num_skippable]
        cached = self.pool.match(hashes)
        num_new = math.ceil(len(request.token_ids) / self._block_size) - len(cached)
        if not self.pool.can_take(cached, num_new):
            return None
        return Match(hashes, cached, num_new)

    def take(self, request: Request, match: Match, from_host: list[bytes], step: Step) -> None:
        """Give a request its blocks. `step` fills those after the cached ones with `from_host`."""
        num_cached = len(match.cached)
        request.blocks = self.pool.take(match.cached, match.num_new)
        step.write_blocks.update(zip(request.blocks[num_cached:], from_host, strict=False))
        request.num_published = num_cached
        request.may_publish = True
        request.num_scheduled = (num_cached + len(from_host)) * self._block_size

    def holds(self, request: Request, length: int) -> bool:
        return length <= len(request.blocks) * self._block_size

    def could_hold(self, request: Request, length: int) -> bool:
        """Whether free blocks would do, so that nobody need be preempted."""
        return length <= (len(request.blocks) + self.pool.num_free) * self._block_size

    def grow(self, request: Request, step: Step) -> None:
        [block] = self.pool.take([], 1)
        step.new_blocks.append((request.row, len(request.blocks), block))
        request.blocks.append(block)

    def publish(self, request: Request) -> None:
        """Offer the blocks that planned steps fill to other requests."""
        if request.num_scheduled < (request.num_published + 1) * self._block_size or not request.may_publish:
            return
        num_full = min(request.num_scheduled, len(request.token_ids)) // self._block_size
        hashes = request.block_hashes(num_full, self._block_size)
        for index in range(request.num_published, num_full):
            self.pool.publish(request.blocks[index], hashes[index])
        request.num_published = num_full

    def release(self, request: Request) -> None:
        self.pool.release(request.blocks)
        request.blocks = []
        request.num_scheduled = 0

    def save_evicted(self, plan: Plan) -> None:
        """Have the step copy the blocks that were evicted for it to the host."""
        self.host.save(self.pool.evicted, plan)
        self.pool.evicted.clear()

    def forget_all(self, running: list[Request]) -> None:
        self.pool.forget_all()
        self.host.forget_all()
        for request in running:  # whatever they compute from now on rests on what was just forgotten
            request.may_publish = False
