"""Reads single tensors out of a checkpoint's weight files."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from tokenmill.core.config import LoadFormat, ModelSource
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch_weights

_PACKED_SIZES = {"I32": 4, "I64": 8, "I8": 1, "U8": 1, "F8_E4M3": 1, "F8_E5M2": 1}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    packed_size: int | None  # bytes per element, unless it is a float that loading converts

    @property
    def num_elements(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Tensor:
        content = _open(self.file)
        return content[self.name] if isinstance(content, dict) else content.get_tensor(self.name)


def open_checkpoint(source: ModelSource, load_format: LoadFormat) -> dict[str, StoredTensor]:
    """Return every stored tensor by name, without reading any."""
    return {tensor.name: tensor for file in fetch_weights(source, load_format) for tensor in list_tensors(file)}


def list_tensors(file: Path) -> list[StoredTensor]:
    close_files()  # it may have changed since it was last open
    content = _open(file)
    if isinstance(content, dict):
        sizes = {name: None if t.is_floating_point() and t.itemsize > 1 else t.itemsize for name, t in content.items()}
        return [StoredTensor(file, name, tuple(content[name].shape), size) for name, size in sizes.items()]
    slices = {name: content.get_slice(name) for name in content.offset_keys()}
    return [StoredTensor(file, n, tuple(s.get_shape()), _PACKED_SIZES.get(s.get_dtype())) for n, s in slices.items()]


def close_files() -> None:
    _open.cache_clear()


@functools.lru_cache(maxsize=1)  # the pages of a mapped file count as the process's memory until it is closed
def _open(file: Path) -> Any:
    """Return a safetensors handle, or a .bin file's tensors by name. Either is mapped, not read."""
    try:
        if file.suffix == ".safetensors":
            return safetensors.safe_open(file, framework="pt")
        with file.open("rb") as stream:
            is_mappable = stream.read(2) == b"PK"  # files from before torch 1.6 are not
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=is_mappable)
        return {name: tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{file} is cut short, damaged or holds more than tensors ({reason}). Download it again; "
            "a git clone needs `git lfs pull`."
        ) from error
