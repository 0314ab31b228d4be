"""What the engine knows about one request."""

import copy
import hashlib
import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.core.images import Image
from tokenmill.core.messages import Lora, NewRequest, Prefilled, Scores
from tokenmill.core.step import CONTINUE, EXPORT, POOL, SAMPLE
from tokenmill.engine.grammar import Guide

NO_ROW = -1


class Rank(NamedTuple):
    """A lower rank runs first, and is preempted last."""

    priority: int
    arrival: int  # ids count up, so an id serves as a time
    id: int


class Routes:
    """The experts of a request's positions, on their way to the caller. One that is computed again counts once."""

    def __init__(self, first_position: int) -> None:
        self.end = first_position
        self._unsent = bytearray()

    def add(self, position: int, routes: bytes, width: int) -> None:
        new = routes[max(self.end - position, 0) * width :]
        self._unsent += new
        self.end += len(new) // width

    def take(self) -> bytes:
        taken = bytes(self._unsent)
        self._unsent.clear()
        return taken


class Request:
    def __init__(
        self, spec: NewRequest, guide: Guide | None, lora: Lora | None, images: dict[bytes, Image], weights_salt: bytes
    ) -> None:
        self.spec = spec
        self.guide = guide
        self.lora = lora
        self.images = images  # by digest
        self.rank = Rank(spec.priority, spec.id if spec.queues_as is None else spec.queues_as, spec.id)
        # Until it has output, a sample shares the list with the other samples of its prompt.
        self.token_ids = spec.token_ids + spec.output_ids if spec.output_ids else spec.token_ids
        self.num_prompt_tokens = len(spec.token_ids)
        self.max_length = self.num_prompt_tokens + spec.max_tokens
        self.finished = False

        # Held only while it runs.
        self.row = NO_ROW
        self.lora_slot = 0
        self.blocks: list[list[int]] = []  # a table for each group, all equally long
        self.num_trimmed: list[int] = []  # for each group, the first blocks that it has given up
        self.num_scheduled = 0  # tokens that are in the cache, or will be once the steps in flight end
        self.num_published = 0  # blocks
        self.may_publish = True  # until the prefix cache is reset

        self.num_drawing = 0  # the most tokens that steps in flight will add
        self.has_draft_gap = False  # the drafter's cache lacks some of its tokens
        self.awaits_logits = spec.awaits_logits
        self.edited_logits: bytes | None = None
        self.has_used_cache = False
        self.distrusts_cache = False  # it has met NaN, which may have come from there
        self.is_beam = spec.queues_as is not None  # in a later round of a search
        self.may_ask_peers = not self.is_beam  # once, for its prompt
        self.lane = 0
        self.keys_from_peers: Sequence[bytes] = ()
        self.keys_from_host: list[bytes] = []  # that were loaded for it since it last started
        self.awaited_move = 0  # the last of those that bring its hit to the device
        self.is_suspect = False  # it was part of a step that failed

        is_scored = spec.sampling.num_prompt_logprobs is not None and not spec.output_ids
        self.num_to_score = self.num_prompt_tokens - 1 if is_scored else 0
        self.num_scored = 0  # counts the steps in flight, unlike prompt_scores
        self.prompt_scores: list[Scores] = []
        self.arrived_at = time.monotonic()
        self.queued_s = 0.0 if spec.output_ids else None  # a prompt is counted when this is set
        self.num_cached_tokens = 0
        self.routes = self._new_routes()
        self._weights_salt = weights_salt
        self._prompt_hashes: list[bytes] = []
        self._hashes = self._prompt_hashes  # the same list, until a block holds output

    def __lt__(self, other: "Request") -> bool:
        return self.rank < other.rank

    def add_token(self, token_id: int) -> None:
        if self.token_ids is self.spec.token_ids:
            self.token_ids = list(self.token_ids)
        self.token_ids.append(token_id)

    def share_hashes_with(self, other: "Request") -> None:
        """If the other is a sample of the same prompt, hash the prompt's blocks only once for both."""
        if self.spec.token_ids is not other.spec.token_ids:
            return
        if self.spec.block_digests == other.spec.block_digests and self._root_hash() == other._root_hash():
            self._prompt_hashes = other._prompt_hashes
            self._hashes = self._prompt_hashes

    def start_over(self, weights_salt: bytes) -> None:
        """Forget what earlier weights have made of it, except the tokens that it has got."""
        self._weights_salt = weights_salt
        self._prompt_hashes = []
        self._hashes = self._prompt_hashes
        self._forget_prompt_results()

    def second_try(self) -> "Request":
        """Return a copy of a released request that no step in flight knows of, and that computes all its tokens."""
        fresh = copy.copy(self)
        fresh.finished = False
        fresh.distrusts_cache = True
        fresh.has_used_cache = False
        fresh.num_drawing = 0
        fresh.awaits_logits = False
        fresh.edited_logits = None
        fresh._forget_prompt_results()
        return fresh

    def _forget_prompt_results(self) -> None:
        if len(self.token_ids) == self.num_prompt_tokens:  # otherwise, the caller has them
            self.prompt_scores = []
            self.num_scored = 0
            self.routes = self._new_routes()

    def _new_routes(self) -> Routes | None:
        if self.spec.routes_from is None:
            return None
        return Routes(len(self.token_ids) - 1 if self.spec.output_ids else self.spec.routes_from)

    def is_waiting_for_others(self) -> bool:
        """Whether it must sit steps out, for the caller's logits processors or for a slow grammar."""
        if self.awaits_logits:
            return True
        if self.guide is None:
            return False
        return self.guide.is_busy or (self.guide.is_slow and self.num_drawing > 0)

    def num_runnable(self) -> int:
        """Return how many tokens could be computed now."""
        length = len(self.token_ids) + self.num_drawing
        if length >= self.max_length or self.is_waiting_for_others():
            return 0
        return length - self.num_scheduled

    def can_take_drafts(self) -> bool:
        """Whether it decodes, has more than one token to go, and needs nothing slow between tokens."""
        is_slow = self.spec.exports_logits or (self.guide is not None and self.guide.is_slow)
        length = len(self.token_ids) + self.num_drawing
        is_decoding = self.num_prompt_tokens <= self.num_scheduled == length - 1
        return is_decoding and length + 1 < self.max_length and not is_slow and not self.has_draft_gap

    def action_after(self, count: int) -> int:
        if self.num_scheduled + count < len(self.token_ids) + self.num_drawing:
            return CONTINUE
        if self.spec.pool:
            return POOL
        # While a token is being drawn, the edited logits on hand are the ones it is drawn from.
        if self.spec.exports_logits and (self.edited_logits is None or self.num_drawing):
            return EXPORT
        return SAMPLE

    def num_skippable(self) -> int:
        """Return how many tokens may come from the cache: hidden states exist only for tokens that are computed."""
        if self.distrusts_cache or (self.spec.pool and self.spec.pool.pooling != "last"):
            return 0
        num_known = self.num_scored if self.num_scored < self.num_to_score else len(self.token_ids) - 1
        return min(num_known, self.routes.end) if self.routes else num_known

    def prefilled(self) -> Prefilled:
        return Prefilled(self.num_cached_tokens, self.queued_s or 0.0, self.prompt_scores)

    def block_hashes(self, num_blocks: int, block_size: int) -> list[bytes]:
        """Return at least `num_blocks` hashes, each of everything that its block's contents depend on."""
        digests = self.spec.block_digests
        if self._hashes is self._prompt_hashes and num_blocks * block_size > self.num_prompt_tokens:
            self._hashes = list(self._prompt_hashes)
        first = len(self._hashes)
        new_ids = array("i", self.token_ids[first * block_size : num_blocks * block_size])
        parent = self._hashes[-1] if first else self._root_hash()
        for index, start in enumerate(range(0, len(new_ids), block_size), first):
            embeds = digests[index] if index < len(digests) else b""
            parent = hashlib.sha256(parent + new_ids[start : start + block_size].tobytes() + embeds).digest()
            self._hashes.append(parent)
        return self._hashes

    def _root_hash(self) -> bytes:
        weights = hashlib.sha256(self.spec.lora_key + self._weights_salt).digest()
        return hashlib.sha256(weights + b"salt" + self.spec.cache_salt).digest()
