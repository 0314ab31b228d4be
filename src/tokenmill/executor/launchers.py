"""Where ranks are started: as processes on this machine, or as actors in a Ray cluster."""

import importlib
import os
import secrets
import shutil
from typing import Any, Protocol

import zmq
from torch import distributed

from tokenmill.core.children import describe_exit, make_socket_folder, start_child
from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import Cause, ConfigError
from tokenmill.executor.rank import Rank

_PLACEMENT_S = 120


class Launcher(Protocol):
    secret: str
    meeting: str  # see join_ranks

    def start(self, config: EngineConfig, socket: zmq.Socket[bytes]) -> None:
        """Bind the engine's socket, and start the ranks that will connect to it."""

    def find_dead(self) -> tuple[int, str, Cause] | None:
        """Return a rank that has ended, and how."""

    def close(self) -> None: ...


class Subprocesses:
    def __init__(self) -> None:
        self._folder, self._processes = make_socket_folder(), list[Any]()
        self.secret, self.meeting = "", f"{self._folder}/meeting"

    def start(self, config: EngineConfig, socket: zmq.Socket[bytes]) -> None:
        socket.bind(f"ipc://{self._folder}/engine")
        layout = config.parallelism
        threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // (2 * layout.num_workers), 1))}
        for rank in range(layout.num_ranks):
            self._processes.append(start_child("tokenmill.executor.rank", self._folder, str(rank), env=threads))

    def find_dead(self) -> tuple[int, str, Cause] | None:
        statuses = enumerate(process.poll() for process in self._processes)
        return next(((rank, *describe_exit(status)) for rank, status in statuses if status is not None), None)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


class RayActors:
    """Ray ends the actors when the engine's process ends."""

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
        self._host = os.environ.get("VLLM_HOST_IP") or self._ray.util.get_node_ip_address()
        self._store = distributed.TCPStore(self._host, 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
        self.secret, self.meeting = secrets.token_hex(), f"{self._host}:{self._store.port}"
        self._places, self._actors, self._runs = list[Any](), list[Any](), list[Any]()

    def start(self, config: EngineConfig, socket: zmq.Socket[bytes]) -> None:
        ray, layout = self._ray, config.parallelism
        address = f"tcp://{self._host}:{socket.bind_to_random_port(f'tcp://{self._host}')}"
        kind = "GPU" if config.device == "cuda" or (not config.device and "GPU" in ray.cluster_resources()) else "CPU"
        largest_node = max(node["Resources"].get(kind, 0) for node in ray.nodes() if node["Alive"])
        strategy = "STRICT_PACK" if layout.tensor <= largest_node else "PACK"  # a stage's ranks talk the most
        self._places += [
            ray.util.placement_group([{kind: 1}] * layout.tensor, strategy) for _ in range(layout.pipeline)
        ]
        if ray.wait([place.ready() for place in self._places], num_returns=layout.pipeline, timeout=_PLACEMENT_S)[1]:
            raise ConfigError(
                f"In {_PLACEMENT_S} s, Ray found no room for {layout.pipeline} x {layout.tensor} {kind}s; it has "
                f"{ray.cluster_resources().get(kind, 0):.0f} in all. Check `ray status`, or lower the parallel sizes."
            )
        shared = {
            name: os.environ[name] for name in os.environ if name.startswith(("HF_", "VLLM_USE_", "VLLM_LOGGING_"))
        }
        for rank in range(layout.num_ranks):
            place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                self._places[rank // layout.tensor], rank % layout.tensor
            )
            needs = {
                "num_cpus": int(kind == "CPU"),
                "num_gpus": int(kind == "GPU"),
                "runtime_env": {"env_vars": shared},
            }
            self._actors.append(
                ray.remote(Rank).options(scheduling_strategy=place, **needs).remote(address, self.secret, rank)
            )
            self._runs.append(self._actors[-1].run.remote())

    def find_dead(self) -> tuple[int, str, Cause] | None:
        for run in self._ray.wait(self._runs, timeout=0)[0]:
            try:
                self._ray.get(run)
            except Exception as error:
                return self._runs.index(run), f"was lost ({error})", "killed"
        return None

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
        for place in self._places:
            self._ray.util.remove_placement_group(place)
