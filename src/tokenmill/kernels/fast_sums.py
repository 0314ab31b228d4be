"""Sums of small tensors through torch's symmetric memory, where each GPU reads the others' directly.

Whether that works, and up to what size it pays, depends on how the cards are linked. So each start tries it out.
"""

import functools
import socket
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import _symmetric_memory

from tokenmill.core.log import logger
from tokenmill.kernels.collectives import Group, Sum

_TRIED_BYTES = (16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20)
_NUM_TIMED = 10  # calls in one graph
_MIN_GAIN = 0.95  # of NCCL's time

Timer = Callable[[Sum, Tensor], float]


def speed_up_sums(group: Group, dtype: torch.dtype, device: torch.device) -> None:
    """Give a group of several GPUs the faster sums, if all its ranks have them."""
    hosts = group.exchange([zlib.crc32(socket.gethostname().encode())], device)
    if any(host != hosts[0] for host in hosts):
        return
    candidates = _symmetric_sums(group, dtype, device)
    group.use_for_small_sums(dtype, choose_sums(group, candidates, dtype, device, _time_in_a_graph))


def choose_sums(
    group: Group, candidates: dict[str, Sum], dtype: torch.dtype, device: torch.device, timer: Timer
) -> dict[int, Sum]:
    """Return the fastest right sum for each size in bytes, until none beats the group's own. All ranks agree."""
    chosen = {}
    findings = []
    generator = torch.Generator(device).manual_seed(group.rank)
    for size in _TRIED_BYTES if candidates else ():
        x = torch.randn(size // dtype.itemsize, generator=generator, device=device).to(dtype)
        right = {name: each for name, each in candidates.items() if _is_right(group, each, x)}
        own_times = [round(1e9 * timer(each, torch.zeros_like(x))) for each in (group.sum, *right.values())]
        plain_ns, *times_ns = map(max, zip(*group.exchange(own_times, device), strict=True))
        best_ns, name = min(zip(times_ns, right, strict=True), default=(plain_ns, ""))
        if not name or best_ns > _MIN_GAIN * plain_ns:
            findings.append(f"NCCL from {size >> 10} KiB on, where no other is both right and faster")
            break
        chosen[size] = right[name]
        findings.append(f"{name} up to {size >> 10} KiB ({best_ns / 1000:.0f} µs, NCCL {plain_ns / 1000:.0f})")
    if findings:
        logger.info("Sums between ranks use %s.", "; ".join(findings))
    return chosen


def _is_right(group: Group, candidate: Sum, x: Tensor) -> bool:
    """It must also give every rank the same bits, since each draws its own tokens. Twice, to catch stale reads."""
    verdicts = []
    for terms in (x, -2 * x):
        expected = group.sum(terms.float().clone())
        try:
            total = candidate(terms.clone())
        except RuntimeError:  # it has no kernel for this dtype, or for this many ranks
            total = torch.full_like(x, torch.nan)
        tolerance = 8 * group.size * torch.finfo(x.dtype).eps
        is_close = torch.allclose(total.float(), expected, rtol=tolerance, atol=tolerance)
        verdicts.append(bool((group.gather(total) == total).all()) and is_close)
    return _holds_on_all(group, all(verdicts), x.device)


def _holds_on_all(group: Group, condition: bool, device: torch.device) -> bool:
    return all(each for [each] in group.exchange([int(condition)], device))


def _symmetric_sums(group: Group, dtype: torch.dtype, device: torch.device) -> dict[str, Sum]:
    """Ranks agree after each stage, so that none waits for another that has given up."""
    size = _TRIED_BYTES[-1] // dtype.itemsize
    buffer = _on_all_or_none(group, device, lambda: _symmetric_memory.empty(size, dtype=dtype, device=device))
    if buffer is None or not _on_all_or_none(group, device, lambda: _symmetric_memory.rendezvous(buffer, group.name)):
        return {}
    return {
        "one shot": functools.partial(_in_one_shot, buffer, group.name),
        "two shots": functools.partial(_in_two_shots, buffer, group.name),
    }


def _on_all_or_none(group: Group, device: torch.device, attempt: Callable[[], Any]) -> Any:
    result = None
    problem = "Another rank cannot use it."
    try:
        result = attempt()
    except RuntimeError as error:
        problem = str(error).strip().partition("\n")[0]
    if _holds_on_all(group, result is not None, device):
        return result
    logger.info("Sums between ranks use NCCL, since symmetric memory is not available. %s", problem)
    return None


def _in_one_shot(buffer: Tensor, name: str, x: Tensor) -> Tensor:
    """Each rank reads all terms."""
    return torch.ops.symm_mem.one_shot_all_reduce_copy(buffer[: x.numel()].view(x.shape), x, "sum", name)


def _in_two_shots(buffer: Tensor, name: str, x: Tensor) -> Tensor:
    """Each rank adds up a share, and then reads the others' shares."""
    terms = buffer[: x.numel()].copy_(x.flatten())
    return torch.ops.symm_mem.two_shot_all_reduce_out(terms, "sum", name, x.flatten()).view(x.shape)


def _time_in_a_graph(candidate: Sum, x: Tensor) -> float:
    graph = torch.cuda.CUDAGraph()
    candidate(x)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(_NUM_TIMED):
            candidate(x)
    times = []
    for _ in range(3):  # the first also brings the ranks into step
        began = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times) / _NUM_TIMED
