"""Knows which blocks are being copied, so that a step waits only for the moves that touch its own."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tokenmill.core.step import Direction, Move, Parcel, Place, Step

WhenOver = Callable[[bool], None]


class _UnderWay(NamedTuple):
    id: int
    blocks: set[int]
    fills: bool  # it writes its blocks, rather than reading them
    when_over: WhenOver | None


class Moves:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._last_id = 0
        self.finished_id = 0
        self._under_way: deque[_UnderWay] = deque()

    def add_pages(self, step: Step, direction: Direction, blocks: list[int], pages: list[int]) -> None:
        if blocks:
            self._add(step, Move(self._last_id + 1, direction, blocks, pages), when_over=None)

    def add_parcel(
        self, step: Step, direction: Direction, places: list[Place], parcel: Parcel, when_over: WhenOver
    ) -> None:
        """`when_over` is called once no rank uses the parcel any more, with whether the copy was made."""
        blocks = [block for place in places for block in place.blocks]
        self._add(step, Move(self._last_id + 1, direction, blocks, places=places, parcel=parcel), when_over)

    def find_arriving(self, blocks: list[int]) -> dict[int, int]:
        """Return how many of these blocks each move is still to fill, by its id."""
        counts = {move.id: len(move.blocks.intersection(blocks)) for move in self._under_way if move.fills}
        return {move_id: count for move_id, count in counts.items() if count}

    def order(self, step: Step) -> None:
        """Have a step await the moves that fill what it reads, and those that use what it overwrites."""
        step.awaited_move = self.finished_id  # perhaps only one rank has said so
        if not self._under_way:
            return
        step.holds_parcels = any(move.when_over for move in self._under_way)
        read: set[int] = set()
        written = {block for *_, block in step.new_blocks}
        written.update(*(save.blocks for save in step.saves))
        for start in step.new_rows:
            num_cached = start.num_computed // self._block_size
            read.update(start.snapshot, *(table[:num_cached] for table in start.blocks))
            written.update(*(table[num_cached:] for table in start.blocks))
        for move in self._under_way:
            if move.blocks & written or (move.fills and move.blocks & read):
                step.awaited_move = move.id

    def note_finished(self, finished_id: int, were_made: bool = True) -> None:
        self.finished_id = max(self.finished_id, finished_id)
        while self._under_way and self._under_way[0].id <= finished_id:
            if when_over := self._under_way.popleft().when_over:
                when_over(were_made)

    def drop_all(self) -> None:
        """After a failed step, once the worker has stopped."""
        self.note_finished(self._last_id, were_made=False)

    def _add(self, step: Step, move: Move, when_over: WhenOver | None) -> None:
        self._last_id = move.id
        step.moves.append(move)
        fills = move.direction in ("from_host", "from_peer")
        self._under_way.append(_UnderWay(move.id, set(move.blocks), fills, when_over))
