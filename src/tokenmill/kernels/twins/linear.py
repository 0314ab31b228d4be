"""Products with dense weights."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.twins.layers import Activation, activate

_MAX_NARROW_ROWS = 3
_SLICE_ELEMENTS = 1 << 20


def pack_weight(weight: Tensor) -> Tensor:  # [num_outputs, num_inputs]
    """Lay a weight out for `linear`. On a CPU, oneDNN's own layout saves a repacking in every product."""
    if weight.is_cpu and torch.backends.mkldnn.is_available():
        try:
            # Told to expect a few dozen rows, oneDNN would leave float32 unpacked, and take up to twice as long.
            return torch.ops.mkldnn._reorder_linear_weight(weight)
        except RuntimeError:  # this processor has no instructions for the dtype
            pass
    return weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias. `out` is float32, for logits."""
    if weight.is_mkldnn:
        product = _by_onednn(x, weight, bias)
    elif weight.is_cpu and weight.itemsize == 2 and len(x) > _MAX_NARROW_ROWS and torch.backends.mkldnn.is_available():
        # It could not be packed, so this processor lacks 16-bit products. Widening a slice at a time is far quicker.
        wide = x.float()
        slices = weight.split(max(1, _SLICE_ELEMENTS // weight.shape[1]))
        product = torch.cat([_by_onednn(wide, each.float(), None) for each in slices], dim=1)
        if bias is not None:
            product += bias
        product = product.to(x.dtype)
    else:
        product = functional.linear(x, weight, bias)
    return product if out is None else out.copy_(product)


def gated_linear(x: Tensor, gate_and_up: Tensor, activation: Activation) -> Tensor:
    """The first half of a gated MLP, so that kernels can fold the activation into the product."""
    return activate(linear(x, gate_and_up), activation, is_gated=True)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
