"""Chooses how to multiply by a weight, from its layout, the number of rows and the card. Dense or experts alike."""

import math
from enum import Enum, auto

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from tokenmill.kernels.gpu.card import IS_INTERPRETED, Card, card_of
from tokenmill.kernels.routing import Assignment
from tokenmill.kernels.weights import FP8_BLOCK, Fp4Weight, Fp8Weight, QuantizedWeight, Weight

_CUBLAS_SCALES_BLOCKS = TorchVersion(torch.version.cuda or "0") >= "12.9"


class Product(Enum):
    VECTOR = auto()  # linear.py: one row by a 16-bit weight
    FEW_ROWS = auto()  # few_rows.py; by an FP8 weight, with the inputs rounded
    TILES = auto()  # quantized.py and experts.py: any layout on any card
    CUBLAS = auto()  # on an unpacked copy, if the weight is quantized
    CUBLAS_FP8 = auto()  # with the inputs rounded
    # The rest are in Gluon.
    STREAM = auto()  # stream.py
    NARROW = auto()  # narrow.py
    UNPACKING = auto()  # unpacking_hopper.py
    SLIM = auto()  # slim_hopper.py; by an FP8 weight, with the inputs rounded
    WIDE = auto()  # wide_hopper.py; by an FP8 weight, with the inputs rounded


def choose_product(x: Tensor, weight: Weight, experts: Assignment | None = None, in_gluon: bool = False) -> Product:
    """The limits were measured on Hopper, as benchmarks/tiles.py does. `in_gluon` allows the products in Gluon."""
    card = card_of(x.device)
    if x.itemsize > 2:
        if experts:
            return Product.TILES
        return Product.VECTOR if len(x) == 1 and isinstance(weight, Tensor) else Product.CUBLAS
    in_gluon = in_gluon and weight.shape[1] % 16 == 0 and not IS_INTERPRETED
    if experts:
        return _for_experts(card, weight, experts.mean_pairs, weight.shape[0] // experts.num_experts, in_gluon)
    if not isinstance(weight, Tensor):
        return _for_quantized(card, weight, len(x), in_gluon)
    return _for_dense(card, weight, len(x), in_gluon)


def _for_dense(card: Card, weight: Tensor, num_rows: int, in_gluon: bool) -> Product:
    num_outputs, num_inputs = weight.shape
    if num_rows == 1:
        return Product.VECTOR
    if card.capability != 90:
        return Product.FEW_ROWS if num_rows <= 16 else Product.CUBLAS
    # A router's weight is so small that much of it arrives while the kernel before still runs.
    if in_gluon and num_outputs <= 256 and num_rows <= (256 if num_inputs <= 4096 else 16):
        return Product.NARROW
    return Product.FEW_ROWS if num_rows <= 64 else Product.CUBLAS


def _for_experts(card: Card, weight: Weight, mean_rows: float, num_outputs: int, in_gluon: bool) -> Product:
    if not in_gluon:
        return Product.TILES
    if card.capability != 90:
        return Product.NARROW if mean_rows <= 26 else Product.TILES
    if isinstance(weight, Tensor):
        if mean_rows <= 6:
            return Product.NARROW
        return Product.WIDE if mean_rows > 104 and num_outputs % 16 == 0 else Product.UNPACKING
    has_whole_blocks = _rounds_by_block(weight) and num_outputs % FP8_BLOCK == 0
    if mean_rows > 3 and (has_whole_blocks or _rounds_by_row(card, weight, num_outputs)):
        return Product.SLIM if mean_rows <= 60 else Product.WIDE
    return Product.NARROW if mean_rows <= (13 if isinstance(weight, Fp4Weight) else 26) else Product.UNPACKING


def _for_quantized(card: Card, weight: QuantizedWeight, num_rows: int, in_gluon: bool) -> Product:
    num_outputs, num_inputs = weight.shape
    on_hopper = in_gluon and card.capability == 90
    if num_rows == 1:
        streams_badly = weight.bits == 4 and num_outputs >= 128 * card.num_multiprocessors
    else:  # it does not pay with only a program or two on each multiprocessor
        streams_badly = weight.bits == 8 and num_outputs <= 40 * card.num_multiprocessors
    if in_gluon and num_rows <= (4 if weight.bits == 4 else 8) and not streams_badly:
        return Product.STREAM
    is_worth_rounding = num_rows > (32 if in_gluon and not on_hopper else 16)  # that takes a kernel
    if is_worth_rounding and (product := _for_rounded_rows(card, weight, num_rows, on_hopper)):
        return product
    is_small = weight.bits == 4 and num_outputs * num_inputs < 16 << 20
    if in_gluon and num_rows <= (16 if on_hopper and not is_small else 32):
        return Product.NARROW
    if on_hopper and num_rows <= 1024:
        return Product.UNPACKING
    return Product.TILES if num_rows <= 256 else Product.CUBLAS


def _for_rounded_rows(card: Card, weight: QuantizedWeight, num_rows: int, on_hopper: bool) -> Product | None:
    """Return a product in FP8, if the weight allows one and the card has one that suits."""
    num_outputs, num_inputs = weight.shape
    by_row = _rounds_by_row(card, weight, num_outputs)
    by_block = _rounds_by_block(weight) and card.capability == 90 and num_outputs % 16 == 0
    if not by_row and not by_block:
        return None
    if on_hopper:  # cuBLAS leaves part of the card idle until it has many tiles
        num_slices = math.ceil(num_outputs / 128)
        if by_row and num_rows <= 32:
            return Product.FEW_ROWS
        if num_rows <= 64 or math.ceil(num_rows / 64) * num_slices <= card.num_multiprocessors:
            return Product.SLIM
        if num_rows <= 256 and num_slices >= 1.4 * card.num_multiprocessors:
            return Product.WIDE
        if num_rows <= 128 and num_outputs * num_inputs < 12 << 20:
            return None
    if by_row:
        return Product.CUBLAS_FP8
    fills_the_card = num_rows * num_outputs >= 4 * 128 * 256 * card.num_multiprocessors
    suits_cublas = _CUBLAS_SCALES_BLOCKS and num_outputs % FP8_BLOCK == 0 and num_inputs % (4 * FP8_BLOCK) == 0
    if on_hopper and (fills_the_card or (not suits_cublas and num_rows > 512)):
        return Product.WIDE
    return Product.CUBLAS_FP8 if suits_cublas else None


def _rounds_by_row(card: Card, weight: QuantizedWeight, num_outputs: int) -> bool:
    if not isinstance(weight, Fp8Weight) or not weight.rounds_inputs or card.capability < 89:
        return False
    is_aligned = num_outputs % 16 == 0 and weight.shape[1] % 16 == 0
    return is_aligned and weight.block_height == 1 and weight.scales.shape[1] == 1


def _rounds_by_block(weight: QuantizedWeight) -> bool:
    if not isinstance(weight, Fp8Weight) or not weight.rounds_inputs:
        return False
    return weight.block_height == FP8_BLOCK and weight.group_size == FP8_BLOCK
