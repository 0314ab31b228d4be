"""Reads the dicts of vLLM's weight transfer. They may come over HTTP, so nothing in them is trusted or unpickled."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tokenmill.core import checks
from tokenmill.core.calls import FromTrainer, GpuPlace, InFolder, JoinTrainer, OnGpu, TensorForm
from tokenmill.core.config import ModelSource
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.model_files import expand_home, stamp_files

_MAX_ELEMENTS = 1 << 36  # in a tensor
_MAX_VERSION_LENGTH = 256

Count = Annotated[int, Meta(ge=0, le=1 << 31)]
DtypeName = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2",
    "int64", "int32", "int8", "uint8", "bool"
]  # fmt: skip
Info = TypeVar("Info")


class _InitInfo(Struct, kw_only=True):
    """Its other keys choose how vLLM packs tensors, which both sides here do in one way."""

    master_address: str
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    world_size: Count
    rank_offset: Annotated[int, Meta(ge=1, le=1 << 31)] = 1


class _UpdateInfo(Struct, kw_only=True):
    names: list[str] = []
    dtype_names: list[DtypeName] = []
    shapes: list[Annotated[list[Count], Meta(max_length=8)]] = []
    src: Count = 0
    ipc_handles: list[Annotated[list[GpuPlace], Meta(min_length=1)]] | None = None
    ipc_handles_pickled: str | None = None
    path: str | None = None


def read_init_info(info: Any, num_workers: int) -> JoinTrainer:
    init = _convert("init_info", info, _InitInfo)
    if init.rank_offset + num_workers > init.world_size:
        rule = f"at least rank_offset plus the {num_workers} workers"
        raise checks.refuse("world_size", rule, init.world_size)
    return JoinTrainer(init.master_address, init.master_port, init.rank_offset, init.world_size)


def read_update_info(info: Any, backend: str | None) -> InFolder | OnGpu | FromTrainer:
    update = _convert("update_info", info, _UpdateInfo)
    if update.ipc_handles_pickled is not None:
        raise InvalidRequestError(
            "ipc_handles_pickled is refused, since nothing is unpickled here. Run the trainer under `tokenmill run`, "
            "whose HTTPVLLMWeightSyncClient sends handles as plain data.",
            "ipc_handles_pickled",
        )
    if update.path is not None:
        return read_folder(update.path)
    forms = _read_forms(update)
    if require_backend(backend) == "nccl":
        return FromTrainer(forms, update.src)
    if update.ipc_handles is None or len(update.ipc_handles) != len(forms):
        raise InvalidRequestError("With the ipc backend, ipc_handles must have an entry for each name.", "ipc_handles")
    return OnGpu(forms, update.ipc_handles)


def read_folder(path: Any) -> InFolder:
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(folder := expand_home(os.fspath(path))):  # noqa: PTH112
        raise checks.refuse("The weights' path", "a folder that holds a checkpoint", path)
    return InFolder(ModelSource(str(folder.absolute())), stamp_files(folder, with_times=True))


def read_version(version: Any) -> str:
    if not isinstance(version, str) or not 0 < len(version) <= _MAX_VERSION_LENGTH or not version.isprintable():
        raise checks.refuse("weight_version", f"a text of 1 to {_MAX_VERSION_LENGTH} printable characters", version)
    return version


def require_backend(backend: str | None) -> str:
    if backend is None:
        raise InvalidRequestError(
            'To transfer weights, start the engine with weight_transfer_config={"backend": "nccl"}.'
        )
    return backend


def _read_forms(update: _UpdateInfo) -> list[TensorForm]:
    if not update.names or not len(update.names) == len(update.dtype_names) == len(update.shapes):
        raise InvalidRequestError(
            "update_info needs names, dtype_names and shapes of one length, or a path.", "update_info"
        )
    forms = list(map(TensorForm, update.names, update.dtype_names, map(tuple, update.shapes)))
    for form in forms:
        if math.prod(size or 1 for size in form.shape) > _MAX_ELEMENTS:
            raise checks.refuse(f"The shape of {form.name}", f"at most {_MAX_ELEMENTS} elements", list(form.shape))
    return forms


def _convert(name: str, info: Any, kind: type[Info]) -> Info:
    if not isinstance(info, Mapping):
        raise checks.refuse(name, "a dict", info)
    try:
        return msgspec.convert(info, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequestError(f"{name} cannot be read: {error}.", name) from None
