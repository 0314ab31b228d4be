"""Serves the prefix cache's blocks to consumers. Nothing is set aside for them: a block that is gone is a miss."""

import contextlib
import itertools
import queue
import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.engine.cache.kv_cache import KvCache
from tokenmill.engine.peers import wire
from tokenmill.engine.peers.mooncake import MooncakeLink
from tokenmill.engine.plan import Plan

_MAX_CONNECTIONS = 64


@dataclass
class _Read:
    keys: list[bytes]  # those that were asked for, and then those that were found
    data: Future[memoryview] = field(default_factory=Future)


class Producer:
    def __init__(self, terms: wire.Terms, link: MooncakeLink | None, host: str, port: int) -> None:
        self._terms = terms
        self._link = link
        self._connections = threading.Semaphore(_MAX_CONNECTIONS)
        self._asked: queue.SimpleQueue[_Read] = queue.SimpleQueue()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family)
        except (OSError, OverflowError) as error:  # a replica's port may be past 65535
            raise ConfigError(
                f"The KV producer cannot listen on {host}:{port} ({error}). Check kv_ip and kv_port, or prefill_url."
            ) from None
        threading.Thread(target=self._accept, daemon=True).start()

    def plan_reads(self, cache: KvCache, plan: Plan) -> None:
        """On the engine's thread, before anything else enters the plan."""
        room = wire.NUM_STREAMS * self._terms.piece_bytes
        while room > 0 and not self._asked.empty():
            read = self._asked.get()
            read.keys = self._terms.first_piece(list(itertools.takewhile(cache.pool.__contains__, read.keys)))
            if not read.keys:
                read.data.set_result(memoryview(b""))
                continue
            size = sum(self._terms.sizes(read.keys, with_drafter=True))
            places = [cache.pool.place_of(key) for key in read.keys]
            cache.moves.add(plan.step, "to_peer", places, data=self._terms.new_buffer(size))
            plan.readers.append(read.data.set_result)
            room -= size

    def close(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # it wakes the thread that accepts

    def _accept(self) -> None:
        while self._listener.fileno() != -1:
            self._connections.acquire()
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            except OSError:
                self._connections.release()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.ExitStack() as lent, contextlib.suppress(OSError):
            connection.settimeout(self._terms.settings.timeout_s)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                ask = wire.receive(connection, wire.Ask, self._terms.settings.timeout_s)
                lent.close()  # it has read the last offer
                self._answer(ask, connection, lent)
        self._connections.release()

    def _answer(self, ask: wire.Ask, connection: socket.socket, lent: contextlib.ExitStack) -> None:
        terms = self._terms
        if refusal := _first_difference(terms.identity, ask.identity):
            logger.error("A KV consumer runs another model: %s.", refusal)
            wire.send(connection, wire.Offer(refusal=refusal))
            return
        read = _Read(ask.keys[: terms.piece_blocks])
        self._asked.put(read)
        data = read.data.result(terms.settings.timeout_s)
        with_drafter = ask.drafter == terms.drafter
        sizes = terms.sizes(read.keys, with_drafter)
        if sum(sizes) < len(data):
            blocks = wire.cut(data, terms.sizes(read.keys, with_drafter=True))
            data = memoryview(b"".join(block[:size] for block, size in zip(blocks, sizes, strict=True)))
        block_bytes = terms.layouts[0].num_bytes if with_drafter else terms.layouts[0].model_bytes
        offer = wire.Offer(num_blocks=len(read.keys), block_bytes=block_bytes, checksum=wire.checksum(data))
        if self._link and ask.has_mooncake and read.keys:
            offer.segment = self._link.segment
            offer.address = lent.enter_context(self._link.exposing(data))
        wire.send(connection, offer)
        if not offer.segment:
            connection.sendall(data)


def _first_difference(producers: dict[str, str], consumers: dict[str, str]) -> str:
    for key, ours in producers.items():
        theirs = consumers.get(key, "")
        if theirs != ours:
            return f"its {key} is {ours!r} for the producer, but {theirs[:100]!r} for the consumer"
    return ""
