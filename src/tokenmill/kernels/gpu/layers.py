"""The element-wise work between a layer's matrix products, one kernel for each gap."""

import triton
from torch import Tensor
from triton import language as tl

from tokenmill.kernels.batch import Batch
from tokenmill.kernels.gpu.card import await_inputs, card_of
from tokenmill.kernels.twins.layers import Activation

_ACTIVATION_TILE = 1024
_HEADS_PER_PROGRAM = 8


def add_and_normalise(
    residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    num_tokens, width = residual.shape
    out, tile = residual.new_empty(residual.shape), triton.next_power_of_2(width)
    _add_and_normalise[(num_tokens,)](
        residual, update, weight, bias, out, eps, width, tile,
        num_warps=min(max(tile // 512, 1), 16), **card_of(out.device).chaining,
    )  # fmt: skip
    return out


def activate(x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
    num_tokens, width = len(x), x.shape[1] // (1 + is_gated)
    out = x.new_empty(num_tokens, width)
    grid = (num_tokens * triton.cdiv(width, _ACTIVATION_TILE),)
    _activate[grid](x, out, activation, is_gated, width, _ACTIVATION_TILE, **card_of(out.device).chaining)
    return out


def rotate_and_cache(
    qkv: Tensor, cache: Tensor, cos_sin: Tensor, batch: Batch, head_norms: Tensor | None, eps: float
) -> Tensor:
    num_tokens, num_all_heads, head_dim = qkv.shape
    num_kv_heads = cache.shape[2]
    num_heads = num_all_heads - 2 * num_kv_heads
    _rotate_and_cache[(num_tokens * triton.cdiv(num_all_heads, _HEADS_PER_PROGRAM),)](
        qkv, cache, cos_sin, batch.positions, batch.slots, head_norms, eps,
        num_heads, num_kv_heads, head_dim, triton.next_power_of_2(head_dim // 2), _HEADS_PER_PROGRAM,
        num_warps=2, **card_of(qkv.device).chaining,
    )  # fmt: skip
    return qkv[:, :num_heads]


@triton.jit
def _add_and_normalise(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: float,
    WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, TILE)
    inside = column < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, inside, other=0).to(tl.float32)
    await_inputs(CHAINED)
    total = tl.load(residual + place, inside, other=0)
    if update is not None:
        total = (total.to(tl.float32) + tl.load(update + place, inside, other=0).to(tl.float32)).to(total.dtype)
        tl.store(residual + place, total, inside)
    x = total.to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + column, inside, other=0).to(tl.float32)
    tl.store(out + place, x, inside)


@triton.jit
def _activate(
    inputs: tl.tensor, out: tl.tensor, KIND: tl.constexpr, IS_GATED: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    NUM_TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // NUM_TILES).to(tl.int64)
    column = tl.program_id(0) % NUM_TILES * TILE + tl.arange(0, TILE)
    inside, source = column < WIDTH, inputs + token * (2 * WIDTH if IS_GATED else WIDTH) + column
    await_inputs(CHAINED)
    x = tl.load(source, inside).to(tl.float32)
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(z)) / 2 is sigmoid(2z)
    else:
        x = tl.where(x < 0, 0, x)
    if IS_GATED:
        x *= tl.load(source + WIDTH, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, x, inside)


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor, cache: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    head_norms: tl.tensor, eps: float, NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    TILE_HALF: tl.constexpr, TILE_HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    NUM_ALL: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    NUM_TILES: tl.constexpr = (NUM_ALL + TILE_HEADS - 1) // TILE_HEADS
    HALF: tl.constexpr = HEAD_DIM // 2
    token = (tl.program_id(0) // NUM_TILES).to(tl.int64)
    head = (tl.program_id(0) % NUM_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    column = tl.arange(0, TILE_HALF)[None, :]
    inside = (head < NUM_ALL) & (column < HALF)
    is_query, is_value = head < NUM_HEADS, head >= NUM_HEADS + NUM_KV_HEADS

    slot = tl.load(slots + token).to(tl.int64)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * HEAD_DIM + column
    cos, sin = tl.load(angles, column < HALF, other=0), tl.load(angles + HALF, column < HALF, other=0)
    await_inputs(CHAINED)
    source = qkv + (token * NUM_ALL + head) * HEAD_DIM + column
    raw_low, raw_high = tl.load(source, inside, other=0), tl.load(source + HALF, inside, other=0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + eps)
        gains = head_norms + tl.where(is_query, 0, HEAD_DIM) + column
        low *= scale * tl.load(gains, inside, other=0).to(tl.float32)
        high *= scale * tl.load(gains + HALF, inside, other=0).to(tl.float32)
    new_low = tl.where(is_value, raw_low, (low * cos - high * sin).to(raw_low.dtype))
    new_high = tl.where(is_value, raw_high, (high * cos + low * sin).to(raw_low.dtype))

    tl.store(source, new_low, inside & is_query)
    tl.store(source + HALF, new_high, inside & is_query)
    target = cache + (slot * 2 * NUM_KV_HEADS + head - NUM_HEADS) * HEAD_DIM + column
    is_cached = inside & (head >= NUM_HEADS) & (slot >= 0)
    tl.store(target, new_low, is_cached)
    tl.store(target + HALF, new_high, is_cached)
