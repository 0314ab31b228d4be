"""Reads weights, in whatever format they are stored, into the layouts that the kernels know."""

from tokenmill.models.formats.cache_scales import read_cache_scales
from tokenmill.models.formats.projections import (
    is_quantized,
    keep_rows,
    load_dense,
    load_stack,
    load_transposed,
    load_weight,
    skip_zero_bias,
    skip_zero_biases,
    storage_of,
)
from tokenmill.models.formats.settings import read_quantization
from tokenmill.models.formats.stack import Stack

__all__ = [
    "Stack",
    "is_quantized",
    "keep_rows",
    "load_dense",
    "load_stack",
    "load_transposed",
    "load_weight",
    "read_cache_scales",
    "read_quantization",
    "skip_zero_bias",
    "skip_zero_biases",
    "storage_of",
]
