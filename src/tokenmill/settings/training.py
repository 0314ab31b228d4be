"""Reads the arguments that serve a trainer."""

import os
from typing import NamedTuple

from tokenmill.core import checks
from tokenmill.core.config import Training, is_set
from tokenmill.core.errors import ConfigError
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.values import read_choice, read_json_object

EXTERNAL_LAUNCHER = "external_launcher"


class Launch(NamedTuple):
    """This program's place among the copies that a launcher has started. A group of them shares an engine."""

    group: int
    place: int  # in that
    group_size: int
    first_gpu: int  # of the group


def read_training(args: EngineArgs) -> Training:
    transfer = read_json_object("weight_transfer_config", args.weight_transfer_config)
    backend = transfer.pop("backend", "nccl") if transfer else None
    if transfer:
        raise ConfigError(f"{min(transfer)} in weight_transfer_config is not supported. Give only backend.")
    if not isinstance(args.worker_extension_cls, str | None):
        raise checks.refuse("worker_extension_cls", "a path such as module.Class", args.worker_extension_cls)
    return Training(
        is_batch_invariant=is_set("VLLM_BATCH_INVARIANT")
        if args.batch_invariant is None
        else bool(args.batch_invariant),
        returns_routes=bool(args.enable_return_routed_experts),
        returns_candidates=bool(args.return_sampling_mask),
        weight_transfer=backend
        and read_choice("weight_transfer_config's backend", backend, {"nccl": "nccl", "ipc": "ipc"}),
        worker_extension=args.worker_extension_cls or None,
    )


def read_launch(args: EngineArgs, num_ranks: int) -> Launch | None:
    if str(args.distributed_executor_backend).lower() != EXTERNAL_LAUNCHER:
        return None
    if (args.data_parallel_size or 1) > 1:
        raise ConfigError(
            f"With {EXTERNAL_LAUNCHER}, each group of processes is a replica. Leave data_parallel_size out."
        )
    rank, local_rank, world_size = _read("RANK", 0), _read("LOCAL_RANK", 0), _read("WORLD_SIZE", 1)
    group, place = divmod(rank, num_ranks)
    if world_size % num_ranks or _read("LOCAL_WORLD_SIZE", world_size) % num_ranks or local_rank % num_ranks != place:
        raise ConfigError(
            f"With {EXTERNAL_LAUNCHER}, the processes on each machine must be a multiple of the {num_ranks} ranks that "
            f"the parallel sizes make, but WORLD_SIZE is {world_size}. Start the program with torchrun or accelerate."
        )
    return Launch(group, place, num_ranks, first_gpu=local_rank - place)


def _read(variable: str, default: int) -> int:
    value = os.environ.get(variable, str(default))
    if not value.isdecimal():
        raise ConfigError(f"{variable} must be a whole number, as a launcher sets it, but is {value!r}.")
    return int(value)
