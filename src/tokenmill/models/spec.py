"""The description of a decoder, which families fill in and the decoder is built from."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.recurrence import DeltaShape
from tokenmill.kernels.routing import Routing
from tokenmill.kernels.twins.layers import Activation


class NotBuiltInError(ConfigError):
    """No spec describes this model. transformers' own modules may still run it."""


@dataclass(frozen=True, kw_only=True)
class ClassifierNames:
    """The layers of a head for classes or rewards."""

    inner: str | None = None
    activation: Literal["tanh", "relu", "gelu"] = "tanh"  # after the inner layer
    norm: str | None = None  # after that
    output: str = "score"


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a checkpoint calls each part. The defaults are Llama's."""

    prefix: str = "model"  # of everything but the head; a model saved without a head lacks it
    embeddings: str = "embed_tokens"
    positions: str | None = None  # learned position embeddings
    layers: str = "layers"
    norm: str = "norm"
    head: str = "lm_head"
    classifier: ClassifierNames = ClassifierNames()
    token_classifier: ClassifierNames = ClassifierNames()
    embedding_norm: str | None = None  # it takes the place of the first layer's attention_norm, but in the stream too
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_and_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    unused: tuple[str, ...] = ()  # prefixes of tensors that a checkpoint may store, but that play no part
    other_prefixes: tuple[str, ...] = ()  # that some checkpoints have in place of `prefix`
    renamed: tuple[tuple[str, str], ...] = ()  # other spellings of parts of names, each with the usual one
    interleaves_experts: bool = False  # a stack of all experts alternates gates and ups, and is transposed in 16 bits

    def layer(self, index: int) -> str:
        return f"{self.prefix}.{self.layers}.{index}"

    def attention_of(self, index: int) -> str:
        return f"{self.layer(index)}.{self.attention}"


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts. The strings are what a checkpoint calls its parts."""

    routing: Routing
    layers: frozenset[int]  # the others have a plain MLP
    width: int
    block: str | None = "mlp"  # None if its parts lie directly in the layer
    router: str = "gate"
    gains: str | None = None  # a factor for each expert's output
    has_biases: bool = False  # in the router and in every projection
    is_beside_mlp: bool = False  # its layers have a plain MLP too, with norms of its own
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    choice_bias: str | None = None  # added to the router's scores when it picks experts, but not when it weighs them
    shared: str = "shared_experts"  # an MLP that every token passes through
    shared_width: int = 0
    shared_gate: str | None = None


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Latent attention. The decoder's head_dim is the part of a query or key that RoPE turns."""

    rank: int
    query_rank: int | None
    plain_dim: int  # the part of a query or key that RoPE leaves alone
    value_dim: int


@dataclass(frozen=True, kw_only=True)
class IndexerSpec:
    """Makes latent attention sparse: a token sees only the `top_k` tokens that its layer's indexer scores best."""

    num_heads: int
    head_dim: int
    top_k: int
    rotates_neighbours: bool
    shared_layers: frozenset[int]  # they have no indexer, and see what the layer before them saw


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated delta nets, which take the place of attention in some layers."""

    layers: frozenset[int]
    shape: DeltaShape
    gating: Literal["silu", "sigmoid"]
    groups_projections: bool  # two projections hold all its inputs, each key head's together


@dataclass(frozen=True, kw_only=True)
class FullAttentionSpec:
    """The heads of the layers that attend to everything, where those differ from the sliding layers'."""

    head_dim: int
    num_kv_heads: int
    values_are_keys: bool  # one projection gives both


@dataclass(frozen=True, kw_only=True)
class BorrowersSpec:
    """The last layers, which have no keys and values. Each borrows those of the last other layer with its window."""

    first_layer: int
    intermediate_size: int


@dataclass(frozen=True, kw_only=True)
class PerLayerSpec:
    """A second table of embeddings, which gives each layer an input of its own."""

    vocab_size: int
    num_layers: int
    width: int  # of one layer's input


@dataclass(frozen=True, kw_only=True)
class ClassifierSpec:
    names: ClassifierNames
    num_labels: int


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """What a decoder does with images, beyond taking their features as embeddings."""

    tower: Literal["qwen2.5", "qwen3", "transformers"]
    modules: tuple[str, ...] = ()  # of the tower, without a leading "model."
    rope_axes: tuple[int, ...] = ()  # for each pair that RoPE turns: 0 for time, 1 for the row or 2 for the column
    attends_both_ways: Literal["never", "in windows", "always"] = "never"  # within a span
    usual_span: int = 0  # its length, if it attends so
    num_deepstack: int = 0  # the first layers, after each of which further features are added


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
    normalises_values: bool = False  # so are values, without a gain
    spanning_norms: bool = False  # a token's queries are normalised as one vector, and so are its keys
    scales_layers: bool = False  # each multiplies the residual stream by a number of its own
    has_sinks: bool = False
    kv_parts: int = 2  # as in AttentionSettings; `of_layer` sets it
    gates_attention: bool = False  # each head's query is followed by a gate for its output
    rotary_dim: int | None = None  # if RoPE turns only the first numbers of each head
    norm: Literal["rms", "rms plus one", "layer", "layer without bias"] = "rms"
    has_sandwich_norms: bool = False  # each block has a norm after it too, ahead of the residual sum
    activation: Activation = "silu"
    is_gated: bool = True
    sliding_rope: dict[str, Any] | None = None  # if sliding layers differ
    position_offset: int = 0  # the row of position 0 among learned position embeddings
    embedding_scale: float | None = None
    attention_scale: float | None = None  # by default, one over the root of head_dim
    attention_cap: float | None = None
    logit_cap: float | None = None
    stores_transposed: bool = False  # projections are [num_inputs, num_outputs]
    groups_qkv: bool = False  # one projection holds each KV head's queries, key and value together
    attention_inputs: int | None = None  # if they are wider than hidden_size
    has_mtp_layer: bool = False  # stored as the layer after the last
    experts: ExpertsSpec | None = None
    latent: LatentSpec | None = None
    indexer: IndexerSpec | None = None
    has_index_keys: bool = False  # of one layer
    delta_net: DeltaNetSpec | None = None
    full_attention: FullAttentionSpec | None = None
    borrowers: BorrowersSpec | None = None
    per_layer: PerLayerSpec | None = None
    vision: VisionSpec | None = None
    is_encoder: bool = False  # it attends both ways
    normalises_sums: bool = False  # as BERT does, and not the blocks' inputs
    classifier: ClassifierSpec | None = None
    num_token_types: int = 0
    names: Names = Names()

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def is_recurrent(self, layer: int) -> bool:
        return self.delta_net is not None and layer in self.delta_net.layers

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def sees_ahead(self, layer: int) -> bool:
        where = self.vision.attends_both_ways if self.vision else "never"
        return where == "always" or (where == "in windows" and self.windows[layer] is not None)

    def lender_of(self, layer: int) -> int | None:
        """Return the layer whose cache this one reads, if that is not its own."""
        if self.borrowers is None or layer < self.borrowers.first_layer:
            return None
        return max(other for other in range(self.borrowers.first_layer) if self.windows[other] == self.windows[layer])

    def of_layer(self, layer: int) -> "DecoderSpec":
        """Return a spec whose sizes are this layer's."""
        spec = self
        if (full := self.full_attention) and self.windows[layer] is None:
            kv_parts = 1 if full.values_are_keys else 2
            spec = replace(spec, head_dim=full.head_dim, num_kv_heads=full.num_kv_heads, kv_parts=kv_parts)
        if self.borrowers and layer >= self.borrowers.first_layer:
            spec = replace(spec, intermediate_size=self.borrowers.intermediate_size, kv_parts=0)
        if self.indexer:
            spec = replace(spec, has_index_keys=layer not in self.indexer.shared_layers)
        return spec
