"""What a consumer and a producer say to each other. Each message is msgpack, after four bytes of length."""

import bisect
import itertools
import socket
import struct
import time
from typing import Annotated, TypeVar

import msgspec
import xxhash
from msgspec import Struct

from tokenmill.core.config import EngineConfig, largest_block_bytes
from tokenmill.engine.cache.keys import group_of
from tokenmill.executor.base import Executor

NUM_STREAMS = 4  # transfers at once, on either side
_VERSION = "2"
_MAX_MESSAGE_BYTES = 1 << 20
_PIECE_TOKENS = 2048  # by default: in each of its steps, a producer must hand out as much as it computes
_MAX_PIECE_BLOCKS = 4096
_SMALL_BYTES = 16 << 20

Message = TypeVar("Message")


class Ask(Struct):
    identity: dict[str, str]
    drafter: str  # its part of each block is left out unless both have the same
    keys: list[bytes] = msgspec.field(name="hashes")
    has_mooncake: bool


class Offer(Struct):
    """The blocks of a run at the start of the keys. Their bytes follow, unless Mooncake is to fetch them."""

    num_blocks: int = 0
    block_bytes: int = 0  # in the first group, which tells whether the drafter's parts are there
    checksum: int = 0  # a consumer that is late may find the producer's buffer reused
    segment: str = ""
    address: Annotated[int, msgspec.Meta(ge=0)] = 0
    refusal: str = ""


class Terms:
    """What follows from an engine's settings, alike for a producer and a consumer."""

    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        assert config.kv_transfer
        info = executor.info
        self._executor = executor
        self.settings = config.kv_transfer
        self.layouts = info.block_layouts
        sizes = " ".join(str(layout.model_bytes) for layout in self.layouts if layout.num_bytes)
        self.identity = info.identity | {"block layout": sizes, "protocol version": _VERSION}
        drafter_bytes = sum(layout.num_bytes - layout.model_bytes for layout in self.layouts)
        self.drafter = f"{config.speculation.source.name} {drafter_bytes}" if config.speculation else ""
        block_bytes = largest_block_bytes(self.layouts)
        if self.settings.buffer_bytes:
            piece_blocks = self.settings.buffer_bytes // NUM_STREAMS // block_bytes
        else:
            piece_blocks = _PIECE_TOKENS // config.block_size * len(info.capacity.windows)
        self.piece_blocks = min(max(piece_blocks, 1), _MAX_PIECE_BLOCKS)  # the most in one Ask
        self.piece_bytes = max(self.piece_blocks * block_bytes, self.layouts[-1].num_bytes)  # and in one Offer

    def new_buffer(self, size: int) -> memoryview:
        """Return room for a piece. Small ones apart, all take as much as the largest, so that any can be reused."""
        return self._executor.new_buffer(self.piece_bytes if size > _SMALL_BYTES else size)[:size]

    def sizes(self, keys: list[bytes], with_drafter: bool) -> list[int]:
        layouts = [self.layouts[group_of(key)] for key in keys]
        return [layout.num_bytes if with_drafter else layout.model_bytes for layout in layouts]

    def first_piece(self, keys: list[bytes]) -> list[bytes]:
        """Return as many of the first keys as one Offer can answer."""
        ends = list(itertools.accumulate(self.sizes(keys[: self.piece_blocks], with_drafter=True)))
        return keys[: bisect.bisect_right(ends, self.piece_bytes)]


def checksum(data: memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def cut(data: memoryview, sizes: list[int]) -> list[memoryview]:
    return [data[first:end] for first, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def send(connection: socket.socket, message: Struct) -> None:
    data = msgspec.msgpack.encode(message)
    connection.sendall(len(data).to_bytes(4) + data)


def receive(connection: socket.socket, kind: type[Message], timeout_s: float) -> Message:
    size = int.from_bytes(receive_into(connection, memoryview(bytearray(4)), timeout_s))
    if size > _MAX_MESSAGE_BYTES:
        raise ConnectionError("the other side is not a tokenmill peer")
    try:
        return msgspec.msgpack.decode(receive_into(connection, memoryview(bytearray(size)), timeout_s), type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ConnectionError(f"the other side is not a tokenmill peer ({error})") from None


def receive_into(connection: socket.socket, data: memoryview, timeout_s: float) -> memoryview:
    """One call waits for all of it. With Python's own timeout, each packet would need Python's lock, and a trickle
    could hold a stream for days.
    """
    if not data:
        return data
    usual_timeout_s = connection.gettimeout()
    connection.setblocking(True)
    connection.setsockopt(
        socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", *divmod(int(timeout_s * 1e6), 10**6))
    )
    deadline = time.monotonic() + timeout_s
    done = 0
    try:
        while done < len(data):  # a signal may end a call early
            if time.monotonic() > deadline:
                raise BlockingIOError
            count = connection.recv_into(data[done:], 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionError("the connection was closed")
            done += count
    except BlockingIOError:
        raise TimeoutError(f"it sent only {done} of {len(data)} bytes in {timeout_s:g} s") from None
    connection.settimeout(usual_timeout_s)
    return data
