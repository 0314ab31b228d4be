"""Loads projections' weights through the format that they are stored in."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace

from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.twins.quantized import dequantize
from tokenmill.kernels.weights import IntegerWeight, QuantizedWeight, Weight, tensors_of, write_rows
from tokenmill.models.formats.on_load import quantize_on_load
from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.formats.table import format_of
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.weights import Writer
from tokenmill.models.sharding import WeightSlice, slice_of


def load_weight(loader: Loader, name: str, weight_slice: WeightSlice) -> Weight:
    stack = load_stack(loader, [name], weight_slice)
    if stack.input_orders is None:
        return stack.weight
    assert isinstance(stack.weight, IntegerWeight)
    return replace(stack.weight, input_order=stack.input_orders[0])


def load_stack(loader: Loader, names: list[str], weight_slice: WeightSlice) -> Stack:
    """Load the same slice of several projections, for which `storage_of` must be equal."""
    stored = StoredStack(loader, names)
    quantization = loader.quantization
    if quantization and loader.is_dummy:
        quantization = quantization.of_module(stored.name)
    if quantization:
        if loader.is_dummy or quantization.is_on_load:
            return quantize_on_load(stored, quantization, weight_slice)
        if stored_format := format_of(loader, stored.name):
            return stored_format.read(stored, quantization, weight_slice)
    weights = stored.load("weight", weight_slice.num_outputs, weight_slice.num_inputs, part=weight_slice.take)
    return Stack(weights.flatten(0, 1))


def keep_rows(
    loader: Loader, names: tuple[str, ...], load: Callable[[], Weight], joined: Weight, first_row: int
) -> None:
    """Have an update of a projection's tensors reach its rows in a joined weight."""

    def write() -> None:
        try:
            write_rows(joined, first_row, load())
        except ValueError as error:
            raise ConfigError(f"{names[0]} cannot be updated: {error}. Start a new engine for it.") from None

    loader.weights.add(Writer(names, write), tensors_of(joined))


def storage_of(loader: Loader, name: str) -> Hashable:
    """Return what projections must have in common to be loaded as one stack."""
    stored_format = format_of(loader, name)
    tensors = stored_format.tensors if stored_format else ("weight",)
    storages = [loader.storage(f"{name}.{tensor}") for tensor in (*tensors, "bias")]
    return tensors, *storages


def load_transposed(loader: Loader, name: str, weight_slice: WeightSlice) -> Weight:
    """Load an unquantized weight that is stored as [num_inputs, num_outputs]."""
    shape = (weight_slice.num_inputs, weight_slice.num_outputs)
    return loader.load(f"{name}.weight", *shape, part=lambda stored: weight_slice.take(stored.T))


def load_dense(loader: Loader, name: str, num_outputs: int, num_inputs: int, rows: range | None = None) -> Tensor:
    """Return a small weight unpacked, however it is stored."""
    skip_zero_bias(loader, name, num_outputs)
    return loader.keep(functools.partial(_load_unpacked, loader, name, slice_of(num_outputs, num_inputs, rows)))


def _load_unpacked(loader: Loader, name: str, weight_slice: WeightSlice) -> Tensor:
    if not is_quantized(loader, name):
        return loader.load(f"{name}.weight", weight_slice.num_outputs, weight_slice.num_inputs, part=weight_slice.take)
    weight = load_weight(loader, name, weight_slice)
    assert isinstance(weight, QuantizedWeight)
    dense = dequantize(weight, loader.dtype)
    if weight.input_order is None:
        return dense
    return dense[:, weight.input_order.argsort()]


def is_quantized(loader: Loader, name: str) -> bool:
    return format_of(loader, name) is not None


def skip_zero_bias(loader: Loader, name: str, size: int) -> None:
    skip_zero_biases(loader, [name], size)


def skip_zero_biases(loader: Loader, names: list[str], size: int) -> None:
    """Some quantizers store a bias of zeros for layers that have none. The projections must be stored alike."""
    stored = StoredStack(loader, names)
    if not loader.quantization or not stored.has("bias"):
        return
    with loader.unnoted():
        are_used = stored.load("bias", size).any(1).tolist()
    for name, is_used in zip(names, are_used, strict=True):
        if is_used:
            raise ConfigError(f"The checkpoint holds {name}.bias, which its config.json has no place for.")
