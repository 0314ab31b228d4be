"""Starts ranks as actors in a Ray cluster."""

import importlib
import os
from typing import Any

import zmq

from tokenmill.core.config import EngineConfig, Parallelism
from tokenmill.core.errors import ConfigError
from tokenmill.executor.launchers import DeadRank
from tokenmill.executor.network import Meeting, seat_at
from tokenmill.executor.rank import Rank

_PLACEMENT_S = 120
_PASSED_ON = ("HF_", "NCCL_", "TORCH_NCCL_", "TOKENMILL_", "TQDM_", "VLLM_USE_", "VLLM_LOGGING_")  # to Ray's actors


class RayActors:
    """A Launcher. Ray ends the actors when the engine's process ends."""

    def __init__(self, has_replicas: bool) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Under `uv run`, Ray would upload the working directory, and install its project again for each rank.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        try:
            self._ray = importlib.import_module("ray")
        except ImportError:
            raise ConfigError("The ray backend needs Ray. Run `pip install ray`, on every machine.") from None
        try:  # without a running cluster, Ray starts one; replicas would each start their own, on the same GPUs
            self._ray.init(os.environ.get("RAY_ADDRESS", "auto") if has_replicas else None, ignore_reinit_error=True)
        except ConnectionError as error:
            raise ConfigError(f"No Ray cluster answers. Run `ray start --head` first. Ray said: {error}") from None
        self._placement_groups: list[Any] = []  # one for each stage of each lane
        self._actors: list[Any] = []
        self._runs: list[Any] = []  # each actor's call of `run`, which only a failure ends

    def start(self, config: EngineConfig, socket: zmq.Socket[bytes], secret: str) -> None:
        ray = self._ray
        layout = config.parallelism
        host = os.environ.get("VLLM_HOST_IP") or ray.util.get_node_ip_address()
        self._meeting = Meeting(host, socket)
        seat = seat_at(host, self._meeting.engine_port, self._meeting.store_port, secret, config)
        uses_gpus = config.device == "cuda" or (not config.device and "GPU" in ray.cluster_resources())
        self._reserve("GPU" if uses_gpus else "CPU", layout)
        env = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        for rank in range(layout.num_ranks):
            stage, place = divmod(rank, layout.tensor)
            strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                self._placement_groups[stage], place
            )
            actor_class = ray.remote(Rank).options(
                scheduling_strategy=strategy,
                num_cpus=int(not uses_gpus),
                num_gpus=int(uses_gpus),
                runtime_env={"env_vars": env},
            )
            actor = actor_class.remote(seat, rank)
            self._actors.append(actor)
            self._runs.append(actor.run.remote())

    def _reserve(self, resource: str, layout: Parallelism) -> None:
        ray = self._ray
        largest_node = max(node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"])
        strategy = "STRICT_PACK" if layout.tensor <= largest_node else "PACK"  # a stage's ranks talk the most
        num_groups = layout.num_ranks // layout.tensor
        for _ in range(num_groups):
            self._placement_groups.append(ray.util.placement_group([{resource: 1}] * layout.tensor, strategy))
        readiness = [group.ready() for group in self._placement_groups]
        _, unplaced = ray.wait(readiness, num_returns=num_groups, timeout=_PLACEMENT_S)
        if unplaced:
            total = ray.cluster_resources().get(resource, 0)
            raise ConfigError(
                f"In {_PLACEMENT_S} s, Ray found no room for {num_groups} x {layout.tensor} {resource}s; it has "
                f"{total:.0f} in all. Check `ray status`, or lower the parallel sizes."
            )

    def find_dead(self) -> DeadRank | None:
        ended, _ = self._ray.wait(self._runs, timeout=0)
        for run in ended:
            try:
                self._ray.get(run)
            except Exception as error:
                return DeadRank(self._runs.index(run), f"was lost ({error})", "killed")
        return None

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
        for group in self._placement_groups:
            self._ray.util.remove_placement_group(group)
