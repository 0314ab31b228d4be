"""From a step's hidden states to its tokens, scores and exported logits."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.config import LogprobsMode
from tokenmill.core.step import EXPORT, SAMPLE, Step, StepResult
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.twins.sampling import filtered_logits
from tokenmill.models.base import Model
from tokenmill.worker.graphs import Graphs
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.rows import Rows
from tokenmill.worker.scores import CHUNK_ROWS, PendingScores, group_by_request, score
from tokenmill.worker.transfer import download, upload


class Sampler:
    """`project` and `draw` are stages with graphs. What only some requests want runs eagerly around them."""

    def __init__(
        self,
        kernels: Kernels,
        model: Model,
        rows: Rows,
        inputs: StepInputs,
        graphs: Graphs,
        hidden: Tensor,  # [max_step_tokens, hidden_size]: where the forward pass leaves its result
        mode: LogprobsMode,
    ) -> None:
        self._kernels, self._model, self._rows, self._inputs, self._graphs = kernels, model, rows, inputs, graphs
        self._hidden, self._device = hidden, hidden.device
        self._scores_are_raw, self._normalises = mode.startswith("raw"), mode.endswith("logprobs")
        max_items = min(len(rows.sampling), len(hidden))
        self._logits = hidden.new_empty(
            max_items, len(model.embeddings) if model.can_generate else 1, dtype=torch.float32
        )
        self._drawn = hidden.new_empty(max_items, dtype=torch.int32)

    def project(self, shape: Shape) -> None:
        last_states = self._hidden.index_select(0, self._inputs.batch(shape).last_tokens)
        self._model.head(last_states, out=self._logits[: shape.num_items])

    def draw(self, shape: Shape) -> None:
        batch, logits, drawn = (
            self._inputs.batch(shape),
            self._logits[: shape.num_items],
            self._drawn[: shape.num_items],
        )
        self._kernels.edit_logits(logits, batch.rows, batch.next_positions, batch.tables)
        self._kernels.sample(logits, batch.rows, batch.next_positions, batch.tables, drawn)
        self._kernels.advance_rows(batch, drawn)

    def launch(self, step: Step, shape: Shape) -> Callable[[], StepResult]:
        """Sample a step whose forward pass is launched. Call the result once the device has caught up."""
        prompt_scores = self._score_prompts(step) if step.scored_positions else {}
        self._graphs.run(self.project, shape)
        exported, wanted = {}, {}
        for item, (row, action) in enumerate(zip(step.rows, step.actions, strict=True)):
            if action == EXPORT:
                exported[item] = download(self._logits[item])
            elif action == SAMPLE and self._rows.sampling[row].num_logprobs is not None:
                wanted[item] = self._rows.sampling[row]
        groups = group_by_request(wanted)
        indices = [upload(np.array(items), self._device) for items, _, _ in groups]
        raw_logits = [self._logits[index] for index in indices] if self._scores_are_raw else None
        for item, logits in step.edited_logits.items():
            self._logits[item] = upload(np.frombuffer(logits, np.float32).copy(), self._device)

        self._graphs.run(self.draw, shape)
        drawn = download(self._drawn[: len(step.rows)])
        scores = []
        for (items, num_top, named_ids), index in zip(groups, indices, strict=True):
            source = raw_logits.pop(0) if raw_logits else self._processed_logits(index, shape)
            scores.append((items, score(source, self._drawn[index], num_top, named_ids, self._normalises)))

        return lambda: StepResult(
            token_ids=drawn.tolist(),
            scores={item: s for items, pending in scores for item, s in zip(items, pending.read(), strict=True)},
            prompt_scores={item: [s for part in parts for s in part.read()] for item, parts in prompt_scores.items()},
            logits={item: logits.numpy().tobytes() for item, logits in exported.items()},
        )

    def rehearse_scores(self) -> None:
        """Take as much memory as scores ever do, so that it can be measured."""
        raw_logits = self._logits.clone()
        logits = self._logits.new_zeros(CHUNK_ROWS, raw_logits.shape[1])
        score(logits, self._drawn.new_zeros(CHUNK_ROWS), num_top=1)

    def _processed_logits(self, index: Tensor, shape: Shape) -> Tensor:
        return filtered_logits(self._logits[index], self._inputs.batch(shape).rows[index], self._rows.tables)

    def _score_prompts(self, step: Step) -> dict[int, list[PendingScores]]:
        firsts = np.cumsum(step.counts) - step.counts
        pending: dict[int, list[PendingScores]] = {}
        for item, (begin, end) in step.scored_positions.items():
            row, offset = step.rows[item], int(firsts[item]) - step.starts[item]
            states = self._hidden[offset + begin : offset + end].split(CHUNK_ROWS)
            targets = self._rows.tables.token_ids[row, begin + 1 : end + 1].split(CHUNK_ROWS)
            num_top = self._rows.sampling[row].num_prompt_logprobs or 0
            pending[item] = []
            for chunk, token_ids in zip(states, targets, strict=True):
                # The copy is aligned like every other input, so that it needs no kernel of its own.
                logits = self._model.head(chunk.clone(), out=self._logits.new_empty(len(chunk), self._logits.shape[1]))
                pending[item].append(score(logits, token_ids, num_top, normalise=self._normalises))
        return pending
