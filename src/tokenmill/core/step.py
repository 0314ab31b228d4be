"""What the engine and a worker say to each other."""

import itertools
from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

from msgspec import Struct

from tokenmill.core.images import Image, Span
from tokenmill.core.messages import Lora, Pool, Sampling, Scores

# What follows the forward pass for one item of a step.
CONTINUE: Final = 0  # nothing: more of the prompt is to come
SAMPLE: Final = 1  # draw a token and append it to the row
EXPORT: Final = 2  # return the logits, and leave the last token to be computed again when they are back
POOL: Final = 3  # return what its Pool asks for

# Drawn in place of a token when the logits hold NaN, or rule out every token.
NO_TOKEN: Final = -1
# In place of the tokens that were drawn after a rejected draft.
DISCARDED: Final = -2

# In a row's table, in place of a block that has left its window.
NO_BLOCK: Final = -1
# In place of a group, for blocks that hold a copy of recurrent state.
SNAPSHOT: Final = -1


class Place(NamedTuple):
    """Where the device keeps something that peers exchange: a group's block, or a snapshot's blocks."""

    group: int
    blocks: tuple[int, ...]


Direction = Literal["to_host", "from_host", "to_peer", "from_peer"]


class Parcel(Struct):
    """Where blocks for a peer, or from one, lie in the staging memory. `core/parcels.py` has the order of the bytes."""

    start: int
    num_bytes: int
    has_drafter: bool = True
    is_on_device: bool = False

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.num_bytes)


class Move(Struct):
    """A copy out of the cache or into it. Moves run in the order of their ids, beside the steps.

    One starts when the steps before its own have ended. No step waits for it, except through `awaited_move`.
    """

    id: int
    direction: Direction
    blocks: list[int]
    pages: list[int] = []  # of the host tier, one for each block
    places: list[Place] = []  # the same blocks, as a parcel has them
    parcel: Parcel | None = None
    data: memoryview | None = None  # a rank's part of the parcel, if it cannot reach the staging memory


class Save(NamedTuple):
    """Copies a row's recurrent state into blocks, once the step has brought the row to `length`."""

    row: int
    length: int
    blocks: tuple[int, ...]


class RowStart(Struct, frozen=True, kw_only=True):
    """Gives a row of device state to a request, for as long as it runs."""

    row: int
    token_ids: list[int]
    num_prompt_tokens: int
    num_computed: int
    blocks: list[list[int]]  # by group
    snapshot: tuple[int, ...] = ()  # the blocks that hold its recurrent state after `num_computed` tokens
    sampling: Sampling
    embeds: memoryview | None
    spans: list[Span] = []


class Joint(Struct):
    """What the steps that all lanes run at once must have in common, since their tokens meet in the experts."""

    num_tokens: int  # the most of any lane, like the next two
    num_draws: int
    num_drafting: int
    decodes_only: bool
    has_loras: bool
    long_items: list[tuple[list[int], list[int]]]  # by lane: the counts and the starts of those with several tokens


class Step(Struct):
    """One forward pass: a flat list of items, each a row and a count of its next tokens."""

    rows: list[int] = []
    counts: list[int] = []
    actions: list[int] = []
    # The device owns each row's length. This is an upper bound on it, and exact within a prompt.
    starts: list[int] = []
    new_rows: list[RowStart] = []
    new_blocks: list[tuple[int, int, int, int]] = []  # row, group, index in that table, block
    saves: list[Save] = []
    # In a pipeline only the last stage draws, so each item's first token comes from here: row, position, token.
    first_tokens: list[tuple[int, int, int]] = []
    edited_logits: dict[int, bytes] = {}  # by item
    scored_positions: dict[int, tuple[int, int]] = {}  # by item: the range whose next prompt tokens are scored
    pools: dict[int, Pool] = {}  # by item
    awaits_masks: bool = False  # only the forward pass may start; grammar masks follow
    lora_slots: dict[int, int] = {}  # by item
    new_loras: dict[int, Lora] = {}  # by slot
    # Images are encoded before the forward pass. If there are any, only the features of `held_images` are kept.
    new_images: list[Image] = []
    held_images: list[bytes] = []
    moves: list[Move] = []  # a step may do nothing else
    awaited_move: int = 0  # its forward pass follows the move of this id
    holds_parcels: bool = False  # a move with one is under way, so all ranks report which moves have ended
    drafting: list[int] = []  # the items whose count includes `num_drafts` tokens that the drafter is to propose
    num_drafts: int = 0
    drafter_rests: bool = False  # its cache is left without this step's tokens
    lane: int = 0
    joint: Joint | None = None  # if there are several lanes, and any has an item. One without items runs padding

    @property
    def moves_to_peers(self) -> list[Move]:
        return [move for move in self.moves if move.direction == "to_peer"]

    @property
    def num_draws(self) -> int:
        return len(self.rows) + len(self.drafting) * self.num_drafts

    def first_draws(self) -> Sequence[int]:
        """Return where each item's draws start, and where the last ends. An item has one, and one for each draft."""
        if not self.drafting:
            return range(len(self.rows) + 1)
        counts = [1] * len(self.rows)
        for item in self.drafting:
            counts[item] += self.num_drafts
        return [0, *itertools.accumulate(counts)]


class StepResult(Struct):
    token_ids: list[int]  # one per draw; meaningful where the action was SAMPLE
    scores: dict[int, Scores] = {}  # by draw
    prompt_scores: dict[int, list[Scores]] = {}  # by item, like the rest
    logits: dict[int, bytes] = {}
    pooled: dict[int, bytes] = {}
    for_peers: list[memoryview] = []  # the `data` of its moves to peers, if they have any
    finished_move: int = 0  # the id of the last one that has ended
    candidates: dict[int, list[int]] = {}  # by draw
    routes: bytes = b""  # as in Update, for all the step's tokens
