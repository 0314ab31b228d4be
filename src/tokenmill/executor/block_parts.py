"""Joins the ranks' parts of cache blocks, and splits them again. A whole block is the same under any parallel sizes."""

import numpy as np

from tokenmill.core.config import BlockLayout


class BlockParts:
    def __init__(self, layouts: list[BlockLayout], num_per_stage: int) -> None:
        self._layouts = layouts  # by rank
        stage_layers = [layout.num_layers for layout in layouts[::num_per_stage]]
        last = layouts[-1]
        self.whole = BlockLayout(
            num_layers=sum(stage_layers),
            end_head=last.end_head,
            head_bytes=last.head_bytes,
            drafter_bytes=last.drafter_bytes,
        )
        self._shape = (self.whole.num_layers, self.whole.end_head, self.whole.head_bytes)
        self._places = []  # each rank's layers and heads
        for rank, layout in enumerate(layouts):
            first_layer = sum(stage_layers[: rank // num_per_stage])
            layers = slice(first_layer, first_layer + layout.num_layers)
            self._places.append((layers, slice(layout.first_head, layout.end_head)))

    def join(self, parts: tuple[bytes, ...]) -> bytes:  # one per rank
        block = np.empty(self._shape, np.uint8)
        for part, layout, place in zip(parts, self._layouts, self._places, strict=True):
            block[place] = np.frombuffer(part, np.uint8, layout.model_bytes).reshape(block[place].shape)
        drafters_part = parts[-1][self._layouts[-1].model_bytes :]
        return block.tobytes() + drafters_part

    def part(self, block: bytes, rank: int) -> bytes:
        model_bytes = self.whole.model_bytes
        layers = np.frombuffer(block, np.uint8, model_bytes).reshape(self._shape)
        drafters_part = block[model_bytes : model_bytes + self._layouts[rank].drafter_bytes]
        return layers[self._places[rank]].tobytes() + drafters_part
