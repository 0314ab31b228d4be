"""The gated delta rule. With S a matrix of keys by values, each token does:

S = decay * S;  correction = strength * (value - key @ S);  S += outer(key, correction);  output = query @ S
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.core.step import EXPORT
from tokenmill.kernels.batch import NO_ROW, Batch
from tokenmill.kernels.recurrence import CHUNK_TOKENS, DeltaInputs, DeltaShape, DeltaState, DeltaWeights

UNIT_EPS = 1e-6  # of the norm that gives queries and keys a length of 1


class _Item(NamedTuple):
    row: int
    tokens: slice  # in the batch
    position: int  # of its first token
    length_before: int  # of its matrices
    length_after: int


class _Tokens(NamedTuple):
    """Each is [num_value_heads, num_tokens, width]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    strengths: Tensor
    log_decays: Tensor


def locate_states(batch: Batch) -> None:
    """Fill the batch's spans, and move each row's state length to where the layers are about to bring it."""
    assert batch.states
    tables = batch.states.tables
    is_real = batch.rows != NO_ROW
    rows = batch.rows[is_real]
    zero = batch.ends.new_zeros(1)
    ends = batch.tables.length[rows] + torch.diff(batch.ends, prepend=zero)[is_real]
    if tables.final_length is None:
        num_drafts = torch.diff(batch.draw_ends, prepend=zero) - 1
        after = ends - (num_drafts + (batch.actions == EXPORT))[is_real]
    else:
        after = tables.final_length[rows]
    batch.states.spans[is_real] = torch.stack([tables.length[rows], after], dim=1)
    tables.length[rows] = after


def delta_net(inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
    """Convolve, run the recurrence, and return the gated, normalised outputs: [num_tokens, heads * value_dim]."""
    return _delta_net(inputs, weights, state, batch, batch.once(_list_items, batch))


def delta_net_token_by_token(inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
    out = inputs.qkv.new_zeros(len(inputs.qkv), weights.shape.num_value_heads * weights.shape.value_dim)
    for item in batch.once(_list_items, batch):
        length = item.length_before
        for position, index in enumerate(range(item.tokens.start, item.tokens.stop), item.position):
            single = _Item(item.row, slice(0, 1), position, length, item.length_after)
            own = DeltaInputs(*(each[index : index + 1] for each in inputs))
            out[index] = _delta_net(own, weights, state, batch, [single])[0]
            length = min(position + 1, item.length_after)
    return out


def _delta_net(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch, items: list[_Item]
) -> Tensor:
    assert batch.states
    shape = weights.shape
    strengths = inputs.strengths.flatten(1).float().sigmoid()
    time_steps = functional.softplus(inputs.time_steps.flatten(1).float() + weights.time_step_bias)
    log_decays = time_steps * weights.decay_rates
    out = strengths.new_zeros(len(strengths), shape.num_value_heads, shape.value_dim)
    for item in items:
        mixed = _convolve(inputs.qkv[item.tokens], weights.taps, state.recent[item.row], item.position)
        scalars = [each[item.tokens].T[..., None] for each in (strengths, log_decays)]
        tokens = _Tokens(*_split_heads(mixed, shape), *scalars)
        matrices = state.matrices[item.row]
        if not item.length_before:
            matrices.zero_()
        if len(mixed) > batch.states.tables.max_short:
            out[item.tokens] = _run_chunks(tokens, matrices).transpose(0, 1)
        else:
            out[item.tokens] = _run_tokens(tokens, matrices, state.pending[item.row], item).transpose(0, 1)
    gates = inputs.gates.float().reshape(out.shape)
    gates = functional.silu(gates) if weights.gating == "silu" else gates.sigmoid()
    normalised = functional.rms_norm(out, weights.gain.shape, weights.gain, weights.eps)
    return (normalised * gates).flatten(1).to(inputs.qkv.dtype)


def _list_items(batch: Batch) -> list[_Item]:
    assert batch.states
    ends = batch.ends.tolist()
    slices = map(slice, [0, *ends], ends)
    positions = batch.tables.length[batch.rows].tolist()
    columns = zip(batch.rows.tolist(), slices, positions, *batch.states.spans.T.tolist(), strict=True)
    return [_Item(*each) for each in columns if each[0] != NO_ROW]


def _convolve(qkv: Tensor, taps: Tensor, recent: Tensor, position: int) -> Tensor:
    """Return the activated convolution of one item's tokens, and leave the last of them in `recent`."""
    count = len(qkv)
    earlier = range(position - len(taps) + 1, position)
    past = [recent[each % len(recent)] if each >= 0 else torch.zeros_like(qkv[0]) for each in earlier]
    line = torch.cat([*(each[None] for each in past), qkv]).float()
    for index in range(max(count - len(recent), 0), count):
        recent[(position + index) % len(recent)] = qkv[index]
    return functional.silu(torch.stack([line[index : index + count] * tap for index, tap in enumerate(taps)]).sum(0))


def _split_heads(mixed: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    queries_and_keys = mixed[..., : 2 * shape.key_dim].unflatten(2, (2, -1))
    units = queries_and_keys * (queries_and_keys.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
    queries, keys = units.repeat_interleave(shape.group, dim=1).permute(2, 1, 0, 3)
    values = mixed[..., 2 * shape.key_dim :].reshape(len(mixed), -1, shape.value_dim).transpose(0, 1)
    return queries * shape.key_dim**-0.5, keys, values


def _run_tokens(tokens: _Tokens, stored: Tensor, pending: Tensor, item: _Item) -> Tensor:
    """Apply the pending tokens that were kept, and then the item's. `stored` follows only up to its new length."""
    _, key_dim, value_dim = stored.shape
    ring_size = pending.shape[1]
    matrices = stored
    outputs = []
    # Only a drafter that has rested can be further behind than the ring reaches.
    for position in range(max(item.length_before, item.position - ring_size), item.position + tokens.keys.shape[1]):
        if position >= item.length_after and matrices is stored:
            matrices = stored.clone()
        update = pending[:, position % ring_size, None, : key_dim + value_dim + 1]
        index = position - item.position
        if index < 0:
            key, correction, decay = update.split([key_dim, value_dim, 1], dim=2)
            matrices.mul_(decay).baddbmm_(key.mT, correction)
            continue
        query, key, value, strength, log_decay = (each[:, index, None] for each in tokens)
        decay = log_decay.exp()
        correction = strength * (value - key @ matrices.mul_(decay))
        outputs.append(query @ matrices.baddbmm_(key.mT, correction))
        if position >= item.length_after:
            update.copy_(torch.cat([key, correction, decay], dim=2))
    return torch.cat(outputs, dim=1)


def _run_chunks(tokens: _Tokens, matrices: Tensor) -> Tensor:
    """Within a chunk, each correction depends on the earlier ones through a triangular system."""
    outputs = []
    for queries, keys, values, strengths, log_decays in zip(
        *(each.split(CHUNK_TOKENS, 1) for each in tokens), strict=True
    ):
        sums = log_decays.cumsum(1)
        decays = (sums - sums.mT).clamp(max=0).exp().tril()  # [head, i, j]: from token j to token i
        overlaps = strengths * (keys @ keys.mT) * decays
        misses = strengths * (values - sums.exp() * (keys @ matrices))
        corrections = torch.linalg.solve_triangular(overlaps, misses, upper=False, unitriangular=True)
        outputs.append(sums.exp() * (queries @ matrices) + (queries @ keys.mT * decays) @ corrections)
        total = sums[:, -1:]
        matrices.mul_(total.exp()).baddbmm_(((total - sums).exp() * keys).mT, corrections)
    return torch.cat(outputs, dim=1)
