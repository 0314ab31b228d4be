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
    device, count = layers[0].device, max(_PIECE_BYTES // sum(caches.block_bytes for caches in all_caches), 1)
    read: list[Tensor] = []
    for first in range(0, len(step.read_blocks), count):
        blocks = upload(np.array(step.read_blocks[first : first + count]), device)
        read.append(download(torch.cat([layer[blocks].flatten(1) for layer in layers], dim=1)))
    written = list(step.write_blocks)
    for piece in (written[first : first + count] for first in range(0, len(written), count)):
        blocks = upload(np.array(piece), device)
        data = upload(np.stack([np.frombuffer(step.write_blocks[block], np.uint8) for block in piece]), device)
        for layer, part in zip(layers, data.split([layer[0].numel() for layer in layers], dim=1), strict=True):
            layer[blocks] = part.unflatten(1, layer.shape[1:])
    return lambda: [block.tobytes() for piece in read for block in piece.numpy()]
