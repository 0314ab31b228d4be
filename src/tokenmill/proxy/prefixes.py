"""Remembers which prompts went to which server, and so guesses who has most of a new one in its cache.

A prompt is cut into chunks that grow with its length. Its end is remembered exactly, however little it adds to a shared
beginning, since the server that answered it has the answer in its cache too.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping

from tokenmill.core.affinity import Turns, not_too_busy

_MIN_CHUNK_BYTES = 128
_CHUNK_SHARE = 32  # a chunk is at most this part of what comes before it, so 64 MB make about 400


class Prompt:
    """A mark is the hash of a prefix. Python's will do, since a collision costs no more than a cache miss."""

    def __init__(self, namespace: Hashable, text: bytes) -> None:
        self.text = text
        self.starts = [0]  # of each chunk; the last is not whole
        self.marks = [hash(namespace)]  # of what comes before each chunk
        start = 0
        while (end := start + _chunk_bytes(start)) <= len(text):
            self.marks.append(hash((self.marks[-1], text[start:end])))
            self.starts.append(end)
            start = end

    def end_marks(self) -> list[int]:
        """Cut the last chunk into falling powers of two. A longer prompt can then find its end in a few tries."""
        marks = [self.marks[-1]]
        start = self.starts[-1]
        while start < len(self.text):
            end = start + (1 << (len(self.text) - start).bit_length() - 1)
            marks.append(hash((marks[-1], "end", self.text[start:end])))
            start = end
        return marks[1:]


class Prefixes:
    """Servers are numbers, and a set of them has one bit for each."""

    def __init__(self, max_marks: int = 1 << 18) -> None:
        self._max_marks = max_marks
        self._holders: OrderedDict[int, int] = OrderedDict()  # by mark; none for one that only leads to an end
        self._all_holders = 0
        self._turns = Turns()

    def choose(self, prompt: Prompt, loads: Mapping[int, int]) -> int:
        """Return a key of `loads`: whoever has most of the prompt, among those that are not too busy."""
        candidates = not_too_busy(loads)
        num_chunks = 0
        for mark in prompt.marks[1:]:
            holders = candidates & self._holders.get(mark, 0)
            if not holders:
                break
            candidates = holders
            num_chunks += 1
        start = prompt.starts[num_chunks]
        size = 1 << _chunk_bytes(start).bit_length()
        candidates = self._find_end(prompt.text, prompt.marks[num_chunks], start, size, candidates) or candidates
        return self._turns.choose(candidates, loads)

    def note(self, prompt: Prompt, server: int) -> list[int]:
        """Return the marks that are new to the server, for `retract`."""
        bit = 1 << server
        ends = prompt.end_marks()
        new = [mark for mark in prompt.marks[1:] + ends[-1:] if not self._holders.get(mark, 0) & bit]
        if ends:  # only the latest answer is likely to be continued
            self._holders.pop(ends[-1], None)
            self._holders[ends[-1]] = bit
        for mark in reversed(ends[:-1]):
            self._holders[mark] = self._holders.pop(mark, 0)
        for mark in reversed(prompt.marks[1:]):  # so that a prompt is forgotten from its end
            self._holders[mark] = self._holders.pop(mark, 0) | bit
        self._all_holders |= bit
        while len(self._holders) > self._max_marks:
            self._holders.popitem(last=False)
        return new

    def retract(self, marks: list[int], server: int) -> None:
        for mark in marks:
            if mark in self._holders:
                self._holders[mark] &= ~(1 << server)

    def forget(self, server: int) -> None:
        if self._all_holders & (1 << server):
            self._all_holders &= ~(1 << server)
            self.retract(list(self._holders), server)

    def _find_end(self, text: bytes, mark: int, start: int, last_size: int, candidates: int) -> int:
        """Return the candidate that had the longest prompt which `text` goes on from, within one chunk.

        A prompt that is only repeated does not count. No answer is reused then, and a short one would pin a server.
        """
        size = last_size
        while size := size // 2:
            if start + size < len(text):
                longer = hash((mark, "end", text[start : start + size]))
                if longer in self._holders:
                    holders = self._find_end(text, longer, start + size, size, candidates)
                    if holders := holders or self._holders[longer] & candidates:
                        return holders
        return 0


def _chunk_bytes(start: int) -> int:
    return max(_MIN_CHUNK_BYTES, start // _CHUNK_SHARE)
