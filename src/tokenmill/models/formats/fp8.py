"""FP8 codes, with a scale for the whole tensor, for each output or for each block."""

import math

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.weights import Fp8Weight
from tokenmill.models.formats.base import Format
from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.quantization import Quantization, Settings, read_block_shape
from tokenmill.models.sharding import WeightSlice


def _read_settings(settings: Settings) -> Quantization:
    block_shape = read_block_shape(settings.get("weight_block_size"))
    return Quantization(method="fp8", block_shape=block_shape, rounds_inputs=True)


def _claims(loader: Loader, name: str) -> bool:
    return loader.has(f"{name}.weight_scale_inv") or loader.has(f"{name}.weight_scale")


def _read(stored: StoredStack, quantization: Quantization, weight_slice: WeightSlice) -> Stack:
    num_outputs = weight_slice.num_outputs
    codes = stored.read("weight", torch.float8_e4m3fn, num_outputs, weight_slice.num_inputs, part=weight_slice.take)
    scales = _read_scales(stored, quantization, weight_slice).float().expand(-1, num_outputs, -1)
    scales = weight_slice.take_groups(scales)
    # Each token gets its own scale, which is at least as exact as a calibrated one.
    stored.skip("input_scale")
    stored.skip("input_scale_ub")
    return Stack(Fp8Weight(codes.flatten(0, 1), scales.flatten(0, 1), quantization.rounds_inputs))


def _read_scales(stored: StoredStack, quantization: Quantization, weight_slice: WeightSlice) -> Tensor:
    """Return the scales of the whole matrices: [num_projections, num_outputs or 1, num_groups]."""
    num_outputs = weight_slice.num_outputs
    num_inputs = weight_slice.num_inputs
    tensor = "weight_scale_inv"  # despite its name, it multiplies too
    if not stored.has(tensor):
        tensor = "weight_scale"
    is_per_tensor = stored.shape(tensor) in ((), (1,), (1, 1))
    is_per_output = stored.shape(tensor) in ((num_outputs,), (num_outputs, 1))

    if quantization.block_shape and not is_per_tensor and not is_per_output:
        height, width = quantization.block_shape
        if num_inputs % width:
            raise ConfigError(f"{stored.name} has {num_inputs} inputs, which FP8 blocks {width} wide do not divide.")
        num_down = math.ceil(num_outputs / height)
        num_across = num_inputs // width
        is_from_modelopt = len(stored.shape(tensor)) == 4
        shape = (num_down, 1, num_across, 1) if is_from_modelopt else (num_down, num_across)
        scales = stored.read(tensor, None, *shape).view(-1, num_down, num_across)
        return scales.repeat_interleave(height, 1)[:, :num_outputs]

    scales = stored.read(tensor, None).view(len(stored.names), -1, 1)
    num_scales = scales.shape[1]
    if num_scales not in (1, num_outputs):
        raise ConfigError(
            f"{stored.name}.{tensor} has {num_scales} values, not 1 or one for each of {num_outputs} outputs."
        )
    return scales


FP8 = Format(
    name="fp8",
    read_settings=_read_settings,
    claims=_claims,
    read=_read,
    tensors=("weight", "weight_scale_inv", "weight_scale"),
)
