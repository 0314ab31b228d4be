"""Sends an engine's cache events to routers, over ZeroMQ.

It lives on the caller's side, so that subscribers keep their connection and their count when the engine restarts.
"""

import itertools
import threading
import time
from collections import deque

import msgspec
import zmq

from tokenmill.core.cache_events import AllBlocksCleared, CacheEvent, EventBatch
from tokenmill.core.calls import Reply
from tokenmill.core.config import CacheEvents, EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.core.messages import Died, Event, Ready, Report

_END_OF_REPLAY = (-1).to_bytes(8, signed=True)
_LINGER_MS = 200  # for the last batch
_POLL_MS = 100


def start_publisher(config: EngineConfig) -> "Publisher | None":
    settings = config.watching.cache_events
    return Publisher(settings, config.parallelism.replica) if settings else None


class Publisher:
    """Only the thread that receives the engine's events may call it."""

    def __init__(self, settings: CacheEvents, replica: int) -> None:
        self._replica = replica
        self._topic = settings.topic.encode()
        self._numbers = itertools.count()
        self._kept: deque[tuple[bytes, bytes]] = deque(maxlen=settings.num_kept if settings.replay_endpoint else 0)
        self._closed = threading.Event()
        self._replayer: threading.Thread | None = None
        self._context = zmq.Context()
        self._context.linger = _LINGER_MS
        # As in vLLM, an address that names one host is a subscriber's, and any other is ours.
        is_ours = any(mark in settings.endpoint for mark in ("*", "::", "ipc://"))
        self._socket = self._open(zmq.PUB, settings.endpoint, is_ours, settings.max_unsent)
        if settings.replay_endpoint:
            # ZeroMQ may count up to half of its limit as unsent when it is not, and a whole replay must still fit.
            socket = self._open(zmq.ROUTER, settings.replay_endpoint, True, 2 * (settings.num_kept + 1))
            self._replayer = threading.Thread(target=self._replay, args=(socket,), name="tokenmill-replay", daemon=True)
            self._replayer.start()

    def see(self, event: Event | Reply) -> None:
        if isinstance(event, Report) and event.notes and event.notes.cache_events:
            self._publish(event.notes.cache_events)
        elif isinstance(event, Ready | Died):  # a router may still remember the blocks of an earlier server
            self._publish([AllBlocksCleared()])

    def close(self) -> None:
        self._closed.set()
        if self._replayer:
            self._replayer.join()
        self._context.destroy()

    def _open(self, kind: int, endpoint: str, binds: bool, max_unsent: int) -> zmq.Socket[bytes]:
        address = _address_of_replica(endpoint, self._replica)
        socket = self._context.socket(kind)
        socket.sndhwm = max_unsent
        socket.ipv6 = "[" in address
        try:
            if binds:
                socket.bind(address)
            else:
                socket.connect(address)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            reason = zmq.strerror(error.errno or 0)
            raise ConfigError(f"KV cache events cannot use {address}: {reason}. Change kv_events_config.") from None
        verb = "published" if kind == zmq.PUB else "replayed"
        logger.info("KV cache events are %s at %s.", verb, socket.getsockopt_string(zmq.LAST_ENDPOINT))
        return socket

    def _publish(self, events: list[CacheEvent]) -> None:
        number = next(self._numbers).to_bytes(8)
        payload = msgspec.msgpack.encode(EventBatch(time.time(), events, self._replica))
        self._kept.append((number, payload))
        self._socket.send_multipart([self._topic, number, payload])  # it never waits: a slow subscriber misses batches

    def _replay(self, socket: zmq.Socket[bytes]) -> None:
        """Answer each request, which is a batch's number, with the kept batches from that one on."""
        while not self._closed.is_set():
            frames = socket.recv_multipart() if socket.poll(_POLL_MS) else []
            if len(frames) != 3:
                continue
            asker, _, first = frames
            for number, payload in self._kept.copy():
                if int.from_bytes(number) >= int.from_bytes(first[-8:]):
                    socket.send_multipart([asker, b"", self._topic, number, payload])
            socket.send_multipart([asker, b"", b"", _END_OF_REPLAY, b""])


def _address_of_replica(endpoint: str, replica: int) -> str:
    if not replica:
        return endpoint
    if endpoint.startswith("ipc://"):
        return f"{endpoint}_dp{replica}"
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{int(port) + replica}" if int(port) else endpoint
