"""Reads the prompt embeddings in a request: nested lists, or base64 of torch.save or of safetensors."""

import base64
import io
import pickletools
import zipfile
from typing import Any

from tokenmill.core.errors import InvalidRequestError

_MAX_PICKLE_BYTES = 4096  # one tensor's description takes about 200
_MAX_RECORDS = 32
_ZIP_MAGIC = b"PK\x03\x04"
# All that a dense float tensor needs. torch's weights-only loader also allows calls that take any amount of memory.
_ALLOWED_GLOBALS = {
    "torch._utils _rebuild_tensor_v2",
    "torch._utils _rebuild_parameter",
    "collections OrderedDict",
    *(f"torch {name}Storage" for name in ("Float", "Half", "BFloat16", "Double")),
}


def split_embeds(value: Any) -> list[Any]:
    """Return a field that holds one prompt's embeddings, or a list of them, as a list."""
    if value is None:
        return []
    if isinstance(value, list) and _list_depth(value) != 2:  # a depth of 2 is one matrix
        return value
    return [value]


def _list_depth(value: Any) -> int:
    """Return how deep lists are nested, judging by their first items."""
    if not isinstance(value, list):
        return 0
    return 1 + _list_depth(value[0]) if value else 1


def read_embeds(value: Any) -> Any:
    """Return a tensor that takes no more memory than the bytes that it came in."""
    try:
        if isinstance(value, list):
            return _from_lists(value)
        if not isinstance(value, str):
            raise ValueError(f"it is a {type(value).__name__}")
        data = base64.b64decode("".join(value.split()), validate=True)
        return _from_torch_save(data) if data.startswith(_ZIP_MAGIC) else _from_safetensors(data)
    except Exception as error:  # each reader has errors of its own for damaged input
        reason = str(error).strip().partition("\n")[0][:200]
        raise InvalidRequestError(
            "prompt_embeds must be one dense float tensor of shape [num_tokens, hidden_size]: as nested lists, or as "
            f"base64 of torch.save or of safetensors. It could not be read: {reason}",
            "prompt_embeds",
        ) from None


def _from_lists(rows: list[Any]) -> Any:
    import torch

    # torch allocates for the shape of the first row before it looks at the others.
    if not all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        raise ValueError("its rows are not lists of one length")
    if rows and rows[0] and isinstance(rows[0][0], list):
        if len(rows) != 1:
            raise ValueError("it is nested too deeply")
        return _from_lists(rows[0])
    return torch.tensor(rows, dtype=torch.float32)


def _from_safetensors(data: bytes) -> Any:
    from safetensors.torch import load

    tensors = load(data)
    if len(tensors) != 1:
        raise ValueError(f"it holds {len(tensors)} tensors")
    return next(iter(tensors.values()))


def _from_torch_save(data: bytes) -> Any:
    import torch

    # torch reads a copy made from the checked records, so it cannot see anything that the checks did not.
    checked = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(checked, "w") as copy:
        records = archive.infolist()
        if len(records) > _MAX_RECORDS or sum(record.file_size for record in records) > len(data):
            raise ValueError("it claims more data than it holds")
        for record in records:
            if record.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed")
            content = archive.read(record)
            if record.filename.lower().endswith(".pkl"):
                _check_pickle(content)
            copy.writestr(record.filename, content)
    checked.seek(0)
    tensor = torch.load(checked, map_location="cpu", weights_only=True)
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"it holds a {type(tensor).__name__}")
    if tensor.nbytes > len(data):
        raise ValueError("it is an expanded view; save tensor.contiguous()")
    return tensor


def _check_pickle(content: bytes) -> None:
    if len(content) > _MAX_PICKLE_BYTES:
        raise ValueError("it holds more than one tensor")
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name in ("GLOBAL", "STACK_GLOBAL") and argument not in _ALLOWED_GLOBALS:
            raise ValueError(f"it uses {argument}")
