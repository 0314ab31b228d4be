"""Checks prompt embeddings, and turns them into bytes that the engine can hash and carry."""

import hashlib
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.messages import EMBEDDED

_MAX_SERIAL_ELEMENTS = 32767
# One thread hashes a large model's embeddings about as fast as a GPU computes them.
_NUM_THREADS = 4
_MIN_THREADED_BYTES = 1 << 20
_threads = ThreadPoolExecutor(_NUM_THREADS, "tokenmill-hash")


def check_shape(embeds: Any, info: EngineInfo) -> Any:
    """Return the caller's tensor as a [num_tokens, hidden_size] view."""
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    if torch is None or not isinstance(embeds, torch.Tensor):
        raise _refuse(f"a {type(embeds).__name__}", info)
    if not embeds.is_floating_point() or embeds.layout != torch.strided or embeds.is_meta or embeds.is_nested:
        raise _refuse(f"a {embeds.layout} tensor of {embeds.dtype} on {embeds.device}", info)
    view = embeds.detach()
    if view.ndim == 3 and len(view) == 1:
        view = view[0]
    if view.ndim != 2 or view.shape[1] != info.hidden_size or not len(view):
        raise _refuse(f"shape {list(embeds.shape)}", info)
    return view


def to_bytes(embeds: Any, info: EngineInfo) -> memoryview:
    """Copy the rows to the host in the model's dtype. The caller may then do as it likes with its tensor."""
    import torch

    rows = torch.empty(embeds.shape, dtype=getattr(torch, info.dtype), device="cpu")
    # torch spreads larger operations over every core, and waits for milliseconds when the engine has one of them.
    rows_per_copy = max(_MAX_SERIAL_ELEMENTS // embeds.shape[1], 1) if embeds.is_cpu else len(embeds)
    for target, source in zip(rows.split(rows_per_copy), embeds.split(rows_per_copy), strict=True):
        target.copy_(source)
    if not _is_finite(rows):
        raise _refuse(f"NaN, infinity or values too large for {info.dtype}", info)
    return rows.view(torch.uint8).numpy().reshape(-1).data


def _is_finite(rows: Any) -> bool:
    """Check in numpy, which stays on one core. It has no bfloat16, so the floats are read as integers."""
    import torch

    data = rows.view(torch.uint8).numpy()
    infinities = rows.new_tensor([torch.inf, -torch.inf]).view(torch.uint8).numpy()
    signed = f"i{rows.itemsize}"
    unsigned = f"u{rows.itemsize}"
    # Infinity and NaN are the largest signed integers if they are positive, and the largest unsigned ones if negative.
    positive_limit = infinities.view(signed)[0]
    negative_limit = infinities.view(unsigned)[1]
    return data.view(signed).max() < positive_limit and data.view(unsigned).max() < negative_limit


def block_digests(embeds: memoryview, token_ids: list[int], block_size: int) -> list[bytes]:
    """Hash the embeddings that fall in each block of the prompt."""
    is_embedded = np.array(token_ids) == EMBEDDED
    rows_per_block = np.add.reduceat(is_embedded, range(0, len(token_ids), block_size), dtype=np.int64)
    row_bytes = len(embeds) // rows_per_block.sum()
    ends = (np.cumsum(rows_per_block) * row_bytes).tolist()
    blocks = [embeds[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]
    if len(embeds) < _MIN_THREADED_BYTES:
        return _digests(blocks)
    share_size = math.ceil(len(blocks) / _NUM_THREADS)
    shares = [blocks[first : first + share_size] for first in range(0, len(blocks), share_size)]
    return [digest for digests in _threads.map(_digests, shares) for digest in digests]


def _digests(blocks: list[memoryview]) -> list[bytes]:
    return [hashlib.sha256(block).digest() if len(block) else b"" for block in blocks]


def _refuse(got: str, info: EngineInfo) -> InvalidRequestError:
    shapes = f"[num_tokens, {info.hidden_size}] or [1, num_tokens, {info.hidden_size}]"
    return InvalidRequestError(
        f"prompt_embeds must be a dense tensor of finite floats, of shape {shapes} with at least one token; got {got}.",
        "prompt_embeds",
    )
