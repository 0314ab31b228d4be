"""Compiles the kernels that some code launches side by side, where Triton would compile one at each first launch."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton

_MAX_THREADS = 8  # part of a compilation holds Python's lock, so more gain nothing
_PATCHING = threading.Lock()  # two engines may start in one process


def compile_kernels_of(work: Callable[[], None]) -> bool:
    """Run `work` without its kernels. Return whether all compiled: if not, a real launch will say why."""
    num_threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    pool = ThreadPoolExecutor(num_threads, "compile", torch.cuda.set_device, (torch.cuda.current_device(),))
    with _PATCHING, pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True), _compiling_only() as launches, _zeroing_new_tensors():
            work()
        return load_kernels(set(launches.values()), pool)


def load_kernels(kernels: Iterable[Any], pool: ThreadPoolExecutor) -> bool:
    """Return whether all could be loaded.

    Triton 3.6 compiles a launcher in C for each, which takes about as long as the kernel did. It imports them all under
    one name, so a thread can get another's. The threads therefore only fill Triton's cache, and are done before any
    kernel takes its launcher from there.
    """
    builds = [pool.submit(_build_launcher, kernel) for kernel in kernels]
    wait(builds)
    try:
        for build in builds:
            build.result()[1, 1, 1]  # preparing a launch loads the kernel
    except Exception:  # such as a kernel that needs too much shared memory
        return False
    return True


@contextmanager
def _compiling_only() -> Iterator[dict[Hashable, Any]]:
    """Yield each distinct launch's kernel. Triton takes a millisecond to recognise one that is still compiling."""
    run = triton.JITFunction.run
    own_thread = threading.current_thread()
    launches: dict[Hashable, Any] = {}

    def compile_only(function: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        if threading.current_thread() is not own_thread:  # the caller's, if the engine runs in its process
            return run(function, *args, warmup=warmup, **options)
        launch = function, _outline(args), tuple(options.items())
        if launch not in launches:
            launches[launch] = run(function, *args, warmup=True, **options)
        return None

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield launches


def _outline(argument: Any) -> Hashable:
    """Return all that a compilation can depend on."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16
    if isinstance(argument, tuple):
        return tuple(map(_outline, argument))
    if hasattr(argument, "block_shape"):  # it describes a tensor for bulk copies
        return argument.base.dtype, *argument.block_shape
    return argument


@contextmanager
def _zeroing_new_tensors() -> Iterator[None]:
    """No kernel fills its result, which torch's own operators may then take for indices."""
    with (
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
        mock.patch.object(torch, "empty_like", torch.zeros_like),
    ):
        yield


def _build_launcher(kernel: Any) -> Any:
    compiled = kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
    return compiled
