"""The description of a decoder, which families fill in and the decoder is built from."""

from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.kernels.twins.layers import Activation


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a checkpoint calls each part. The defaults are Llama's."""

    prefix: str = "model"  # of everything but the head; a model saved without a head lacks it
    embeddings: str = "embed_tokens"
    positions: str | None = None  # learned position embeddings
    layers: str = "layers"
    norm: str = "norm"
    head: str = "lm_head"
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_and_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    update_norms: tuple[str, str] | None = None  # after attention and after the MLP, before the residual sum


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
    norm: Literal["rms", "rms plus one", "layer"] = "rms"
    activation: Activation = "silu"
    is_gated: bool = True
    sliding_rope: dict[str, Any] | None = None  # if sliding layers differ
    position_offset: int = 0
    embedding_scale: float | None = None
    attention_scale: float | None = None  # by default, one over the root of head_dim
    attention_cap: float | None = None
    logit_cap: float | None = None
    stores_transposed: bool = False  # projections are [num_inputs, num_outputs]
    groups_qkv: bool = False  # one projection holds each KV head's queries, key and value together
    names: Names = Names()

    @property
    def num_layers(self) -> int:
        return len(self.windows)
