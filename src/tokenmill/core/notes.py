"""What an engine has seen since its last report, for operators. Unlike Stats, notes are not totals."""

import copy
from typing import Self

from msgspec import Struct

from tokenmill.core.cache_events import CacheEvent


class DraftRun(Struct, frozen=True, array_like=True, gc=False):
    """The drafts that one step checked for one sequence."""

    id: int
    num_drafted: int
    num_accepted: int


class Notes(Struct, omit_defaults=True):
    preempted: list[int] = []  # ids
    # The rest stay empty unless the configuration asks for them.
    draft_runs: list[DraftRun] = []
    cache_events: list[CacheEvent] = []
    block_lifetimes_s: list[float] = []
    block_idle_times_s: list[float] = []
    block_reuse_gaps_s: list[float] = []

    def take(self) -> Self | None:
        """Return what has been noted, if anything, and start again. Those who write the notes keep this object."""
        if self == _BLANK:
            return None
        taken = copy.copy(self)
        for name in self.__struct_fields__:
            setattr(self, name, [])
        return taken


_BLANK = Notes()
