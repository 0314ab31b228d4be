"""The gated delta rule for short items with heads of 128, whose speed is that of reading and writing their matrices.

Each warp holds some columns of a matrix, so a sum over keys stays within the warp. All that a token needs from earlier
steps is loaded while the kernel before this one still runs. This is Gluon, which Triton's interpreter cannot run.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu import delta
from tokenmill.kernels.gpu.card import IS_INTERPRETED, await_inputs, card_of
from tokenmill.kernels.gpu.delta_layer import (
    UNIT_EPS,
    Item,
    Layer,
    matrix_of,
    place_in,
    place_in_ring,
    read_gain,
    read_item,
    read_scalars,
)
from tokenmill.kernels.gpu.layers import sigmoid
from tokenmill.kernels.gpu.versions import barrier
from tokenmill.kernels.recurrence import DeltaInputs, DeltaState, DeltaWeights

_DIM = gl.constexpr(128)
_WARPS = gl.constexpr(8)
_MATRIX = gl.constexpr(gl.BlockedLayout([4, 4], [8, 4], [1, _WARPS.value], [1, 0]))
_LINES = gl.constexpr(gl.SliceLayout(1, _MATRIX.value))
_COLUMNS = gl.constexpr(gl.SliceLayout(0, _MATRIX.value))
_MAX_REGISTERS = 128  # so that two programs share a multiprocessor


def delta_net(inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
    fits = weights.shape.key_dim == weights.shape.value_dim == _DIM.value and not IS_INTERPRETED
    return delta.delta_net_with(_run if fits else delta.run_short_items, inputs, weights, state, batch)


def _run(layer: Layer, num_items: int, pending: Tensor, max_short: int, out: Tensor) -> None:
    _recur[(num_items * layer.NUM_VALUE_HEADS.value,)](
        layer, pending, pending.stride(0), out, max_short, *pending.shape[2:],
        num_warps=_WARPS.value, maxnreg=_MAX_REGISTERS, **card_of(out.device).chaining,
    )  # fmt: skip


@gluon.jit
def _recur(
    layer: Layer, pending: gl.tensor, pending_stride: int, out: gl.tensor,
    MAX_SHORT: gl.constexpr, NUM_PENDING: gl.constexpr, UPDATE_WIDTH: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """One program per item and value head."""
    index = gl.program_id(0) // layer.NUM_VALUE_HEADS
    head = gl.program_id(0) % layer.NUM_VALUE_HEADS
    length_before = gl.load(layer.spans + 2 * index)
    length_after = gl.load(layer.spans + 2 * index + 1)
    item = read_item(layer, index)
    if (item.row < 0) | (item.count > MAX_SHORT):
        await_inputs(CHAINED)
        return
    line = gl.arange(0, _DIM, _LINES)
    column = gl.arange(0, _DIM, _COLUMNS)
    stored = matrix_of(layer, item, head) + (line[:, None] * _DIM + column[None, :])
    matrix = gl.load(stored, length_before > 0, other=0)

    # The parts are the query, the key and the value. A fourth repeats the value, to make a power of two.
    place = gl.arange(0, 4 * _DIM, gl.BlockedLayout([2], [32], [_WARPS], [0]))
    part = place // _DIM
    channel = gl.where(part < 2, part, 2 + head % layer.GROUP) * _DIM + place % _DIM
    is_own = (part == 2) | ((part < 2) & (head % layer.GROUP == 0))
    key_head = head // layer.GROUP
    taps = _load_taps(layer, key_head, channel)
    window = _load_window(layer, item, key_head, channel)
    mixed = gl.allocate_shared_memory(gl.float32, [4 * _DIM], gl.SwizzledSharedLayout(1, 1, 1, [0]))

    updates = pending + item.row * pending_stride + head * NUM_PENDING * UPDATE_WIDTH
    if MAX_SHORT > 1:  # without drafts, a pending token is never kept
        for position in range(gl.maximum(length_before, item.position - NUM_PENDING), item.position):
            update = updates + position % NUM_PENDING * UPDATE_WIDTH
            kept_key = gl.load(update + line)
            kept_correction = gl.load(update + _DIM + column)
            matrix = matrix * gl.load(update + 2 * _DIM) + kept_key[:, None] * kept_correction[None, :]
            if position + 1 == length_after:
                gl.store(stored, matrix)
    await_inputs(CHAINED)

    for offset in range(item.count if MAX_SHORT > 1 else 1):
        x = gl.load(place_in(layer.qkv, item, offset, key_head) + channel)
        strength, log_decay = read_scalars(layer, item, offset, head)
        gain = read_gain(layer, item, offset, head, column)
        gl.store(place_in_ring(layer, item, offset, key_head) + channel, x, is_own)  # a slot that is not in the window
        convolved, window = _convolve_token(window, x, taps)
        mixed.store(convolved)
        barrier()  # also, all threads have read the updates by now

        query = mixed.slice(0, _DIM).load(_LINES)
        query_scale = _unit_scale(query) * _DIM**-0.5
        recalled = gl.sum(matrix * query[:, None], 0)
        key = mixed.slice(_DIM, _DIM).load(_LINES)
        key *= _unit_scale(key)
        overlap = gl.sum(key * query)
        value = mixed.slice(2 * _DIM, _DIM).load(_COLUMNS)
        decay = gl.exp(log_decay)
        correction = strength * (value - decay * gl.sum(matrix * key[:, None], 0))
        matrix = matrix * decay + key[:, None] * correction[None, :]
        if item.position + offset + 1 == length_after:
            gl.store(stored, matrix)
        elif item.position + offset >= length_after:
            update = updates + (item.position + offset) % NUM_PENDING * UPDATE_WIDTH
            gl.store(update + line, key)
            gl.store(update + _DIM + column, correction)
            gl.store(update + 2 * _DIM, decay)
        result = (decay * recalled + overlap * correction) * query_scale
        result *= gl.rsqrt(gl.sum(result * result) / _DIM + layer.eps) * gain
        gl.store(out + ((item.first_token + offset) * layer.NUM_VALUE_HEADS + head) * _DIM + column, result)


@gluon.jit
def _load_taps(layer: Layer, key_head: gl.tensor, channel: gl.tensor) -> gl.tuple:
    taps: gl.tuple = ()
    for tap in gl.static_range(layer.NUM_TAPS):
        taps += (gl.load(layer.taps + (tap * layer.NUM_KEY_HEADS + key_head) * layer.HEAD_CHANNELS + channel),)
    return taps


@gluon.jit
def _load_window(layer: Layer, item: Item, key_head: gl.tensor, channel: gl.tensor) -> gl.tuple:
    """Return the inputs that precede the item, oldest first. Those from before the sequence are 0."""
    window: gl.tuple = ()
    for tap in gl.static_range(layer.NUM_TAPS - 1):
        offset = tap + 1 - layer.NUM_TAPS
        place = place_in_ring(layer, item, offset, key_head)
        window += (gl.load(place + channel, item.position + offset >= 0, other=0),)
    return window


@gluon.jit
def _convolve_token(window: gl.tuple, x: gl.tensor, taps: gl.tuple) -> tuple[gl.tensor, gl.tuple]:
    """Return the activated convolution, and the next token's window."""
    window += (x,)
    total = window[0].to(gl.float32) * taps[0]
    later: gl.tuple = ()
    for tap in gl.static_range(1, len(taps)):
        total += window[tap].to(gl.float32) * taps[tap]
        later += (window[tap],)
    return total * sigmoid(total), later


@gluon.jit
def _unit_scale(x: gl.tensor) -> gl.tensor:
    return gl.rsqrt(gl.sum(x * x) + UNIT_EPS)
