"""Masks, biases and penalties. A row without them costs a few loads, and a row with them only touches its tokens."""

import torch
import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.batch import UNTIL_MIN_LENGTH, RowTables

_UNTIL_MIN_LENGTH = tl.constexpr(UNTIL_MIN_LENGTH)
_TILE = tl.constexpr(1024)
_MAX_PROGRAMS = 128  # each needs a scratch row as long as the vocabulary


def edit_logits(logits: Tensor, rows: Tensor, positions: Tensor, tables: RowTables) -> None:
    num_items, vocab_size = logits.shape
    num_programs = min(num_items, _MAX_PROGRAMS)
    counts = logits.new_empty(num_programs, vocab_size, dtype=torch.int32)
    _edit_logits[(num_programs,)](
        logits, rows, positions, counts, tables.token_ids, tables.prompt_length, tables.min_length,
        tables.has_allowed, tables.allowed, tables.num_rules, tables.rules, tables.rule_biases, tables.rule_prefixes,
        tables.repetition_penalty, tables.frequency_penalty, tables.presence_penalty,
        num_items, tables.token_ids.stride(0), vocab_size, tables.rule_biases.shape[1], num_warps=8,
    )  # fmt: skip


def mask_logits(logits: Tensor, items: Tensor, masks: Tensor) -> None:
    _mask_logits[(len(items),)](logits, items, masks, logits.shape[1], num_warps=8)


@triton.jit
def _mask_logits(logits: tl.tensor, items: tl.tensor, masks: tl.tensor, VOCAB_SIZE: tl.constexpr) -> None:
    item = tl.load(items + tl.program_id(0)).to(tl.int64)
    _mask(logits + item * VOCAB_SIZE, masks + tl.program_id(0) * ((VOCAB_SIZE + 31) // 32), VOCAB_SIZE)


@triton.jit(do_not_specialize=["num_items", "token_stride"])
def _edit_logits(
    all_logits: tl.tensor, rows: tl.tensor, positions: tl.tensor, all_counts: tl.tensor,
    row_tokens: tl.tensor, prompt_lengths: tl.tensor, min_lengths: tl.tensor,
    has_allowed: tl.tensor, allowed: tl.tensor,
    num_rules: tl.tensor, rules: tl.tensor, rule_biases: tl.tensor, rule_prefixes: tl.tensor,
    repetition_penalties: tl.tensor, frequency_penalties: tl.tensor, presence_penalties: tl.tensor,
    num_items: int, token_stride: int, VOCAB_SIZE: tl.constexpr, MAX_RULES: tl.constexpr,
) -> None:  # fmt: skip
    counts = all_counts + tl.program_id(0).to(tl.int64) * VOCAB_SIZE
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        row = tl.load(rows + item).to(tl.int64)
        if row >= 0:
            logits = all_logits + tl.cast(item, tl.int64) * VOCAB_SIZE
            tokens = row_tokens + row * token_stride
            position = tl.load(positions + item)
            prompt_length = tl.load(prompt_lengths + row)
            if tl.load(has_allowed + row) != 0:
                _mask(logits, allowed + row * ((VOCAB_SIZE + 31) // 32), VOCAB_SIZE)
            _apply_rules(
                logits, tokens, position, prompt_length, tl.load(min_lengths + row), tl.load(num_rules + row),
                rules + row * MAX_RULES * 3, rule_biases + row * MAX_RULES, rule_prefixes + row * MAX_RULES,
            )  # fmt: skip
            repetition = tl.load(repetition_penalties + row)
            frequency = tl.load(frequency_penalties + row)
            presence = tl.load(presence_penalties + row)
            if (repetition != 1) | (frequency != 0) | (presence != 0):
                _penalise(logits, tokens, counts, position, prompt_length, repetition, frequency, presence)


@triton.jit
def _mask(logits: tl.tensor, allowed: tl.tensor, VOCAB_SIZE: tl.constexpr) -> None:
    for start in range(0, VOCAB_SIZE, 8 * _TILE):
        token = start + tl.arange(0, 8 * _TILE)
        word = tl.load(allowed + token // 32, token < VOCAB_SIZE, other=-1)
        tl.store(logits + token, float("-inf"), (word >> (token % 32)) & 1 == 0)
    tl.debug_barrier()


@triton.jit
def _apply_rules(
    logits: tl.tensor, tokens: tl.tensor, position: int, prompt_length: int, min_length: int, num_rules: int,
    rules: tl.tensor, biases: tl.tensor, prefixes: tl.tensor,
) -> None:  # fmt: skip
    for start in range(0, num_rules, _TILE):
        rule = start + tl.arange(0, _TILE)
        exists = rule < num_rules
        first = tl.load(rules + rule * 3 + 1, exists, other=0)
        length = tl.load(rules + rule * 3 + 2, exists, other=0)
        holds = exists & tl.where(
            length == _UNTIL_MIN_LENGTH, position < min_length, position - length >= prompt_length
        )
        for offset in range(tl.max(length)):
            compares = holds & (offset < length)
            found = tl.load(tokens + position - length + offset, compares, other=0)
            holds &= found == tl.load(prefixes + first + offset, compares, other=0)
        token = tl.load(rules + rule * 3, holds, other=0)
        tl.atomic_add(logits + token, tl.load(biases + rule, holds, other=0), holds, sem="relaxed")
    tl.debug_barrier()


@triton.jit
def _penalise(
    logits: tl.tensor, tokens: tl.tensor, counts: tl.tensor, position: int, prompt_length: int,
    repetition: float, frequency: float, presence: float,
) -> None:  # fmt: skip
    """Walk the row three times: clear its tokens' counts, count, and let one occurrence of each token claim it."""
    for walk in tl.static_range(3):
        for start in range(0, position, _TILE):
            place = start + tl.arange(0, _TILE)
            token = tl.load(tokens + place, place < position, other=-1)
            if walk == 0:
                tl.store(counts + token, 0, token >= 0)
            elif walk == 1:
                tl.atomic_add(counts + token, 1, (token >= 0) & (place >= prompt_length), sem="relaxed")
            else:
                count = tl.atomic_xchg(counts + token, tl.full((_TILE,), -1, tl.int32), token >= 0, sem="relaxed")
                claims = (token >= 0) & (count >= 0)
                value = tl.load(logits + token, claims, other=0, cache_modifier=".cg")  # rules wrote it atomically
                value = tl.where(value > 0, value / repetition, value * repetition)
                tl.store(logits + token, value - (frequency * count + tl.where(count > 0, presence, 0)), claims)
        tl.debug_barrier()
