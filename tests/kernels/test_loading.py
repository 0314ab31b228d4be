import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import triton

from tokenmill.kernels.gpu.compiling import load_kernels

MODULE = SimpleNamespace()


def import_launcher(source, metadata):
    """As in Triton 3.6, where importing a launcher a second time overwrites the module of the one before."""
    MODULE.launch = source
    time.sleep(0.002)
    return MODULE.launch


class Kernel:
    metadata = launcher = None

    def __init__(self, source):
        self.src = source

    def __getitem__(self, grid):
        if self.src == "too large":
            raise triton.OutOfResources(2, 1, "shared memory")
        self.launcher = import_launcher(self.src, self.metadata)


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(launcher_cls=import_launcher)))
    with ThreadPoolExecutor(8) as threads:
        yield threads


def test_kernels_that_load_together_each_get_their_own_launcher(pool):
    kernels = [Kernel(source) for source in range(24)]
    assert load_kernels(kernels, pool)
    assert [kernel.launcher for kernel in kernels] == list(range(24))


def test_a_kernel_that_does_not_load_is_reported(pool):
    assert not load_kernels([Kernel("fine"), Kernel("too large")], pool)
