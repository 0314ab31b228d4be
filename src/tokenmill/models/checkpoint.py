"""Reads single tensors out of a checkpoint's weight files."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from tokenmill.core.config import LoadFormat, ModelSource
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch_weights


@dataclass(frozen=True)
class StoredTensor:
    num_elements: int
    read: Callable[[], Tensor]


def open_checkpoint(source: ModelSource, load_format: LoadFormat) -> dict[str, StoredTensor]:
    """Return every stored tensor by name. The files are mapped, not read."""
    return {name: tensor for file in fetch_weights(source, load_format) for name, tensor in _open(file).items()}


def _open(file: Path) -> dict[str, StoredTensor]:
    try:
        if file.suffix == ".safetensors":
            handle = safetensors.safe_open(file, framework="pt")
            sizes = {name: math.prod(handle.get_slice(name).get_shape()) for name in handle.offset_keys()}
            return {name: StoredTensor(n, functools.partial(handle.get_tensor, name)) for name, n in sizes.items()}
        with file.open("rb") as stream:
            is_mappable = stream.read(2) == b"PK"  # files from before torch 1.6 are not
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=is_mappable)
        return {name: StoredTensor(tensor.numel(), tensor.detach) for name, tensor in tensors.items()}
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{file} is cut short, damaged or holds more than tensors ({reason}). Download it again; "
            "a git clone needs `git lfs pull`."
        ) from error
