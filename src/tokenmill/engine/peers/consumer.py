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
from tokenmill.engine.cache.pool import BlockPool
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
        self._terms = terms
        self._timeout_s = terms.settings.timeout_s
        self._link = link
        self._pool = pool
        self._stats = stats
        self.fetches: dict[bytes, _Fetch] = {}  # by last hash
        self._streams = threading.Semaphore(wire.NUM_STREAMS)
        self._rests_until = dict.fromkeys(terms.settings.peers, 0.0)

    def take(self, request: Request, hashes: list[bytes], cached: list[int]) -> bool:
        """Keep a request while its missing blocks are fetched, if any peer is up. The pool must have room for them."""
        peers = self._peers_to_ask(request.spec.prefilled_by)
        if hashes[-1] in self.fetches:
            self.fetches[hashes[-1]].requests.append(request)
            return True
        missing = hashes[len(cached) :]
        self._stats.num_blocks_asked += len(missing)
        if not peers or len(self.fetches) >= _MAX_FETCHES:
            return False
        fetch = _Fetch(
            requests=[request],
            hashes=hashes,
            blocks=self._pool.take(cached, len(missing)),
            num_filled=len(cached),
            deadline=time.monotonic() + self._timeout_s,
        )
        self.fetches[hashes[-1]] = fetch
        threading.Thread(target=self._run, args=(fetch, missing, peers), daemon=True).start()
        return True

    def cancel_fetches(self) -> None:
        """Nothing more is taken from the fetches under way. Their requests compute their prompts here."""
        for fetch in self.fetches.values():
            fetch.is_over = True

    def plan_writes(self, plan: Plan) -> list[Request]:
        """Put what has arrived into the plan, and return the requests whose wait is over."""
        ready = []
        for key, fetch in list(self.fetches.items()):
            if not fetch.is_over:
                self._advance(fetch, plan)
            if fetch.is_over:
                del self.fetches[key]
                self._pool.release(fetch.blocks)
                ready += fetch.requests
        return ready

    def _peers_to_ask(self, preferred: str) -> list[Peer]:
        names = {peer: f"{peer[0]}:{peer[1]}" for peer in self._rests_until}
        if preferred and preferred not in names.values():
            warn_once("A request names a KV producer that is not among `peers`, so it is not asked.")
        return sorted(filter(self._is_up, names), key=lambda peer: names[peer] != preferred)

    def _advance(self, fetch: _Fetch, plan: Plan) -> None:
        """A fetch never ends in a step that writes its blocks: that step could evict them, and save them unwritten."""
        if not fetch.arrivals.empty():
            blocks = fetch.arrivals.get()
            if blocks:
                self._write(fetch, blocks, plan)
            else:
                fetch.is_over = True
        elif time.monotonic() > fetch.deadline:
            if fetch.peer:
                self._give_up_on(fetch.peer, f"it sent nothing for {self._timeout_s:g} s")
            fetch.is_over = True
        elif all(request.finished for request in fetch.requests):
            fetch.is_over = True

    def _write(self, fetch: _Fetch, blocks: list[bytes], plan: Plan) -> None:
        for data in blocks:
            block = fetch.blocks[fetch.num_filled]
            plan.step.write_blocks[block] = data
            self._pool.publish(block, fetch.hashes[fetch.num_filled])
            fetch.num_filled += 1
        self._stats.num_blocks_received += len(blocks)
        for other in self.fetches.values():
            if other is fetch or other.peer is None:  # those that wait for a stream are nearer their turn
                other.deadline = time.monotonic() + self._timeout_s

    def _run(self, fetch: _Fetch, missing: list[bytes], peers: list[Peer]) -> None:
        timeout_s = self._timeout_s / min(len(peers), 2)  # a silent peer leaves time for the next
        with self._streams:
            for peer in peers:
                if missing and not fetch.is_over and self._is_up(peer):
                    fetch.peer = peer
                    self._fetch_from(peer, fetch, missing, timeout_s)
        self._deliver(fetch, [])

    def _fetch_from(self, peer: Peer, fetch: _Fetch, missing: list[bytes], timeout_s: float) -> None:
        """Deliver what this peer has, and remove it from `missing`."""
        per_step = self._terms.write_blocks
        try:
            with socket.create_connection(peer, timeout_s) as connection:
                while missing and not fetch.is_over:
                    blocks = self._ask(connection, missing[: self._terms.piece_blocks])
                    if not blocks:
                        break
                    del missing[: len(blocks)]
                    for first in range(0, len(blocks), per_step):
                        self._deliver(fetch, blocks[first : first + per_step])
        except OSError as error:
            if not fetch.is_over:
                self._give_up_on(peer, str(error))

    def _ask(self, connection: socket.socket, hashes: list[bytes]) -> list[bytes]:
        layout = self._terms.layout
        ask = wire.Ask(self._terms.identity, self._terms.drafter, hashes, has_mooncake=self._link is not None)
        wire.send(connection, ask)
        offer = wire.receive(connection, wire.Offer, self._timeout_s)
        if offer.refusal:
            raise ConnectionError(f"it runs another model: {offer.refusal[:300]!r}")
        has_our_layout = offer.block_bytes in (layout.model_bytes, layout.num_bytes)
        if not has_our_layout or not 0 <= offer.num_blocks <= len(hashes):
            raise ConnectionError("it offered blocks that were not asked for")

        size = offer.num_blocks * offer.block_bytes
        if self._link and offer.segment:
            data = self._link.read(offer.segment, offer.address, size)
        else:
            data = wire.receive_bytes(connection, size, self._timeout_s)
        if zlib.crc32(data) != offer.checksum:
            raise ConnectionError("its blocks arrived damaged")
        blocks = (data[first : first + offer.block_bytes] for first in range(0, size, offer.block_bytes))
        return [bytes(block).ljust(layout.num_bytes, b"\0") for block in blocks]  # zeros for a drafter's part

    def _deliver(self, fetch: _Fetch, blocks: list[bytes]) -> None:
        while not fetch.is_over:
            with contextlib.suppress(queue.Full):
                fetch.arrivals.put(blocks, timeout=0.1)
                return

    def _is_up(self, peer: Peer) -> bool:
        return self._rests_until[peer] <= time.monotonic()

    def _give_up_on(self, peer: Peer, reason: str) -> None:
        if self._is_up(peer):
            logger.warning("The KV producer %s:%d failed, so prompts are computed here: %s.", *peer, reason)
        self._rests_until[peer] = time.monotonic() + _REST_S
