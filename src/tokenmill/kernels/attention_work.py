"""Cuts a step's attention into pieces of similar cost, one per program and KV head.

The pieces reach the kernels as data, so that one CUDA graph serves any mix of lengths. A piece is nine integers:
row, first token in the batch, token count (0 pads the list), first query, split, number of splits; and of a prefix that
it shares with other rows: the length, the first of its token's results for it, and their number.
A query is a pair of a token and one of the heads that share a KV head, numbered token * group + head.
In a piece for a shared prefix, tokens are counted in the list of sharers instead of in the batch.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

PIECE_WIDTH = 9
MAX_SPLITS = 64
_MIN_SPLIT_TOKENS = 64
MIN_SHARERS = 4
Sharing = list[tuple[NDArray[np.intp], int]]  # groups of items, each with the length of their common prefix


@dataclass(frozen=True)
class AttentionWork:
    group: int  # query heads per KV head
    tile_queries: int  # of a prefill piece
    num_shares: int  # decoding is cut about this finely, to fill the card
    max_short: int = 1  # items of up to this many tokens, such as a token and its drafts, count as decoding
    piece_tokens: int = 1  # and a piece takes this many of them

    def max_decode(self, num_items: int, num_tokens: int) -> int:
        num_runs = self._max_runs(num_items, num_tokens)
        return min(num_runs + self.num_shares, num_runs * MAX_SPLITS)

    def max_merge(self, num_items: int, num_tokens: int, shares: bool = False) -> int:
        return min(self._max_runs(num_items, num_tokens), num_tokens if shares else self.num_shares)

    def max_prefill(self, num_items: int, num_tokens: int) -> int:
        return num_tokens * self.group // self.tile_queries + min(num_items, num_tokens // 2)

    def max_shared(self, num_items: int) -> int:
        return max(num_items // self._sharers_per_tile + num_items // MIN_SHARERS, self.num_shares * 2 // 3)

    @property
    def _sharers_per_tile(self) -> int:
        return max(self.tile_queries // self.group, 1)

    def _max_runs(self, num_items: int, num_tokens: int) -> int:
        return min(num_items * -(-self.max_short // self.piece_tokens), num_tokens)

    def shared(self, rows: Ints, firsts: Ints, sharing: Sharing) -> tuple[Ints, Ints, Ints]:
        """Return pieces that read each prefix once for many tokens, those tokens, and each item's last 3 integers."""
        sharers, by_item = np.concatenate([items for items, _ in sharing]), np.zeros((len(rows), 3), np.int32)
        tiles, first, size = [], 0, self._sharers_per_tile
        for items, length in sharing:
            by_item[items, 0] = length
            tiles += [
                (rows[items[0]], first + n, min(size, len(items) - n), length) for n in range(0, len(items), size)
            ]
            first += len(items)
        num_splits = max(
            min(self.num_shares * 2 // 3 // len(tiles), max_shared_parts(len(rows)) // len(sharers), 32), 1
        )
        by_item[sharers, 1], by_item[sharers, 2] = np.arange(len(sharers)) * num_splits, num_splits
        pieces = np.zeros((len(tiles), num_splits, PIECE_WIDTH), np.int32)
        pieces[..., [0, 1, 2, 6]], pieces[..., 4], pieces[..., 5] = (
            np.array(tiles)[:, None],
            range(num_splits),
            num_splits,
        )
        return pieces.reshape(-1, PIECE_WIDTH), firsts[sharers], by_item

    def decode(
        self, rows: Ints, firsts: Ints, counts: Ints, starts: Ints, shared: Ints | None = None
    ) -> tuple[Ints, Ints]:
        """Return the pieces of short items, and the index of the first piece of each run that needs merging.

        `starts` only balance the load: the kernel reads the true ones on the device.
        """
        runs = np.zeros((len(rows), PIECE_WIDTH), np.int32)
        runs[:, 0], runs[:, 1], runs[:, 2] = rows, firsts, counts
        if shared is not None:
            runs[:, 6:] = shared
        if self.max_short > self.piece_tokens:
            items, run, _ = _expand(np.arange(len(rows)), -(-counts // self.piece_tokens))
            runs, starts = runs[items], starts[items]
            runs[:, 3] = run * self.piece_tokens * self.group
        lengths = starts + 1 - runs[:, 6]
        share = max(_MIN_SPLIT_TOKENS, -(-int(lengths.sum()) // self.num_shares))
        runs[:, 5] = np.minimum(-(-lengths // share), MAX_SPLITS)
        order = np.argsort(-lengths)  # long pieces first, so that short ones fill the end
        splits = runs[order, 5]
        copies, split, first_pieces = _expand(order, splits)
        pieces = runs[copies]
        pieces[:, 4] = split
        return pieces, first_pieces[(splits > 1) | (runs[order, 6] > 0)]

    def prefill(self, rows: Ints, firsts: Ints, counts: Ints, starts: Ints) -> Ints:
        """Return the pieces of longer items: tiles of queries, each against all the keys before it."""
        items, tile, _ = _expand(np.arange(len(rows)), -(-counts * self.group // self.tile_queries))
        pieces = np.zeros((len(items), PIECE_WIDTH), np.int32)
        pieces[:, 0], pieces[:, 1], pieces[:, 2] = rows[items], firsts[items], counts[items]
        pieces[:, 3], pieces[:, 5] = tile * self.tile_queries, 1
        return pieces[np.argsort(-(starts[items] + pieces[:, 3] // self.group))]


def max_shared_parts(num_items: int) -> int:
    return max(4 * num_items, 512)


def _expand(items: NDArray[np.intp], repeats: Ints) -> tuple[NDArray[np.intp], Ints, Ints]:
    """Return each item `repeats` times, the index of each copy within its item, and where each item starts."""
    starts = np.cumsum(repeats, dtype=np.int32) - repeats
    copies = np.repeat(items, repeats)
    return copies, np.arange(len(copies), dtype=np.int32) - np.repeat(starts, repeats), starts
