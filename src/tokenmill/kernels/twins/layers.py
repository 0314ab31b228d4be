"""The element-wise work between a layer's matrix products."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor
from torch.nn import functional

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


def gate(x: Tensor, gates: Tensor) -> Tensor:  # x: [num_tokens, width]; gates: the same, or one for each token
    """Multiply by the sigmoid of the gates, in place."""
    return x.copy_(x * gates.float().sigmoid())
