"""A step, with what the engine needs to settle it."""

import time
from dataclasses import dataclass, field

from tokenmill.core.step import Step
from tokenmill.engine.request import Request


@dataclass
class Plan:
    budget: int  # tokens that still fit
    prompt_budget: int | None = None  # of those, the ones that prompts may take, if that has a limit
    other_lanes_run: bool = False
    num_started_tokens: int = 0  # of the rows that it starts, cached ones included
    step: Step = field(default_factory=Step)
    requests: list[Request] = field(default_factory=list)  # behind each item
    held_back: list[Request] = field(default_factory=list)  # from the queue, for a snapshot that is about to be saved
    needed_images: dict[bytes, int] = field(default_factory=dict)  # the number of tokens, by digest
    made_at: float = field(default_factory=time.perf_counter)

    def spend(self, num_tokens: int) -> None:
        self.budget = max(self.budget - num_tokens, 0)

    def is_empty(self) -> bool:
        return not (self.requests or self.step.moves or self.step.holds_parcels)
