"""What the kernels of a gated delta net share: a description of the layer, and the work around its recurrence."""

from typing import Any, NamedTuple

import triton
from triton import language as tl

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu.card import constants
from tokenmill.kernels.gpu.layers import sigmoid
from tokenmill.kernels.recurrence import DeltaInputs, DeltaState, DeltaWeights
from tokenmill.kernels.twins import delta as twin

UNIT_EPS = tl.constexpr(twin.UNIT_EPS)


class Strided(NamedTuple):
    """A tensor of [num_tokens, num_key_heads, width]."""

    data: Any
    token_stride: int
    head_stride: int


class Layer(NamedTuple):
    qkv: Strided
    gates: Strided
    strengths: Strided
    time_steps: Strided
    taps: Any
    decay_rates: Any
    time_step_bias: Any
    gain: Any
    eps: float
    matrices: Any
    matrices_stride: int  # from row to row
    recent: Any
    recent_stride: int
    rows: Any
    ends: Any
    lengths: Any
    spans: Any
    NUM_KEY_HEADS: tl.constexpr
    NUM_VALUE_HEADS: tl.constexpr
    GROUP: tl.constexpr
    KEY_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    HEAD_CHANNELS: tl.constexpr
    NUM_TAPS: tl.constexpr
    NUM_RECENT: tl.constexpr
    GATES_BY_SILU: tl.constexpr
    TILE: tl.constexpr  # covers a key, and a value


class Item(NamedTuple):
    row: Any
    first_token: Any  # in the batch
    count: Any
    position: Any  # of its first token


def describe_layer(inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Layer:
    assert batch.states
    shape = weights.shape
    qkv, gates, strengths, time_steps = (Strided(each, each.stride(0), each.stride(1)) for each in inputs)
    tile = triton.next_power_of_2(max(shape.key_dim, shape.value_dim, 16))
    sizes = constants(
        shape.num_key_heads, shape.num_value_heads, shape.group, shape.key_dim, shape.value_dim, shape.head_channels,
        shape.num_taps, state.recent.shape[1], weights.gating == "silu", tile,
    )  # fmt: skip
    return Layer(
        qkv, gates, strengths, time_steps, weights.taps, weights.decay_rates, weights.time_step_bias, weights.gain,
        weights.eps, state.matrices, state.matrices.stride(0), state.recent, state.recent.stride(0),
        batch.rows, batch.ends, batch.tables.length, batch.states.spans, *sizes,
    )  # fmt: skip


@triton.jit
def read_item(layer: Layer, index: tl.tensor) -> Item:
    row = tl.load(layer.rows + index).to(tl.int64)
    first_token = tl.load(layer.ends + index - 1, index > 0, other=0)
    count = tl.load(layer.ends + index) - first_token
    return Item(row, first_token.to(tl.int64), count, tl.load(layer.lengths + row, row >= 0, other=0))


# Below, `offset` counts an item's tokens. It is one number, or a column of them against a row of channels.


@triton.jit
def convolve(
    layer: Layer, item: Item, offset: tl.tensor, key_head: tl.tensor, channel: tl.tensor, is_channel: tl.tensor,
    reaches_ring: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Inputs from before the item come from the row's ring, and those from before the sequence are 0."""
    inside = is_channel & (offset < item.count)
    total = tl.zeros(inside.shape, tl.float32)
    for back in tl.static_range(layer.NUM_TAPS):
        x = tl.load(place_in(layer.qkv, item, offset - back, key_head) + channel, inside & (offset >= back), other=0)
        total += x.to(tl.float32) * load_tap(layer, back, key_head, channel, is_channel)
    if reaches_ring:
        for back in tl.static_range(1, layer.NUM_TAPS):
            is_recent = inside & (offset < back) & (item.position + offset >= back)
            recent = tl.load(place_in_ring(layer, item, offset - back, key_head) + channel, is_recent, other=0)
            total += recent.to(tl.float32) * load_tap(layer, back, key_head, channel, is_channel)
    return total * sigmoid(total)


@triton.jit
def load_tap(layer: Layer, back: int, key_head: tl.tensor, channel: tl.tensor, is_channel: tl.tensor) -> tl.tensor:
    """Return the weights of the input that lies so many tokens back."""
    tap = layer.NUM_TAPS - 1 - back
    return tl.load(layer.taps + (tap * layer.NUM_KEY_HEADS + key_head) * layer.HEAD_CHANNELS + channel, is_channel, 0)


@triton.jit
def to_unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + UNIT_EPS)


@triton.jit
def remember_inputs(
    layer: Layer, item: Item, offset: tl.tensor, key_head: tl.tensor, channel: tl.tensor, inside: tl.tensor
) -> None:
    x = tl.load(place_in(layer.qkv, item, offset, key_head) + channel, inside)
    tl.store(place_in_ring(layer, item, offset, key_head) + channel, x, inside)


@triton.jit
def read_scalars(layer: Layer, item: Item, offset: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the strength and the logarithm of the decay, which are both 0 past the item's end."""
    inside = offset < item.count
    key_head = head // layer.GROUP
    strength = tl.load(place_in(layer.strengths, item, offset, key_head) + head % layer.GROUP, inside, other=0)
    x = tl.load(place_in(layer.time_steps, item, offset, key_head) + head % layer.GROUP, inside, other=0)
    x = x.to(tl.float32) + tl.load(layer.time_step_bias + head)
    time_step = tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))
    log_decay = time_step * tl.load(layer.decay_rates + head)
    return tl.where(inside, sigmoid(strength.to(tl.float32)), 0), tl.where(inside, log_decay, 0)


@triton.jit
def read_gain(layer: Layer, item: Item, offset: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Return what multiplies the normalised output: the norm's weight, times the activated gate."""
    is_column = column < layer.VALUE_DIM
    place = place_in(layer.gates, item, offset, head // layer.GROUP) + head % layer.GROUP * layer.VALUE_DIM
    gate = tl.load(place + column, is_column & (offset < item.count), other=0).to(tl.float32)
    gain = tl.load(layer.gain + column, is_column, other=0) * sigmoid(gate)
    return gain * gate if layer.GATES_BY_SILU else gain


@triton.jit
def normalise_output(layer: Layer, x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / layer.VALUE_DIM + layer.eps)


@triton.jit
def matrix_of(layer: Layer, item: Item, head: tl.tensor) -> tl.tensor:
    return layer.matrices + item.row * layer.matrices_stride + head * layer.KEY_DIM * layer.VALUE_DIM


@triton.jit
def place_in(tensor: Strided, item: Item, offset: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    return tensor.data + (item.first_token + offset) * tensor.token_stride + key_head * tensor.head_stride


@triton.jit
def place_in_ring(layer: Layer, item: Item, offset: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    slot = tl.maximum(item.position + offset, 0) % layer.NUM_RECENT
    return layer.recent + item.row * layer.recent_stride + (slot * layer.NUM_KEY_HEADS + key_head) * layer.HEAD_CHANNELS
