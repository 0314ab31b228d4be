"""The KV cache's blocks, and the prefix cache that lets requests share them."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Lends blocks to requests. A published block keeps its contents after its last user leaves, until evicted."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_users: dict[int, int] = {}
        self._num_touched = 0  # blocks from here on were never lent; on a CPU they take no memory yet
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.evicted: list[tuple[int, bytes]] = []  # with their hashes, until the caller clears it
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._num_users)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the cached blocks of the longest run at the start of `hashes`."""
        blocks = []
        for block_hash in hashes:
            block = self._block_by_hash.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def can_take(self, cached: list[int], num_new: int) -> bool:
        return num_new + sum(block in self._evictable for block in cached) <= self.num_free

    def take(self, cached: list[int], num_new: int) -> list[int]:
        """Lend the `cached` blocks, followed by `num_new` empty ones."""
        assert self.can_take(cached, num_new)
        for block in cached:
            self._evictable.pop(block, None)
            self._num_users[block] = self._num_users.get(block, 0) + 1
        return cached + [self._take_empty() for _ in range(num_new)]

    def release(self, blocks: list[int]) -> None:
        # Last block first: a prefix is of use without its continuation, but not the other way round.
        for block in reversed(blocks):
            self._num_users[block] -= 1
            if self._num_users[block] == 0:
                del self._num_users[block]
                if block in self._hash_by_block:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full block to later requests, unless one with the same contents is on offer."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def forget(self, blocks: Iterable[int]) -> None:
        """Stop offering these blocks. Those who hold one keep it."""
        for block in blocks:
            if block in self._hash_by_block:
                block_hash = self._hash_by_block.pop(block)
                del self._block_by_hash[block_hash]
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)

    def forget_all(self) -> None:
        self.forget(list(self._hash_by_block))

    def _take_empty(self) -> int:
        if not self._empty:
            if self._num_touched < self.num_blocks:
                self._empty.append(self._num_touched)
                self._num_touched += 1
            else:
                oldest = next(iter(self._evictable))
                self.evicted.append((oldest, self._hash_by_block[oldest]))
                self.forget([oldest])
        block = self._empty.pop()
        self._num_users[block] = 1
        return block
