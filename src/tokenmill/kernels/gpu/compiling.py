"""Compiles the kernels that some code launches side by side, where Triton would compile one at each first launch."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import triton
from torch.overrides import TorchFunctionMode

_MAX_THREADS = 16


class _Zeroed(TorchFunctionMode):
    """No kernel fills its result, which torch's own operators may then take for indices."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func in (torch.empty, torch.empty_like, torch.Tensor.new_empty) else result


def compile_kernels_of(work: Callable[[], None]) -> None:
    """Run `work` without its kernels. One that does not compile is left for its first real launch to report."""
    run = triton.JITFunction.run
    own_thread = threading.current_thread()
    kernels = set()

    def compile_only(function: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        if threading.current_thread() is not own_thread:  # the caller's, if the engine runs in its process
            return run(function, *args, warmup=warmup, **options)
        kernels.add(run(function, *args, warmup=True, **options))
        return None

    num_threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    pool = ThreadPoolExecutor(num_threads, "compile", torch.cuda.set_device, (torch.cuda.current_device(),))
    with pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        with mock.patch.object(triton.JITFunction, "run", compile_only), _Zeroed():
            work()
        for kernel in kernels:
            pool.submit(_load, kernel)


def _load(kernel: Any) -> None:
    """Loading may compile a launcher in C, which takes about as long as the kernel did."""
    if isinstance(kernel, triton.FutureKernel):
        kernel.future.result()[1, 1, 1]
