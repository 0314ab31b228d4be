"""Each running request's row of device state."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from tokenmill.core.config import MAX_LOGIT_RULES
from tokenmill.core.messages import Sampling
from tokenmill.core.step import RowStart, Step
from tokenmill.kernels.batch import UNTIL_MIN_LENGTH, RowTables
from tokenmill.kernels.transfer import ALIGNED_WORDS, upload

_FLOAT_SETTINGS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_INTEGER_SETTINGS = ("length", "prompt_length", "min_length", "top_k", "has_allowed", "num_rules")
_FLOATS = frozenset((*_FLOAT_SETTINGS, "rule_biases"))
# These keep the settings that must be above 0 so in float32.
_SMALLEST = 1e-30
_LARGEST = 1e30

Writes = NDArray[np.int64]  # [2, count]: places in the buffer, and the words to put there


class _Table(NamedTuple):
    offset: int
    width: int


class _LogitRules(NamedTuple):
    """As in RowTables."""

    rules: list[int]
    biases: list[float]
    prefixes: list[int]


class Rows:
    """The tables share one buffer of 32-bit words, so that all of a step's changes are one scatter."""

    def __init__(
        self,
        num_rows: int,
        max_model_len: int,
        block_size: int,
        vocab_size: int,
        device: torch.device,
        num_groups: int = 1,
    ) -> None:
        self._table_width = math.ceil(max_model_len / block_size / ALIGNED_WORDS) * ALIGNED_WORDS
        list_widths = {
            "token_ids": max_model_len + 1,  # a drafter reads each position's next token
            "blocks": num_groups * self._table_width,
            "seed": 2,
            "allowed": math.ceil(vocab_size / 32),
            "rules": MAX_LOGIT_RULES * 3,
            "rule_biases": MAX_LOGIT_RULES,
            "rule_prefixes": MAX_LOGIT_RULES,
        }
        self._layout: dict[str, _Table] = {}
        size = 0
        for name, width in (list_widths | dict.fromkeys(_FLOAT_SETTINGS + _INTEGER_SETTINGS, 1)).items():
            self._layout[name] = _Table(size, width)
            size += math.ceil(num_rows * width / ALIGNED_WORDS) * ALIGNED_WORDS
        self._words = torch.zeros(size, dtype=torch.int32, device=device)

        views = {}
        for name, (offset, width) in self._layout.items():
            view = self._words[offset : offset + num_rows * width]
            if name in list_widths:
                view = view.view(num_rows, width)
            views[name] = view.view(torch.float32) if name in _FLOATS else view
        self.tables, *self.later_groups = (
            RowTables(**views | {"blocks": blocks}) for blocks in views["blocks"].split(self._table_width, dim=1)
        )
        self.sampling = [Sampling()] * num_rows

    def update(self, step: Step) -> None:
        """Write the step's new rows and blocks."""
        writes = []
        for start in step.new_rows:
            self.sampling[start.row] = start.sampling
        if step.new_rows:
            rules = [_logit_rules(start.sampling) for start in step.new_rows]
            writes += [self._write_settings(step.new_rows, rules), self._write_lists(step.new_rows, rules)]
        if step.new_blocks:
            rows, groups, indices, blocks = np.array(step.new_blocks, np.int64).T
            writes.append(self._writes("blocks", rows, groups * self._table_width + indices, blocks))
        if step.first_tokens:
            rows, positions, tokens = np.array(step.first_tokens, np.int64).T
            writes.append(self._writes("token_ids", rows, positions, tokens))
            writes.append(self._writes("length", rows, 0, positions))
        if writes:
            places, words = upload(np.concatenate(writes, axis=1), self._words.device)
            self._words.index_copy_(0, places, words.int())

    def draft_places(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the index of the step's drafts in `token_ids`: [num_drafting, num_drafts]."""
        rows = upload(np.array(step.rows)[step.drafting, None], self._words.device)
        return rows, self.tables.length[rows] + torch.arange(1, step.num_drafts + 1, device=rows.device)

    def _writes(
        self, name: str, rows: NDArray[np.int64] | int, columns: NDArray[np.int64] | int, words: NDArray[np.int64]
    ) -> Writes:
        table = self._layout[name]
        return np.stack([table.offset + rows * table.width + columns, words])

    def _write_lists(self, starts: list[RowStart], all_rules: list[_LogitRules]) -> Writes:
        firsts = []
        lists = []
        for start, rules in zip(starts, all_rules, strict=True):
            for name, values in self._lists(start, rules).items():
                table = self._layout[name]
                firsts.append(table.offset + start.row * table.width)
                lists.append(np.asarray(values, np.int64))
                assert len(lists[-1]) <= table.width, name
            table = self._layout["blocks"]
            for group, blocks in enumerate(start.blocks):
                assert len(blocks) <= self._table_width
                firsts.append(table.offset + start.row * table.width + group * self._table_width)
                lists.append(np.maximum(np.array(blocks, np.int64), 0))  # NO_BLOCK is no address
        lengths = np.array(list(map(len, lists)))
        places = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        return np.stack([places, np.concatenate(lists)])

    def _write_settings(self, starts: list[RowStart], all_rules: list[_LogitRules]) -> Writes:
        columns: dict[str, ArrayLike] = {
            "length": [start.num_computed for start in starts],
            "prompt_length": [start.num_prompt_tokens for start in starts],
            "min_length": [start.num_prompt_tokens + start.sampling.min_tokens for start in starts],
            "top_k": [start.sampling.top_k for start in starts],
            "has_allowed": [start.sampling.allowed_tokens is not None for start in starts],
            "num_rules": [len(rules.biases) for rules in all_rules],
        }
        for name in _FLOAT_SETTINGS:
            values = [getattr(start.sampling, name) for start in starts]
            if name in ("top_p", "repetition_penalty"):
                values = [min(max(value, _SMALLEST), _LARGEST) for value in values]
            columns[name] = _float_words(values)
        offsets = np.array([self._layout[name].offset for name in columns])
        places = offsets[:, None] + [start.row for start in starts]
        return np.stack([places.ravel(), np.array(list(columns.values()), np.int64).ravel()])

    def _lists(self, start: RowStart, rules: _LogitRules) -> dict[str, ArrayLike]:
        sampling = start.sampling
        lists: dict[str, ArrayLike] = {
            "token_ids": start.token_ids,
            "seed": np.array([sampling.seed], np.uint64).view(np.int32),
        }
        if rules.biases:
            lists["rules"] = rules.rules
            lists["rule_prefixes"] = rules.prefixes
            lists["rule_biases"] = _float_words(rules.biases)
        if sampling.allowed_tokens is not None:
            lists["allowed"] = np.frombuffer(sampling.allowed_tokens, np.int32)
        return lists


def _float_words(values: list[float]) -> NDArray[np.int32]:
    return np.array(values, np.float32).view(np.int32)


def _logit_rules(sampling: Sampling) -> _LogitRules:
    """Express logit_bias, min_tokens and bad words as rules."""
    rules: list[int] = []
    biases: list[float] = []
    prefixes: list[int] = []
    for token, bias in sampling.logit_bias.items():
        rules += (token, 0, 0)
        biases.append(bias)
    for token in sampling.masked_until_min_tokens:
        rules += (token, 0, UNTIL_MIN_LENGTH)
        biases.append(-math.inf)
    for *prefix, token in sampling.bad_words:
        rules += (token, len(prefixes), len(prefix))
        biases.append(-math.inf)
        prefixes += prefix
    return _LogitRules(rules, biases, prefixes)
