"""The choice of a device is never a silent surprise."""

import pytest
import torch
from support import greedy, save_tiny, start

from tokenmill import ConfigError


@pytest.fixture
def unusable_gpu(monkeypatch):
    monkeypatch.setattr("tokenmill.worker.hardware.has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_driver_that_is_too_old_is_refused(tiny, unusable_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(ConfigError, match=r"a driver for CUDA 13\.0.*update the driver.*device='cpu'"):
        start(tiny.folder)
    assert start(tiny.folder, device="cpu").generate([5], greedy(1))


def test_a_torch_without_cuda_runs_on_the_cpu_and_says_so(tiny, unusable_gpu, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert start(tiny.folder).generate([5], greedy(1))
    assert "this torch was built without CUDA" in caplog.text


def test_gemma_in_float16_comes_with_a_warning(tmp_path, caplog):
    save_tiny(tmp_path, "gemma2")
    start(tmp_path, dtype="float16")
    assert "can overflow float16" in caplog.text


@pytest.mark.gpu
def test_a_given_cache_size_overrides_the_share_of_the_gpu(tiny):
    capacity = start(tiny.folder, gpu_memory_utilization=1e-6).llm_engine.frontend.info.capacity
    assert capacity.num_blocks * capacity.block_size == (256 << 20) // (2 * 2 * 2 * 16 * 4)
