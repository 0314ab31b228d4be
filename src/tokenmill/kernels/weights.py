"""The two layouts that quantized weights keep in memory. Every checkpoint format is repacked into one of them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

MIN_GROUP_SIZE = 32  # four words of 4-bit codes, which a thread loads at once


@dataclass(frozen=True)
class QuantizedWeight:
    """Stands for the matrix (code - zero) * scale, with one zero and scale per output and group of inputs.

    Integer codes are packed in int32 words. Four words hold a run of inputs, and field j of their 16-bit half h,
    both counted from the lowest bits, is the run's input 8 * j + h. One mask then yields two neighbouring inputs, in
    the thread where the tensor cores want them. FP8 codes are plain e4m3 values, without zeros.
    """

    codes: Tensor  # [num_outputs, num_inputs * bits / 32] int32, or [num_outputs, num_inputs] float8_e4m3fn
    scales: Tensor  # [num_outputs, num_groups]; in the model's dtype for integers, and float32 for FP8
    zeros: Tensor | None  # like scales
    bits: int
    input_order: Tensor | None = None  # the input that each column multiplies, if they are shuffled
    rounds_inputs: bool = False  # its makers meant the inputs to be rounded to FP8 too

    def __post_init__(self) -> None:
        """In memory, a group's outputs are neighbours, and each zero follows its scale: kernels load the two as one."""
        if self.zeros is not None and self.zeros.data_ptr() != self.scales.data_ptr() + self.scales.itemsize:
            scales, zeros = torch.stack([self.scales.T, self.zeros.T], dim=2).permute(2, 1, 0)
            object.__setattr__(self, "scales", scales)
            object.__setattr__(self, "zeros", zeros)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.codes.itemsize * 8 // self.bits

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def __getitem__(self, outputs: slice | Tensor) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[outputs]
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], zeros=zeros)


Weight = Tensor | QuantizedWeight


def pack_codes(codes: Tensor, bits: int) -> Tensor:  # [num_outputs, num_inputs] -> int32 words
    fields = codes.view(len(codes), -1, 16 // bits, 8)
    halves = torch.zeros_like(fields[:, :, 0], dtype=torch.int16)
    for index, field in enumerate(fields.unbind(2)):
        halves |= field.short() << index * bits
    return halves.flatten(1).view(torch.int32)


def join(weights: list[Weight]) -> Weight | None:
    """Put weights of one input under each other, if they are laid out alike."""
    if len(weights) == 1:
        return weights[0]
    dense = [weight for weight in weights if isinstance(weight, Tensor)]
    parts = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not parts:
        return torch.cat(dense)
    if dense or len(set(map(_layout_of, parts))) > 1:
        return None
    zeros = [part.zeros for part in parts if part.zeros is not None]
    codes = torch.cat([part.codes for part in parts])
    scales = torch.cat([part.scales for part in parts])
    return replace(parts[0], codes=codes, scales=scales, zeros=torch.cat(zeros) if zeros else None)


def _layout_of(weight: QuantizedWeight) -> tuple[object, ...]:
    order = None if weight.input_order is None else tuple(weight.input_order.tolist())
    return weight.codes.dtype, weight.bits, weight.group_size, order
