"""Knows which blocks are being copied, so that a step waits only for the moves that touch its own."""

from collections import deque
from collections.abc import Iterable

from tokenmill.core.step import Direction, Move, Place, Step


class Moves:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._last_id = 0
        self._finished_id = 0
        self._under_way: deque[tuple[int, list[int]]] = deque()  # each move's id and blocks
        self._last_use: dict[int, int] = {}  # by block, the id of the last move that reads or writes it
        self._last_write: dict[int, int] = {}

    def add(
        self, step: Step, direction: Direction, places: list[Place], pages: Iterable[int] = (),
        data: memoryview | None = None,
    ) -> None:  # fmt: skip
        if not places:
            return
        self._last_id += 1
        step.moves.append(Move(self._last_id, direction, places, list(pages), data))
        blocks = [block for place in places for block in place.blocks]
        self._under_way.append((self._last_id, blocks))
        self._last_use.update(dict.fromkeys(blocks, self._last_id))
        if direction in ("from_host", "from_peer"):
            self._last_write.update(dict.fromkeys(blocks, self._last_id))

    def count_arriving(self, blocks: Iterable[int]) -> int:
        return len(self._last_write.keys() & blocks) if self._last_write else 0

    def order(self, step: Step) -> None:
        """Have a step await the moves that fill what it reads, and those that use what it overwrites."""
        step.awaited_move = self._finished_id  # only one rank has said so
        if not self._under_way:
            return
        read: list[int] = []
        written = [block for *_, block in step.new_blocks]
        written += [block for save in step.saves for block in save.blocks]
        for start in step.new_rows:
            num_cached = start.num_computed // self._block_size
            read += start.snapshot
            for table in start.blocks:
                read += table[:num_cached]
                written += table[num_cached:]
        awaited = [self._last_write.get(block, 0) for block in read]
        awaited += [self._last_use.get(block, 0) for block in written]
        step.awaited_move = max([self._finished_id, *awaited])

    def note_finished(self, finished_id: int) -> None:
        self._finished_id = max(self._finished_id, finished_id)
        while self._under_way and self._under_way[0][0] <= finished_id:
            move_id, blocks = self._under_way.popleft()
            for by_block in (self._last_use, self._last_write):
                for block in blocks:
                    if by_block.get(block) == move_id:
                        del by_block[block]
