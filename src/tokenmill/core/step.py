"""What the engine and a worker say to each other."""

from typing import Final

from msgspec import Struct

from tokenmill.core.messages import Pooling, Sampling, Scores

# What follows the forward pass for one item of a step.
CONTINUE: Final = 0  # nothing: more of the prompt is to come
SAMPLE: Final = 1  # draw a token and append it to the row
EXPORT: Final = 2  # return the logits, and leave the last token to be computed again when they are back
POOL: Final = 3  # return the pooled hidden states

# Drawn in place of a token when the logits hold NaN, or rule out every token.
NO_TOKEN: Final = -1


class RowStart(Struct, frozen=True, kw_only=True):
    """Gives a row of device state to a request, for as long as it runs."""

    row: int
    token_ids: list[int]
    num_prompt_tokens: int
    num_computed: int
    blocks: list[int]
    sampling: Sampling
    embeds: memoryview | None


class Step(Struct):
    """One forward pass: a flat list of items, each a row and a count of its next tokens."""

    rows: list[int] = []
    counts: list[int] = []
    actions: list[int] = []
    # The device owns each row's length. This is an upper bound on it, and exact within a prompt.
    starts: list[int] = []
    new_rows: list[RowStart] = []
    new_blocks: list[tuple[int, int, int]] = []  # row, index in its table, block
    edited_logits: dict[int, bytes] = {}  # by item
    scored_positions: dict[int, tuple[int, int]] = {}  # by item: the range whose next prompt tokens are scored
    poolings: dict[int, Pooling] = {}  # by item
    awaits_masks: bool = False  # only the forward pass may start; grammar masks follow


class StepResult(Struct):
    token_ids: list[int]  # one per item; meaningful where the action was SAMPLE
    scores: dict[int, Scores] = {}  # by item, like the rest
    prompt_scores: dict[int, list[Scores]] = {}
    logits: dict[int, bytes] = {}
    pooled: dict[int, bytes] = {}
