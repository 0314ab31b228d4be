"""Serves the prefix cache's blocks to consumers. Nothing is set aside for them: a block that is gone is a miss."""

import contextlib
import itertools
import socket
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.core.step import Parcel, Step
from tokenmill.engine.cache.kv_cache import KvCache
from tokenmill.engine.peers import wire
from tokenmill.engine.peers.mooncake import MooncakeLink
from tokenmill.engine.peers.staging import Staging
from tokenmill.engine.peers.terms import Terms

_MAX_CONNECTIONS = 64


@dataclass
class _Read:
    """A connection's thread waits for `is_filled`, and the engine's thread sets the rest."""

    ask: wire.Ask
    offer: wire.Offer = field(default_factory=wire.Offer)
    parcel: Parcel | None = None
    is_filled: Future[bool] = field(default_factory=Future)


class Producer:
    def __init__(self, terms: Terms, staging: Staging, link: MooncakeLink | None, address: wire.Address) -> None:
        self._terms = terms
        self._staging = staging
        self._link = link
        self._connections = threading.Semaphore(_MAX_CONNECTIONS)
        self._asked: deque[_Read] = deque()
        host, port = address
        try:
            self._listener = socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError) as error:  # a replica's port may be past 65535
            raise ConfigError(
                f"The KV producer cannot listen on {host}:{port} ({error}). Check kv_ip and kv_port, or prefill_url."
            ) from None
        threading.Thread(target=self._accept, daemon=True).start()

    def plan_reads(self, cache: KvCache, step: Step) -> None:
        """On the engine's thread, before anything else enters the step."""
        while self._asked and self._plan_read(self._asked[0], cache, step):
            self._asked.popleft()

    def close(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # it wakes the thread that accepts

    def _plan_read(self, read: _Read, cache: KvCache, step: Step) -> bool:
        """Return False if it must wait for room."""
        keys = self._terms.first_parcel(list(itertools.takewhile(cache.pool.keys.__contains__, read.ask.keys)))
        if not keys:
            if read.is_filled.set_running_or_notify_cancel():
                read.is_filled.set_result(False)
            return True
        has_drafter = read.ask.drafter == self._terms.drafter
        parcel = self._staging.take(self._terms.count_bytes(keys, has_drafter))
        if parcel is None:
            return False
        if not read.is_filled.set_running_or_notify_cancel():
            self._staging.give_back(parcel)
            return True
        parcel.has_drafter = has_drafter
        read.parcel = parcel
        read.offer = wire.Offer(num_blocks=len(keys), has_drafter=has_drafter)
        if self._link and read.ask.has_mooncake:
            read.offer.segment = self._link.segment
            read.offer.address = self._staging.hand_to_mooncake(parcel)
        places = cache.places_of(keys, cache.pool.find(keys))
        cache.moves.add_parcel(step, "to_peer", places, parcel, read.is_filled.set_result)
        return True

    def _accept(self) -> None:
        while self._listener.fileno() != -1:
            self._connections.acquire()
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            except OSError:
                self._connections.release()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(self._terms.timeout_s)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._answer(wire.receive(connection, wire.Ask, self._terms.timeout_s), connection)
        self._connections.release()

    def _answer(self, ask: wire.Ask, connection: socket.socket) -> None:
        if refusal := _first_difference(self._terms.identity, ask.identity):
            logger.error("A KV consumer runs another model: %s.", refusal)
            wire.send(connection, wire.Offer(refusal=refusal))
            return
        del ask.keys[self._terms.max_blocks :]
        read = _Read(ask)
        self._asked.append(read)
        try:
            if read.is_filled.result(self._terms.timeout_s) and read.parcel:
                self._deliver(read.offer, read.parcel, connection)
            else:
                wire.send(connection, wire.Offer())
        finally:
            read.is_filled.cancel()  # unless its move is planned, which must end before the room is lent again
            read.is_filled.add_done_callback(lambda _: self._release(read))

    def _release(self, read: _Read) -> None:
        if read.parcel:
            self._staging.give_back(read.parcel)

    def _deliver(self, offer: wire.Offer, parcel: Parcel, connection: socket.socket) -> None:
        if offer.segment:
            wire.send(connection, offer)
            wire.send(connection, wire.receive(connection, wire.Receipt, self._terms.timeout_s))
        else:
            data = self._staging.bytes_of(parcel)
            offer.checksum = wire.checksum(data)
            wire.send(connection, offer)
            connection.sendall(data)


def _first_difference(producers: dict[str, str], consumers: dict[str, str]) -> str:
    for key, ours in producers.items():
        theirs = consumers.get(key, "")
        if theirs != ours:
            return f"its {key} is {ours!r} for the producer, but {theirs[:100]!r} for the consumer"
    return ""
