"""The connection between one of the head's engines and a headless node, and all that is said on it."""

import contextlib
import socket
import time

import msgspec
from msgspec import Struct

from tokenmill.core.errors import Cause
from tokenmill.core.timeouts import BEAT_S, SILENCE, seconds

POLL_S = 0.1
_LENGTH_BYTES = 4
_MAX_MESSAGE_BYTES = 1 << 22
_READ_BYTES = 1 << 16


class Offer(Struct, tag=True):
    """The head's first word."""

    version: str
    config: bytes  # an EngineConfig, which only the same version can read


class Claim(Struct, tag=True):
    """The node agrees, and would run these of the engine's ranks."""

    ranks: list[int]


class Refusal(Struct, tag=True):
    reason: str


class Go(Struct, tag=True):
    """Every rank has a node. It names no host, so a head cannot send a node's ranks elsewhere."""

    engine_port: int
    store_port: int
    secret: str


class Ended(Struct, tag=True):
    rank: int
    description: str
    cause: Cause


class _Beat(Struct, tag=True):
    pass


Message = Offer | Claim | Refusal | Go | Ended


class LineLostError(Exception):
    """Its message goes on from the other side's name."""

    def __init__(self, message: str, cause: Cause) -> None:
        super().__init__(message)
        self.cause = cause


class Line:
    """It never blocks. Both sides poll it all the time, which also sends their signs of life."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setblocking(False)
        self.peer = peer
        self.own_host: str = connection.getsockname()[0]
        self._connection = connection
        self._silence_s = seconds(SILENCE)
        self._received = bytearray()
        self._unsent = bytearray()
        self._heard_at = time.monotonic()
        self._spoke_at = time.monotonic()

    def send(self, message: Message | _Beat) -> None:
        data = msgspec.msgpack.encode(message)
        self._unsent += len(data).to_bytes(_LENGTH_BYTES) + data
        self._spoke_at = time.monotonic()
        self._flush()

    def poll(self) -> Message | None:
        """Return the next message, if one has come. Raise LineLostError if none ever will."""
        is_open = self._read()
        while message := self._take():
            if not isinstance(message, _Beat):
                return message
        if not is_open:
            raise LineLostError("closed the connection", "killed")
        if time.monotonic() - self._heard_at > self._silence_s:
            raise LineLostError(f"stopped answering ({SILENCE}={self._silence_s:g})", "frozen")
        if time.monotonic() - self._spoke_at > BEAT_S:
            self.send(_Beat())
        self._flush()
        return None

    def close(self) -> None:
        self._connection.close()

    def _flush(self) -> None:
        if self._unsent:
            with contextlib.suppress(OSError):  # reading finds out if the other side is gone
                del self._unsent[: self._connection.send(self._unsent)]

    def _read(self) -> bool:
        """Return whether the connection is still open."""
        try:
            data = self._connection.recv(_READ_BYTES)
        except BlockingIOError:
            return True
        except OSError:
            return False
        self._received += data
        self._heard_at = time.monotonic()
        return bool(data)

    def _take(self) -> Message | _Beat | None:
        if len(self._received) < _LENGTH_BYTES:
            return None
        end = _LENGTH_BYTES + int.from_bytes(self._received[:_LENGTH_BYTES])
        if end > _MAX_MESSAGE_BYTES:
            raise not_tokenmill()
        if len(self._received) < end:
            return None
        data = bytes(self._received[_LENGTH_BYTES:end])
        del self._received[:end]
        try:
            return msgspec.msgpack.decode(data, type=Message | _Beat)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise not_tokenmill() from None


def not_tokenmill() -> LineLostError:
    return LineLostError("does not speak this version's protocol", "error")
