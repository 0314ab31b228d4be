"""Joins a rank with the others."""

import datetime
import os
from typing import Any

import torch
from torch import distributed

from tokenmill.core.config import Parallelism, is_set
from tokenmill.kernels.collectives import Group
from tokenmill.models.sharding import Shard
from tokenmill.worker.hardware import SHARE_GPUS

_PATIENCE = datetime.timedelta(days=1)  # one rank may load far longer than another; the engine has the real limits


def join_ranks(layout: Parallelism, rank: int, meeting: str, device: torch.device) -> Shard:
    """`meeting` is a file on this machine, or the host:port of a TCP store. Each stage's ranks are neighbours."""
    if meeting.startswith("/"):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        store: Any = distributed.FileStore(meeting, layout.num_ranks)  # type: ignore[attr-defined]
    else:
        host, _, port = meeting.rpartition(":")
        store = distributed.TCPStore(host, int(port))  # type: ignore[attr-defined]
    store.set_timeout(_PATIENCE)
    backend = "nccl" if device.type == "cuda" and not is_set(SHARE_GPUS) else "gloo"  # NCCL refuses a shared GPU
    distributed.init_process_group(backend, store=store, rank=rank, world_size=layout.num_ranks, timeout=_PATIENCE)

    def own_group(teams: list[list[int]]) -> Group:
        return Group(distributed.new_subgroups_by_enumeration(teams, _PATIENCE)[0] if len(teams[0]) > 1 else None)

    grid = torch.arange(layout.num_ranks).view(layout.pipeline, layout.tensor)
    return Shard(own_group(grid.tolist()), own_group(grid.T.tolist()), layout.splits_experts)
