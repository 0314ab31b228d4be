"""The element-wise work between a layer's matrix products."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu"]  # the last is always gated

SWIGLU_LIMIT = 7.0
SWIGLU_SLOPE = 1.702

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}


class NormedUpdate(NamedTuple):
    """A block's output, which is normalised on its way into the residual stream. Gains are float32."""

    term: Tensor  # [num_tokens, hidden_size]
    gain: Tensor
    scale: Tensor | None = None  # [1]: of the whole stream, after the sum
    # Two blocks side by side have a norm each, and `gain` is then that of their sum's.
    other_term: Tensor | None = None
    term_gains: Tensor | None = None  # [2, hidden_size]


def look_up(table: Tensor, indices: Tensor) -> Tensor:  # [num_rows, width], [count] -> [count, width]
    return table[indices]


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


def add_normalised(residual: Tensor, update: NormedUpdate, gains: Tensor, eps: float) -> Tensor:
    """Add `update` to `residual` in place, and return the sum's RMS norm under each of `gains`, which may be none."""

    def normalise(x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[1:], eps=eps)

    term = update.term
    if update.other_term is not None and update.term_gains is not None:
        term = normalise(term) * update.term_gains[0] + normalise(update.other_term) * update.term_gains[1]
    total = residual + normalise(term) * update.gain
    residual.copy_(total if update.scale is None else total * update.scale)
    return (normalise(residual) * gains[:, None]).to(residual.dtype)  # [len(gains), num_tokens, hidden_size]


def mean_squares(x: Tensor, first_width: int, second_width: int, factor: float) -> Tensor:  # [num_tokens, 2], float32
    """Return `factor` times the mean squares of the two spans with which each row starts."""
    spans = x[:, : first_width + second_width].float().split([first_width, second_width], dim=1)
    return torch.stack([span.square().mean(1) for span in spans], dim=1) * factor


def normalise_spans(x: Tensor, first_gain: Tensor, second_gain: Tensor, means: Tensor, eps: float) -> None:
    """Give those two spans their RMS norms in place, from mean squares that may cover other ranks' numbers too."""
    widths = [len(first_gain), len(second_gain)]
    spans = x[:, : sum(widths)].split(widths, dim=1)
    for span, gain, scale in zip(spans, (first_gain, second_gain), (means + eps).rsqrt().split(1, dim=1), strict=True):
        span.copy_(span * scale * gain)


def activate(x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
    """Apply the activation. With a gate, apply it to the first half of each row and multiply by the second."""
    if not is_gated:
        return _ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=-1)
    if activation == "clamped_swiglu":
        gate = gate.float().clamp(max=SWIGLU_LIMIT)
        up = up.float().clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return (gate * (SWIGLU_SLOPE * gate).sigmoid() * (up + 1)).to(x.dtype)
    return _ACTIVATIONS[activation](gate).mul_(up)


def gate(x: Tensor, gates: Tensor) -> Tensor:  # x: [num_tokens, width]; gates: the same, or one for each token
    """Multiply by the sigmoid of the gates, in place."""
    return x.copy_(x * gates.float().sigmoid())
