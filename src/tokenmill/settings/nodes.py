"""Reads the arguments that spread workers over machines, each of which runs a command of its own."""

import dataclasses

from msgspec.structs import replace

from tokenmill.core import checks
from tokenmill.core.config import Node, Parallelism
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.values import is_host, read_choice

_MASTER_PORT = 29501
_RPC_PORT = 29550
_MAX_SIZE = 1 << 14
_ADDRESS_ARGUMENTS = ("master_addr", "master_port", "data_parallel_address", "data_parallel_rpc_port")
_SHARE_ARGUMENTS = ("data_parallel_size_local", "data_parallel_start_rank")
_USE_ONE_HEAD = (
    "Run one server instead: leave out --data-parallel-rank, --data-parallel-external-lb and "
    "--data-parallel-hybrid-lb, give the first node no --data-parallel-start-rank, and add --headless on the others."
)


def keep_own_replicas(args: EngineArgs, is_headless: bool) -> EngineArgs:
    """Behind a load balancer, replicas need nothing from one another. So a server is started as if it were alone."""
    num_nodes = _size(args, "nnodes")
    is_external = args.data_parallel_external_lb or args.data_parallel_rank is not None
    implies_hybrid = args.data_parallel_start_rank is not None and num_nodes == 1 and not is_headless
    if not (is_external or args.data_parallel_hybrid_lb or implies_hybrid):
        return args
    if is_headless:
        raise ConfigError(f"A headless node has no server for a load balancer to reach. {_USE_ONE_HEAD}")
    num_replicas = _size(args, "data_parallel_size")
    if num_replicas % num_nodes:
        raise ConfigError(
            f"With a server on each node, nnodes={num_nodes} must divide data_parallel_size={num_replicas}. Start a "
            "replica that spans nodes as a server of its own, with --nnodes and --headless, and no --data-parallel-* "
            "flag."
        )
    checks.integer("node_rank", args.node_rank or 0, 0, num_nodes - 1)
    num_own = _count_own_replicas(args, num_replicas, num_nodes, is_external)
    if num_own < num_replicas:
        if args.enable_expert_parallel:
            raise ConfigError(f"Experts cannot be spread over several servers. {_USE_ONE_HEAD}")
        if args.weight_transfer_config:
            raise ConfigError(f"Several servers cannot share the ranks of one weight transfer. {_USE_ONE_HEAD}")
        logger.info("This server runs %d of the %d replicas, and needs no other server.", num_own, num_replicas)
    alone = dataclasses.replace(args, data_parallel_size=num_own, nnodes=1, node_rank=0)
    return dataclasses.replace(alone, data_parallel_size_local=None, data_parallel_start_rank=None)


def _count_own_replicas(args: EngineArgs, num_replicas: int, num_nodes: int, is_external: bool) -> int:
    num_own = args.data_parallel_size_local
    if is_external:
        if args.data_parallel_hybrid_lb or num_own not in (None, 1):
            raise ConfigError(
                "With data_parallel_rank or data_parallel_external_lb, a server has one replica. For several, give "
                "only data_parallel_size_local and data_parallel_start_rank."
            )
        checks.integer("data_parallel_rank", args.data_parallel_rank or 0, 0, num_replicas - 1)
        return 1
    if num_own is None:
        if num_nodes == 1 and num_replicas > 1 and (args.data_parallel_hybrid_lb or args.data_parallel_start_rank):
            raise ConfigError("Give data_parallel_size_local too: the number of replicas on this machine.")
        num_own = num_replicas // num_nodes
    num_own = checks.integer("data_parallel_size_local", num_own, 1, num_replicas)
    checks.integer("data_parallel_start_rank", args.data_parallel_start_rank or 0, 0, num_replicas - num_own)
    return num_own


def place_workers(args: EngineArgs, layout: Parallelism, is_headless: bool) -> Parallelism:
    """Return the layout with this machine's share of the workers, if others have some too."""
    if read_choice("data_parallel_backend", args.data_parallel_backend or "mp", {"mp": False, "ray": True}):
        layout = replace(layout, uses_ray=True)
    num_nodes = _size(args, "nnodes")
    node_rank = checks.integer("node_rank", args.node_rank or 0, 0, _MAX_SIZE)
    if node_rank >= num_nodes:
        raise ConfigError(f"node_rank={node_rank} must be below nnodes={num_nodes}. Give the number of machines.")
    if layout.uses_ray or layout.first_gpu is not None:
        if num_nodes > 1 or is_headless:
            raise ConfigError(
                "With --nnodes or --headless, each machine starts its own workers. Leave out "
                "distributed_executor_backend and data_parallel_backend, or set them to mp."
            )
        _name_unused(args, _SHARE_ARGUMENTS + _ADDRESS_ARGUMENTS)
        return layout
    if num_nodes > 1:
        workers = _even_share(args, layout, num_nodes, node_rank, is_headless)
    else:
        workers = _given_share(args, layout, is_headless)
    if len(workers) == layout.num_workers and not is_headless:
        _name_unused(args, _ADDRESS_ARGUMENTS)
        return layout
    host, port = _head_address(args, layout, num_nodes)
    node = Node(head_host=host, head_port=port, first_worker=workers.start, num_workers=len(workers))
    return replace(layout, node=node)


def _even_share(args: EngineArgs, layout: Parallelism, num_nodes: int, node_rank: int, is_headless: bool) -> range:
    if layout.num_workers % num_nodes:
        raise ConfigError(
            f"nnodes={num_nodes} must divide the number of GPUs, which the parallel sizes make {layout.num_workers}. "
            "They count the GPUs of all nodes together."
        )
    if is_headless != (node_rank > 0):
        raise ConfigError(
            f"node_rank={node_rank} does not fit this command. Node 0 is the head, and every other node runs "
            "`tokenmill serve` with --headless and a --node-rank of its own."
        )
    count = layout.num_workers // num_nodes
    width = layout.lane_size
    implied = (max(count // width, 1), node_rank * count // width)
    for name, value in zip(_SHARE_ARGUMENTS, implied, strict=True):
        if getattr(args, name) not in (None, value):
            raise ConfigError(f"With nnodes={num_nodes}, {name} is {value} on node {node_rank}. Leave it out.")
    return range(node_rank * count, (node_rank + 1) * count)


def _given_share(args: EngineArgs, layout: Parallelism, is_headless: bool) -> range:
    width = layout.lane_size  # the flags count in these
    total = layout.num_workers // width
    count = args.data_parallel_size_local
    if count is None and is_headless and total > 1:
        raise ConfigError("--headless needs --nnodes and --node-rank, or --data-parallel-size-local and -start-rank.")
    count = checks.integer("data_parallel_size_local", total if count is None else count, int(is_headless), total)
    first = checks.integer("data_parallel_start_rank", args.data_parallel_start_rank or 0, 0, total - count)
    return range(first * width, (first + count) * width)


def _head_address(args: EngineArgs, layout: Parallelism, num_nodes: int) -> tuple[str, int]:
    """vLLM has two meeting places, and one serves here. A command that gives both means the one for its style."""
    hosts = ["master_addr", "data_parallel_address"]
    ports = ["master_port", "data_parallel_rpc_port"]
    if num_nodes == 1:
        hosts.reverse()
        ports.reverse()
    host = "127.0.0.1"
    if name := _first_given(args, hosts):
        host = getattr(args, name)
        if not (isinstance(host, str) and is_host(host)) or host.strip("[]") in ("0.0.0.0", "::"):
            raise checks.refuse(name, "the name or address by which the other nodes reach the head", host)
    port = _MASTER_PORT if num_nodes > 1 else _RPC_PORT
    if name := _first_given(args, ports):
        port = checks.integer(name, getattr(args, name), 1, 65536 - layout.data)  # one for each replica
    return host.strip("[]"), port


def _first_given(args: EngineArgs, names: list[str]) -> str | None:
    return next((name for name in names if getattr(args, name) is not None), None)


def _size(args: EngineArgs, name: str) -> int:
    value = getattr(args, name)
    return checks.integer(name, 1 if value is None else value, 0, _MAX_SIZE) or 1


def _name_unused(args: EngineArgs, names: tuple[str, ...]) -> None:
    if given := [name for name in names if getattr(args, name) is not None]:
        logger.info("No headless node takes part, so these arguments are not used: %s.", ", ".join(given))
