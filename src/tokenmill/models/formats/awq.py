"""AWQ: integer codes of 4 bits, in its gemm layout."""

import torch
from torch import Tensor

from tokenmill.models.formats.base import Format
from tokenmill.models.formats.integers import repack, unpack
from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.quantization import Quantization, Settings, read_bits, read_group_size, unsupported
from tokenmill.models.sharding import WeightSlice, slice_of


def _read_settings(settings: Settings) -> Quantization:
    bits = read_bits(settings)
    version = str(settings.get("version", "gemm")).lower()
    if bits != 4 or version != "gemm":
        raise unsupported(f"awq ({bits} bits, {version})")
    return Quantization(method="awq", integer_bits=bits, group_size=read_group_size(settings))


def _claims(loader: Loader, name: str) -> bool:
    """Only the config tells its tensors from GPTQ's."""
    is_awq = loader.quantization is not None and loader.quantization.method == "awq"
    return is_awq and loader.has(f"{name}.qweight")


def _read(stored: StoredStack, quantization: Quantization, weight_slice: WeightSlice) -> Stack:
    """AWQ stores everything transposed. Its codes and zeros are packed along the outputs, eight to a word."""
    num_outputs = weight_slice.num_outputs

    def read_packed(tensor: str, wanted: WeightSlice) -> Tensor:
        def take(mapped: Tensor) -> Tensor:
            return wanted.take(mapped.T, packed_rows=8).T

        packed = stored.read(tensor, torch.int32, wanted.num_inputs, num_outputs // 8, part=take)
        # A word's fields hold the outputs 0, 2, 4, 6, 1, 3, 5, 7.
        fields = unpack(packed, bits=4).unflatten(2, (-1, 2, 4))  # [num_projections, num_columns, num_words, 2, 4]
        return fields.permute(0, 2, 4, 3, 1).flatten(1, 3)

    def read_codes(wanted: WeightSlice) -> Tensor:
        return read_packed("qweight", wanted)

    scales = stored.read("scales", None, None, num_outputs).mT  # [num_projections, num_outputs, num_groups]
    zeros = read_packed("qzeros", slice_of(num_outputs, scales.shape[2]))
    return repack(stored, weight_slice, read_codes, scales, zeros, bits=4)


AWQ = Format(
    name="awq",
    read_settings=_read_settings,
    claims=_claims,
    read=_read,
    tensors=("qweight", "qzeros", "scales"),
)
