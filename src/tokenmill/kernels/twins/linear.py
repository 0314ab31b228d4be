"""Products with dense weights."""

import torch
from torch import Tensor
from torch.nn import functional


def pack_weight(weight: Tensor) -> Tensor:  # [num_outputs, num_inputs]
    """Lay a weight out for `linear`. On a CPU, oneDNN's own layout saves a repacking in every product."""
    if weight.is_cpu and torch.backends.mkldnn.is_available():
        try:
            return torch.ops.mkldnn._reorder_linear_weight(weight, 64)
        except RuntimeError:  # this processor has no instructions for the dtype
            pass
    return weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias. `out` is float32, for logits."""
    if weight.is_mkldnn:
        product = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    else:
        product = functional.linear(x, weight, bias)
    return product if out is None else out.copy_(product)
