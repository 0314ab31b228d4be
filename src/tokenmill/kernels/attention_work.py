"""Cuts a step's attention into pieces of similar cost, one per program and KV head.

The pieces reach the kernels as data, so that one CUDA graph serves any mix of lengths.
A query is a pair of a token and one of the heads that share a KV head, numbered token * group + head.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

# A piece is these nine integers.
ROW = 0
FIRST_TOKEN = 1  # of its item, in the batch; for a shared prefix, in the list of sharers
NUM_TOKENS = 2  # of its item; 0 pads the list
FIRST_QUERY = 3
SPLIT = 4  # which part of the keys it takes
NUM_SPLITS = 5
PREFIX_LENGTH = 6  # of what its row shares with others
FIRST_PREFIX_PART = 7  # of its token's results for that prefix
NUM_PREFIX_PARTS = 8
PIECE_WIDTH = 9

# A piece over expanded keys takes a stretch of its item's keys. It has these in place of ROW and the last three.
FIRST_KEY = 0  # of the stretch, among those of its round
NUM_KEYS = 6
FIRST_POSITION = 7  # of the item's first token, counted from the stretch's first key
RESUMES = 8  # 1 if an earlier round has left a result for its tokens

PREFILL_QUERIES = 128  # in a piece of a long item
MAX_SPLITS = 64
MIN_SHARERS = 4
_MAX_PREFIX_SPLITS = 32
MIN_SPLIT_TOKENS = 64
_STRETCHES = np.linspace(1, 1.5, 6)[:, None]


class SharedPrefix(NamedTuple):
    items: NDArray[np.intp]
    length: int


Sharing = list[SharedPrefix]


class Items(NamedTuple):
    """A step's items, as columns."""

    rows: Ints
    firsts: Ints  # tokens, in the batch
    counts: Ints
    starts: Ints  # positions. They only balance the load: the kernels read the true ones on the device

    @classmethod
    def of(cls, rows: list[int], counts: list[int], starts: list[int]) -> "Items":
        sizes = np.array(counts, np.int32)
        firsts = np.cumsum(sizes, dtype=np.int32) - sizes
        return cls(np.array(rows, np.int32), firsts, sizes, np.array(starts, np.int32))

    def where(self, mask: NDArray[np.bool_]) -> "Items":
        return Items(self.rows[mask], self.firsts[mask], self.counts[mask], self.starts[mask])


class SharedWork(NamedTuple):
    pieces: Ints  # each reads a prefix once, for many tokens
    sharers: Ints  # those tokens
    prefixes: Ints  # for each item, the integers of its pieces from PREFIX_LENGTH on


@dataclass(frozen=True)
class AttentionWork:
    group: int  # query heads per KV head
    tile_queries: int  # of a piece of a shared prefix
    num_shares: int  # decoding is cut about this finely, to fill the card
    max_short: int = 1  # items of up to this many tokens, such as a token and its drafts, count as decoding
    piece_tokens: int = 1  # and a piece takes a run of this many of them
    latent_heads: int = 0  # if attention is latent, and may be expanded
    max_splits: int = MAX_SPLITS

    def max_decode(self, num_items: int, num_tokens: int) -> int:
        num_runs = self._max_runs(num_items, num_tokens)
        return min(num_runs + self.num_shares, num_runs * self.max_splits)

    def max_merge(self, num_items: int, num_tokens: int, shares: bool = False) -> int:
        return min(self._max_runs(num_items, num_tokens), num_tokens if shares else self.num_shares)

    def max_prefill(self, num_items: int, num_tokens: int) -> int:
        return num_tokens * self.group // PREFILL_QUERIES + min(num_items, num_tokens // 2)

    def max_shared(self, num_items: int) -> int:
        return max(num_items // self._sharers_per_tile + num_items // MIN_SHARERS, self.num_shares)

    def shared(self, items: Items, sharing: Sharing) -> SharedWork:
        tiles = []
        by_item = np.zeros((len(items.rows), PIECE_WIDTH), np.int32)
        num_sharers = 0
        for prefix in sharing:
            by_item[prefix.items, PREFIX_LENGTH] = prefix.length
            for first in range(0, len(prefix.items), self._sharers_per_tile):
                num_tokens = min(self._sharers_per_tile, len(prefix.items) - first)
                tiles.append((items.rows[prefix.items[0]], num_sharers + first, num_tokens, prefix.length))
            num_sharers += len(prefix.items)

        splits_that_fill_the_card = self.num_shares // len(tiles)
        splits_that_fit = max_shared_parts(len(items.rows)) // num_sharers
        num_splits = max(min(splits_that_fill_the_card, splits_that_fit, _MAX_PREFIX_SPLITS, self.max_splits), 1)
        sharers = np.concatenate([prefix.items for prefix in sharing])
        by_item[sharers, FIRST_PREFIX_PART] = np.arange(num_sharers) * num_splits
        by_item[sharers, NUM_PREFIX_PARTS] = num_splits
        pieces = np.zeros((len(tiles), num_splits, PIECE_WIDTH), np.int32)
        pieces[..., [ROW, FIRST_TOKEN, NUM_TOKENS, PREFIX_LENGTH]] = np.array(tiles)[:, None]
        pieces[..., SPLIT] = range(num_splits)
        pieces[..., NUM_SPLITS] = num_splits
        return SharedWork(pieces.reshape(-1, PIECE_WIDTH), items.firsts[sharers], by_item[:, PREFIX_LENGTH:])

    def decode(self, items: Items, prefixes: Ints | None = None) -> tuple[Ints, Ints]:
        """Return the pieces of short items, and the index of the first piece of each run that needs merging."""
        runs = _whole_pieces(items)
        starts = items.starts
        if prefixes is not None:
            runs[:, PREFIX_LENGTH:] = prefixes
        if self.max_short > self.piece_tokens:
            copies = repeat(np.arange(len(runs)), ceil_div(items.counts, self.piece_tokens))
            runs = runs[copies.sources]
            runs[:, FIRST_QUERY] = copies.places * self.piece_tokens * self.group
            starts = starts[copies.sources]

        num_keys = starts + 1 - runs[:, PREFIX_LENGTH]
        runs[:, NUM_SPLITS] = self._count_splits(num_keys)
        order = np.argsort(-num_keys)  # long pieces first, so that short ones fill the end
        num_splits = runs[order, NUM_SPLITS]
        copies = repeat(order, num_splits)
        pieces = runs[copies.sources]
        pieces[:, SPLIT] = copies.places
        needs_merging = (num_splits > 1) | (runs[order, PREFIX_LENGTH] > 0)
        return pieces, copies.firsts[needs_merging]

    def prefill(self, items: Items) -> Ints:
        """Return the pieces of longer items: tiles of queries, each against all the keys before it."""
        num_queries = items.counts * self.group
        pieces = tile_by_queries(_whole_pieces(items), num_queries)
        starts = np.repeat(items.starts, ceil_div(num_queries, PREFILL_QUERIES))
        positions = starts + pieces[:, FIRST_QUERY] // self.group
        return pieces[np.argsort(-positions)]

    def _count_splits(self, num_keys: Ints) -> Ints:
        """Pieces may be up to half longer than an even share, if the card can then run them all at once."""
        even_share = max(MIN_SPLIT_TOKENS, math.ceil(int(num_keys.sum()) / self.num_shares))
        candidates = np.ceil(num_keys / (even_share * _STRETCHES)).astype(np.int32)
        first_that_fits = np.argmax(candidates.sum(1) <= self.num_shares)  # or the first, if none does
        return np.minimum(candidates[first_that_fits], self.max_splits)

    @property
    def _sharers_per_tile(self) -> int:
        return max(self.tile_queries // self.group, 1)

    def _max_runs(self, num_items: int, num_tokens: int) -> int:
        return min(num_items * math.ceil(self.max_short / self.piece_tokens), num_tokens)


def max_shared_parts(num_items: int) -> int:
    return max(4 * num_items, 512)


def tile_by_queries(whole: Ints, num_queries: Ints) -> Ints:
    copies = repeat(np.arange(len(whole)), ceil_div(num_queries, PREFILL_QUERIES))
    pieces = whole[copies.sources]
    pieces[:, FIRST_QUERY] = copies.places * PREFILL_QUERIES
    return pieces


def _whole_pieces(items: Items) -> Ints:
    pieces = np.zeros((len(items.rows), PIECE_WIDTH), np.int32)
    pieces[:, ROW] = items.rows
    pieces[:, FIRST_TOKEN] = items.firsts
    pieces[:, NUM_TOKENS] = items.counts
    pieces[:, NUM_SPLITS] = 1
    return pieces


class Copies(NamedTuple):
    sources: NDArray[np.intp]  # what each is a copy of
    places: Ints  # its number among the copies of that source
    firsts: Ints  # where each source's copies start


def repeat(sources: NDArray[np.intp], repeats: Ints) -> Copies:
    firsts = np.cumsum(repeats, dtype=np.int32) - repeats
    copies = np.repeat(sources, repeats)
    return Copies(copies, np.arange(len(copies), dtype=np.int32) - np.repeat(firsts, repeats), firsts)


def ceil_div(numbers: Ints, divisor: int) -> Ints:
    return (numbers + (divisor - 1)) // divisor
