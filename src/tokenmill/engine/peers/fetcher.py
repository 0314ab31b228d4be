"""Asks producers for parcels, each on a thread of its own."""

import socket
import threading
from dataclasses import dataclass

from tokenmill.core.step import Parcel
from tokenmill.engine.peers import wire
from tokenmill.engine.peers.mooncake import MooncakeLink
from tokenmill.engine.peers.staging import Staging
from tokenmill.engine.peers.terms import NUM_STREAMS, Terms


@dataclass(eq=False)
class Transfer:
    """It belongs to its thread until it is over."""

    keys: list[bytes]
    parcel: Parcel
    num_arrived: int = 0  # of the first keys
    error: str = ""
    is_over: bool = False
    is_wanted: bool = True


class Fetcher:
    def __init__(self, terms: Terms, staging: Staging, link: MooncakeLink | None) -> None:
        self._terms = terms
        self._staging = staging
        self._link = link
        self._running: list[Transfer] = []

    def start(self, peer: wire.Address, keys: list[bytes], patience_s: float) -> Transfer | None:
        """Return None if there is no stream or no room. The peer has `patience_s` to make an offer."""
        for transfer in list(self._running):
            if transfer.is_over:
                self._running.remove(transfer)
                if not transfer.is_wanted:
                    self._staging.give_back(transfer.parcel)
        if len(self._running) == NUM_STREAMS:
            return None
        keys = self._terms.first_parcel(keys)
        parcel = self._staging.take(self._terms.count_bytes(keys))
        if parcel is None:
            return None
        transfer = Transfer(keys, parcel)
        self._running.append(transfer)
        threading.Thread(target=self._run, args=(transfer, peer, patience_s), daemon=True).start()
        return transfer

    def drop(self, transfer: Transfer) -> None:
        """Its room is lent again once its thread has stopped writing there."""
        transfer.is_wanted = False
        if transfer not in self._running:
            self._staging.give_back(transfer.parcel)

    def _run(self, transfer: Transfer, peer: wire.Address, patience_s: float) -> None:
        terms = self._terms
        try:
            with socket.create_connection(peer, patience_s) as connection:
                wire.send(connection, wire.Ask(terms.identity, terms.drafter, transfer.keys, self._link is not None))
                offer = wire.receive(connection, wire.Offer, patience_s)
                self._accept(offer, transfer, connection)
        except OSError as error:
            transfer.error = str(error)
        finally:
            transfer.is_over = True

    def _accept(self, offer: wire.Offer, transfer: Transfer, connection: socket.socket) -> None:
        if offer.refusal:
            raise ConnectionError(f"it runs another model: {offer.refusal[:300]!r}")
        if not 0 <= offer.num_blocks <= len(transfer.keys):
            raise ConnectionError("it offered blocks that were not asked for")
        if not offer.num_blocks:
            return
        parcel = transfer.parcel
        parcel.has_drafter = offer.has_drafter
        parcel.num_bytes = self._terms.count_bytes(transfer.keys[: offer.num_blocks], offer.has_drafter)
        if self._link and offer.segment:
            self._link.read(offer.segment, offer.address, self._staging.hand_to_mooncake(parcel), parcel.num_bytes)
            wire.send(connection, wire.Receipt())
            wire.receive(connection, wire.Receipt, self._terms.timeout_s)
        else:
            data = wire.receive_into(connection, self._staging.bytes_of(parcel), self._terms.timeout_s)
            if wire.checksum(data) != offer.checksum:
                raise ConnectionError("its blocks arrived damaged")
        transfer.num_arrived = offer.num_blocks
