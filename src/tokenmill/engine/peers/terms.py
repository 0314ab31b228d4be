"""What follows from an engine's settings, alike for a producer and a consumer."""

import bisect
import itertools

from tokenmill.core.config import EngineConfig, EngineInfo
from tokenmill.engine.cache.keys import group_of

NUM_STREAMS = 4  # the parcels that a consumer fetches at once
_VERSION = "3"
_PARCEL_TOKENS = 2048  # by default: in each of its steps, a producer must hand out as much as it computes
_MAX_PARCEL_BLOCKS = 4096


class Terms:
    def __init__(self, config: EngineConfig, info: EngineInfo) -> None:
        assert config.kv_transfer
        self.timeout_s = config.kv_transfer.timeout_s
        self._layouts = info.block_layouts
        *blocks, snapshot = self._layouts
        sizes = " ".join(str(layout.model_bytes) for layout in self._layouts if layout.num_bytes)
        self.identity = info.identity | {"block layout": sizes, "protocol version": _VERSION}
        drafter_bytes = sum(layout.num_bytes - layout.model_bytes for layout in self._layouts)
        self.drafter = f"{config.speculation.source.name} {drafter_bytes}" if config.speculation else ""
        block_bytes = max(layout.num_bytes for layout in blocks)
        if config.kv_transfer.buffer_bytes:
            num_blocks = config.kv_transfer.buffer_bytes // NUM_STREAMS // block_bytes
        else:
            num_blocks = _PARCEL_TOKENS // config.block_size * len(blocks)
        self.max_blocks = min(max(num_blocks, 1), _MAX_PARCEL_BLOCKS)  # in a parcel, like the next
        self.max_bytes = max(self.max_blocks * block_bytes, snapshot.num_bytes)

    def count_bytes(self, keys: list[bytes], has_drafter: bool = True) -> int:
        return sum(self._sizes(keys, has_drafter))

    def first_parcel(self, keys: list[bytes]) -> list[bytes]:
        """Return as many of the first keys as one parcel can answer."""
        ends = list(itertools.accumulate(self._sizes(keys[: self.max_blocks], has_drafter=True)))
        return keys[: bisect.bisect_right(ends, self.max_bytes)]

    def _sizes(self, keys: list[bytes], has_drafter: bool) -> list[int]:
        by_group = [layout.num_bytes if has_drafter else layout.model_bytes for layout in self._layouts]
        return [by_group[group_of(key)] for key in keys]
