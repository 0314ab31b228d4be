"""How one layer attends."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class AttentionSettings:
    scale: float  # of the scores
    window: int | None = None  # a token sees only this many, itself included
    cap: float | None = None  # scores are squashed softly into (-cap, cap)
    is_causal: bool = True  # if not, a token also sees the later ones of its item, as far as a window goes
    sees_ahead: bool = False  # it sees as many later ones as the batch's num_ahead says
    latent_rank: int | None = None  # all heads share one key, and the value is this many of its first numbers
    key_scale: float = 1.0  # an FP8 cache holds keys over this
    value_scale: float = 1.0
    sinks: Tensor | None = None  # [num_heads], float32: one more score for each head, which has no value

    # What follows the queries in the layer's projection: 2 is keys and values, 1 is keys that also serve as values,
    # and 0 is nothing, because the layer reads another's cache.
    kv_parts: int = 2
    normalises_values: bool = False  # as queries and keys are, but without a gain
    pairs_span_head: bool = False  # RoPE's pairs lie half a head apart, even if it turns only some of them
    rope_axes: Tensor | None = None  # [rotary_dim / 2], int32: which of the batch's rope_shifts each pair takes
