"""Chooses where a request's recurrent state is copied into the prefix cache.

The state cannot be rewound, so a prefix hits only where a snapshot is. One takes as much memory as the keys and values
of a thousand tokens or more, so they are sparse: near a prompt's end, where prompts fork, and at intervals.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.core.config import Capacity
from tokenmill.core.images import spans_within
from tokenmill.core.step import SNAPSHOT, Save, Step
from tokenmill.engine.cache.keys import key_of
from tokenmill.engine.cache.pool import BlockPool
from tokenmill.engine.request import NO_ROW, Request

# In tokens.
_MARGIN = 8  # before a prompt's end: a chat template rewrites the opening of the reply in the next turn
_MAX_MIN_GAIN = 256  # a snapshot that spares this many is always worth its memory
_PROMPT_INTERVAL = 4096
_REPLY_INTERVAL = 256  # twice that with drafts, which pause near each


@dataclass
class _Schedule:
    """The snapshots of one running request, by their lengths."""

    promised: dict[int, bytes]  # those chosen within its prompt that it has not reached, with their hashes
    last: int
    for_next_turn: bytes  # the key of the last one in its prompt, which must not age while a long reply is written
    next: int = 0
    last_in_reply: int = 0


class _Saved(NamedTuple):
    request: Request
    length: int
    block: int
    replaces: int  # the length of the reply's snapshot before this one, or 0


class Snapshots:
    def __init__(self, capacity: Capacity, pool: BlockPool) -> None:
        self._pool = pool
        self._size = capacity.num_snapshot_blocks
        self._block_size = capacity.block_size
        self._max_steps_in_flight = capacity.max_steps_in_flight
        self._keeps_spans_whole = capacity.vision is not None and capacity.vision.keeps_spans_whole
        self._min_gain = min(self._size * capacity.block_size // 8, _MAX_MIN_GAIN)
        interval = _REPLY_INTERVAL * (2 if capacity.drafting else 1)
        self._reply_interval = math.ceil(interval / capacity.block_size) * capacity.block_size
        self._schedules: dict[Request, _Schedule] = {}
        self._promising: dict[Request, _Schedule] = {}  # those with promises left
        self._due: list[Request] = []  # the step being planned brings these to their next snapshot
        self._saved: list[_Saved] = []  # held, until they are published

    def near_end(self, request: Request) -> int:
        """Return the length at which a waiting request would save its last snapshot before it draws."""
        margin = 1 if request.is_beam else _MARGIN
        return self._round_down(max(len(request.token_ids) - margin, 0))

    def is_worth_waiting(self, request: Request, hashes: list[bytes], num_cached: int) -> bool:
        """Whether a running request is about to save a snapshot that would spare this one enough."""
        for schedule in self._promising.values():
            for length, block_hash in schedule.promised.items():
                index = length // self._block_size - 1
                is_shared = index < len(hashes) and hashes[index] == block_hash
                if is_shared and self._is_gain(request, length - num_cached):
                    return True
        return False

    def start(self, request: Request, fork: int, serves_peers: bool) -> None:
        """Choose the snapshots of a new row. Keys and values were cached up to `fork`, so others may come there too."""
        end = self.near_end(request)
        start = request.num_scheduled if request.spec.shares_prompt else max(request.num_scheduled, end)
        lengths = []
        last = start
        for length in (min(fork, end), end):
            is_asked_for = serves_peers and length == end > last
            if is_asked_for or self._is_gain(request, length - last):
                lengths.append(length)
                last = length
        hashes = request.block_hashes(end // self._block_size, self._block_size)
        promised = {length: hashes[length // self._block_size - 1] for length in lengths}
        schedule = _Schedule(promised, last=start, for_next_turn=self._key(request, last) if last else b"")
        self._choose_next(schedule)
        self._schedules[request] = schedule
        if promised:
            self._promising[request] = schedule

    def stop(self, request: Request) -> None:
        self._pool.renew(self._schedules.pop(request).for_next_turn)
        self._promising.pop(request, None)

    def cut(self, request: Request, num_tokens: int) -> int:
        """Return how many of these next tokens one step may compute."""
        if num_tokens == 1:
            return 1
        schedule = self._schedules[request]
        start = request.num_scheduled
        while self._splits_span(request, schedule.next):
            self._pass(request, schedule)
        end = min(start + num_tokens, schedule.next)
        if end < len(request.token_ids):
            boundary = self._round_down(end)
            is_due = boundary > start and boundary - schedule.last >= _PROMPT_INTERVAL
            if is_due and not self._splits_span(request, boundary):  # the chunk ends here anyway
                schedule.next = boundary
                end = boundary
        elif request.spec.exports_logits and end - start > 1:
            end -= 1  # the last token will be computed twice, and only a short item can leave it out of the state
        return end - start

    def allows_drafts(self, request: Request, length: int) -> bool:
        """A snapshot needs the exact length, so all drafts must be settled before the step that reaches it."""
        return length + self._max_steps_in_flight <= self._schedules[request].next

    def note_progress(self, request: Request) -> None:
        if request.num_scheduled == self._schedules[request].next:
            self._due.append(request)

    def save(self, step: Step) -> None:
        """Call this once all others have their blocks: a snapshot takes only what is spare."""
        for request in self._due:
            schedule = self._schedules[request]
            length = schedule.next
            self._pool.renew(schedule.for_next_turn)
            if request.may_publish and self._size <= self._pool.num_free:
                block = self._pool.take(self._size)
                step.saves.append(Save(request.row, length, self._pool.blocks_of(block)))
                self._saved.append(_Saved(request, length, block, replaces=schedule.last_in_reply))
                if length > request.num_prompt_tokens and length not in schedule.promised:
                    schedule.last_in_reply = length
            self._pass(request, schedule)
        self._due.clear()

    def publish(self) -> None:
        """Offer what earlier steps saved, if its tokens are known by now. A step cannot use its own snapshots."""
        saved = self._saved
        self._saved = []
        for each in saved:
            request = each.request
            is_known = each.length <= len(request.token_ids)
            if not is_known and request.row != NO_ROW:
                self._saved.append(each)
                continue
            if is_known and request.may_publish:
                self._pool.publish(each.block, self._key(request, each.length))
                if each.replaces:
                    self._pool.forget([self._key(request, each.replaces)])
            self._pool.release([each.block])

    def forget_all(self) -> None:
        self._pool.release(each.block for each in self._saved)
        self._saved.clear()
        self._promising.clear()

    def _is_gain(self, request: Request, num_tokens: int) -> bool:
        """Each round of a beam search starts from the cache, so there, any gain comes back many times."""
        return num_tokens > 0 and (request.is_beam or num_tokens >= self._min_gain)

    def _splits_span(self, request: Request, length: int) -> bool:
        """Whether a step cannot end at this length. Only a drafter has state beside such a model."""
        return self._keeps_spans_whole and bool(spans_within(request.spec.spans, length, length))

    def _pass(self, request: Request, schedule: _Schedule) -> None:
        """Be done with the next snapshot, saved or not."""
        schedule.promised.pop(schedule.next, None)
        if not schedule.promised:
            self._promising.pop(request, None)
        schedule.last = schedule.next
        self._choose_next(schedule)

    def _choose_next(self, schedule: _Schedule) -> None:
        schedule.next = min(schedule.promised, default=schedule.last + self._reply_interval)

    def _key(self, request: Request, length: int) -> bytes:
        num_blocks = length // self._block_size
        return key_of(request.block_hashes(num_blocks, self._block_size)[num_blocks - 1], SNAPSHOT)

    def _round_down(self, length: int) -> int:
        return length - length % self._block_size
