"""How one layer attends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSettings:
    scale: float  # of the scores
    window: int | None = None  # a token sees only this many, itself included
    cap: float | None = None  # scores are squashed softly into (-cap, cap)
    is_causal: bool = True  # if not, a token also sees the later ones of its item
    latent_rank: int | None = None  # all heads share one key, and the value is this many of its first numbers
    key_scale: float = 1.0  # an FP8 cache holds keys over this
    value_scale: float = 1.0
