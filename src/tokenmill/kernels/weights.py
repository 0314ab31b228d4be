"""The layouts that quantized weights keep in memory. Every checkpoint format is repacked into one of them."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.kernels.twins.linear import pack_weight

MIN_GROUP_SIZE = 32  # four words of 4-bit codes, which a thread loads at once
FP8_BLOCK = 128  # the usual height and width of a block of FP8 codes with one scale

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# For each field of a 16-bit half, where its sign, its two bits of exponent and its mantissa lie. Moved to the first
# field's places, which mostly takes one shift, they are a bfloat16: the code's value times 2 ** -126.
FP4_BITS = ((15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 13, 11, 10))
FP4_SCALE_BIAS = 29  # of a scale's exponent


@dataclass(frozen=True)
class IntegerWeight:
    """Stands for the matrix (code - zero) * scale, with one zero and scale per output and group of inputs.

    The codes are packed in int32 words. Four words hold a run of inputs, and field j of their 16-bit half h, both
    counted from the lowest bits, is the run's input 8 * j + h. One mask then yields two neighbouring inputs, in the
    thread where the tensor cores want them.
    """

    codes: Tensor  # [num_outputs, num_inputs * bits / 32], int32
    scales: Tensor  # [num_outputs, num_groups], in the model's dtype
    zeros: Tensor  # like scales
    bits: int
    input_order: Tensor | None = None  # the input that each column multiplies, if they are shuffled

    def __post_init__(self) -> None:
        """In memory, a group's outputs are neighbours, and each zero follows its scale: kernels load the two as one."""
        if self.zeros.data_ptr() != self.scales.data_ptr() + self.scales.itemsize:
            scales, zeros = torch.stack([self.scales.T, self.zeros.T], dim=2).permute(2, 1, 0)
            object.__setattr__(self, "scales", scales)
            object.__setattr__(self, "zeros", zeros)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 32 // self.bits

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def __getitem__(self, outputs: slice | Tensor) -> "IntegerWeight":
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], zeros=self.zeros[outputs])


@dataclass(frozen=True)
class Fp8Weight:
    """Stands for the matrix code * scale, with one scale per block of outputs and group of inputs."""

    codes: Tensor  # [num_outputs, num_inputs], float8_e4m3fn
    scales: Tensor  # [ceil(num_outputs / block_height), num_groups], float32
    rounds_inputs: bool = False  # its makers meant the inputs to be rounded to FP8 too
    block_height: int = 1

    bits: ClassVar[int] = 8
    input_order: ClassVar[None] = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1]

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def scales_by_output(self) -> Tensor:  # [num_outputs, num_groups]
        return self[:].scales

    def __getitem__(self, outputs: slice | Tensor) -> "Fp8Weight":
        if isinstance(outputs, slice):
            rows = torch.arange(*outputs.indices(len(self.codes)), device=self.codes.device)
        else:
            rows = outputs
        scales = self.scales.index_select(0, rows // self.block_height)
        return replace(self, codes=self.codes[outputs], scales=scales, block_height=1)


@dataclass(frozen=True)
class Fp4Weight:
    """Stands for the matrix code * scale * output scale, with E2M1 codes and a scale per output and group of inputs.

    The codes take the same places as an IntegerWeight's, but a field's bits are those that FP4_BITS lists. A scale is
    a byte with five bits of exponent and three of mantissa, so that its product with a code is exact in bfloat16.
    """

    codes: Tensor  # [num_outputs, num_inputs / 8], int32
    scales: Tensor  # [num_outputs, ceil(num_groups / 4)], int32: four to a word, the first lowest
    output_scales: Tensor  # [num_outputs], float32
    group_size: int  # 16 or 32

    bits: ClassVar[int] = 4
    input_order: ClassVar[None] = None

    def __post_init__(self) -> None:
        """In memory, a word's outputs are neighbours."""
        object.__setattr__(self, "scales", self.scales.T.contiguous().T)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8

    def __getitem__(self, outputs: slice | Tensor) -> "Fp4Weight":
        return Fp4Weight(self.codes[outputs], self.scales[outputs], self.output_scales[outputs], self.group_size)


QuantizedWeight = IntegerWeight | Fp8Weight | Fp4Weight
Weight = Tensor | QuantizedWeight


def pack_codes(codes: Tensor, bits: int) -> Tensor:  # [num_outputs, num_inputs] -> int32 words
    fields = codes.view(len(codes), -1, 16 // bits, 8)
    halves = torch.zeros_like(fields[:, :, 0], dtype=torch.int16)
    for index, field in enumerate(fields.unbind(2)):
        halves |= field.short() << index * bits
    return halves.flatten(1).view(torch.int32)


def pack_fp4(
    codes: Tensor,  # [num_outputs, num_inputs], uint8: a sign in bit 3, and below it an index into FP4_VALUES
    scales: Tensor,  # [num_outputs, num_groups], float32, each with at most three bits of mantissa
    factors: Tensor,  # [num_outputs]: they multiply the scales
) -> Fp4Weight:
    """A scale counts as at least 2 ** -FP4_SCALE_BIAS of its output's largest."""
    places = [[sum((code >> bit & 1) << own[3 - bit] for bit in range(4)) for code in range(16)] for own in FP4_BITS]
    table = torch.tensor(places, dtype=torch.int32).short().to(codes.device)
    fields = codes.view(len(codes), -1, 4, 8)
    halves = torch.zeros_like(fields[:, :, 0], dtype=torch.int16)
    for own_table, field in zip(table, fields.unbind(2), strict=True):
        halves |= own_table[field.int()]

    scale_bytes = scales.contiguous().view(torch.int32) >> 20  # float32's exponent, and three bits of its mantissa
    top_exponents = (scale_bytes.amax(1, keepdim=True) >> 3).clamp(min=1)
    scale_bytes = (scale_bytes - ((top_exponents - FP4_SCALE_BIAS) << 3)).clamp(min=0).to(torch.uint8)
    return Fp4Weight(
        codes=halves.flatten(1).view(torch.int32),
        scales=functional.pad(scale_bytes, (0, -scales.shape[1] % 4)).view(torch.int32),
        output_scales=(top_exponents[:, 0] << 23).view(torch.float32) * factors,
        group_size=codes.shape[1] // scales.shape[1],
    )


def in_blocks(weight: QuantizedWeight) -> QuantizedWeight:
    """Keep one scale for each block, if slicing and joining have left an FP8 weight's blocks whole."""
    if not isinstance(weight, Fp8Weight) or weight.scales.shape[1] == 1:
        return weight
    by_output = weight.scales_by_output
    blocked = replace(weight, scales=by_output[::FP8_BLOCK].contiguous(), block_height=FP8_BLOCK)
    is_only_weighed = by_output.is_meta  # by the doctor, which has no values to compare
    return blocked if is_only_weighed or blocked.scales_by_output.equal(by_output) else weight


def join(weights: list[Weight]) -> Weight | None:
    """Put weights of one input under each other, if they are laid out alike."""
    if len(weights) == 1:
        return weights[0]
    if len(set(map(_layout_of, weights))) > 1:
        return None
    if integers := [weight for weight in weights if isinstance(weight, IntegerWeight)]:
        return replace(
            integers[0],
            codes=torch.cat([weight.codes for weight in integers]),
            scales=torch.cat([weight.scales for weight in integers]),
            zeros=torch.cat([weight.zeros for weight in integers]),
        )
    if floats := [weight for weight in weights if isinstance(weight, Fp8Weight)]:
        return replace(
            floats[0],
            codes=torch.cat([weight.codes for weight in floats]),
            scales=torch.cat([weight.scales_by_output for weight in floats]),
            block_height=1,
        )
    if small_floats := [weight for weight in weights if isinstance(weight, Fp4Weight)]:
        return replace(
            small_floats[0],
            codes=torch.cat([weight.codes for weight in small_floats]),
            scales=torch.cat([weight.scales for weight in small_floats]),
            output_scales=torch.cat([weight.output_scales for weight in small_floats]),
        )
    return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])


def write_rows(target: Weight, first_row: int, rows: Weight) -> None:
    """Overwrite some of a joined weight in place. Raise ValueError if the rows are laid out in another way."""
    place = slice(first_row, first_row + rows.shape[0])
    if _layout_of(rows) != _layout_of(target):
        raise ValueError("its groups or its order of inputs are not those of the weight that it replaces")
    match target, rows:
        case Tensor(), Tensor() if target.is_mkldnn:
            dense = target.to_dense()
            dense[place] = rows
            torch.utils.swap_tensors(target, pack_weight(dense))  # a copy would lose the layout
        case Fp8Weight(), Fp8Weight():
            height = target.block_height
            block_scales = rows.scales[::height]
            ends_with_block = place.stop % height == 0 or place.stop == target.shape[0]
            is_uniform = height == 1 or block_scales.repeat_interleave(height, 0)[: rows.shape[0]].equal(rows.scales)
            if first_row % height or not ends_with_block or not is_uniform:
                raise ValueError("its scales do not fit the blocks of the weight that it replaces")
            target.codes[place] = rows.codes
            target.scales.narrow(0, first_row // height, len(block_scales)).copy_(block_scales)
        case _:
            for whole, part in zip(tensors_of(target), tensors_of(rows), strict=True):
                whole[place] = part


def tensors_of(weight: Weight) -> tuple[Tensor, ...]:
    """Return those that hold its values."""
    match weight:
        case IntegerWeight():
            return weight.codes, weight.scales, weight.zeros
        case Fp8Weight():
            return weight.codes, weight.scales
        case Fp4Weight():
            return weight.codes, weight.scales, weight.output_scales
    return (weight,)


def _layout_of(weight: Weight) -> tuple[object, ...]:
    if isinstance(weight, Tensor):
        return (Tensor,)
    order = None if weight.input_order is None else tuple(weight.input_order.tolist())
    return type(weight), weight.bits, weight.group_size, order
