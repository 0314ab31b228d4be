"""The description of a decoder, which families fill in and the decoder is built from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a checkpoint calls each part. The defaults are Llama's."""

    embeddings: str = "model.embed_tokens"
    head: str = "lm_head"
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    gate_and_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"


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
    groups_qkv: bool = False  # one projection holds each KV head's queries, key and value together
    names: Names = Names()

    @property
    def num_layers(self) -> int:
        return len(self.windows)
