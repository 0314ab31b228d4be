"""The description of a decoder, which families fill in and the decoder is built from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one per layer; None attends to everything
    norm_eps: float
    rope: dict[str, Any]  # in transformers 5's spelling
    max_positions: int
    ties_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # queries and keys are normalised, head by head

    @property
    def num_layers(self) -> int:
        return len(self.windows)
