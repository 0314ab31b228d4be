"""Reads single tensors out of a checkpoint's weight files."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from tokenmill.core.config import LoadFormat, ModelSource
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch_weights

# Bytes per element, by safetensors' name, of the types that load as they are stored.
_PACKED_SIZES = {"I32": 4, "I64": 8, "I8": 1, "U8": 1, "F8_E4M3": 1, "F8_E5M2": 1}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as its file calls it
    packed_size: int | None  # bytes per element, unless it is a float that loading converts
    place: tuple[int, slice] | None = None  # if it is only some rows of one matrix, in a stored stack
    is_transposed: bool = False  # that stack's matrices are

    @property
    def num_elements(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Tensor:
        content = _open(self.file)
        tensor = content[self.name] if isinstance(content, dict) else content.get_tensor(self.name)
        if self.is_transposed:
            tensor = tensor.mT
        return tensor[self.place] if self.place else tensor

    def unstack(self, index: int, rows: slice, is_transposed: bool) -> "StoredTensor":
        """Return some rows of one matrix in a stack."""
        num_rows, *row_shape = reversed(self.shape[1:]) if is_transposed else self.shape[1:]
        shape = (len(range(num_rows)[rows]), *row_shape)
        return replace(self, shape=shape, place=(index, rows), is_transposed=is_transposed)


def open_checkpoint(source: ModelSource, load_format: LoadFormat) -> dict[str, StoredTensor]:
    """Download the weights if need be, and return every stored tensor by name, without reading any."""
    files = fetch_weights(source, load_format)
    return {tensor.name: tensor for file in files for tensor in _list_tensors(file)}


def read_all(tensors: list[StoredTensor]) -> list[Tensor]:
    """Map the tensors one file after the other, because only one is open at a time. They outlive its closing."""
    indices_by_file: dict[Path, list[int]] = {}
    for index, tensor in enumerate(tensors):
        indices_by_file.setdefault(tensor.file, []).append(index)
    mapped = {index: tensors[index].read() for indices in indices_by_file.values() for index in indices}
    return [mapped[index] for index in range(len(tensors))]


def is_wide_float(tensor: Tensor) -> bool:
    """Whether it holds floats of 16 bits or more, which loading converts to the model's dtype."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def _list_tensors(file: Path) -> list[StoredTensor]:
    close_files()  # the file may have changed since it was last open
    content = _open(file)
    stored = []
    if isinstance(content, dict):
        for name, tensor in content.items():
            packed_size = None if is_wide_float(tensor) else tensor.itemsize
            stored.append(StoredTensor(file, name, tuple(tensor.shape), str(tensor.dtype), packed_size))
    else:
        for name in content.offset_keys():
            header = content.get_slice(name)
            dtype = header.get_dtype()
            stored.append(StoredTensor(file, name, tuple(header.get_shape()), dtype, _PACKED_SIZES.get(dtype)))
    return stored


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
