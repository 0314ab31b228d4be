"""The element-wise work between a layer's matrix products."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.batch import NO_SLOT, Batch

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}


def add_and_normalise(
    residual: Tensor,  # [num_tokens, hidden_size]
    update: Tensor | None,
    weight: Tensor,  # may be float32 in a 16-bit model
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """Add `update` to `residual` in place, and return the sum's RMS norm or, given a bias, its layer norm."""
    if update is not None:
        residual += update
    if bias is not None:
        return functional.layer_norm(residual, weight.shape, weight, bias, eps)
    return functional.rms_norm(residual.to(weight.dtype), weight.shape, weight, eps).to(residual.dtype)


def activate(x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
    """Apply the activation. With a gate, apply it to the first half of each row and multiply by the second."""
    if not is_gated:
        return _ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gate).mul_(up)


def rotate_and_cache(
    qkv: Tensor,  # [num_tokens, num_heads + 2 * num_kv_heads, head_dim]
    cache: Tensor,  # [num_slots, 2, num_kv_heads, head_dim]
    cos_sin: Tensor,  # [max_model_len, head_dim], float32: half cosines, half sines
    batch: Batch,
    head_norms: Tensor | None,  # [2, head_dim]: RMS norm weights of queries and keys
    eps: float,
) -> Tensor:  # [num_tokens, num_heads, head_dim], a view of qkv
    """Apply RoPE to the queries in place, and write the rotated keys and the values to their slots."""
    num_kv_heads, head_dim = cache.shape[2:]
    num_heads = qkv.shape[1] - 2 * num_kv_heads
    key = "rope", id(cos_sin)  # sliding layers may have a table of their own
    if key not in batch.memo:
        cos, sin = cos_sin[batch.positions, None].chunk(2, dim=-1)
        slots = batch.slots[batch.slots != NO_SLOT].long()
        batch.memo[key] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), slots
    cos, sin, slots = batch.memo[key]

    rotated = qkv[:, :-num_kv_heads]
    heads = rotated.float()
    if head_norms is not None:
        heads = functional.rms_norm(heads, (head_dim,), eps=eps)
        heads[:, :num_heads] *= head_norms[0]
        heads[:, num_heads:] *= head_norms[1]
    rotated.copy_(heads.roll(head_dim // 2, -1).mul_(sin).addcmul_(heads, cos))
    word = torch.int64 if head_dim % 4 == 0 else cache.dtype  # a CPU scatters element by element
    cache.flatten(1, 2).view(word).index_copy_(0, slots, qkv[: len(slots), num_heads:].view(word))
    return qkv[:, :num_heads]
