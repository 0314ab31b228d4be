"""From a step's hidden states to its tokens, scores and exported logits."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.config import EngineConfig
from tokenmill.core.messages import Sampling
from tokenmill.core.step import EXPORT, SAMPLE, Step, StepResult
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.transfer import download, upload
from tokenmill.models.base import Model
from tokenmill.worker.graphs import Graphs
from tokenmill.worker.inputs import Shape, StepInputs
from tokenmill.worker.loras import Loras
from tokenmill.worker.rows import Rows
from tokenmill.worker.scores import CHUNK_ROWS, PendingScores, group_draws, mark_candidates, read_candidates, score

_SCORED_ROWS = (2, 4, 8, 16, 32, 64, CHUNK_ROWS)  # a prompt's scores meet the head with more rows than draws may


class Sampler:
    """`project` and `draw` are stages with graphs. What only some requests want runs eagerly around them."""

    def __init__(
        self,
        config: EngineConfig,
        kernels: Kernels,
        model: Model,
        loras: Loras,
        rows: Rows,
        inputs: StepInputs,
        graphs: Graphs,
        hidden: Tensor,  # [max_step_tokens, hidden_size]: where the forward pass leaves its result
        max_draws: int,
    ) -> None:
        self._kernels = kernels
        self._model = model
        self._loras = loras
        self._rows = rows
        self._inputs = inputs
        self._graphs = graphs
        self._hidden = hidden
        self._device = hidden.device
        self._scores_are_raw = config.logprobs_mode.startswith("raw")
        self._lists_candidates = config.training.returns_candidates
        self._normalises = config.logprobs_mode.endswith("logprobs")
        vocab_size = len(model.embeddings) if model.can_generate else 1
        self.logits = hidden.new_empty(max_draws, vocab_size, dtype=torch.float32)
        self._drawn = hidden.new_zeros(max_draws, dtype=torch.int32)  # a drafter's rehearsal embeds them unwritten
        self.patch_logits: Callable[[Tensor], Tensor] | None = None  # a trainer's edit of what the model gives

    def project(self, shape: Shape) -> None:
        self._project(self._inputs.batch(shape).draw_tokens, shape.has_loras, out=self.logits[: shape.num_items])

    def draw(self, shape: Shape) -> None:
        batch = self._inputs.batch(shape)
        drawn = self.draw_from_logits(batch)
        self._kernels.advance_rows(batch, drawn)

    def draw_from_logits(self, batch: Batch) -> Tensor:
        """Drafters draw here too: with the request's own options and noise, their tokens are likeliest to be right."""
        logits = self.logits[: len(batch.rows)]
        drawn = self._drawn[: len(batch.rows)]
        self._kernels.edit_logits(logits, batch.draw_rows, batch.next_positions, batch.tables)
        self._kernels.sample(logits, batch.draw_rows, batch.next_positions, batch.tables, drawn)
        return drawn

    def launch(self, step: Step, shape: Shape, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        """Sample a step whose forward pass is launched. Call the result once the device has caught up."""
        prompt_scores = self._score_prompts(step) if step.scored_positions else {}
        self._graphs.run(self.project, shape._replace(has_loras=bool(step.lora_slots)))
        first_draws = step.first_draws()
        self._patch(self.logits[: first_draws[-1]])
        exported = {
            item: download(self.logits[first_draws[item]])
            for item, action in enumerate(step.actions)
            if action == EXPORT
        }
        groups = group_draws(self._wanting_scores(step, first_draws))
        indices = [upload(np.array(group.draws), self._device) for group in groups]
        raw_logits = [self.logits[index] for index in indices] if self._scores_are_raw else None
        for item, logits in step.edited_logits.items():
            self.logits[first_draws[item]] = upload(np.frombuffer(logits, np.float32).copy(), self._device)
        if masks:
            self._mask(masks)

        self._graphs.run(self.draw, shape)
        drawn = download(self._drawn[: first_draws[-1]])
        pending = []
        for group, index in zip(groups, indices, strict=True):
            source = raw_logits.pop(0) if raw_logits else self._processed_logits(index, shape)
            drawn_ids = self._drawn[index]
            pending.append(score(self._kernels, source, drawn_ids, group.num_top, group.named_ids, self._normalises))
        candidates = self._list_candidates(step, first_draws, shape)

        def read() -> StepResult:
            result = StepResult(token_ids=drawn.tolist())
            for group, scores in zip(groups, pending, strict=True):
                result.scores.update(zip(group.draws, scores.read(), strict=True))
            for item, chunks in prompt_scores.items():
                result.prompt_scores[item] = [scores for chunk in chunks for scores in chunk.read()]
            for draws, bits in candidates:
                result.candidates.update(zip(draws, read_candidates(bits), strict=True))
            result.logits = {item: logits.numpy().tobytes() for item, logits in exported.items()}
            return result

        return read

    def rehearse(self) -> None:
        """Compile the mask, and take as much memory as scores ever do, so that it can be measured."""
        self._mask({0: bytes(math.ceil(self.logits.shape[1] / 32) * 4)})
        raw_logits = [chunk.clone() for chunk in self.logits.split(CHUNK_ROWS)]
        logits = self.logits.new_zeros(CHUNK_ROWS, raw_logits[0].shape[1])
        zeros = self._drawn.new_zeros(CHUNK_ROWS)
        for num_rows in _SCORED_ROWS if self._model.can_generate else ():
            self._project(zeros[:num_rows], has_loras=False, out=logits[:num_rows])
        if self._lists_candidates or not self._scores_are_raw:
            logits = self._kernels.filtered_logits(logits, zeros, self._rows.tables)
        score(self._kernels, logits, zeros, num_top=1)

    def _wanting_scores(self, step: Step, first_draws: Sequence[int]) -> dict[int, Sampling]:
        wanted: dict[int, Sampling] = {}  # by draw
        for item, (row, action) in enumerate(zip(step.rows, step.actions, strict=True)):
            sampling = self._rows.sampling[row]
            if action == SAMPLE and sampling.num_logprobs is not None:
                wanted |= dict.fromkeys(range(first_draws[item], first_draws[item + 1]), sampling)
        return wanted

    def _list_candidates(self, step: Step, first_draws: Sequence[int], shape: Shape) -> list[tuple[list[int], Tensor]]:
        """Start to download, for some draws at a time, which tokens the request's filters have left."""
        if not self._lists_candidates:
            return []
        draws: list[int] = []
        for item, (row, action) in enumerate(zip(step.rows, step.actions, strict=True)):
            if action == SAMPLE and self._rows.sampling[row].lists_candidates:
                draws += range(first_draws[item], first_draws[item + 1])
        pending = []
        for first in range(0, len(draws), CHUNK_ROWS):
            chunk = draws[first : first + CHUNK_ROWS]
            index = upload(np.array(chunk), self._device)
            pending.append((chunk, mark_candidates(self._processed_logits(index, shape), self._drawn[index])))
        return pending

    def _patch(self, logits: Tensor) -> None:
        if self.patch_logits:
            logits.copy_(self.patch_logits(logits))

    def _project(self, tokens: Tensor, has_loras: bool, out: Tensor) -> Tensor:
        lora_slots = self._loras.token_slots.index_select(0, tokens) if has_loras else None
        with self._loras.applied(lora_slots):
            return self._model.head(self._kernels.look_up(self._hidden, tokens), out)

    def _mask(self, masks: dict[int, bytes]) -> None:
        draws = upload(np.array(list(masks)), self._device)
        words = np.stack([np.frombuffer(mask, np.int32) for mask in masks.values()])
        self._kernels.mask_logits(self.logits, draws, upload(words, self._device))

    def _processed_logits(self, index: Tensor, shape: Shape) -> Tensor:
        rows = self._inputs.batch(shape).draw_rows[index]
        return self._kernels.filtered_logits(self.logits[index], rows, self._rows.tables)

    def _score_prompts(self, step: Step) -> dict[int, list[PendingScores]]:
        firsts = np.cumsum(step.counts) - step.counts
        pending: dict[int, list[PendingScores]] = {}
        for item, (begin, end) in step.scored_positions.items():
            row = step.rows[item]
            offset = int(firsts[item]) - step.starts[item]  # from a position to its token in the batch
            tokens = torch.arange(offset + begin, offset + end, dtype=torch.int32, device=self._device)
            targets = self._rows.tables.token_ids[row, begin + 1 : end + 1].split(CHUNK_ROWS)
            num_top = self._rows.sampling[row].num_prompt_logprobs or 0
            pending[item] = []
            for chunk, token_ids in zip(tokens.split(CHUNK_ROWS), targets, strict=True):
                logits = self.logits.new_empty(len(chunk), self.logits.shape[1])
                self._project(chunk, item in step.lora_slots, out=logits)
                self._patch(logits)
                pending[item].append(score(self._kernels, logits, token_ids, num_top, normalise=self._normalises))
        return pending
