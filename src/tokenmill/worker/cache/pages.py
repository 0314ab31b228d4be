"""The host tier's memory. A page holds one block as the arenas do, whatever group or snapshot it belongs to."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.transfer import PIECE_BYTES, in_words, upload
from tokenmill.worker.cache.pinning import pin
from tokenmill.worker.cache.storage import Storage


class _Piece(NamedTuple):
    blocks: Tensor  # on the device
    staged: Tensor  # their pages, on the device
    runs: list[tuple[Tensor, Tensor]]  # neighbouring pages on the host, with their part of `staged`


class HostPages:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._pages = torch.empty(0, 0, dtype=torch.uint8)

    def allocate(self, num_pages: int) -> None:
        self._pages = torch.empty(num_pages, self._storage.block_bytes, dtype=torch.uint8)
        pin(self._pages, self._storage.device, "swap_space")

    def save(self, blocks: list[int], pages: list[int]) -> Iterator[int]:
        """Like `load`, this yields the bytes of each piece once it is queued."""
        for piece in self._in_pieces(blocks, pages):
            for cells, staged in self._by_arena(piece.staged):
                staged.copy_(cells.index_select(1, piece.blocks))
            for on_host, staged in piece.runs:
                on_host.copy_(staged, non_blocking=True)
            yield piece.staged.nbytes

    def load(self, blocks: list[int], pages: list[int]) -> Iterator[int]:
        for piece in self._in_pieces(blocks, pages):
            for on_host, staged in piece.runs:
                staged.copy_(on_host, non_blocking=True)
            for cells, staged in self._by_arena(piece.staged):
                cells.index_copy_(1, piece.blocks, staged)
            yield piece.staged.nbytes

    def _in_pieces(self, blocks: list[int], pages: list[int]) -> Iterator[_Piece]:
        order = np.argsort(pages)
        sorted_pages = np.array(pages)[order]
        sorted_blocks = upload(np.array(blocks)[order], self._storage.device)
        size = min(max(PIECE_BYTES // self._storage.block_bytes, 1), len(pages))
        staged = sorted_blocks.new_empty(size, self._storage.block_bytes, dtype=torch.uint8)
        for first in range(0, len(pages), size):
            own = sorted_pages[first : first + size]
            bounds = [0, *np.flatnonzero(np.diff(own) != 1) + 1, len(own)]
            runs = [(self._pages[own[a] : own[b - 1] + 1], staged[a:b]) for a, b in itertools.pairwise(bounds)]
            yield _Piece(sorted_blocks[first : first + size], staged[: len(own)], runs)

    def _by_arena(self, staged: Tensor) -> Iterator[list[Tensor]]:
        """Yield each arena's cells and its part of the staged pages, both [num_slabs, blocks, words]."""
        arenas = [cache.arena for cache in self._storage.caches]
        for arena, part in zip(arenas, staged.split([arena.block_bytes for arena in arenas], dim=1), strict=True):
            cells = arena.cells()
            yield in_words(cells, part.unflatten(1, (len(cells), -1)).transpose(0, 1))
