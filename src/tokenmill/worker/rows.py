"""Each running request's row of device state."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from tokenmill.core.config import MAX_LOGIT_RULES
from tokenmill.core.messages import Sampling
from tokenmill.core.step import RowStart, Step
from tokenmill.kernels.batch import UNTIL_MIN_LENGTH, RowTables
from tokenmill.worker.transfer import upload

_FLOAT_SETTINGS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_INTEGER_SETTINGS = ("length", "prompt_length", "min_length", "top_k", "has_allowed", "num_rules")
_FLOATS = frozenset((*_FLOAT_SETTINGS, "rule_biases"))
_SMALLEST, _LARGEST = 1e-30, 1e30  # keep settings that must be above 0 so in float32


class Rows:
    """The tables share one buffer of 32-bit words, so that all of a step's changes are one scatter."""

    def __init__(
        self, num_rows: int, max_model_len: int, block_size: int, vocab_size: int, device: torch.device
    ) -> None:
        widths = {
            "token_ids": max_model_len + 1,  # a drafter reads each position's next token
            "blocks": -(-max_model_len // block_size),
            "seed": 2,
            "allowed": -(-vocab_size // 32),
            "rules": MAX_LOGIT_RULES * 3,
            "rule_biases": MAX_LOGIT_RULES,
            "rule_prefixes": MAX_LOGIT_RULES,
        }
        self._layout: dict[str, tuple[int, int]] = {}  # offset and width
        size = 0
        for name, width in (widths | dict.fromkeys(_FLOAT_SETTINGS + _INTEGER_SETTINGS, 1)).items():
            self._layout[name] = (size, width)
            size += -(-num_rows * width // 4) * 4  # kernels like tensors that start at a multiple of 16 bytes
        self._words = torch.zeros(size, dtype=torch.int32, device=device)
        views = {}
        for name, (offset, width) in self._layout.items():
            view = self._words[offset : offset + num_rows * width].view(num_rows, *([width] if name in widths else []))
            views[name] = view.view(torch.float32) if name in _FLOATS else view
        self.tables = RowTables(**views)
        self.sampling = [Sampling()] * num_rows

    def update(self, step: Step) -> None:
        """Write the step's new rows and blocks."""
        changes = [change for start in step.new_rows for change in self._start(start)]
        if step.new_blocks:
            rows, indices, blocks = np.array(step.new_blocks, np.int64).T
            offset, width = self._layout["blocks"]
            changes.append(np.stack([offset + rows * width + indices, blocks]))
        if step.first_tokens:
            rows, positions, tokens = np.array(step.first_tokens, np.int64).T
            offset, width = self._layout["token_ids"]
            changes += [
                np.stack([offset + rows * width + positions, tokens]),
                np.stack([self._layout["length"][0] + rows, positions]),
            ]
        if changes:
            places, words = upload(np.concatenate(changes, axis=1), self._words.device)
            self._words.index_copy_(0, places, words.int())

    def draft_places(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the index of the step's drafts in `token_ids`: [num_drafting, num_drafts]."""
        rows = upload(np.array(step.rows)[step.drafting, None], self._words.device)
        return rows, self.tables.length[rows] + torch.arange(1, step.num_drafts + 1, device=rows.device)

    def _start(self, start: RowStart) -> list[NDArray[np.int64]]:
        sampling = self.sampling[start.row] = start.sampling
        rules, biases, prefixes = _logit_rules(sampling)
        settings = {
            "length": start.num_computed,
            "prompt_length": start.num_prompt_tokens,
            "min_length": start.num_prompt_tokens + sampling.min_tokens,
            "top_k": sampling.top_k,
            "has_allowed": sampling.allowed_token_ids is not None,
            "num_rules": len(biases),
        }
        floats = {name: getattr(sampling, name) for name in _FLOAT_SETTINGS}
        for name in ("top_p", "repetition_penalty"):
            floats[name] = min(max(floats[name], _SMALLEST), _LARGEST)
        places = [self._layout[name][0] + start.row for name in settings | floats]
        words = [*settings.values(), *np.array(list(floats.values()), np.float32).view(np.int32)]
        changes = [np.array([places, words], np.int64)]

        lists: dict[str, ArrayLike] = {
            "token_ids": start.token_ids,
            "blocks": start.blocks,
            "seed": np.array([sampling.seed], np.uint64).view(np.int32),
        }
        if biases:
            lists |= {"rules": rules, "rule_prefixes": prefixes}
            lists["rule_biases"] = np.array(biases, np.float32).view(np.int32)
        if sampling.allowed_token_ids is not None:
            bits = np.zeros(self._layout["allowed"][1] * 32, np.bool_)
            bits[sampling.allowed_token_ids] = True
            lists["allowed"] = np.packbits(bits, bitorder="little").view(np.int32)
        for name, values in lists.items():
            (offset, width), array = self._layout[name], np.asarray(values, np.int64)
            assert len(array) <= width, name
            changes.append(np.stack([np.arange(len(array)) + offset + start.row * width, array]))
        return changes


def _logit_rules(sampling: Sampling) -> tuple[list[int], list[float], list[int]]:
    """Express logit_bias, min_tokens and bad words as the rules of RowTables."""
    rules: list[int] = []
    prefixes: list[int] = []
    for token in sampling.logit_bias:
        rules += (token, 0, 0)
    for token in sampling.masked_until_min_tokens:
        rules += (token, 0, UNTIL_MIN_LENGTH)
    for *prefix, token in sampling.bad_words:
        rules += (token, len(prefixes), len(prefix))
        prefixes += prefix
    biases = list(sampling.logit_bias.values())
    return rules, biases + [-np.inf] * (len(rules) // 3 - len(biases)), prefixes
