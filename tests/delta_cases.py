"""A gated delta net's layer, driven step by step as the worker drives it, and its definition in float64."""

import torch
from kernel_cases import DEVICE, randn, row_start
from torch.nn import functional

from tokenmill.core.messages import Sampling
from tokenmill.core.step import CONTINUE, Step
from tokenmill.kernels.recurrence import DeltaInputs, DeltaState, DeltaWeights, StateTables
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.rows import Rows


class Layer:
    """Each row has a fixed sequence of inputs. Its memory starts as NaN, and so do the tokens that pad a step."""

    def __init__(self, shape, dtype, num_rows, length, max_drafts=0, gating="silu", is_drafter=False):
        heads, self.shape = shape.num_value_heads, shape
        self.weights = DeltaWeights(
            shape=shape, taps=randn(shape.num_taps, shape.num_key_heads, shape.head_channels) / 2,
            decay_rates=-torch.logspace(-3, 1, heads, device=DEVICE), time_step_bias=randn(heads),
            gain=randn(shape.value_dim), eps=1e-6, gating=gating,
        )  # fmt: skip
        self._widths = [shape.head_channels, shape.group * shape.value_dim, shape.group, shape.group]
        self.inputs = randn(num_rows, length, shape.num_key_heads, -(-sum(self._widths) // 16) * 16, dtype=dtype)
        sizes = [
            (heads, shape.key_dim, shape.value_dim),
            (shape.num_taps + max_drafts, shape.num_key_heads, shape.head_channels),
            (heads, max(max_drafts, 1), shape.update_width),
        ]
        kinds = [torch.float32, dtype, torch.float32]
        self.state = DeltaState(
            *(
                torch.full((num_rows, 2, *size), torch.nan, dtype=kind, device=DEVICE)[:, 1]
                for size, kind in zip(sizes, kinds, strict=True)
            )
        )
        rows = Rows(num_rows, length, 16, 100, DEVICE)
        rows.update(Step(new_rows=[row_start(row, [0], Sampling()) for row in range(num_rows)]))
        self.lengths = rows.tables.length
        self.final_lengths = self.lengths.clone() if is_drafter else None
        tables = StateTables(self.lengths.clone(), self.final_lengths, 1 + max_drafts)
        largest = Shape(num_rows * length + 3, num_rows * (1 + max_drafts) + 3, decodes_only=False)
        self._step_inputs = StepInputs(largest, rows.tables, 16, [None], state_tables=tables)

    def run(self, kernels, counts, action=CONTINUE, drafting=(), spoiled=()):
        """Return the outputs of each row in `counts`. `spoiled` names the (row, offset) of tokens that are wrong."""
        step = Step(list(counts), list(counts.values()), [action] * len(counts), self.lengths[list(counts)].tolist())
        step.drafting = [step.rows.index(row) for row in drafting]
        step.num_drafts = counts[drafting[0]] - 1 if drafting else 0
        shape = Shape(sum(step.counts) + 3, step.num_draws + 3, decodes_only=max(step.counts) == 1)
        self._step_inputs.write(step, shape)
        batch = self._step_inputs.batch(shape)
        parts = {
            row: self.inputs[row, start:][: counts[row]].clone() for row, start in zip(counts, step.starts, strict=True)
        }
        for row, offset in spoiled:
            parts[row][offset] = torch.randn_like(parts[row][offset])
        flat = torch.cat([*parts.values(), torch.full_like(self.inputs[0, :3], torch.nan)])
        kernels.locate_states(batch)
        out = kernels.delta_net(self._split(flat), self.weights, self.state, batch)
        return dict(zip(counts, out[:-3].split(step.counts), strict=True))

    def expected(self, row):
        shape, weights = self.shape, self.weights
        qkv, gates, strengths, time_steps = (each.double() for each in self._split(self.inputs[row]))
        line = functional.pad(qkv.flatten(1).T, (shape.num_taps - 1, 0))
        taps = weights.taps.double().flatten(1).T[:, None]
        mixed = functional.silu(functional.conv1d(line, taps, groups=len(line))).T.view(qkv.shape)
        queries, keys, values = mixed.tensor_split([shape.key_dim, 2 * shape.key_dim], dim=2)
        queries, keys = (
            (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt()).repeat_interleave(shape.group, 1)
            for x in (queries, keys)
        )
        values = values.reshape(len(qkv), -1, shape.value_dim)
        decays = (weights.decay_rates * functional.softplus(time_steps.flatten(1) + weights.time_step_bias)).exp()
        matrix, outputs = values.new_zeros(shape.num_value_heads, shape.key_dim, shape.value_dim), []
        for query, key, value, strength, decay in zip(queries, keys, values, strengths.flatten(1), decays, strict=True):
            matrix = matrix * decay[:, None, None]
            correction = strength.sigmoid()[:, None] * (value - torch.einsum("hk,hkv->hv", key, matrix))
            matrix = matrix + torch.einsum("hk,hv->hkv", key, correction)
            outputs.append(torch.einsum("hk,hkv->hv", query, matrix) / shape.key_dim**0.5)
        out = functional.rms_norm(torch.stack(outputs), (shape.value_dim,), weights.gain.double(), weights.eps)
        gates = gates.flatten(1)
        return out.flatten(1) * gates.sigmoid() * (gates if weights.gating == "silu" else 1)

    def _split(self, inputs):
        return DeltaInputs(*inputs[..., : sum(self._widths)].split(self._widths, dim=2))
