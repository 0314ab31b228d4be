"""GPTQ: integer codes of 4 or 8 bits, with or without act-order."""

import torch
from torch import Tensor

from tokenmill.models.formats.base import Format
from tokenmill.models.formats.integers import bits_per_code, repack, unpack
from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.quantization import Quantization, Settings, read_bits, read_group_size, unsupported
from tokenmill.models.sharding import WeightSlice


def _read_settings(settings: Settings) -> Quantization:
    bits = read_bits(settings)
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise unsupported(f"gptq ({bits} bits, {layout})")
    zero_offset = 1 if layout == "gptq" else 0
    return Quantization(method="gptq", zero_offset=zero_offset, integer_bits=bits, group_size=read_group_size(settings))


def _claims(loader: Loader, name: str) -> bool:
    return loader.has(f"{name}.qweight")


def _read(stored: StoredStack, quantization: Quantization, weight_slice: WeightSlice) -> Stack:
    """GPTQ stores everything transposed. Its codes are packed along the inputs, and its zeros along the outputs."""
    num_outputs = weight_slice.num_outputs
    bits = bits_per_code(stored, "qweight", weight_slice.num_inputs, packed_dim=0)
    scales = stored.read("scales", None, None, num_outputs)  # [num_projections, num_groups, num_outputs]
    packed_zeros = stored.read("qzeros", torch.int32, scales.shape[1], num_outputs * bits // 32)
    # With an offset, a zero of 0 is stored as all ones, so the sum must wrap within its field.
    zeros = (unpack(packed_zeros, bits) + quantization.zero_offset) & (2**bits - 1)

    def read_codes(wanted: WeightSlice) -> Tensor:
        def take(mapped: Tensor) -> Tensor:
            return wanted.take(mapped.T, packed_columns=32 // bits).T

        packed = stored.read("qweight", torch.int32, None, num_outputs, part=take)
        return unpack(packed.mT, bits)

    return repack(stored, weight_slice, read_codes, scales.mT, zeros.mT, bits, group_index="g_idx")


GPTQ = Format(
    name="gptq",
    read_settings=_read_settings,
    claims=_claims,
    read=_read,
    tensors=("qweight", "qzeros", "scales", "g_idx"),
)
