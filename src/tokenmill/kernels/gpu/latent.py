"""Latent attention. Long items attend to expanded keys and values, as kernels/expansion.py plans; the rest do not."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton import language as tl

from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.attention_work import PREFILL_QUERIES
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu import attention
from tokenmill.kernels.gpu import pieces as fields
from tokenmill.kernels.gpu.by_head import multiply_by_head
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.gpu.heads import Heads, Operands, describe_heads, find_heads
from tokenmill.kernels.twins.latent import Attend, attend_in_latent_space

AttendExpanded = Callable[[Operands, Tensor, Batch, AttentionSettings, Tensor], None]


def attend_latent(
    plain: Tensor, queries: Tensor, cache: Tensor, expansion: Tensor, batch: Batch, settings: AttentionSettings
) -> Tensor:
    return attend_with(attention.attend, attend_expanded, plain, queries, cache, expansion, batch, settings)


def attend_with(
    attend: Attend,
    attend_round: AttendExpanded,
    plain: Tensor,
    queries: Tensor,
    cache: Tensor,
    expansion: Tensor,
    batch: Batch,
    settings: AttentionSettings,
) -> Tensor:
    num_tokens, num_heads, plain_dim = plain.shape
    _, head_width, rank = expansion.shape
    out = plain.new_empty(num_tokens, num_heads, head_width - plain_dim)
    plan = batch.expansion
    if plan is None:
        attend_in_latent_space(attend, plain, queries, cache, expansion, batch, settings, out, multiply_by_head)
        return out

    if count := plan.num_other_tokens:
        others = replace(batch, prefill_work=plan.other_work)
        attend_in_latent_space(attend, plain[:count], queries[:count], cache, expansion, others, settings, out[:count])
    log_weights = plain.new_empty(num_tokens, num_heads, dtype=torch.float32)
    for slots, pieces in plan.rounds:
        latents = cache[:, 0].index_select(0, slots).to(plain.dtype)  # [num_keys, 1, rank + tail_dim]
        expanded = functional.linear(latents[:, 0, :rank], expansion.flatten(0, 1)).unflatten(1, (num_heads, -1))
        tails = queries[..., rank:], latents[..., rank:]
        operands = describe_heads(plain, expanded[..., :plain_dim], expanded[..., plain_dim:], out, tails)
        attend_round(operands, pieces, batch, settings, log_weights)
    return out


def attend_expanded(
    operands: Operands, pieces: Tensor, batch: Batch, settings: AttentionSettings, log_weights: Tensor
) -> None:
    card = card_of(pieces.device)
    num_heads = log_weights.shape[1]
    tile_queries, tile_keys, num_warps = (128, 32, 8) if operands.out.data.itemsize == 2 else (32, 16, 4)
    if operands.out.data.shape[2] > 128 and card.shared_bytes < 160 << 10:  # as in GLM-4.7-Flash
        tile_queries = min(tile_queries, 64)
    _attend_expanded[len(pieces) * num_heads, PREFILL_QUERIES // tile_queries](
        operands, log_weights, pieces, settings.scale * settings.key_scale * math.log2(math.e), settings.value_scale,
        num_heads, tile_queries, tile_keys, num_warps=num_warps, num_stages=2, **card.chaining,
    )  # fmt: skip


@triton.jit
def _attend_expanded(
    operands: Operands, log_weights: tl.tensor, pieces: tl.tensor, scale: float, value_scale: float,
    NUM_HEADS: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """An earlier round's result counts as one more key, with that round's weight."""
    piece = pieces + tl.program_id(0) // NUM_HEADS * fields.PIECE_WIDTH
    head = tl.program_id(0) % NUM_HEADS
    first_query = tl.load(piece + fields.FIRST_QUERY) + tl.program_id(1) * TILE_QUERIES
    count = tl.load(piece + fields.NUM_TOKENS)
    past = tl.load(piece + fields.FIRST_POSITION)
    first_key = tl.load(piece + fields.FIRST_KEY)
    end = tl.minimum(tl.load(piece + fields.NUM_KEYS), past + tl.minimum(count, first_query + TILE_QUERIES))
    await_inputs(CHAINED)
    if first_query >= count:
        return

    query = first_query + tl.arange(0, TILE_QUERIES)
    token = tl.load(piece + fields.FIRST_TOKEN) + query
    resumes = (query < count) & (tl.load(piece + fields.RESUMES) > 0)
    q = _load_tile(operands.query, token, head, query < count)
    q_tail = _load_tile(operands.query_tail, token, head, query < count)
    total = _load_tile(operands.out, token, head, resumes).to(tl.float32) / value_scale
    peak = tl.load(log_weights + token * NUM_HEADS + head, resumes, other=-1e30)
    mass = resumes.to(tl.float32)
    for start in range(0, end, TILE_KEYS):
        key = start + tl.arange(0, TILE_KEYS)
        k = _load_tile(operands.key, first_key + key, head, key < end)
        k_tail = _load_tile(operands.key_tail, first_key + key, head, key < end)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        scores = tl.where(key[None, :] <= tl.minimum(past + query, end - 1)[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * decay + tl.sum(weights, 1)
        v = _load_tile(operands.value, first_key + key, head, key < end)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")

    mass = tl.where(query < count, mass, 1)
    column = tl.arange(0, total.shape[1])[None, :]
    inside = (query < count)[:, None] & (column < operands.out.SIZE)
    tl.store(find_heads(operands.out, token, head)[:, None] + column, total * (value_scale / mass)[:, None], inside)
    tl.store(log_weights + token * NUM_HEADS + head, peak + tl.log2(mass), query < count)


@triton.jit
def _load_tile(heads: Heads, token: tl.tensor, head: int, is_real: tl.tensor) -> tl.tensor:
    column = tl.arange(0, heads.TILE)[None, :]
    return tl.load(find_heads(heads, token, head)[:, None] + column, is_real[:, None] & (column < heads.SIZE), other=0)
