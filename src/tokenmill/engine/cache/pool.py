"""The cache's blocks, and the prefix cache that lets requests share them."""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Container, Iterable


class BlockPool:
    """Lends blocks to requests. A published block keeps its contents after its last user leaves, until evicted.

    A snapshot fills several blocks. Its first stands for them all, so they are lent and evicted together.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_free = num_blocks
        self._num_users: dict[int, int] = {}
        self._num_touched = 0  # blocks from here on were never lent; on a CPU they take no memory yet
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._followers: dict[int, list[int]] = {}  # the other blocks of each snapshot
        self.evicted: dict[bytes, tuple[int, ...]] = {}  # by key, until the caller clears it
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        self.keys = self._block_by_key.keys()

    def find(self, keys: Iterable[bytes]) -> dict[bytes, int]:
        """Return the block of each key that is cached."""
        return {key: self._block_by_key[key] for key in keys if key in self._block_by_key}

    def blocks_of(self, first: int) -> tuple[int, ...]:
        return (first, *self._followers.get(first, ()))

    def expand(self, firsts: Iterable[int]) -> list[int]:
        """Return these blocks, each followed by those that it stands for."""
        return [block for first in firsts for block in self.blocks_of(first)] if self._followers else list(firsts)

    def count(self, blocks: Collection[int]) -> int:
        """Count these blocks, and those that they stand for."""
        snapshots = filter(self._followers.__contains__, blocks)
        return len(blocks) + sum(len(self._followers[first]) for first in snapshots)

    def can_take(self, cached: Iterable[int], num_new: int) -> bool:
        return num_new + self.count(self._evictable.keys() & cached) <= self.num_free

    def share(self, cached: Iterable[int]) -> None:
        """Lend cached blocks. Do so before `take`, which could evict them."""
        for block in cached:
            if block in self._evictable:
                del self._evictable[block]
                self.num_free -= 1 + len(self._followers.get(block, ()))
            self._num_users[block] = self._num_users.get(block, 0) + 1

    def take(self, size: int = 1) -> int:
        """Lend an empty block, or as many as a snapshot needs. Return the first."""
        first, *followers = self._pop_empty(size)
        if followers:
            self._followers[first] = followers
        self._num_users[first] = 1
        return first

    def take_many(self, count: int) -> list[int]:
        blocks = self._pop_empty(count)
        self._num_users.update(dict.fromkeys(blocks, 1))
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        """They will be evicted in this order."""
        for block in blocks:
            self._num_users[block] -= 1
            if self._num_users[block] == 0:
                del self._num_users[block]
                self.num_free += 1 + len(self._followers.get(block, ()))
                if block in self._key_by_block:
                    self._evictable[block] = None
                else:
                    self._empty_out(block)

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block to later requests, unless one with the same contents is on offer and in use."""
        if self._block_by_key.get(key) in self._evictable:  # it would be evicted before the blocks around it
            self.forget([key])
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def next_to_go(self, count: int, but: Container[bytes]) -> dict[bytes, tuple[int, ...]]:
        """Return the blocks that will be evicted first, by key."""
        keys = map(self._key_by_block.__getitem__, itertools.islice(self._evictable, count))
        return {key: self.blocks_of(self._block_by_key[key]) for key in keys if key not in but}

    def renew(self, key: bytes) -> None:
        """Count what is cached under this key as just used."""
        block = self._block_by_key.get(key)
        if block is not None and block in self._evictable:
            self._evictable.move_to_end(block)

    def forget(self, keys: Iterable[bytes]) -> None:
        """Stop offering what is cached under these keys. Those who hold it keep it."""
        for key, block in self.find(keys).items():
            del self._block_by_key[key]
            del self._key_by_block[block]
            if block in self._evictable:
                del self._evictable[block]
                self._empty_out(block)

    def forget_all(self) -> None:
        self.forget(self._block_by_key)

    def _empty_out(self, block: int) -> None:
        self._empty.append(block)
        self._empty += self._followers.pop(block, ())

    def _pop_empty(self, count: int) -> list[int]:
        """Blocks that were emptied go first, then those that were never lent, and then evicted ones."""
        assert count <= self.num_free
        self.num_free -= count
        if len(self._empty) < count:
            end = min(self._num_touched + count - len(self._empty), self.num_blocks)
            self._empty += range(self._num_touched, end)
            self._num_touched = end
            self._evict_for(count)
        first = len(self._empty) - count
        blocks = self._empty[first:]
        del self._empty[first:]
        return blocks

    def _evict_for(self, count: int) -> list[bytes]:
        """Evict until this many blocks are empty, and return the keys that went."""
        keys = []
        while len(self._empty) < count:
            first, _ = self._evictable.popitem(last=False)
            key = self._key_by_block.pop(first)
            del self._block_by_key[key]
            self.evicted[key] = first, *self._followers.pop(first, ())
            self._empty += self.evicted[key]
            keys.append(key)
        return keys
