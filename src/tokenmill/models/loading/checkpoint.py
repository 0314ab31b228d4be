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

# The types that load as they are stored, by safetensors' names.
_PACKED_DTYPES = {
    "I32": torch.int32,
    "I64": torch.int64,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


@dataclass(frozen=True)
class StoredTensor:
    file: Path | Tensor  # or the tensor itself, if it comes with an update
    name: str
    shape: tuple[int, ...]
    dtype: str  # as its file calls it
    packed_dtype: torch.dtype | None  # unless it is a float that loading converts
    place: tuple[int, slice] | None = None  # if it is only some rows of one matrix, in a stored stack
    is_transposed: bool = False  # that stack's matrices are

    @property
    def num_elements(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def of(cls, name: str, tensor: Tensor, file: Path | None = None) -> "StoredTensor":
        packed_dtype = None if is_wide_float(tensor) else tensor.dtype
        return cls(file or tensor, name, tuple(tensor.shape), str(tensor.dtype), packed_dtype)

    def read(self) -> Tensor:
        tensor = self.file
        if isinstance(tensor, Path):
            content = _open(tensor)
            tensor = content[self.name] if isinstance(content, dict) else content.get_tensor(self.name)
        assert isinstance(tensor, Tensor)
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
    indices_by_file: dict[Path | Tensor, list[int]] = {}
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
        stored += [StoredTensor.of(name, tensor, file) for name, tensor in content.items()]
    else:
        for name in content.offset_keys():
            header = content.get_slice(name)
            dtype = header.get_dtype()
            stored.append(StoredTensor(file, name, tuple(header.get_shape()), dtype, _PACKED_DTYPES.get(dtype)))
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
