"""Blocks that the device has evicted, kept in host memory."""

import functools
import itertools
from collections import OrderedDict

from tokenmill.engine.plan import Plan


class HostBlocks:
    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._by_hash: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first

    def match(self, hashes: list[bytes]) -> list[bytes]:
        """Return the blocks of the longest run at the start of `hashes`."""
        found = list(itertools.takewhile(self._by_hash.__contains__, hashes))
        for block_hash in reversed(found):  # a prefix is of use without its continuation
            self._by_hash.move_to_end(block_hash)
        return [self._by_hash[block_hash] for block_hash in found]

    def save(self, evicted: list[tuple[int, bytes]], plan: Plan) -> None:
        """Have the step read these blocks before it overwrites them."""
        for block, block_hash in evicted[max(len(evicted) - self._num_blocks, 0) :]:
            if block_hash not in self._by_hash:
                plan.read_block(block, functools.partial(self._keep, self._by_hash, block_hash))

    def forget_all(self) -> None:
        self._by_hash = OrderedDict()  # blocks that are still being read go to the old one

    def _keep(self, store: OrderedDict[bytes, bytes], block_hash: bytes, data: bytes) -> None:
        store[block_hash] = data
        if len(store) > self._num_blocks:
            store.popitem(last=False)
