"""Rotary position tables, and the scalings that stretch them over longer contexts."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.models.spec import DecoderSpec, NotBuiltInError


def context_lengths(spec: DecoderSpec) -> tuple[int, int]:
    """Return the default context length, and the longest that the scaling allows."""
    kind, factor = spec.rope["rope_type"], spec.rope.get("factor") or 1
    if kind == "yarn":
        longest = max(spec.max_positions, int(_trained_length(spec) * factor))
    else:
        longest = int(spec.max_positions * factor) if kind in ("linear", "dynamic") else spec.max_positions
    # A dynamic scaling changes every position once it is stretched, so it is stretched only on request.
    return spec.max_positions if kind == "dynamic" else longest, longest


def rope_tables(spec: DecoderSpec, max_model_len: int) -> list[Tensor]:
    """Return the table for full attention and, if they have their own, the one for sliding layers."""
    if spec.names.positions:
        return []
    kinds = [spec.rope, *([{"rope_type": "default"} | spec.sliding_rope] if spec.sliding_rope else [])]
    return [_table(replace(spec, rope=rope), max_model_len) for rope in kinds]


def _table(spec: DecoderSpec, max_model_len: int) -> Tensor:  # [max_model_len, head_dim]: cosines, then sines
    kind = spec.rope["rope_type"]
    if kind not in _SCALINGS:
        raise NotBuiltInError(f"The RoPE scaling {kind!r} is not supported. These are: {', '.join(_SCALINGS)}.")
    if spec.rope.get("partial_rotary_factor", 1) != 1:
        raise NotBuiltInError("A partial_rotary_factor other than 1 is not supported.")
    try:
        frequencies, magnitude = _SCALINGS[kind](spec, max_model_len)
    except KeyError as error:
        raise ConfigError(f"The RoPE scaling {kind!r} needs the setting {error}.") from None
    angles = torch.outer(torch.arange(max_model_len, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude


def _frequencies(spec: DecoderSpec, theta_factor: float = 1.0) -> Tensor:
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
    return 1 / (spec.rope["rope_theta"] * theta_factor) ** exponents


def _trained_length(spec: DecoderSpec) -> int:
    return spec.rope.get("original_max_position_embeddings") or spec.max_positions


def _stretch(spec: DecoderSpec) -> float:
    return spec.rope.get("factor") or spec.max_positions / _trained_length(spec)


def _blend(spec: DecoderSpec, share_slowed: Tensor) -> Tensor:
    plain = _frequencies(spec)
    return torch.lerp(plain, plain / _stretch(spec), share_slowed.clamp(0, 1))


def _dynamic(spec: DecoderSpec, max_model_len: int) -> tuple[Tensor, float]:
    excess = max(max_model_len / spec.max_positions - 1, 0)
    return _frequencies(spec, (1 + spec.rope["factor"] * excess) ** (spec.head_dim / (spec.head_dim - 2))), 1.0


def _llama3(spec: DecoderSpec, max_model_len: int) -> tuple[Tensor, float]:
    turns = _frequencies(spec) * _trained_length(spec) / math.tau
    few, many = spec.rope["low_freq_factor"], spec.rope["high_freq_factor"]
    return _blend(spec, (many - turns) / max(many - few, 1e-6)), 1.0


def yarn_gain(spec: DecoderSpec, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(_stretch(spec), 1))


def _yarn(spec: DecoderSpec, max_model_len: int) -> tuple[Tensor, float]:
    def pair_that_turns(times: float) -> float:
        return spec.head_dim / 2 * math.log(_trained_length(spec) / (times * math.tau), spec.rope["rope_theta"])

    rope = spec.rope
    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, spec.head_dim - 1)
    frequencies = _blend(spec, (torch.arange(spec.head_dim // 2, dtype=torch.float32) - first) / (last - first or 1e-3))
    has_weights = rope.get("mscale") and rope.get("mscale_all_dim")
    magnitude = (
        yarn_gain(spec, rope["mscale"]) / yarn_gain(spec, rope["mscale_all_dim"]) if has_weights else yarn_gain(spec)
    )
    return frequencies, rope.get("attention_factor") or magnitude


def _longrope(spec: DecoderSpec, max_model_len: int) -> tuple[Tensor, float]:
    divisors = spec.rope["long_factor" if max_model_len > _trained_length(spec) else "short_factor"]
    magnitude = math.sqrt(1 + math.log(max(_stretch(spec), 1), _trained_length(spec)))
    return _frequencies(spec) / torch.tensor(divisors, dtype=torch.float32), spec.rope.get(
        "attention_factor"
    ) or magnitude


# Each gives the frequencies and the table's magnitude. Cached keys must stay valid, so a scaling that
# depends on the sequence's length takes it to be max_model_len.
_SCALINGS: dict[str, Callable[[DecoderSpec, int], tuple[Tensor, float]]] = {
    "default": lambda spec, _: (_frequencies(spec), 1.0),
    "linear": lambda spec, _: (_frequencies(spec) / spec.rope["factor"], 1.0),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
