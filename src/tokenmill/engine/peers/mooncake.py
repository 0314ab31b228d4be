"""Moves parcels with the Mooncake Transfer Engine, from one peer's staging memory straight to another's."""

import importlib
import os
import socket
import time
from pathlib import Path

import numpy as np

from tokenmill.core.config import Mooncake
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger, warn_once
from tokenmill.engine.peers.staging import Registered
from tokenmill.executor.base import Executor

_DONE = 1
_FAILED = -1
_POLL_S = 0.001


class MooncakeLink:
    def __init__(self, settings: Mooncake) -> None:
        try:
            module = importlib.import_module("mooncake.engine")
        except ImportError as error:
            raise ConfigError(
                f"MooncakeConnector needs `pip install mooncake-transfer-engine-non-cuda` and libibverbs ({error}). "
                "TcpConnector needs neither."
            ) from None
        self._engine = module.TransferEngine()
        self._settings = settings
        self._knows_cuda = getattr(module, "SUPPORT_CUDA", False)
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

    def register(self, memory: memoryview, executor: Executor) -> Registered:
        """Hand Mooncake staging memory on the GPU if it should and can take that, and otherwise `memory` itself."""

        def accepts(address: int) -> bool:
            return not self._engine.register_memory(address, len(memory))

        if self._should_use_gpu():
            if self._knows_cuda and (address := executor.stage_on_device(accepts)):
                logger.info("Mooncake moves blocks in GPU memory, of which it takes %d MiB.", len(memory) >> 20)
                return Registered(address, is_on_device=True)
            warn_once(
                "Mooncake moves blocks through host memory. GPU memory needs a build of Mooncake for CUDA, a single "
                f"rank, {len(memory) >> 20} MiB free on its GPU and, for rdma, GPUDirect."
            )
        address = np.frombuffer(memory, np.uint8).ctypes.data
        if not accepts(address):
            raise ConfigError("Mooncake cannot register its buffer. Lower kv_buffer_size, or raise `ulimit -l`.")
        return Registered(address, is_on_device=False)

    def read(self, segment: str, source: int, target: int, num_bytes: int) -> None:
        """Return only once nothing more can be written. Mooncake's blocking call gives up on a read that goes on."""
        batch = self._engine.batch_transfer_async_read(segment, [target], [source], [num_bytes])
        if not batch:
            raise ConnectionError("Mooncake cannot reach it")
        while (status := self._engine.transfer_check_status(batch)) not in (_DONE, _FAILED):
            time.sleep(_POLL_S)
        if status == _FAILED:
            raise ConnectionError("Mooncake's transfer failed")

    def _should_use_gpu(self) -> bool:
        """Without an RDMA device, Mooncake uses TCP. It then copies GPU memory in bits, and each waits for a step."""
        has_rdma = self._settings.protocol == "rdma" and any(Path("/dev/infiniband").glob("uverbs*"))
        if self._settings.uses_gpu and not has_rdma:
            warn_once("Without RDMA, kv_buffer_device='cuda' makes Mooncake's transfers slow. Leave it out.")
        return has_rdma if self._settings.uses_gpu is None else self._settings.uses_gpu
