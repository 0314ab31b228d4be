"""Rotary position tables, and the scalings that stretch them over longer contexts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.models.spec import DecoderSpec, NotBuiltInError


class _Rotation(NamedTuple):
    frequencies: Tensor  # [head_dim / 2], in radians per position
    magnitude: float = 1.0


def context_lengths(spec: DecoderSpec) -> tuple[int, int]:
    """Return the default context length, and the longest that the scaling allows."""
    kind = spec.rope["rope_type"]
    factor = spec.rope.get("factor") or 1
    if kind == "yarn":
        longest = max(spec.max_positions, int(_trained_length(spec) * factor))
    elif kind in ("linear", "dynamic"):
        longest = int(spec.max_positions * factor)
    else:
        longest = spec.max_positions
    # A dynamic scaling changes every position once it is stretched, so it is stretched only on request.
    default = spec.max_positions if kind == "dynamic" else longest
    return default, longest


def rope_tables(spec: DecoderSpec, max_model_len: int) -> list[Tensor]:
    """Return the table for full attention and, if they have their own, the one for sliding layers."""
    if spec.names.positions:
        return []
    full_spec = replace(spec, head_dim=spec.full_attention.head_dim) if spec.full_attention else spec
    tables = [_table(full_spec, max_model_len)]
    if spec.sliding_rope:
        sliding_spec = replace(spec, rope={"rope_type": "default"} | spec.sliding_rope)
        tables.append(_table(sliding_spec, max_model_len))
    return tables


def yarn_gain(spec: DecoderSpec, weight: float = 1.0) -> float:
    """Return what YaRN multiplies queries and keys by, to keep attention as sharp over a longer context."""
    return 1 + 0.1 * weight * math.log(max(_scaling_factor(spec), 1))


def _table(spec: DecoderSpec, max_model_len: int) -> Tensor:  # [max_model_len, rotary_dim]: cosines, then sines
    kind = spec.rope["rope_type"]
    if kind not in _SCALINGS:
        raise NotBuiltInError(f"The RoPE scaling {kind!r} is not supported. These are: {', '.join(_SCALINGS)}.")
    if spec.rotary_dim:
        spec = replace(spec, head_dim=spec.rotary_dim)
    elif spec.rope.get("partial_rotary_factor", 1) != 1 and kind != "proportional":
        raise NotBuiltInError("A partial_rotary_factor other than 1 is not supported.")
    try:
        rotation = _SCALINGS[kind](spec, max_model_len)
    except KeyError as error:
        raise ConfigError(f"The RoPE scaling {kind!r} needs the setting {error}.") from None
    positions = torch.arange(max_model_len, dtype=torch.float32)
    angles = torch.outer(positions, rotation.frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rotation.magnitude


def _frequencies(spec: DecoderSpec, theta_factor: float = 1.0) -> Tensor:
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
    return 1 / (spec.rope["rope_theta"] * theta_factor) ** exponents


def _trained_length(spec: DecoderSpec) -> int:
    return spec.rope.get("original_max_position_embeddings") or spec.max_positions


def _scaling_factor(spec: DecoderSpec) -> float:
    return spec.rope.get("factor") or spec.max_positions / _trained_length(spec)


def _interpolate(spec: DecoderSpec, ramp: Tensor) -> Tensor:
    """Return frequencies that are unscaled where `ramp` is 0 or less, and scaled linearly where it is 1 or more."""
    unscaled = _frequencies(spec)
    return torch.lerp(unscaled, unscaled / _scaling_factor(spec), ramp.clamp(0, 1))


def _default(spec: DecoderSpec, max_model_len: int) -> _Rotation:
    return _Rotation(_frequencies(spec))


def _linear(spec: DecoderSpec, max_model_len: int) -> _Rotation:
    return _Rotation(_frequencies(spec) / spec.rope["factor"])


def _proportional(spec: DecoderSpec, max_model_len: int) -> _Rotation:
    """Only the fastest of a whole head's pairs turn. The table leaves the others out."""
    num_pairs = int(spec.rope.get("partial_rotary_factor", 1) * spec.head_dim // 2)
    if not 0 < num_pairs <= spec.head_dim // 2:
        raise ConfigError("In config.json, partial_rotary_factor must give a part of head_dim.")
    return _Rotation(_frequencies(spec)[:num_pairs] / spec.rope.get("factor", 1))


def _dynamic(spec: DecoderSpec, max_model_len: int) -> _Rotation:
    excess = max(max_model_len / spec.max_positions - 1, 0)
    theta_factor = (1 + spec.rope["factor"] * excess) ** (spec.head_dim / (spec.head_dim - 2))
    return _Rotation(_frequencies(spec, theta_factor))


def _llama3(spec: DecoderSpec, max_model_len: int) -> _Rotation:
    turns = _frequencies(spec) * _trained_length(spec) / math.tau  # of each pair, over the trained context
    low = spec.rope["low_freq_factor"]
    high = spec.rope["high_freq_factor"]
    ramp = (high - turns) / max(high - low, 1e-6)
    return _Rotation(_interpolate(spec, ramp))


def _yarn(spec: DecoderSpec, max_model_len: int) -> _Rotation:
    def pair_that_turns(times: float) -> float:
        """Return the fractional index of the pair that turns so many times over the trained context."""
        return spec.head_dim / 2 * math.log(_trained_length(spec) / (times * math.tau), spec.rope["rope_theta"])

    rope = spec.rope
    ramp_start = pair_that_turns(rope.get("beta_fast") or 32)
    ramp_end = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, spec.head_dim - 1)
    ramp_width = (ramp_end - ramp_start) or 1e-3
    pairs = torch.arange(spec.head_dim // 2, dtype=torch.float32)
    frequencies = _interpolate(spec, (pairs - ramp_start) / ramp_width)

    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = yarn_gain(spec, rope["mscale"]) / yarn_gain(spec, rope["mscale_all_dim"])
    else:
        magnitude = yarn_gain(spec)
    return _Rotation(frequencies, magnitude=rope.get("attention_factor") or magnitude)


def _longrope(spec: DecoderSpec, max_model_len: int) -> _Rotation:
    trained_length = _trained_length(spec)
    divisors = spec.rope["long_factor" if max_model_len > trained_length else "short_factor"]
    frequencies = _frequencies(spec) / torch.tensor(divisors, dtype=torch.float32)
    factor = max(_scaling_factor(spec), 1)
    magnitude = math.sqrt(1 + math.log(factor, trained_length))
    return _Rotation(frequencies, magnitude=spec.rope.get("attention_factor") or magnitude)


# Cached keys must stay valid, so a scaling that depends on the sequence's length takes it to be max_model_len.
_SCALINGS: dict[str, Callable[[DecoderSpec, int], _Rotation]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
