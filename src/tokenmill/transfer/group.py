"""A trainer and the workers as one group, apart from any that either side has: NCCL on GPUs, and otherwise gloo."""

import datetime
from typing import Any

import torch
from torch import Tensor, distributed

from tokenmill.core import timeouts
from tokenmill.core.errors import ConfigError
from tokenmill.core.gpus import let_nccl_share_gpus

_MEETING_TIMEOUT = datetime.timedelta(seconds=120)


class TransferGroup:
    """Rank 0 is the trainer's, and listens at `host` and `port`."""

    def __init__(self, host: str, port: int, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.world_size = size
        self.device = device
        self.group = self  # trainers clear `group.store` when they end
        backends: Any = distributed
        try:
            self.store = backends.TCPStore(
                host, port, is_master=rank == 0, timeout=_MEETING_TIMEOUT, wait_for_workers=False
            )
            self.store.set(f"tokenmill/{rank}", device.type)
            device_types = {self.store.get(f"tokenmill/{each}").decode() for each in range(size)}
        except RuntimeError as error:
            raise ConfigError(
                f"The {size} members of the weight transfer did not meet at {host}:{port}. Check the address and "
                f"world_size, and run the trainer under `tokenmill run`. {str(error).splitlines()[0]}"
            ) from None
        if len(device_types) > 1:
            raise ConfigError("The trainer and the workers must all be on GPUs, or all on CPUs.")
        patience = datetime.timedelta(seconds=timeouts.seconds(timeouts.CALL))
        if device.type == "cuda":
            let_nccl_share_gpus()
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = patience
            self._backend = backends.ProcessGroupNCCL(self.store, rank, size, options)
        else:
            self._backend = backends.ProcessGroupGloo(self.store, rank, size, patience)
        self.broadcast(torch.zeros(1, device=device), 0)  # NCCL connects on its first use

    def broadcast(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        """The tensor must be contiguous. On a GPU, the stream waits for the transfer, and the host does not."""
        with torch.cuda.stream(stream):
            self._backend.broadcast(tensor.view(-1).view(torch.uint8), src).wait()

    def destroy(self) -> None:
        if self.device.type == "cuda":
            self._backend.abort()  # it does not wait for a peer that may be gone
        self.store = None
