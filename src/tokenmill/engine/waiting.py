"""The requests that wait for a row, in the order in which they may have one."""

import heapq

from tokenmill.core.step import Step
from tokenmill.engine.lora_slots import LoraSlots
from tokenmill.engine.request import Request


class WaitingQueue:
    """Nothing overtakes the first request, so nothing starves. The exception is one whose adapter has no slot.

    Such a request is set aside. Those that had arrived by then may pass it, and later ones may not: they could keep
    the slots busy for ever.
    """

    def __init__(self, num_lora_slots: int) -> None:
        self._heap: list[Request] = []  # finished requests are dropped when they come to the top
        self._num_lora_slots = num_lora_slots
        self._lora_slots = LoraSlots(num_lora_slots)
        self._set_aside: list[Request] = []
        self._last_arrival = -1
        self._last_overtaker = -1

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, request: Request) -> None:
        self._last_arrival = max(self._last_arrival, request.rank.arrival)
        heapq.heappush(self._heap, request)

    def peek(self) -> Request | None:
        """Return the first request, if it is ready to run."""
        while self._heap:
            first = self._heap[0]
            if first.finished:
                heapq.heappop(self._heap)
            elif self._lacks_slot(first):
                self._set_first_aside()
            elif first.num_drawing or first.is_waiting_for_others():
                return None
            else:
                return first
        return None

    def pop(self) -> None:
        """Remove the request that `peek` returned."""
        heapq.heappop(self._heap)

    def drop(self, request: Request) -> None:
        """Let those go on that a finished request has held up."""
        if request in self._set_aside:
            self._requeue_set_aside()

    @property
    def num_set_aside(self) -> int:
        return len(self._set_aside)

    def most_urgent_set_aside(self) -> Request | None:
        return min(self._set_aside, default=None)

    def take_lora_slot(self, request: Request, step: Step) -> None:
        if request.lora:
            request.lora_slot = self._lora_slots.take(request.lora, step)

    def release_lora_slot(self, request: Request) -> None:
        if request.lora:
            is_free = self._lora_slots.release(request.lora)
            if is_free:
                self._requeue_set_aside()

    def empty_lora_slots(self) -> None:
        self._lora_slots = LoraSlots(self._num_lora_slots)

    def _lacks_slot(self, request: Request) -> bool:
        if request.lora is None:
            return False
        if self._set_aside and request.rank.arrival > self._last_overtaker and self._set_aside[0] < request:
            return True
        return not self._lora_slots.can_take(request.lora)

    def _set_first_aside(self) -> None:
        if not self._set_aside:
            self._last_overtaker = self._last_arrival
        self._set_aside.append(heapq.heappop(self._heap))

    def _requeue_set_aside(self) -> None:
        while self._set_aside:
            self.add(self._set_aside.pop())
