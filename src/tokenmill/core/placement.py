"""Chooses among replicas, or among lanes, for each new sequence."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping

from tokenmill.core.affinity import Affinity
from tokenmill.core.messages import NewRequest

_MAX_REMEMBERED = 1 << 16


class Placement:
    def __init__(self) -> None:
        self._affinity = Affinity()
        # Where recent sequences went, ended or not: a beam search names its first one in every later round.
        self._places: OrderedDict[int, int] = OrderedDict()

    def choose(self, sequence: NewRequest, block_size: int, loads: Mapping[int, int]) -> int:
        """Return the place of the sequence that it follows, or else a key of `loads`."""
        leader = sequence.queues_as if sequence.embeds_of is None else sequence.embeds_of
        if leader is not None and leader in self._places:
            place = self._places[leader]
            self._places.move_to_end(leader)
        else:
            place = self._by_prefix(sequence, block_size, loads)
        self._places[sequence.id] = place
        if len(self._places) > _MAX_REMEMBERED:
            self._places.popitem(last=False)
        return place

    def _by_prefix(self, sequence: NewRequest, block_size: int, loads: Mapping[int, int]) -> int:
        token_ids = sequence.token_ids
        ends = range(block_size, len(token_ids) + 1, block_size)
        blocks = (tuple(token_ids[end - block_size : end]) for end in ends)
        chunks = zip(blocks, sequence.block_digests or itertools.repeat(b""), strict=False)
        return self._affinity.choose((sequence.cache_salt, sequence.lora_key), chunks, loads)
