"""Products with quantized weights, which are unpacked a slice at a time."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.twins.layers import Activation, activate
from tokenmill.kernels.weights import FP4_BITS, FP4_SCALE_BIAS, FP4_VALUES, Fp4Weight, Fp8Weight, QuantizedWeight

_CPU_SLICE_ELEMENTS = 1 << 20  # the unpacked slice is still in the processor's cache when it is multiplied
_GPU_SLICE_ELEMENTS = 1 << 25


def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias. A kernel may round x to FP8 if the weight says so; this twin never does."""
    if weight.input_order is not None:
        x = x.index_select(1, weight.input_order)
    num_outputs, num_inputs = weight.shape
    step = max(1, (_CPU_SLICE_ELEMENTS if x.is_cpu else _GPU_SLICE_ELEMENTS) // num_inputs)
    slices = (dequantize(weight[first : first + step], x.dtype) for first in range(0, num_outputs, step))
    product = torch.cat([functional.linear(x, each) for each in slices], dim=1)
    return product if bias is None else product.add_(bias)


def quantized_mlp(x: Tensor, gate_and_up: QuantizedWeight, down: QuantizedWeight, activation: Activation) -> Tensor:
    """A whole gated MLP, so that kernels can fold the activation into a product."""
    return quantized_linear(activate(quantized_linear(x, gate_and_up), activation, is_gated=True), down)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Return the dense matrix, with its columns in the order in which they are stored."""
    if isinstance(weight, Fp4Weight):
        num_outputs, num_inputs = weight.shape
        scale_bytes = (
            weight.scales.flatten().view(torch.uint8).view(num_outputs, -1)[:, : num_inputs // weight.group_size]
        )
        scales = ((scale_bytes.int() + (127 - FP4_SCALE_BIAS << 3)) << 20).view(torch.float32)
        scales = scales * weight.output_scales[:, None]
        fields = functional.embedding(weight.codes.view(torch.uint16).int(), _fp4_fields(weight.codes.device))
        values = fields.unflatten(1, (-1, 8)).mT.reshape(*scales.shape, -1)
    elif isinstance(weight, Fp8Weight):
        scales = weight.scales_by_output
        values = weight.codes.float().view(*scales.shape, -1)
    else:
        scales = weight.scales
        shifts = torch.arange(0, 16, weight.bits, dtype=torch.int16, device=weight.codes.device)[:, None]
        halves = weight.codes.view(torch.int16).view(len(weight.codes), -1, 1, 8)
        codes = (halves >> shifts).bitwise_and_(2**weight.bits - 1)
        values = codes.view(*weight.scales.shape, -1).to(dtype).sub_(weight.zeros[..., None])
    return values.mul_(scales[..., None]).flatten(1).to(dtype)


@functools.cache
def _fp4_fields(device: torch.device) -> Tensor:  # [65536, 4]: the values that each 16-bit half holds
    halves = torch.arange(1 << 16)[:, None, None]
    bits = halves >> torch.tensor(FP4_BITS) & 1
    codes = (bits << torch.tensor([3, 2, 1, 0])).sum(2)
    values = torch.tensor(FP4_VALUES)
    return torch.cat([values, -values])[codes].to(device)
