"""The gated delta rule. A short item takes one kernel, which reads and writes each matrix once for all its tokens."""

from collections.abc import Callable

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.core import step
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.delta_chunks import run_long_items
from tokenmill.kernels.gpu.delta_layer import (
    Item,
    Layer,
    convolve,
    describe_layer,
    matrix_of,
    normalise_output,
    read_gain,
    read_item,
    read_scalars,
    remember_inputs,
    to_unit_length,
)
from tokenmill.kernels.recurrence import DeltaInputs, DeltaState, DeltaWeights

_EXPORT = tl.constexpr(step.EXPORT)
_TILE = tl.constexpr(256)
_ANY_COUNT = tl.constexpr(1 << 30)  # of tokens in a short item
_NUMBERS_PER_WARP = 2048  # of a matrix, which stays in registers


def locate_states(batch: Batch) -> None:
    assert batch.states
    tables = batch.states.tables
    num_items = len(batch.rows)
    _locate_states[(triton.cdiv(num_items, _TILE.value),)](
        batch.rows, batch.ends, batch.draw_ends, batch.actions, batch.tables.length,
        tables.length, tables.final_length, batch.states.spans, num_items,
    )  # fmt: skip


def delta_net(inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
    return delta_net_with(run_short_items, inputs, weights, state, batch)


def delta_net_token_by_token(inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
    """Run long items like short ones. No product is fused with a sum, so a pending token gives the same bits later."""
    layer = describe_layer(inputs, weights, state, batch)
    out = inputs.qkv.new_empty(len(inputs.qkv), weights.shape.num_value_heads * weights.shape.value_dim)
    run_short_items(layer, len(batch.rows), state.pending, _ANY_COUNT.value, out, enable_fp_fusion=False)
    _remember_items[len(batch.rows), weights.shape.num_key_heads](layer, **card_of(out.device).chaining)
    return out


def delta_net_with(
    run_short: Callable[[Layer, int, Tensor, int, Tensor], None],
    inputs: DeltaInputs,
    weights: DeltaWeights,
    state: DeltaState,
    batch: Batch,
) -> Tensor:
    assert batch.states
    shape = weights.shape
    layer = describe_layer(inputs, weights, state, batch)
    out = inputs.qkv.new_empty(len(inputs.qkv), shape.num_value_heads * shape.value_dim)
    if len(batch.states.long_items):
        run_long_items(layer, shape, batch.states, out)
    run_short(layer, len(batch.rows), state.pending, batch.states.tables.max_short, out)
    return out


def run_short_items(
    layer: Layer, num_items: int, pending: Tensor, max_short: int, out: Tensor, **options: bool
) -> None:
    num_warps = min(max(layer.TILE.value**2 // _NUMBERS_PER_WARP, 1), 16)
    _run_short_items[(num_items * layer.NUM_VALUE_HEADS.value,)](
        layer, pending, pending.stride(0), out, max_short, *pending.shape[2:], max(num_warps, 4),
        num_warps=num_warps, num_stages=1, **card_of(out.device).chaining, **options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_items"])
def _locate_states(
    rows: tl.tensor, ends: tl.tensor, draw_ends: tl.tensor, actions: tl.tensor, lengths: tl.tensor,
    state_lengths: tl.tensor, final_lengths: tl.tensor, spans: tl.tensor, num_items: int,
) -> None:  # fmt: skip
    item = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    row = tl.load(rows + item, item < num_items, other=-1)
    is_real = row >= 0
    if final_lengths is None:
        count = tl.load(ends + item, is_real) - tl.load(ends + item - 1, is_real & (item > 0), other=0)
        num_draws = tl.load(draw_ends + item, is_real) - tl.load(draw_ends + item - 1, is_real & (item > 0), other=0)
        num_pending = num_draws - 1 + (tl.load(actions + item, is_real) == _EXPORT).to(tl.int32)
        after = tl.load(lengths + row, is_real) + count - num_pending
    else:
        after = tl.load(final_lengths + row, is_real)
    tl.store(spans + 2 * item, tl.load(state_lengths + row, is_real), is_real)
    tl.store(spans + 2 * item + 1, after, is_real)
    tl.store(state_lengths + row, after, is_real)


@triton.jit
def _run_short_items(
    layer: Layer, pending: tl.tensor, pending_stride: int, out: tl.tensor,
    MAX_SHORT: tl.constexpr, NUM_PENDING: tl.constexpr, UPDATE_WIDTH: tl.constexpr, NUM_PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program per item and value head."""
    index = tl.program_id(0) // layer.NUM_VALUE_HEADS
    head = tl.program_id(0) % layer.NUM_VALUE_HEADS
    item = read_item(layer, index)
    if (item.row < 0) | (item.count > MAX_SHORT):
        await_inputs(CHAINED)
        return
    length_before = tl.load(layer.spans + 2 * index)
    length_after = tl.load(layer.spans + 2 * index + 1)
    line = tl.arange(0, layer.TILE)
    column = tl.arange(0, layer.TILE)
    is_line = line < layer.KEY_DIM
    is_column = column < layer.VALUE_DIM
    stored = matrix_of(layer, item, head) + line[:, None] * layer.VALUE_DIM + column[None, :]
    inside = is_line[:, None] & is_column[None, :]
    matrix = tl.load(stored, inside & (length_before > 0), other=0)
    await_inputs(CHAINED)

    updates = pending + item.row * pending_stride + head * NUM_PENDING * UPDATE_WIDTH
    DECAY: tl.constexpr = layer.KEY_DIM + layer.VALUE_DIM
    if MAX_SHORT > 1:  # without drafts, a pending token is never kept
        for position in range(tl.maximum(length_before, item.position - NUM_PENDING), item.position):
            update = updates + position % NUM_PENDING * UPDATE_WIDTH
            kept_key = tl.load(update + line, is_line, other=0)
            kept_correction = tl.load(update + layer.KEY_DIM + column, is_column, other=0)
            matrix = matrix * tl.load(update + DECAY) + kept_key[:, None] * kept_correction[None, :]
            if position + 1 == length_after:
                tl.store(stored, matrix, inside)
        tl.debug_barrier()  # other threads are about to overwrite the updates

    for offset in range(item.count if MAX_SHORT > 1 else 1):
        # All loads come before the first barrier, so that their latencies overlap.
        strength, log_decay = read_scalars(layer, item, offset, head)
        gain = read_gain(layer, item, offset, head, column)
        query, key, value = _read_token(layer, item, offset, head, NUM_PARTS, MAX_SHORT != _ANY_COUNT)
        decay = tl.exp(log_decay)
        correction = strength * (value - decay * tl.sum(matrix * key[:, None], 0))
        matrix = matrix * decay + key[:, None] * correction[None, :]
        if item.position + offset + 1 == length_after:
            tl.store(stored, matrix, inside)
        elif item.position + offset >= length_after:
            update = updates + (item.position + offset) % NUM_PENDING * UPDATE_WIDTH
            tl.store(update + line, key, is_line)
            tl.store(update + layer.KEY_DIM + column, correction, is_column)
            tl.store(update + DECAY, decay)
        result = normalise_output(layer, tl.sum(matrix * query[:, None], 0)) * gain
        token = item.first_token + offset
        tl.store(out + (token * layer.NUM_VALUE_HEADS + head) * layer.VALUE_DIM + column, result, is_column)


@triton.jit
def _remember_items(layer: Layer, CHAINED: tl.constexpr) -> None:
    """A long item's inputs would go round the ring, while other programs still read it. So they enter it afterwards."""
    item = read_item(layer, tl.program_id(0))
    await_inputs(CHAINED)
    channel = tl.arange(0, triton.next_power_of_2(layer.HEAD_CHANNELS))
    if item.row >= 0:
        for offset in range(tl.maximum(item.count - layer.NUM_RECENT, 0), item.count):
            remember_inputs(layer, item, offset, tl.program_id(1), channel, channel < layer.HEAD_CHANNELS)


@triton.jit
def _read_token(
    layer: Layer, item: Item, offset: tl.tensor, head: tl.tensor, NUM_PARTS: tl.constexpr, REMEMBERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return its query, key and value, and put their inputs in the ring, in a slot that this step does not read."""
    # As three vectors, each would be convolved again by every thread that needs it for the matrix.
    # With a part for each warp, they get the matrix's layout, which Triton would otherwise change twice.
    key_head = head // layer.GROUP
    part = tl.arange(0, NUM_PARTS)[:, None]
    place = tl.arange(0, layer.TILE)[None, :]
    channel = part * layer.KEY_DIM + tl.where(part == 2, head % layer.GROUP * layer.VALUE_DIM, 0) + place
    is_channel = (part < 3) & (place < tl.where(part == 2, layer.VALUE_DIM, layer.KEY_DIM))
    x = convolve(layer, item, offset, key_head, channel, is_channel, True)
    if REMEMBERS:
        remember_inputs(layer, item, offset, key_head, channel, is_channel & ((part == 2) | (head % layer.GROUP == 0)))
    x = tl.where(part == 2, x, to_unit_length(x))
    query = tl.sum(tl.where(part == 0, x * layer.KEY_DIM**-0.5, 0), 0)
    return query, tl.sum(tl.where(part == 1, x, 0), 0), tl.sum(tl.where(part == 2, x, 0), 0)
