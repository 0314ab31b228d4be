"""Cuts a step's attention into pieces of similar cost, one per program and KV head.

The pieces reach the kernels as data, so that one CUDA graph serves any mix of lengths. A piece is six integers:
row, first token in the batch, token count (0 pads the list), first query, split, number of splits.
A query is a pair of a token and one of the heads that share a KV head, numbered token * group + head.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

PIECE_WIDTH = 6
MAX_SPLITS = 64
_MIN_SPLIT_TOKENS = 64


@dataclass(frozen=True)
class AttentionWork:
    group: int  # query heads per KV head
    tile_queries: int  # of a prefill piece
    num_shares: int  # decoding is cut about this finely, to fill the card

    def max_decode(self, num_items: int) -> int:
        return min(num_items + self.num_shares, num_items * MAX_SPLITS)

    def max_merge(self, num_items: int) -> int:
        return min(num_items, self.num_shares)

    def max_prefill(self, num_items: int, num_tokens: int) -> int:
        return num_tokens * self.group // self.tile_queries + min(num_items, num_tokens // 2)

    def decode(self, rows: Ints, firsts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """Return the pieces of one-token items, and the index of the first piece of each item that is split.

        `lengths` only balance the load: the kernel reads the true ones on the device.
        """
        share = max(_MIN_SPLIT_TOKENS, -(-int(lengths.sum()) // self.num_shares))
        order = np.argsort(-lengths)  # long pieces first, so that short ones fill the end
        splits = np.minimum(-(-lengths[order] // share), MAX_SPLITS)
        items, split, starts = _expand(order, splits)
        pieces = np.zeros((len(items), PIECE_WIDTH), np.int32)
        pieces[:, 0], pieces[:, 1], pieces[:, 2] = rows[items], firsts[items], 1
        pieces[:, 4], pieces[:, 5] = split, np.repeat(splits, splits)
        return pieces, starts[splits > 1]

    def prefill(self, rows: Ints, firsts: Ints, counts: Ints, starts: Ints) -> Ints:
        """Return the pieces of longer items: tiles of queries, each against all the keys before it."""
        items, tile, _ = _expand(np.arange(len(rows)), -(-counts * self.group // self.tile_queries))
        pieces = np.zeros((len(items), PIECE_WIDTH), np.int32)
        pieces[:, 0], pieces[:, 1], pieces[:, 2] = rows[items], firsts[items], counts[items]
        pieces[:, 3], pieces[:, 5] = tile * self.tile_queries, 1
        return pieces[np.argsort(-(starts[items] + pieces[:, 3] // self.group))]


def _expand(items: NDArray[np.intp], repeats: Ints) -> tuple[NDArray[np.intp], Ints, Ints]:
    """Return each item `repeats` times, the index of each copy within its item, and where each item starts."""
    starts = np.cumsum(repeats, dtype=np.int32) - repeats
    copies = np.repeat(items, repeats)
    return copies, np.arange(len(copies), dtype=np.int32) - np.repeat(starts, repeats), starts
