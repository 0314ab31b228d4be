"""Copies cache blocks between the device and the host, as `BlockLayout` describes them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.step import Step
from tokenmill.worker.caches import Caches
from tokenmill.worker.transfer import download, upload

_PIECE_BYTES = 64 << 20  # bounds the device memory that a move takes


def move_blocks(step: Step, all_caches: list[Caches]) -> Callable[[], list[bytes]]:
    """Queue the step's reads and writes. Call the result for what was read, once the device has caught up."""
    if not step.read_blocks and not step.write_blocks:
        return list
    layers = [layer for caches in all_caches for layer in caches.by_block()]
    block_bytes = sum(caches.block_bytes for caches in all_caches)
    piece_blocks = max(_PIECE_BYTES // block_bytes, 1)
    pieces = [_read(layers, blocks) for blocks in _in_pieces(step.read_blocks, piece_blocks)]
    for blocks in _in_pieces(list(step.write_blocks), piece_blocks):
        _write(layers, blocks, [step.write_blocks[block] for block in blocks])
    return lambda: [block.tobytes() for piece in pieces for block in piece.numpy()]


def _in_pieces(blocks: list[int], size: int) -> list[list[int]]:
    return [blocks[first : first + size] for first in range(0, len(blocks), size)]


def _read(layers: list[Tensor], blocks: list[int]) -> Tensor:  # -> [len(blocks), block_bytes]
    index = upload(np.array(blocks), layers[0].device)
    return download(torch.cat([layer[index].flatten(1) for layer in layers], dim=1))


def _write(layers: list[Tensor], blocks: list[int], contents: list[bytes]) -> None:
    device = layers[0].device
    index = upload(np.array(blocks), device)
    data = upload(np.stack([np.frombuffer(content, np.uint8) for content in contents]), device)
    parts = data.split([layer[0].numel() for layer in layers], dim=1)
    for layer, part in zip(layers, parts, strict=True):
        layer[index] = part.unflatten(1, layer.shape[1:])
