"""Carries out moves on a stream of their own, so that steps go on beside them."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

from tokenmill.core.step import Move, Step
from tokenmill.worker.cache import exchange
from tokenmill.worker.cache.pages import HostPages
from tokenmill.worker.cache.storage import Storage


class _Started(NamedTuple):
    move: Move  # whose data must outlive the copy
    end: torch.cuda.Event


class Mover:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._device = storage.device
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._started: deque[_Started] = deque()
        self._finished_id = 0
        self.pages = HostPages(storage)

    def new_buffer(self, size: int) -> memoryview:
        if self._stream:
            torch.cuda.set_device(self._device)  # a new thread is on the first GPU, and would take memory there
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._stream is not None).numpy().data

    def launch(self, step: Step) -> Callable[[], list[memoryview]]:
        """Start a step's moves, and hold the step for those that it needs. The result waits for the peers' data."""
        if step.moves and self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        for move in step.moves:
            self._start(move)
        for_peers = [move.data for move in step.moves_to_peers if move.data is not None]
        last_read = self._end_of(step.moves_to_peers[-1].id) if for_peers else None
        if awaited := self._end_of(step.awaited_move):
            awaited.wait()

        def wait_and_read() -> list[memoryview]:
            if last_read:
                last_read.synchronize()
            return for_peers

        return wait_and_read

    def last_finished(self) -> int:
        while self._started and self._started[0].end.query():
            self._finished_id = self._started.popleft().move.id
        return self._finished_id

    def drain(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def _start(self, move: Move) -> None:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            self._copy(move)
        if self._stream:
            self._started.append(_Started(move, self._stream.record_event()))
        else:
            self._finished_id = move.id

    def _copy(self, move: Move) -> None:
        blocks = [block for place in move.places for block in place.blocks]
        if move.direction == "to_host":
            self.pages.save(blocks, move.pages)
        elif move.direction == "from_host":
            self.pages.load(blocks, move.pages)
        elif move.direction == "to_peer":
            move.data = move.data or self.new_buffer(exchange.count_bytes(self._storage, move.places))
            exchange.read(self._storage, move.places, move.data)
        elif move.data:
            exchange.write(self._storage, move.places, move.data)

    def _end_of(self, move_id: int) -> torch.cuda.Event | None:
        """Return nothing if the move is known to have ended."""
        return next((each.end for each in reversed(self._started) if each.move.id <= move_id), None)
