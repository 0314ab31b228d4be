"""Reads the arguments that split a model over devices."""

from msgspec.structs import replace

from tokenmill.core import checks
from tokenmill.core.config import Parallelism
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.training import EXTERNAL_LAUNCHER, read_launch
from tokenmill.settings.values import read_choice

_USES_RAY = {"auto": False, "mp": False, "uni": False, "ray": True, EXTERNAL_LAUNCHER: False}
_MAX_RANKS = 128


def read_parallelism(args: EngineArgs) -> Parallelism:
    backend_is_ray = read_choice("distributed_executor_backend", args.distributed_executor_backend, _USES_RAY)
    layout = Parallelism(
        tensor=checks.integer("tensor_parallel_size", args.tensor_parallel_size or 1, 1, _MAX_RANKS),
        pipeline=checks.integer("pipeline_parallel_size", args.pipeline_parallel_size or 1, 1, _MAX_RANKS),
        data=checks.integer("data_parallel_size", args.data_parallel_size or 1, 1, _MAX_RANKS),
        splits_experts=bool(args.enable_expert_parallel),
        uses_ray=backend_is_ray or bool(args.worker_use_ray),
    )
    if layout.splits_experts:
        layout = replace(layout, lanes=layout.data, data=1)
    launch = read_launch(args, layout.num_ranks)
    return replace(layout, first_gpu=launch.first_gpu) if launch else layout
