"""Carries out moves on a stream of their own, so that steps go on beside them.

A GPU makes its copies in the order in which they were queued, whatever their streams. A step's own small copies would
wait for all of a long move, so each step queues only as much as the link can carry while it runs.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from tokenmill.core.step import Move, Step
from tokenmill.kernels.transfer import PIECE_BYTES
from tokenmill.worker.cache.exchange import Exchange
from tokenmill.worker.cache.pages import HostPages
from tokenmill.worker.cache.storage import Storage

_LINK_SHARE = 0.7  # of a step's time. The last piece goes past it, and each has a kernel too


class _Waiting(NamedTuple):
    move: Move
    pieces: Iterator[int]  # queues one at a time, and yields its bytes


class _Queued(NamedTuple):
    move: Move  # whose data must outlive the copy
    end: torch.cuda.Event


class Mover:
    def __init__(self, storage: Storage) -> None:
        self._device = storage.device
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._waiting: deque[_Waiting] = deque()
        self._queued: deque[_Queued] = deque()
        self._finished_id = 0
        self._bytes_per_second = math.inf
        self._launch_times: deque[float] = deque([0.0], maxlen=4)  # of the last steps
        self.pages = HostPages(storage)
        self.exchange = Exchange(storage)

    def time_link(self) -> None:
        if not self._stream:
            return
        on_host = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
        on_device = on_host.to(self._device)
        times = []
        for _ in range(3):
            began = time.perf_counter()
            on_device.copy_(on_host)
            times.append(time.perf_counter() - began)
        self._bytes_per_second = PIECE_BYTES / min(times)

    def before_step(self, step: Step) -> None:
        """Take a step's moves, and hold the step for those that it needs."""
        if not self._stream:
            for move in step.moves:
                sum(self._pieces_of(move, earlier_steps=None))
                self._finished_id = move.id
            return
        earlier_steps = torch.cuda.current_stream().record_event() if step.moves else None
        self._waiting += (_Waiting(move, self._pieces_of(move, earlier_steps)) for move in step.moves)
        while self._queued and self._queued[0].end.query():
            self._finished_id = self._queued.popleft().move.id
        if awaited := self._end_of(step.awaited_move):
            awaited.wait()

    def after_step(self, step: Step) -> Callable[[], tuple[list[memoryview], int]]:
        """Queue the step's share. The result waits for its moves to peers, and says which move has ended last."""
        self._launch_times.append(time.perf_counter())
        to_peers = step.moves_to_peers
        awaited = self._end_of(to_peers[-1].id) if to_peers else None
        if self._waiting:
            step_s = min(later - earlier for earlier, later in itertools.pairwise(self._launch_times))
            share = _LINK_SHARE * step_s * self._bytes_per_second
            self._queue(max_bytes=share if step.rows or step.joint else math.inf)
        if step.holds_parcels and self._queued and not (step.rows or step.joint):
            awaited = self._queued[-1].end  # or the engine would send one empty step after another
        finished_id = self._finished_id
        queued = list(self._queued)

        def wait_and_read() -> tuple[list[memoryview], int]:
            if awaited:
                awaited.synchronize()
            ended = (each.move.id for each in reversed(queued) if each.end.query())
            return [move.data for move in to_peers if move.data is not None], next(ended, finished_id)

        return wait_and_read

    def drop_waiting(self) -> None:
        """After a failed step, when no block is trusted and memory may be short."""
        if self._stream:
            self._stream.synchronize()  # the first may be under way, and its data goes with it
        self._waiting.clear()

    def drain(self) -> None:
        if self._stream:
            self._queue()
            self._stream.synchronize()

    def _end_of(self, move_id: int) -> torch.cuda.Event | None:
        """Queue all up to this move. Return nothing if it is known to have ended."""
        if self._waiting:
            self._queue(last_id=move_id)
        return next((each.end for each in reversed(self._queued) if each.move.id <= move_id), None)

    @torch.inference_mode()
    def _queue(self, last_id: float = math.inf, max_bytes: float = math.inf) -> None:
        assert self._stream
        with torch.cuda.stream(self._stream):
            while self._waiting and self._waiting[0].move.id <= last_id and max_bytes > 0:
                move, pieces = self._waiting[0]
                num_bytes = next(pieces, None)
                if num_bytes is None:
                    self._queued.append(_Queued(move, self._stream.record_event()))
                    self._waiting.popleft()
                else:
                    max_bytes -= num_bytes

    def _pieces_of(self, move: Move, earlier_steps: torch.cuda.Event | None) -> Iterator[int]:
        if earlier_steps:
            earlier_steps.wait()
        if move.direction == "to_host":
            yield from self.pages.save(move.blocks, move.pages)
        elif move.direction == "from_host":
            yield from self.pages.load(move.blocks, move.pages)
        elif move.direction == "to_peer":
            yield from self.exchange.read(move)
        else:
            yield from self.exchange.write(move)
