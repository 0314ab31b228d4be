"""The device tensors that tell the kernels about a step."""

from collections.abc import Callable, Hashable
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from tokenmill.kernels.recurrence import StateWork

NO_ROW = -1  # an item that only pads the step to a graph's shape
NO_SLOT = -1  # likewise, a token
UNTIL_MIN_LENGTH = -1  # as a rule's prefix length: the rule holds while the row is shorter than its min_length

Result = TypeVar("Result")


@dataclass(frozen=True)
class RowTables:
    """The state of every running request, one row each. Integers are int32; the rest is float32."""

    token_ids: Tensor  # [num_rows, max_model_len + 1]
    blocks: Tensor  # [num_rows, max_blocks]; of one group of layers
    length: Tensor  # [num_rows], like all below without a shape; tokens in the cache before this step
    prompt_length: Tensor
    min_length: Tensor
    seed: Tensor  # [num_rows, 2]
    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 keeps all
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    has_allowed: Tensor
    allowed: Tensor  # [num_rows, ceil(vocab_size / 32)]; a bit per token, lowest first
    # A rule adds a bias to one token's logit when the output so far ends with the rule's prefix.
    num_rules: Tensor
    rules: Tensor  # [num_rows, max_rules * 3]: token, start in rule_prefixes, prefix length
    rule_biases: Tensor  # [num_rows, max_rules]
    rule_prefixes: Tensor  # [num_rows, max_rules]


class Expansion(NamedTuple):
    """How the long items of a step attend to expanded keys; see kernels/expansion.py."""

    rounds: list[tuple[Tensor, Tensor]]  # the slots to expand, and the pieces that attend to them
    other_work: Tensor  # prefill_work, less those items
    num_other_tokens: int  # all other items lie among this many first tokens


@dataclass(frozen=True)
class Batch:
    """One step. All tensors are int32, and padded alike whenever the same graph is to run them."""

    tables: RowTables
    block_size: int

    # From the host.
    rows: Tensor  # [num_items]
    ends: Tensor  # [num_items]; where each item's tokens end in the flat batch
    draw_ends: Tensor  # [num_items]; an item draws after its last token or, with drafts, after each of its tokens
    draw_rows: Tensor  # [num_draws], which is padded like num_items
    draw_tokens: Tensor  # [num_draws]; the token in the flat batch that each draw follows
    actions: Tensor  # [num_items]; see core.step
    decode_work: Tensor  # these five are described in attention_work
    merge_work: Tensor
    prefill_work: Tensor
    shared_work: Tensor
    sharers: Tensor
    piece_tokens: int  # the most in one piece of decode_work

    # Derived on the device, by locate_tokens.
    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]
    slots: Tensor  # [num_tokens]
    next_positions: Tensor  # [num_draws]; the position of the token to draw

    # Only the states of draw_tokens are wanted, so the last layer may leave the others out.
    trims: bool = False

    # Only a step outside graphs, of a model with latent attention, can have one.
    expansion: Expansion | None = None

    # Only for a model with recurrent layers.
    states: StateWork | None = None

    # Only for a model that takes images, and only those that it needs.
    rope_shifts: Tensor | None = None  # [3, num_tokens]: what RoPE adds to a position, for time, row and column
    num_ahead: Tensor | None = None  # [num_tokens]: the later tokens of a token's own span
    deepstack: Tensor | None = None  # [num_tokens, num_layers, hidden_size]: is added after each of the first layers

    # The same step for each further group of layers, with that group's blocks and slots.
    later_groups: tuple["Batch", ...] = ()

    # For each further shape of heads, the fields from decode_work to piece_tokens.
    later_work: tuple[dict[str, Any], ...] = ()

    # What one layer leaves for the later ones, mostly through `once`. Copies of a batch share it.
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def bare(cls, blocks: Tensor, lengths: Tensor, ends: Tensor, **given: Tensor) -> "Batch":
        """Return a batch for attention outside the engine's steps. Each item has a row, and each block one slot."""
        unused = ends.new_empty(0)
        tables = {each.name: unused for each in fields(RowTables)} | {"blocks": blocks, "length": lengths}
        required = [each.name for each in fields(cls) if each.default is MISSING and each.default_factory is MISSING]
        values: dict[str, Any] = dict.fromkeys(required, unused) | given
        rows = ends.new_ones(len(ends)).cumsum(0, dtype=ends.dtype) - 1
        values |= {"tables": RowTables(**tables), "block_size": 1, "piece_tokens": 1, "rows": rows, "ends": ends}
        return cls(**values)

    def once(self, work_out: Callable[..., Result], *args: Any, variant: Hashable = None) -> Result:
        """Return what the step's first call of `work_out` gave. Layers whose results differ give a `variant`."""
        key = work_out, variant
        if key not in self.memo:
            self.memo[key] = work_out(*args)
        return self.memo[key]

    def in_all_groups(self, **changes: Any) -> "Batch":
        return replace(self, later_groups=tuple(replace(each, **changes) for each in self.later_groups), **changes)

    def of_layer(self, group: int, kind: int) -> "Batch":
        """A batch with one table of blocks, such as a drafter's, serves every group. The twins need no pieces."""
        batch = self.later_groups[group - 1] if group and self.later_groups else self
        return replace(batch, **self.later_work[kind - 1]) if kind and self.later_work else batch
