"""A step, with what the engine needs to settle it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenmill.core.step import Place, Step
from tokenmill.engine.request import Request


@dataclass
class Plan:
    budget: int  # tokens that still fit
    num_started_tokens: int = 0  # of the rows that it starts, cached ones included
    step: Step = field(default_factory=Step)
    requests: list[Request] = field(default_factory=list)  # behind each item
    readers: list[Callable[[bytes], None]] = field(default_factory=list)  # of each block that is read
    held_back: list[Request] = field(default_factory=list)  # from the queue, for a snapshot that is about to be saved
    needed_images: dict[bytes, int] = field(default_factory=dict)  # the number of tokens, by digest
    made_at: float = field(default_factory=time.perf_counter)

    def spend(self, num_tokens: int) -> None:
        self.budget = max(self.budget - num_tokens, 0)

    def read_block(self, place: Place, reader: Callable[[bytes], None]) -> None:
        self.step.read_blocks.append(place)
        self.readers.append(reader)

    def is_empty(self) -> bool:
        return not (self.requests or self.readers or self.step.write_blocks)
