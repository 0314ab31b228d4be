"""Estimates what a forward pass holds on a GPU at its peak, which the engine measures at its start."""

from dataclasses import dataclass

from tokenmill.core.config import Parallelism
from tokenmill.kernels.selection import MAX_SCORES
from tokenmill.models.spec import DecoderSpec

_SCORE_BYTES = 5  # a float32, and its share of the best scores of each few


@dataclass(frozen=True)
class Block:
    """What attention or an MLP holds for each token of a step, on one rank. A layer runs one block at a time."""

    width: int  # numbers in the model's dtype
    num_bytes: int = 0  # in other dtypes
    scores_keys: bool = False  # an indexer keeps a score for each position of the context


def peak_bytes(blocks: list[Block], num_tokens: int, max_model_len: int, itemsize: int) -> int:
    score_bytes = _SCORE_BYTES * min(num_tokens * max_model_len, MAX_SCORES)

    def size(block: Block) -> int:
        return num_tokens * (block.width * itemsize + block.num_bytes) + block.scores_keys * score_bytes

    return max(map(size, blocks))


def mlp_block(hidden_size: int, width: int) -> Block:
    return Block(3 * (hidden_size + width))


def blocks_of(spec: DecoderSpec, layers: range, layout: Parallelism) -> list[Block]:
    blocks = _latent_blocks(spec, layout)
    if any(map(spec.has_experts, layers)):
        blocks.append(_experts_block(spec, layout))
    if not all(map(spec.has_experts, layers)):
        blocks.append(mlp_block(spec.hidden_size, spec.intermediate_size // layout.tensor))
    return blocks


def _experts_block(spec: DecoderSpec, layout: Parallelism) -> Block:
    """Every choice of an expert gets a row, even if another rank has that expert. Lanes bring all their tokens."""
    assert spec.experts
    routing = spec.experts.routing
    width = spec.experts.width // (1 if layout.splits_experts else layout.tensor)
    routed = routing.top_k * (width + spec.hidden_size) + spec.hidden_size
    gathered = spec.hidden_size if layout.lanes > 1 else 0
    return Block(4 * spec.hidden_size + layout.lanes * (routed + gathered), 4 * layout.lanes * routing.num_experts)


def _latent_blocks(spec: DecoderSpec, layout: Parallelism) -> list[Block]:
    """Other attention is narrower than the MLP beside it."""
    latent = spec.latent
    if latent is None:
        return []
    num_heads = spec.num_heads // layout.tensor
    with_queries = 3 * spec.hidden_size + num_heads * (latent.plain_dim + spec.head_dim)
    attending = with_queries + num_heads * (2 * latent.rank + spec.head_dim + latent.value_dim)
    indexer = spec.indexer
    if indexer is None:
        return [Block(attending)]
    selected_bytes = 4 * indexer.top_k
    selecting = with_queries + indexer.num_heads * indexer.head_dim
    return [Block(attending, selected_bytes), Block(selecting, 2 * selected_bytes, scores_keys=True)]
