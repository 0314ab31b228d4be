"""Gives requests their blocks, and finds the prefixes that they need not compute again."""

import math
from typing import NamedTuple

from tokenmill.core.config import Capacity
from tokenmill.core.step import NO_BLOCK, SNAPSHOT, Place, Step
from tokenmill.engine.cache.host import BlocksByKey, HostBlocks
from tokenmill.engine.cache.keys import group_of, key_of, keys_of
from tokenmill.engine.cache.moves import Moves
from tokenmill.engine.cache.pool import BlockPool
from tokenmill.engine.cache.search import PrefixSearch
from tokenmill.engine.cache.snapshots import Snapshots
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import Request

_MAX_AWAITED_BLOCKS = 16  # a step waits for this many to arrive, which takes under a millisecond


class Match(NamedTuple):
    """What a waiting request would find in the cache. Lengths are in blocks."""

    hashes: list[bytes]  # of all blocks that it may skip
    length: int  # of the hit
    attention_length: int  # how far keys and values alone reach
    keys: list[bytes]  # of all that the hit needs
    on_device: dict[bytes, int]  # the blocks of those that are not on the host


class KvCache:
    def __init__(self, capacity: Capacity, pool: BlockPool) -> None:
        self.pool = pool
        self.moves = Moves(capacity.block_size)
        self.host = HostBlocks(capacity.num_host_blocks, self.moves)
        self.snapshots = Snapshots(capacity, self.pool) if capacity.num_snapshot_blocks else None
        is_cached = self._is_cached if capacity.num_host_blocks else self.pool.keys.__contains__
        self._search = PrefixSearch(capacity, is_cached)
        self._capacity = capacity
        self._block_size = capacity.block_size
        self._groups = range(len(capacity.windows))
        self._held: list[int] = []  # until the plan ends: snapshots that its step reads, and blocks that it loads

    def match(self, request: Request) -> Match | None:
        """Return None if there is no room for all the request's tokens."""
        capacity = self._capacity
        num_blocks = capacity.count_blocks(len(request.token_ids))
        has_room_for_snapshot = num_blocks + capacity.num_snapshot_blocks <= capacity.num_blocks
        may_skip = capacity.splits_prompts and has_room_for_snapshot
        num_skippable = request.num_skippable() // self._block_size if may_skip else 0
        hashes = request.block_hashes(num_skippable, self._block_size)[:num_skippable]
        attention_length = self._search.longest_attention_hit(hashes)
        length = self._search.longest_hit(hashes, attention_length)
        keys = self._search.keys(hashes, length)
        on_device = self.pool.find(keys)
        if has_room_for_snapshot:  # for the one that it starts from, or else for the one that it will save
            num_blocks += capacity.num_snapshot_blocks
        if not self.pool.can_take(on_device.values(), num_blocks - self.pool.count(on_device.values())):
            return None
        return Match(hashes, length, attention_length, keys, on_device)

    def keys_for_peers(self, request: Request, match: Match) -> list[bytes]:
        """Return the keys of the hit that a peer would have left by computing this prompt, if that is longer."""
        length = len(match.hashes)
        if self.snapshots:
            length = self.snapshots.near_end(request) // self._block_size
        return self._search.keys(match.hashes, length) if match.length < length <= len(match.hashes) else []

    def count_blocks(self, keys: list[bytes]) -> int:
        """Of the keys of a hit, only the first can be a snapshot's."""
        return len(keys) - 1 + self._size_of(keys[0]) if keys else 0

    def take_blocks(self, keys: list[bytes]) -> dict[bytes, int]:
        """Hold empty blocks for some of the keys of a hit."""
        blocks = [self.pool.take(self._size_of(keys[0])), *self.pool.take_many(len(keys) - 1)] if keys else []
        return dict(zip(keys, blocks, strict=True))

    def places_of(self, keys: list[bytes], blocks: dict[bytes, int]) -> list[Place]:
        return [Place(group_of(key), self.pool.blocks_of(blocks[key])) for key in keys]

    def is_prefetching(self, request: Request) -> bool:
        """Whether its hit is known to be on its way still, which spares looking it up in every step."""
        return request.awaited_move > self.moves.finished_id

    def prefetch(self, request: Request, match: Match) -> bool:
        """Return whether a step would have to wait long for this hit to arrive. If so, see that it is on its way."""
        absent = [key for key in match.keys if key not in match.on_device]
        arriving = self.moves.find_arriving(self.pool.expand(match.on_device.values()))
        if self.count_blocks(absent) + sum(arriving.values()) <= _MAX_AWAITED_BLOCKS:
            return False
        request.awaited_move = max(arriving, default=0)
        if absent:
            self._held += reversed(self._gather(request, match).values())
        return True

    def take(self, request: Request, match: Match) -> tuple[int, ...]:
        """Give a request its blocks, and have the step fill those from the host. Return those of its snapshot."""
        cached = self._gather(request, match)
        request.num_scheduled = match.length * self._block_size
        request.num_published = match.length
        request.may_publish = self._capacity.splits_prompts
        request.num_trimmed = [self._search.first_needed(group, request.num_scheduled) for group in self._groups]
        length = len(request.token_ids)
        if any(self._capacity.windows):  # it grows chunk by chunk, and gives back what leaves the window
            length = min(length, request.num_scheduled + self._capacity.max_step_tokens)
        request.blocks = []
        for group, first in enumerate(request.num_trimmed):
            table = [NO_BLOCK] * first
            table += [cached[key] for key in keys_of(match.hashes[first : match.length], group)]
            table += self.pool.take_many(math.ceil(length / self._block_size) - match.length)
            request.blocks.append(table)
        if not self.snapshots or not match.length:
            return ()
        snapshot = cached[key_of(match.hashes[match.length - 1], SNAPSHOT)]
        self._held.append(snapshot)
        return self.pool.blocks_of(snapshot)

    def holds(self, request: Request, length: int) -> bool:
        return length <= len(request.blocks[0]) * self._block_size

    def could_hold(self, request: Request, length: int) -> bool:
        """Whether free blocks would do, so that nobody need be preempted."""
        return length <= (len(request.blocks[0]) + self.pool.num_free // len(self._groups)) * self._block_size

    def trim(self, request: Request) -> None:
        """Give back the blocks that have left their windows. They stay on offer."""
        lowest_length = request.num_scheduled - request.num_drawing  # drafts in flight may all fail
        for group, table in enumerate(request.blocks):
            first = request.num_trimmed[group]
            end = self._search.first_needed(group, lowest_length)
            if first < end:
                self.pool.release(table[first:end])
                table[first:end] = [NO_BLOCK] * (end - first)
                request.num_trimmed[group] = end

    def grow(self, request: Request, length: int, step: Step) -> None:
        for group, table in enumerate(request.blocks):
            for index in range(len(table), math.ceil(length / self._block_size)):
                block = self.pool.take()
                table.append(block)
                step.new_blocks.append((request.row, group, index, block))

    def publish(self, request: Request) -> None:
        """Offer the blocks that planned steps fill to other requests."""
        if request.num_scheduled < (request.num_published + 1) * self._block_size or not request.may_publish:
            return
        num_full = min(request.num_scheduled, len(request.token_ids)) // self._block_size
        hashes = request.block_hashes(num_full, self._block_size)
        for group, table in enumerate(request.blocks):
            for index in range(max(request.num_published, request.num_trimmed[group]), num_full):
                self.pool.publish(table[index], key_of(hashes[index], group))
        request.num_published = num_full

    def release(self, request: Request) -> None:
        if self.snapshots:
            self.snapshots.stop(request)
        # Last blocks first: a prefix is of use without its continuation, but not the other way round.
        by_index = reversed(list(zip(*request.blocks, strict=True)))
        self.pool.release(block for blocks in by_index for block in blocks if block != NO_BLOCK)
        request.blocks = []
        request.num_scheduled = 0

    def end_plan(self, plan: Plan) -> None:
        """Have the step save its snapshots, and move blocks to and from the host."""
        if self.snapshots:
            self.snapshots.save(plan.step)
        self.pool.release(self._held)
        self._held.clear()
        if self.host.num_pages:
            self.host.end_plan(plan.step, self.pool.evicted, self._to_save_ahead())
        self.pool.evicted.clear()
        self.moves.order(plan.step)

    def forget(self, request: Request) -> None:
        """Stop offering anything along this request's tokens."""
        num_full = len(request.token_ids) // self._block_size
        hashes = request.block_hashes(num_full, self._block_size)[:num_full]
        self.pool.forget(key_of(block_hash, group) for block_hash in hashes for group in (*self._groups, SNAPSHOT))
        request.may_publish = False

    def forget_all(self, running: list[Request]) -> None:
        if self.snapshots:
            self.snapshots.forget_all()
        self.pool.forget_all()
        self.host.forget_all()
        for request in running:  # whatever they compute from now on rests on what was just forgotten
            request.may_publish = False

    def _is_cached(self, key: bytes) -> bool:
        return key in self.pool.keys or key in self.host.keys

    def _size_of(self, key: bytes) -> int:
        return self._capacity.num_snapshot_blocks if group_of(key) == SNAPSHOT else 1

    def _to_save_ahead(self) -> BlocksByKey:
        """Once the pool is full, keep two steps' worth of blocks saved, so that no step waits to overwrite them."""
        if not self.pool.evicted:
            return {}
        two_steps = 2 * len(self._groups) * self._capacity.max_step_tokens // self._block_size
        return self.pool.next_to_go(min(two_steps, self.host.num_pages // 4), but=self.host.keys)

    def _gather(self, request: Request, match: Match) -> dict[bytes, int]:
        """Hold a block on the device for each key of the hit."""
        self.pool.share(match.on_device.values())
        absent = [key for key in match.keys if key not in match.on_device]
        loaded = self.take_blocks(absent)
        for key, block in loaded.items():
            self.pool.publish(block, key)
        self.host.load(absent, self.pool.expand(loaded.values()))
        request.keys_from_host += absent
        return match.on_device | loaded
