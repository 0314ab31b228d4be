"""What the doctor says about the machine: its hardware and versions, and the kernels that run on it."""

import contextlib
import importlib.metadata
import logging
import os
import platform
from collections.abc import Iterator

import psutil
import torch
from msgspec.structs import replace

from tokenmill.core.config import EngineConfig, Parallelism
from tokenmill.core.gpus import has_gpu
from tokenmill.core.log import logger
from tokenmill.core.version import VERSION
from tokenmill.kernels.choose import choose_kernels
from tokenmill.worker.hardware import choose_device, why_torch_has_no_gpu
from tokenmill.worker.memory import GIB

_PACKAGES = ("torch", "triton", "transformers", "llguidance", "ray", "modelscope")
_MOONCAKE_PACKAGES = (
    "mooncake-transfer-engine",
    "mooncake-transfer-engine-cuda13",
    "mooncake-transfer-engine-non-cuda",
)


def describe(config: EngineConfig) -> Iterator[tuple[str, str]]:
    yield "Versions", ", ".join(_versions())
    yield "Host", _describe_host()
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(index)
            capability = f"compute capability {card.major}.{card.minor}"
            yield f"GPU {index}", f"{card.name}, {card.total_memory / GIB:.1f} GiB, {capability}"
    else:
        yield "GPU", f"None. {_why_no_gpu()}"

    with logged():  # the line above has said it
        device = choose_device(replace(config, parallelism=Parallelism()))
    with logged() as reasons:
        kernels = choose_kernels(device)
    if device.type == "cpu":
        reasons.append("Triton's kernels and CUDA graphs need a GPU.")
    elif kernels.can_be_captured:
        reasons.append("enforce_eager turns CUDA graphs off." if config.enforce_eager else "CUDA graphs are on.")
    yield "Kernels", f"{kernels.name}, on {device}. {' '.join(reasons)}"


def _versions() -> list[str]:
    versions = [f"tokenmill {VERSION}", f"Python {platform.python_version()}"]
    for name in _PACKAGES + _MOONCAKE_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    if torch.version.cuda:
        versions.append(f"CUDA {torch.version.cuda}")
    return versions


def _describe_host() -> str:
    memory = psutil.virtual_memory()
    instructions = torch.backends.cpu.get_cpu_capability()
    processor = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {instructions}"
    return f"{processor}, {memory.available / GIB:.1f} of {memory.total / GIB:.1f} GiB free"


def _why_no_gpu() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides them all."
    if not has_gpu():
        return "No NVIDIA driver reports one. A container must be started with --gpus."
    return why_torch_has_no_gpu()


@contextlib.contextmanager
def logged() -> Iterator[list[str]]:
    """Collect the engine's warnings instead of printing them."""
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    logger.addFilter(keep)
    try:
        yield messages
    finally:
        logger.removeFilter(keep)
