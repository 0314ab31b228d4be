"""Moves blocks with the Mooncake Transfer Engine, between buffers in host memory."""

import contextlib
import importlib
import os
import queue
import socket
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import ConfigError
from tokenmill.engine.peers.wire import NUM_STREAMS, Terms


class MooncakeLink:
    def __init__(self, terms: Terms) -> None:
        self._timeout_s = terms.settings.timeout_s
        settings = terms.settings.mooncake
        assert settings
        try:
            self._engine = importlib.import_module("mooncake.engine").TransferEngine()
        except ImportError as error:
            raise ConfigError(
                f"MooncakeConnector needs `pip install mooncake-transfer-engine-non-cuda` and libibverbs ({error}). "
                "TcpConnector needs neither."
            ) from None
        # A name of its own at each start: the metadata server keeps that of a process that was killed.
        with socket.create_server(("", 0)) as unused:
            self.segment = f"{settings.host}:{unused.getsockname()[1]}"
        if settings.metadata != "P2PHANDSHAKE":  # it would announce an address of its own choosing instead of this one
            os.environ.setdefault("MC_LEGACY_RPC_PORT_BINDING", "1")
        failed = self._engine.initialize(self.segment, settings.metadata, settings.protocol, settings.device_name)
        if failed:
            raise ConfigError(
                f"Mooncake cannot start with the metadata server {settings.metadata} and the protocol "
                f"{settings.protocol}. Check that the server runs and, for rdma, the device name."
            )
        if settings.metadata == "P2PHANDSHAKE":
            self.segment = f"{settings.host}:{self._engine.get_rpc_port()}"
        # Each role has its own buffers, or two peers that fetch from each other could expose all and read none.
        roles = {"producer": terms.settings.listens_at, "consumer": terms.settings.peers}
        self._buffers: dict[str, queue.SimpleQueue[NDArray[np.uint8]]] = {
            role: queue.SimpleQueue() for role, is_played in roles.items() if is_played
        }
        self._memory = np.empty((len(self._buffers), NUM_STREAMS, terms.piece_bytes), np.uint8)
        failed = self._engine.register_memory(self._memory.ctypes.data, self._memory.nbytes)
        if failed:
            raise ConfigError("Mooncake cannot register its buffer. Lower kv_buffer_size, or raise `ulimit -l`.")
        for free, buffers in zip(self._buffers.values(), self._memory, strict=True):
            for buffer in buffers:
                free.put(buffer)

    @contextlib.contextmanager
    def exposing(self, data: memoryview) -> Iterator[int]:
        """Yield the address at which a peer can read `data`."""
        with self._buffer("producer") as buffer:
            buffer[: len(data)] = np.frombuffer(data, np.uint8)
            yield buffer.ctypes.data

    def read_into(self, segment: str, address: int, data: memoryview) -> None:
        with self._buffer("consumer") as buffer:
            failed = self._engine.transfer_sync_read(segment, buffer.ctypes.data, address, len(data))
            if failed:
                raise ConnectionError("Mooncake's transfer failed")
            np.frombuffer(data, np.uint8)[:] = buffer[: len(data)]

    @contextlib.contextmanager
    def _buffer(self, role: str) -> Iterator[NDArray[np.uint8]]:
        try:
            buffer = self._buffers[role].get(timeout=self._timeout_s)
        except queue.Empty:
            raise TimeoutError("all of Mooncake's buffers are busy") from None
        try:
            yield buffer
        finally:
            self._buffers[role].put(buffer)
