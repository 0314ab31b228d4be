"""How tokens are dealt to experts. A pair is a token and one of its experts, numbered token * top_k + choice."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

NO_EXPERT = -1  # for the tokens that pad a step, and for experts that another rank holds


@dataclass(frozen=True, kw_only=True)
class Routing:
    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalises: bool = False  # a token's weights sum to `scale`
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1  # only the experts of this many groups compete
    sums_two_best: bool = False  # a group counts for the sum of its two best scores, not for its best


class Biases(NamedTuple):
    """Of the experts' two products, with a number for each row of the weight."""

    gate_and_up: Tensor | None
    down: Tensor | None


NO_BIASES = Biases(None, None)


@dataclass(frozen=True)
class Assignment:
    num_experts: int  # of this rank
    experts: Tensor  # [num_tokens, top_k], int32
    weights: Tensor  # [num_tokens, top_k], float32
    share: float = 1.0  # of all experts, that this rank holds
    # Only kernels fill in the rest, and only for many pairs.
    order: Tensor | None = None  # the pairs, sorted by expert
    tiles: Tensor | None = None  # [num_tiles, 3]: expert, start in `order`, number of pairs
    tile_pairs: int = 1  # the most that a tile takes of those
    num_tiles: Tensor | None = None  # []: how many have any

    @property
    def mean_pairs(self) -> float:
        """What an expert gets if routing is even."""
        return self.experts.numel() * self.share / self.num_experts
