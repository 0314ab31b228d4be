"""Fetches a prompt's blocks into the prefix cache, before its request is admitted."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenmill.core.log import logger, warn_once
from tokenmill.core.messages import Stats
from tokenmill.core.step import Step
from tokenmill.engine.cache.keys import group_of
from tokenmill.engine.cache.kv_cache import KvCache
from tokenmill.engine.peers.fetcher import Fetcher, Transfer
from tokenmill.engine.peers.terms import Terms
from tokenmill.engine.peers.wire import Address
from tokenmill.engine.request import NO_ROW, Request

_MAX_FETCHES = 64  # past this, a prompt is computed here
_REST_S = 5  # a peer that has failed is left alone this long, so that not every request waits for it


@dataclass
class _Fetch:
    requests: list[Request]  # the samples of one prompt wait for one fetch
    missing: list[bytes]  # keys
    blocks: dict[bytes, int]  # for those and for the rest of the hit, held until the end
    peers: list[Address]  # those that may have more, of which the first is being asked
    max_blocks: int  # in a parcel of that one
    patience_s: float  # for an offer
    deadline: float
    num_filled: int = 0
    transfers: deque[Transfer] = field(default_factory=deque)  # of the keys that follow, in order

    @property
    def num_asked(self) -> int:
        return self.num_filled + sum(len(transfer.keys) for transfer in self.transfers)

    @property
    def is_over(self) -> bool:
        is_wanted = not all(request.finished for request in self.requests)
        return not (is_wanted and self.peers and self.num_filled < len(self.missing))


class Consumer:
    def __init__(self, terms: Terms, peers: Iterable[Address], fetcher: Fetcher, cache: KvCache, stats: Stats) -> None:
        self._terms = terms
        self._fetcher = fetcher
        self._cache = cache
        self._pool = cache.pool
        self._stats = stats
        self.fetches: dict[bytes, _Fetch] = {}  # by their last key
        self._fetched: list[Request] = []  # whose fetches are over, until they start
        self._rests_until = dict.fromkeys(peers, 0.0)

    def take(self, request: Request, keys: list[bytes]) -> bool:
        """Keep a request while the blocks of these keys are fetched, if any peer is up and the pool has room."""
        peers = self._peers_to_ask(request.spec.prefilled_by)
        if keys[-1] in self.fetches:
            self.fetches[keys[-1]].requests.append(request)
            return True
        cached = self._pool.find(keys)
        missing = [key for key in keys if key not in cached]
        self._stats.num_blocks_asked += _count_first_group(missing)
        has_room = self._pool.can_take(cached.values(), self._cache.count_blocks(missing))
        if not peers or not has_room or len(self.fetches) >= _MAX_FETCHES:
            return False
        self._pool.share(cached.values())
        blocks = cached | self._cache.take_blocks(missing)
        self.fetches[keys[-1]] = _Fetch(
            requests=[request],
            missing=missing,
            blocks={key: blocks[key] for key in keys},
            peers=peers,
            max_blocks=self._terms.max_blocks,
            patience_s=self._terms.timeout_s / min(len(peers), 2),  # a silent peer leaves time for the next
            deadline=time.monotonic() + self._terms.timeout_s,
        )
        self._start_transfers()
        return True

    def cancel_fetches(self) -> None:
        """Nothing more is taken from the fetches under way. Their requests compute their prompts here."""
        for fetch in self.fetches.values():
            self._stop(fetch)

    def plan_writes(self, step: Step) -> list[Request]:
        """Have the step write what has arrived, and return the requests whose wait is over."""
        for fetch in self.fetches.values():
            while fetch.transfers and fetch.transfers[0].is_over:
                self._settle(fetch, fetch.transfers.popleft(), step)
        ready = []
        for key, fetch in list(self.fetches.items()):
            self._check_peers(fetch)
            if fetch.is_over:
                self._stop(fetch)
                del self.fetches[key]
                self._pool.release(reversed(fetch.blocks.values()))
                fetch.requests[0].keys_from_peers = fetch.missing[: fetch.num_filled]
                ready += fetch.requests
        self._start_transfers()
        self._fetched = [request for request in self._fetched + ready if _has_not_started(request)]
        return ready

    def count_by_stage(self) -> tuple[int, int, int]:
        """Count the requests whose fetch waits for a stream, is under way, and is over."""
        num_open = sum(len(fetch.requests) for fetch in self.fetches.values())
        num_under_way = sum(len(fetch.requests) for fetch in self.fetches.values() if fetch.num_asked)
        return num_open - num_under_way, num_under_way, sum(map(_has_not_started, self._fetched))

    def _peers_to_ask(self, preferred: str) -> list[Address]:
        names = {peer: f"{peer[0]}:{peer[1]}" for peer in self._rests_until}
        if preferred and preferred not in names.values():
            warn_once("A request names a KV producer that is not among `peers`, so it is not asked.")
        return sorted(filter(self._is_up, names), key=lambda peer: names[peer] != preferred)

    def _start_transfers(self) -> None:
        """Each stream goes to the oldest of the fetches that have the fewest."""
        while wanting := [each for each in self.fetches.values() if each.peers and each.num_asked < len(each.missing)]:
            fetch = min(wanting, key=lambda each: len(each.transfers))
            keys = fetch.missing[fetch.num_asked : fetch.num_asked + fetch.max_blocks]
            transfer = self._fetcher.start(fetch.peers[0], keys, fetch.patience_s)
            if transfer is None:
                return
            fetch.transfers.append(transfer)

    def _settle(self, fetch: _Fetch, transfer: Transfer, step: Step) -> None:
        if not transfer.num_arrived:
            if transfer.error:
                self._give_up_on(fetch.peers[0], transfer.error)
            self._fetcher.drop(transfer)
            self._turn_to_next_peer(fetch)
            return
        self._write(fetch, transfer, step)
        if transfer.num_arrived < len(transfer.keys):  # the peer has no more, or its parcels are smaller
            fetch.max_blocks = transfer.num_arrived
            self._drop_transfers(fetch)

    def _write(self, fetch: _Fetch, transfer: Transfer, step: Step) -> None:
        keys = transfer.keys[: transfer.num_arrived]
        places = self._cache.places_of(keys, fetch.blocks)
        self._cache.moves.add_parcel(step, "from_peer", places, transfer.parcel, lambda _: self._fetcher.drop(transfer))
        for key in keys:
            self._pool.publish(fetch.blocks[key], key)
        fetch.num_filled += len(keys)
        self._stats.num_blocks_received += _count_first_group(keys)
        for other in self.fetches.values():
            if other is fetch or not other.transfers:  # those that wait for a stream are nearer their turn
                other.deadline = time.monotonic() + self._terms.timeout_s

    def _check_peers(self, fetch: _Fetch) -> None:
        if time.monotonic() > fetch.deadline:
            if fetch.transfers:
                self._give_up_on(fetch.peers[0], f"it sent nothing for {self._terms.timeout_s:g} s")
            self._stop(fetch)
        while fetch.peers and not fetch.transfers and not self._is_up(fetch.peers[0]):
            self._turn_to_next_peer(fetch)

    def _turn_to_next_peer(self, fetch: _Fetch) -> None:
        self._drop_transfers(fetch)
        del fetch.peers[0]
        fetch.max_blocks = self._terms.max_blocks

    def _stop(self, fetch: _Fetch) -> None:
        self._drop_transfers(fetch)
        fetch.peers.clear()

    def _drop_transfers(self, fetch: _Fetch) -> None:
        while fetch.transfers:
            self._fetcher.drop(fetch.transfers.pop())

    def _is_up(self, peer: Address) -> bool:
        return self._rests_until[peer] <= time.monotonic()

    def _give_up_on(self, peer: Address, reason: str) -> None:
        if self._is_up(peer):
            logger.warning("The KV producer %s:%d failed, so prompts are computed here: %s.", *peer, reason)
        self._rests_until[peer] = time.monotonic() + _REST_S


def _has_not_started(request: Request) -> bool:
    return request.row == NO_ROW and not request.finished


def _count_first_group(keys: list[bytes]) -> int:
    """The statistics are reported in tokens, which every group has again."""
    return sum(group_of(key) == 0 for key in keys)
