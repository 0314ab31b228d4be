"""Joins the ranks' parts of cache blocks, and splits them again. A whole block is the same under any parallel sizes."""

import numpy as np

from tokenmill.core.config import BlockLayout


class BlockParts:
    def __init__(self, layouts: list[BlockLayout], num_per_stage: int) -> None:
        self._layouts, last = layouts, layouts[-1]
        stages = [layout.num_layers for layout in layouts[::num_per_stage]]
        self.whole = BlockLayout(sum(stages), 0, last.end_head, last.head_bytes, last.drafter_bytes)
        firsts = [sum(stages[: rank // num_per_stage]) for rank in range(len(layouts))]
        self._places = [
            (slice(first, first + own.num_layers), slice(own.first_head, own.end_head))
            for first, own in zip(firsts, layouts, strict=True)
        ]

    def join(self, parts: tuple[bytes, ...]) -> bytes:  # one per rank
        block = np.empty((self.whole.num_layers, self.whole.end_head, self.whole.head_bytes), np.uint8)
        for part, own, place in zip(parts, self._layouts, self._places, strict=True):
            block[place] = np.frombuffer(part, np.uint8, own.model_bytes).reshape(block[place].shape)
        return block.tobytes() + parts[-1][self._layouts[-1].model_bytes :]

    def part(self, block: bytes, rank: int) -> bytes:
        whole = self.whole
        layers = np.frombuffer(block, np.uint8, whole.model_bytes).reshape(whole.num_layers, whole.end_head, -1)
        return layers[self._places[rank]].tobytes() + block[whole.model_bytes :][: self._layouts[rank].drafter_bytes]
