"""Fetches a prompt's blocks into the prefix cache, before its request is admitted."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.core.log import logger, warn_once
from tokenmill.core.messages import Stats
from tokenmill.core.step import Place
from tokenmill.engine.cache.keys import group_of
from tokenmill.engine.cache.kv_cache import KvCache
from tokenmill.engine.peers import wire
from tokenmill.engine.peers.mooncake import MooncakeLink
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import NO_ROW, Request

Peer = tuple[str, int]
_MAX_FETCHES = 64  # past this, a prompt is computed here
_REST_S = 5  # a peer that has failed is left alone this long, so that not every request waits for it


class _Piece(NamedTuple):
    num_blocks: int
    data: memoryview


_NO_MORE = _Piece(0, memoryview(b""))


@dataclass
class _Fetch:
    requests: list[Request]  # the samples of one prompt wait for one transfer
    missing: list[bytes]  # keys
    blocks: dict[bytes, int]  # for those and for the rest of the hit, held until the end
    deadline: float
    num_filled: int = 0
    peer: Peer | None = None  # the one being asked
    is_over: bool = False
    arrivals: queue.Queue[_Piece] = field(default_factory=lambda: queue.Queue(1))


class Consumer:
    """Only `_run` and what it calls are off the engine's thread."""

    def __init__(self, terms: wire.Terms, link: MooncakeLink | None, cache: KvCache, stats: Stats) -> None:
        self._terms = terms
        self._timeout_s = terms.settings.timeout_s
        self._link = link
        self._cache = cache
        self._pool = cache.pool
        self._stats = stats
        self.fetches: dict[bytes, _Fetch] = {}  # by their last key
        self._fetched: list[Request] = []  # whose fetches are over, until they start
        self._streams = threading.Semaphore(wire.NUM_STREAMS)
        self._rests_until = dict.fromkeys(terms.settings.peers, 0.0)

    def take(self, request: Request, keys: list[bytes]) -> bool:
        """Keep a request while the blocks of these keys are fetched, if any peer is up and the pool has room."""
        peers = self._peers_to_ask(request.spec.prefilled_by)
        if keys[-1] in self.fetches:
            self.fetches[keys[-1]].requests.append(request)
            return True
        cached = self._pool.find(keys)
        missing = [key for key in keys if key not in cached]
        self._stats.num_blocks_asked += _count_first_group(missing)
        has_room = self._pool.can_take(cached.values(), sum(map(self._cache.size_of, missing)))
        if not peers or not has_room or len(self.fetches) >= _MAX_FETCHES:
            return False
        self._pool.share(cached.values())
        fetch = _Fetch(
            requests=[request],
            missing=missing,
            blocks={key: cached[key] if key in cached else self._pool.take(self._cache.size_of(key)) for key in keys},
            deadline=time.monotonic() + self._timeout_s,
        )
        self.fetches[keys[-1]] = fetch
        threading.Thread(target=self._run, args=(fetch, list(missing), peers), daemon=True).start()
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
                self._pool.release(reversed(fetch.blocks.values()))
                fetch.requests[0].keys_from_peers = fetch.missing[: fetch.num_filled]
                ready += fetch.requests
        self._fetched = [request for request in self._fetched + ready if _has_not_started(request)]
        return ready

    def count_by_stage(self) -> tuple[int, int, int]:
        """Count the requests whose fetch waits for a stream, is under way, and is over."""
        num_before = sum(len(fetch.requests) for fetch in self.fetches.values() if fetch.peer is None)
        num_during = sum(len(fetch.requests) for fetch in self.fetches.values() if fetch.peer is not None)
        return num_before, num_during, sum(map(_has_not_started, self._fetched))

    def _peers_to_ask(self, preferred: str) -> list[Peer]:
        names = {peer: f"{peer[0]}:{peer[1]}" for peer in self._rests_until}
        if preferred and preferred not in names.values():
            warn_once("A request names a KV producer that is not among `peers`, so it is not asked.")
        return sorted(filter(self._is_up, names), key=lambda peer: names[peer] != preferred)

    def _advance(self, fetch: _Fetch, plan: Plan) -> None:
        if not fetch.arrivals.empty():
            piece = fetch.arrivals.get()
            self._write(fetch, piece, plan)
            fetch.is_over = piece is _NO_MORE or fetch.num_filled == len(fetch.missing)
        elif time.monotonic() > fetch.deadline:
            if fetch.peer:
                self._give_up_on(fetch.peer, f"it sent nothing for {self._timeout_s:g} s")
            fetch.is_over = True
        elif all(request.finished for request in fetch.requests):
            fetch.is_over = True

    def _write(self, fetch: _Fetch, piece: _Piece, plan: Plan) -> None:
        keys = fetch.missing[fetch.num_filled : fetch.num_filled + piece.num_blocks]
        places = [Place(group_of(key), self._pool.blocks_of(fetch.blocks[key])) for key in keys]
        self._cache.moves.add(plan.step, "from_peer", places, data=piece.data)
        for key in keys:
            self._pool.publish(fetch.blocks[key], key)
        fetch.num_filled += len(keys)
        self._stats.num_blocks_received += _count_first_group(keys)
        for other in self.fetches.values() if keys else ():
            if other is fetch or other.peer is None:  # those that wait for a stream are nearer their turn
                other.deadline = time.monotonic() + self._timeout_s

    def _run(self, fetch: _Fetch, missing: list[bytes], peers: list[Peer]) -> None:
        timeout_s = self._timeout_s / min(len(peers), 2)  # a silent peer leaves time for the next
        with self._streams:
            for peer in peers:
                if missing and not fetch.is_over and self._is_up(peer):
                    fetch.peer = peer
                    self._fetch_from(peer, fetch, missing, timeout_s)
        self._deliver(fetch, _NO_MORE)

    def _fetch_from(self, peer: Peer, fetch: _Fetch, missing: list[bytes], timeout_s: float) -> None:
        """Deliver what this peer has, and remove it from `missing`."""
        max_blocks = self._terms.piece_blocks
        try:
            while missing and max_blocks and not fetch.is_over:
                with contextlib.closing(self._next_pieces(peer, missing, max_blocks, timeout_s)) as pieces:
                    for keys, piece in pieces:
                        del missing[: piece.num_blocks]
                        if piece.num_blocks:
                            self._deliver(fetch, piece)
                        if piece.num_blocks < len(keys):  # the peer has no more, or its pieces are smaller
                            max_blocks = piece.num_blocks
                            break
        except OSError as error:
            if not fetch.is_over:
                self._give_up_on(peer, str(error))

    def _next_pieces(
        self, peer: Peer, missing: list[bytes], max_blocks: int, timeout_s: float
    ) -> Generator[tuple[list[bytes], _Piece], None, None]:
        """Fetch one piece, and beside it one more for each stream that nobody else is using."""

        def ask(keys: list[bytes]) -> _Piece:
            with socket.create_connection(peer, timeout_s) as connection:
                return self._ask(connection, keys, timeout_s)

        asks = [self._terms.first_piece(missing[:max_blocks])]
        with contextlib.ExitStack() as borrowed:
            has_streams_to_spare = all(each.peer for each in list(self.fetches.values()))
            while (rest := missing[sum(map(len, asks)) :]) and has_streams_to_spare and self._streams.acquire(False):
                borrowed.callback(self._streams.release)
                asks.append(self._terms.first_piece(rest[:max_blocks]))
            yield from zip(asks, borrowed.enter_context(ThreadPoolExecutor(len(asks))).map(ask, asks), strict=True)

    def _ask(self, connection: socket.socket, keys: list[bytes], timeout_s: float) -> _Piece:
        layout = self._terms.layouts[0]
        ask = wire.Ask(self._terms.identity, self._terms.drafter, keys, has_mooncake=self._link is not None)
        wire.send(connection, ask)
        offer = wire.receive(connection, wire.Offer, timeout_s)
        if offer.refusal:
            raise ConnectionError(f"it runs another model: {offer.refusal[:300]!r}")
        has_our_layout = offer.block_bytes in (layout.model_bytes, layout.num_bytes)
        if not has_our_layout or not 0 <= offer.num_blocks <= len(keys):
            raise ConnectionError("it offered blocks that were not asked for")

        offered = keys[: offer.num_blocks]
        sizes = self._terms.sizes(offered, with_drafter=offer.block_bytes == layout.num_bytes)
        data = self._terms.new_buffer(sum(sizes))
        if self._link and offer.segment:
            self._link.read_into(offer.segment, offer.address, data)
        else:
            wire.receive_into(connection, data, self._timeout_s)
        if wire.checksum(data) != offer.checksum:
            raise ConnectionError("its blocks arrived damaged")
        full_sizes = self._terms.sizes(offered, with_drafter=True)
        return _Piece(len(offered), data if sizes == full_sizes else self._padded(wire.cut(data, sizes), full_sizes))

    def _padded(self, blocks: list[memoryview], sizes: list[int]) -> memoryview:
        """Put zeros in place of the drafter's part of each block."""
        data = self._terms.new_buffer(sum(sizes))
        for target, block in zip(wire.cut(data, sizes), blocks, strict=True):
            target[: len(block)] = block
            target[len(block) :] = bytes(len(target) - len(block))
        return data

    def _deliver(self, fetch: _Fetch, piece: _Piece) -> None:
        while not fetch.is_over:
            with contextlib.suppress(queue.Full):
                fetch.arrivals.put(piece, timeout=0.1)
                return

    def _is_up(self, peer: Peer) -> bool:
        return self._rests_until[peer] <= time.monotonic()

    def _give_up_on(self, peer: Peer, reason: str) -> None:
        if self._is_up(peer):
            logger.warning("The KV producer %s:%d failed, so prompts are computed here: %s.", *peer, reason)
        self._rests_until[peer] = time.monotonic() + _REST_S


def _has_not_started(request: Request) -> bool:
    return request.row == NO_ROW and not request.finished


def _count_first_group(keys: list[bytes]) -> int:
    """The statistics are reported in tokens, which every group has again."""
    return sum(group_of(key) == 0 for key in keys)
