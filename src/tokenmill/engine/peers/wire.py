"""What a consumer and a producer say to each other, on a connection for each parcel.

Each message is msgpack, after four bytes of length.
"""

import socket
import struct
import time
from typing import Annotated, TypeVar

import msgspec
import xxhash
from msgspec import Struct

_MAX_MESSAGE_BYTES = 1 << 20

Address = tuple[str, int]
Message = TypeVar("Message")


class Ask(Struct):
    identity: dict[str, str]
    drafter: str  # its part of each block is left out unless both have the same
    keys: list[bytes] = msgspec.field(name="hashes")
    has_mooncake: bool


class Offer(Struct):
    """A parcel with the blocks of the first keys. Its bytes follow, unless Mooncake is to read them from `segment`."""

    num_blocks: int = 0
    has_drafter: bool = False
    checksum: int = 0  # of the bytes that follow
    segment: str = ""
    address: Annotated[int, msgspec.Meta(ge=0)] = 0
    refusal: str = ""


class Receipt(Struct):
    """Mooncake has read the parcel. The producer sends this back, unless it has given up and reused the memory."""


def checksum(data: memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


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
