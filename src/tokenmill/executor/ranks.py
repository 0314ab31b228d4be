"""Several workers, each in a process of its own. A step goes to all of its lane."""

import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import zmq
from msgspec.structs import replace

from tokenmill.core.calls import Action, Call, Outcome, join_outcomes
from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError, WorkerLostError
from tokenmill.core.messages import Died, Ready
from tokenmill.core.step import Step, StepResult
from tokenmill.core.timeouts import BEAT_S, CALL, FIRST_WORD_S, SILENCE, START, STEP, seconds
from tokenmill.executor.launchers import Launcher, RankProcesses
from tokenmill.executor.nodes.head import Nodes
from tokenmill.executor.parcels import CAN_SHARE_MEMORY, Courier, find_shares, open_shared, shared_memory
from tokenmill.executor.rank import Beat, Done, Drafts, Finished, Launch, Masks, News, RankOrder, Stage, socket_name
from tokenmill.executor.ray_actors import RayActors

_LIMITS: dict[type, str] = {Ready: START, Done: CALL}  # on the wait for news, if not that of a step


class RanksExecutor:
    """A rank that fails leaves the others inside a collective, so any failure ends the engine, with the rank's name."""

    patience_s: float | None = BEAT_S

    def __init__(self, config: EngineConfig) -> None:
        layout = config.parallelism
        ranks = range(layout.num_ranks)
        self._layout = layout
        self._silence_s = seconds(SILENCE)
        self._limits_s = {variable: seconds(variable) for variable in (START, CALL, STEP)}
        self._launcher = _choose_launcher(config)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.hwm = 0  # no limit on queued messages
        secret = secrets.token_hex()
        self._names = [socket_name(secret, rank, "orders") for rank in ranks]
        self._senders = {socket_name(secret, rank, "news"): rank for rank in ranks}
        self._decoder = msgspec.msgpack.Decoder(News)
        self._inbox: dict[tuple[type, int], deque[Any]] = defaultdict(deque)  # by kind of news and rank
        self._busy_in = [""] * len(ranks)
        self._checked_at = 0.0
        self._in_flight: deque[Step] = deque()
        self._couriers: dict[int, Courier] = {}  # by lane
        try:
            self._launcher.start(config, self._socket, secret)
            self._deadlines = [time.monotonic() + FIRST_WORD_S] * len(ranks)
            infos = [self._await(Ready, rank).info for rank in ranks]
        except BaseException:
            self.close()
            raise

        self._shares = find_shares([info.block_layouts for info in infos[: layout.lane_size]], layout.tensor)
        self.info = replace(
            infos[layout.reporting_rank()],
            lora_targets={name: shape for info in infos for name, shape in info.lora_targets.items()},
            block_layouts=self._shares[0].whole,
        )

    def submit(self, step: Step) -> None:
        self._in_flight.append(step)
        ranks = self._layout.ranks_of(step.lane)
        courier = self._couriers.get(step.lane)
        if not courier or not any(move.parcel for move in step.moves):
            self._order(Launch(step), ranks)
            return
        for place, rank in enumerate(ranks):
            self._order(Launch(replace(step, moves=[courier.with_part(move, place) for move in step.moves])), [rank])

    def read_drafts(self, lane: int) -> list[list[int]]:
        return self._await(Drafts, self._layout.reporting_rank(lane)).token_ids

    def submit_masks(self, masks: dict[int, bytes], lane: int) -> None:
        self._order(Masks(masks), self._layout.ranks_of(lane))

    def collect(self) -> StepResult:
        step = self._in_flight.popleft()
        reporter = self._layout.reporting_rank(step.lane)
        if not step.holds_parcels:
            return self._await(Finished, reporter).result
        results = {rank: self._await(Finished, rank).result for rank in self._layout.ranks_of(step.lane)}
        if courier := self._couriers.get(step.lane):
            for place, result in enumerate(results.values()):
                for move, part in zip(step.moves_to_peers, result.for_peers, strict=True):
                    courier.fill_in(move, place, part)
        return replace(results[reporter], finished_move=min(result.finished_move for result in results.values()))

    def stage(self, lane: int, num_bytes: int) -> memoryview:
        ranks = self._layout.ranks_of(lane)
        if not CAN_SHARE_MEMORY or self._layout.uses_ray or not set(ranks) <= set(self._layout.local_ranks):
            self._couriers[lane] = Courier(num_bytes, self._shares)
            return self._couriers[lane].data
        with shared_memory(num_bytes) as path:
            for rank, share in zip(ranks, self._shares, strict=True):
                self._order(Stage(path, share), [rank])
            for rank in ranks:
                self._await(Done, rank)
            return open_shared(path)

    def stage_on_device(self, register: Callable[[int], bool]) -> int | None:
        return None

    def reset(self) -> None:
        raise WorkerLostError("A step failed, and several ranks cannot take it back.", "error")

    def check(self) -> None:
        while self._socket.poll(0):
            self._receive()
        now = time.monotonic()
        if now - self._checked_at < BEAT_S:
            return
        self._checked_at = now
        self._check_processes()
        for rank, deadline in enumerate(self._deadlines):
            if deadline < now:
                raise WorkerLostError(f"Rank {rank} has stopped answering ({SILENCE}={self._silence_s:g}).", "frozen")

    def call(self, action: Action) -> Outcome:
        self._order(Call(0, action), range(len(self._names)))
        return join_outcomes([self._await(Done, rank).outcome for rank in range(len(self._names))])

    def close(self) -> None:
        self._launcher.close()
        self._context.destroy(linger=0)

    def _order(self, order: RankOrder, ranks: Iterable[int]) -> None:
        message = zmq.Frame(msgspec.msgpack.encode(order))
        for rank in ranks:
            self._socket.send_multipart([self._names[rank], message], copy=False)

    def _await(self, kind: type, rank: int) -> Any:
        inbox = self._inbox[kind, rank]
        variable = _LIMITS.get(kind, STEP)
        limit_s = self._limits_s[variable]
        deadline = time.monotonic() + limit_s
        while not inbox:
            self._socket.poll(int(BEAT_S * 1000))
            self.check()
            if not inbox and time.monotonic() > deadline:
                raise WorkerLostError(
                    f"The ranks did not finish in {limit_s:g} s ({variable}). {self._describe_hang()}", "hung"
                )
        return inbox.popleft()

    def _describe_hang(self) -> str:
        """Say which ranks hold the others up."""
        stuck = [f"Rank {rank} is stuck in {function}." for rank, function in enumerate(self._busy_in) if function]
        return " ".join(stuck) or "All wait for a GPU or for each other: check the devices and the network."

    def _receive(self) -> None:
        name, *frames = self._socket.recv_multipart()
        if name in self._names:  # a rank waits to hear that its orders will arrive
            self._socket.send_multipart([name, b""])
        rank = self._senders.get(name)
        if rank is None:
            return
        news = self._decoder.decode(frames[0])
        self._deadlines[rank] = time.monotonic() + self._silence_s
        if isinstance(news, Beat):
            self._busy_in[rank] = news.busy_in
        elif not isinstance(news, Died):
            self._inbox[type(news), rank].append(news)
        elif news.bad_config:
            raise ConfigError(news.message)
        else:
            time.sleep(BEAT_S)  # it may only have noticed that another rank is gone
            self._check_processes()
            raise WorkerLostError(f"Rank {rank} failed. {news.message}", news.cause)

    def _check_processes(self) -> None:
        if dead := self._launcher.find_dead():
            raise WorkerLostError(f"Rank {dead.rank} {dead.description}.", dead.cause)


def _choose_launcher(config: EngineConfig) -> Launcher:
    layout = config.parallelism
    if layout.node and layout.has_remote_ranks:
        return Nodes(layout.node)
    return RayActors(has_replicas=layout.data > 1) if layout.uses_ray else RankProcesses()
