"""Fetches a prompt's blocks into the prefix cache, before its request is admitted."""

import contextlib
import queue
import socket
import threading
import time
import zlib
from dataclasses import dataclass, field

from tokenmill.core.log import logger, warn_once
from tokenmill.core.messages import Stats
from tokenmill.engine.block_pool import BlockPool
from tokenmill.engine.peers import wire
from tokenmill.engine.peers.mooncake import MooncakeLink
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import Request

Peer = tuple[str, int]
_MAX_FETCHES = 64  # past this, a prompt is computed here
_REST_S = 5  # a peer that has failed is left alone this long, so that not every request waits for it


@dataclass
class _Fetch:
    requests: list[Request]  # the samples of one prompt wait for one transfer
    hashes: list[bytes]
    blocks: list[int]  # one for each hash, held until the end
    num_filled: int
    deadline: float
    peer: Peer | None = None  # the one being asked
    is_over: bool = False
    arrivals: queue.Queue[list[bytes]] = field(default_factory=lambda: queue.Queue(2))  # an empty one is the last


class Consumer:
    """Only `_run` and what it calls are off the engine's thread."""

    def __init__(self, terms: wire.Terms, link: MooncakeLink | None, pool: BlockPool, stats: Stats) -> None:
        self._terms, self._link, self._pool, self._stats = terms, link, pool, stats
        self.fetches: dict[bytes, _Fetch] = {}  # by last hash
        self._streams = threading.Semaphore(wire.NUM_STREAMS)
        self._rests_until = dict.fromkeys(terms.settings.peers, 0.0)

    def take(self, request: Request, hashes: list[bytes], cached: list[int]) -> bool:
        """Keep a request while its missing blocks are fetched, if any peer is up. The pool must have room for them."""
        now = time.monotonic()
        peers = [peer for peer, until in self._rests_until.items() if until <= now and len(self.fetches) < _MAX_FETCHES]
        if request.spec.prefilled_by not in ("", *(f"{host}:{port}" for host, port in self._rests_until)):
            warn_once("A request names a KV producer that is not among `peers`, so it is not asked.")
        peers.sort(key=lambda peer: f"{peer[0]}:{peer[1]}" != request.spec.prefilled_by)
        if hashes[-1] in self.fetches:
            self.fetches[hashes[-1]].requests.append(request)
            return True
        self._stats.num_blocks_asked += len(hashes) - len(cached)
        if peers:
            blocks = self._pool.take(cached, len(hashes) - len(cached))
            fetch = _Fetch([request], hashes, blocks, len(cached), now + self._terms.settings.timeout_s)
            self.fetches[hashes[-1]] = fetch
            threading.Thread(target=self._run, args=(fetch, hashes[len(cached) :], peers), daemon=True).start()
        return bool(peers)

    def plan_writes(self, plan: Plan) -> list[Request]:
        """Put what has arrived into the plan, and return the requests whose wait is over."""
        ready = []
        for key, fetch in list(self.fetches.items()):
            blocks = None if fetch.arrivals.empty() else fetch.arrivals.get()
            for data in blocks or ():
                plan.step.write_blocks[fetch.blocks[fetch.num_filled]] = data
                self._pool.publish(fetch.blocks[fetch.num_filled], fetch.hashes[fetch.num_filled])
                fetch.num_filled += 1
                self._stats.num_blocks_received += 1
            for each in self.fetches.values() if blocks else ():  # those that wait for a stream are nearer their turn
                if each is fetch or each.peer is None:
                    each.deadline = time.monotonic() + self._terms.settings.timeout_s
            is_late = blocks is None and time.monotonic() > fetch.deadline
            if is_late and fetch.peer:
                self._give_up_on(fetch.peer, f"it sent nothing for {self._terms.settings.timeout_s:g} s")
            # Not in a step that writes its blocks: that step could then evict them, and would save them unwritten.
            if not blocks and (is_late or blocks == [] or all(request.finished for request in fetch.requests)):
                fetch.is_over = True
                self._pool.release(self.fetches.pop(key).blocks)
                ready += fetch.requests
        return ready

    def _run(self, fetch: _Fetch, missing: list[bytes], peers: list[Peer]) -> None:
        timeout_s = self._terms.settings.timeout_s / min(len(peers), 2)  # a silent peer leaves time for the next
        with self._streams:
            for peer in peers:
                if missing and not fetch.is_over and self._rests_until[peer] <= time.monotonic():
                    fetch.peer = peer
                    self._fetch_from(peer, fetch, missing, timeout_s)
        self._deliver(fetch, [])

    def _fetch_from(self, peer: Peer, fetch: _Fetch, missing: list[bytes], timeout_s: float) -> None:
        try:
            with socket.create_connection(peer, timeout_s) as connection:
                while missing and not fetch.is_over and (blocks := self._ask(connection, missing)):
                    del missing[: len(blocks)]
                    for first in range(0, len(blocks), self._terms.write_blocks):
                        self._deliver(fetch, blocks[first : first + self._terms.write_blocks])
        except OSError as error:
            if not fetch.is_over:
                self._give_up_on(peer, str(error))

    def _ask(self, connection: socket.socket, missing: list[bytes]) -> list[bytes]:
        terms, hashes = self._terms, missing[: self._terms.piece_blocks]
        wire.send(connection, wire.Ask(terms.identity, terms.drafter, hashes, self._link is not None))
        offer = wire.receive(connection, wire.Offer, terms.settings.timeout_s)
        if offer.refusal:
            raise ConnectionError(f"it runs another model: {offer.refusal[:300]!r}")
        if not 0 <= offer.num_blocks <= len(hashes) or offer.block_bytes not in (
            terms.layout.model_bytes,
            terms.layout.num_bytes,
        ):
            raise ConnectionError("it offered blocks that were not asked for")
        size, step = offer.num_blocks * offer.block_bytes, offer.block_bytes
        data = (
            self._link.read(offer.segment, offer.address, size)
            if self._link and offer.segment
            else wire.receive_bytes(connection, size, terms.settings.timeout_s)
        )
        if zlib.crc32(data) != offer.checksum:
            raise ConnectionError("its blocks arrived damaged")
        return [
            bytes(data[first : first + step]).ljust(terms.layout.num_bytes, b"\0") for first in range(0, size, step)
        ]

    def _deliver(self, fetch: _Fetch, blocks: list[bytes]) -> None:
        while not fetch.is_over:
            with contextlib.suppress(queue.Full):
                fetch.arrivals.put(blocks, timeout=0.1)
                return

    def _give_up_on(self, peer: Peer, reason: str) -> None:
        if self._rests_until[peer] <= time.monotonic():
            logger.warning("The KV producer %s:%d failed, so prompts are computed here: %s.", *peer, reason)
        self._rests_until[peer] = time.monotonic() + _REST_S
