"""Copies tensors from mapped files to a device."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

_PIECE_BYTES = 64 << 20  # of pinned memory, which travels in one copy
_MAX_PIECES_IN_FLIGHT = 4
_MIN_TASK_BYTES = 1 << 20  # less is not worth waking a thread for
_MAX_THREADS = 16
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Uploader:
    """Threads fill a piece of pinned memory while the piece before it travels.

    Most of their time goes to page faults. They copy with numpy, because torch would hand each tensor to OpenMP's
    threads, which spin while they wait and so starve other engines that start at the same time.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._num_threads = min(torch.get_num_threads(), _MAX_THREADS)  # ranks each have their share of the cores
        self._threads = ThreadPoolExecutor(self._num_threads, thread_name_prefix="upload")
        self._arrivals: deque[torch.cuda.Event] = deque()  # of the latest pieces

    def stack(self, tensors: list[Tensor]) -> Tensor:  # [num_tensors, *shape]
        """Return a contiguous copy of tensors of one shape and dtype."""
        first = tensors[0]
        if not first.is_cpu:  # it comes with an update
            return torch.stack([tensor.to(self._device) for tensor in tensors])
        stacked = torch.empty((len(tensors), *first.shape), dtype=first.dtype, device=self._device)
        if not stacked.numel():
            return stacked
        sources = [_as_array(tensor) for tensor in tensors]
        rows = stacked.view(-1, *first.shape[1:])  # of all tensors, under each other
        rows_per_piece = max(_PIECE_BYTES * len(rows) // rows.nbytes, 1)
        for first_row in range(0, len(rows), rows_per_piece):
            piece = rows[first_row : first_row + rows_per_piece]
            if piece.is_cpu:
                self._fill(_as_array(piece), sources, first_row)
            else:
                self._send(piece, sources, first_row)
        return stacked

    def close(self) -> None:
        self._threads.shutdown()

    def _send(self, piece: Tensor, sources: list[np.ndarray], first_row: int) -> None:
        # torch lends pinned memory again once its copy is done. Behind a slow bus, pieces would pile up.
        if len(self._arrivals) == _MAX_PIECES_IN_FLIGHT:
            self._arrivals.popleft().synchronize()
        pinned = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True)
        self._fill(_as_array(pinned), sources, first_row)
        piece.copy_(pinned, non_blocking=True)
        self._arrivals.append(torch.cuda.current_stream(piece.device).record_event())

    def _fill(self, piece: np.ndarray, sources: list[np.ndarray], first_row: int) -> None:
        """Give each thread an equal run of rows, whether those are of many small tensors or of a large one."""
        num_tasks = min(piece.nbytes // _MIN_TASK_BYTES, self._num_threads)
        if num_tasks <= 1:
            _copy_rows(piece, sources, first_row)
            return
        tasks = []
        for target in np.array_split(piece, num_tasks):
            tasks.append(self._threads.submit(_copy_rows, target, sources, first_row))
            first_row += len(target)
        for task in tasks:
            task.result()


def _as_array(tensor: Tensor) -> np.ndarray:
    """View it as integers, since numpy has neither bfloat16 nor FP8."""
    return np.atleast_1d(tensor.view(_INTEGER_OF_SIZE[tensor.itemsize]).numpy())


def _copy_rows(target: np.ndarray, sources: list[np.ndarray], first_row: int) -> None:
    """Fill `target` with the sources' rows from `first_row` on, counted through all sources."""
    index, start = divmod(first_row, len(sources[0]))
    while len(target):
        rows = sources[index][start : start + len(target)]
        target[: len(rows)] = rows
        target = target[len(rows) :]
        index += 1
        start = 0
