"""Joins a rank with the others."""

import datetime
import os
import sys
from typing import Any

import torch
from torch import distributed

from tokenmill.core.config import EngineConfig
from tokenmill.core.gpus import let_nccl_share_gpus
from tokenmill.kernels.collectives import Group
from tokenmill.models.sharding import Shard

_PATIENCE = datetime.timedelta(days=1)  # one rank may load far longer than another; the engine has the real limits


def join_ranks(config: EngineConfig, rank: int, meeting: str, device: torch.device) -> Shard:
    """`meeting` is a file on this machine, or the host:port of a TCP store. Ranks go by lane, and then by stage."""
    layout = config.parallelism
    if meeting.startswith("/"):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
        store: Any = distributed.FileStore(meeting, layout.num_ranks)  # type: ignore[attr-defined]
    else:
        host, _, port = meeting.rpartition(":")
        store = distributed.TCPStore(host, int(port))  # type: ignore[attr-defined]
    store.set_timeout(_PATIENCE)
    let_nccl_share_gpus()
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=layout.num_ranks, timeout=_PATIENCE)

    grid = torch.arange(layout.num_ranks).view(layout.lanes, layout.pipeline, layout.tensor)
    adds_in_order = config.training.is_batch_invariant
    return Shard(
        tensor=_own_group(grid, dim=2, adds_in_order=adds_in_order),
        stages=_own_group(grid, dim=1),
        splits_experts=layout.splits_experts,
        lanes=_own_group(grid, dim=0, adds_in_order=adds_in_order),
    )


def _own_group(grid: torch.Tensor, dim: int, adds_in_order: bool = False) -> Group:
    """Every rank must take part in making every group."""
    if grid.shape[dim] == 1:
        return Group()
    ranks_of_groups = grid.movedim(dim, 2).flatten(0, 1).tolist()
    own, _ = distributed.new_subgroups_by_enumeration(ranks_of_groups, _PATIENCE)
    return Group(own, adds_in_order)
